"""NRRD, attached or detached, through pynrrd."""

from __future__ import annotations

import math
from typing import Any

import nrrd
import numpy as np
from nrrd.reader import _determine_datatype

from shardloader.schema import Array
from shardloader.sources.formats import contents, detached, volumes
from shardloader.sources.formats.item import Colours, Header, Item, Refusal

_SIGNS = {
    **dict.fromkeys(("ras", "right-anterior-superior"), (1, 1, 1, 1)),
    **dict.fromkeys(("las", "left-anterior-superior"), (-1, 1, 1, 1)),
    **dict.fromkeys(("lps", "left-posterior-superior"), (-1, -1, 1, 1)),
}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_MILLIMETRES = {
    **dict.fromkeys(("", "mm", "millimeter", "millimeters", "millimetre", "millimetres"), 1.0),
    **dict.fromkeys(("um", "micron", "microns", "micrometer", "micrometre"), 1e-3),
    "m": 1e3,
    "cm": 10.0,
    "nm": 1e-6,
}
_BEST_RATIO = {"raw": 1, "gzip": contents.BEST_DEFLATE_RATIO, "gz": contents.BEST_DEFLATE_RATIO}


def read_header(item: Item) -> Header:
    with item.path.open("rb") as file:
        header = nrrd.read_header(file)
        _check_data(item, header, file.tell())
    order, rank = _axis_order(header)
    sizes = [int(header["sizes"][axis]) for axis in order]
    shape = (*sizes[:rank], *[1] * (3 - rank), *sizes[rank:])
    return volumes.volume_header(shape, _determine_datatype(header), *_affine(header, order[:rank]))


def read(item: Item, colours: Colours) -> dict[str, Array]:
    with item.path.open("rb") as file:
        header = nrrd.read_header(file)
        _check_data(item, header, file.tell())
        if paths := detached.nrrd_data(item.path):
            header.pop("datafile", None)
            header["data file"] = str(paths[0].absolute())
        array = nrrd.read_data(header, file, str(item.path), index_order="F")
    order, rank = _axis_order(header)
    array = np.expand_dims(volumes.native(array).transpose(order), tuple(range(rank, 3)))
    return {"image": volumes.channels_first(array)}


def _check_data(item: Item, header: dict[str, Any], header_length: int) -> None:
    paths = detached.nrrd_data(item.path)
    if len(paths) > 1:
        raise Refusal("spreads its data over several files", "Save it as one .nrrd file")
    held = paths[0].stat().st_size if paths else item.path.stat().st_size - header_length
    count = math.prod(map(int, header["sizes"]))
    if ratio := _BEST_RATIO.get(header["encoding"]):
        claimed = count * _determine_datatype(header).itemsize
        contents.check_holds(claimed, held * ratio, paths[0].name if paths else "it")


def _axis_order(header: dict[str, Any]) -> tuple[list[int], int]:
    """The axes with the spatial ones first, and how many of those there are."""
    axes = range(len(header["sizes"]))
    spatial = list(axes)
    if "space directions" in header:
        directions = header["space directions"]
        spatial = [
            a for a in axes if directions[a] is not None and np.isfinite(directions[a]).all()
        ]
    elif "kinds" in header:
        spatial = [axis for axis in axes if header["kinds"][axis].lower() in _SPATIAL_KINDS]
    spatial = spatial[:3]
    return spatial + [axis for axis in axes if axis not in spatial], len(spatial)


def _affine(header: dict[str, Any], spatial: list[int]) -> tuple[Array, list[str]]:
    if "space directions" not in header or not spatial:
        spacings = header.get("spacings", np.ones(len(header["sizes"])))
        return volumes.spacing_affine(spacings[axis] for axis in spatial), [volumes.NO_GEOMETRY]
    warnings = []
    space = header.get("space", "lps").lower().removesuffix("-time")
    signs = _SIGNS.get(space[:3] if len(space) == 4 else space)  # RAST is RAS with time.
    if signs is None:  # Files that name no space at all are ITK's, and are LPS.
        warnings.append(f"lies in the space {space!r}, which is taken for LPS, as ITK does")
    axes = np.array([header["space directions"][axis] for axis in spatial], float)
    origin = np.nan_to_num(np.asarray(header.get("space origin", [0, 0, 0]), float))
    units = np.ones(axes.shape[1])
    for index, unit in enumerate(header.get("space units", ())[: len(units)]):
        name = unit.strip('"').lower()
        units[index] = _MILLIMETRES.get(name, 1.0)
        if name not in _MILLIMETRES and index < 3:  # A fourth is time.
            warnings.append(f"is measured in {name!r}, which is taken for millimetres")
    affine = volumes.affine_from_axes(axes * units, origin[: len(units)] * units[: len(origin)])
    return np.diag(signs or _SIGNS["lps"]) @ affine, warnings
