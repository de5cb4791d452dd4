"""NRRD, attached or detached, through pynrrd. 3D Slicer's .seg.nrrd names its segments too."""

from __future__ import annotations

import io
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import nrrd
import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats import contents, detached, volumes
from shardloader.sources.formats.item import Colours, Header, Item, Piece, Refusal
from shardloader.sources.text import decode

_SIGNS = {
    **dict.fromkeys(("ras", "right-anterior-superior"), (1, 1, 1, 1)),
    **dict.fromkeys(("las", "left-anterior-superior"), (-1, 1, 1, 1)),
    **dict.fromkeys(("lps", "left-posterior-superior"), (-1, -1, 1, 1)),
}
_SPATIAL_KINDS = ("domain", "space", "???", "none")
_MILLIMETRES = {
    **volumes.MILLIMETRES_IN,
    **dict.fromkeys(("", "millimeter", "millimeters", "millimetre", "millimetres"), 1.0),
    "micrometre": 1e-3,
}
_GZIP = ("gzip", "gz")
_BZIP2 = ("bzip2", "bz2")
_UNITS_ENTRY = re.compile(rb"^space units:(?!=)(.*)", re.MULTILINE)
_SEGMENT_ENTRY = re.compile(r"^Segment(\d+)_(Name|Layer|LabelValue):=(.*)", re.MULTILINE)


class _Segment(NamedTuple):
    name: str
    layer: int
    value: int


class _File(NamedTuple):
    header: dict[str, Any]  # pynrrd's, which drops every letter that is not ASCII.
    raw_header: bytes
    data_path: Path
    data_offset: int


def read_header(item: Item) -> Header:
    return _describe(_parse(item))


def read(item: Item, colours: Colours) -> dict[str, Array]:
    return {"image": _image(_parse(item))}


def read_structures(item: Item, names: Collection[str], scan: Header) -> Iterator[Piece]:
    file = _parse(item)
    layers, affine = _image(file), _describe(file).affine
    assert affine is not None
    for name, layer, value in _segments(file):
        if not 0 <= layer < len(layers):
            raise Refusal(f"has {name!r} in layer {layer}, but only {len(layers)} layers")
        if name in names and (inside := layers[layer] == value).any():
            yield Piece(name, inside, affine)


def _parse(item: Item) -> _File:
    with item.path.open("rb") as stream:
        header = nrrd.read_header(stream)
        length = stream.tell()
        stream.seek(0)
        raw_header = stream.read(length)
    units = _UNITS_ENTRY.search(raw_header)
    if units and not units[1].isascii():  # Without its micro sign, a micrometre is a metre.
        header["space units"] = shlex.split(decode(units[1], errors="replace")[0])
    paths = detached.nrrd_data(item.path)
    if len(paths) > 1:
        raise Refusal("spreads its data over several files", "Save it as one .nrrd file")
    data_path, data_offset = (paths[0], 0) if paths else (item.path, length)
    _check_data(header, data_path.stat().st_size - data_offset, data_path.name if paths else "it")
    return _File(header, raw_header, data_path, data_offset)


def _describe(file: _File) -> Header:
    header, segments = file.header, _segments(file)
    order, rank = _axis_order(header)
    sizes = [int(header["sizes"][axis]) for axis in order]
    shape = (*volumes.at_least_3d(sizes[:rank]), *sizes[rank:])
    described = replace(
        volumes.volume_header(shape, _dtype(header), *_affine(header, order[:rank])),
        structures=tuple(segment.name for segment in segments),
        structure_values=tuple(segment.value for segment in segments),
    )
    holds_vectors = any(kind.lower().endswith("vector") for kind in header.get("kinds", ()))
    return volumes.as_vectors(described) if holds_vectors else described


def _image(file: _File) -> Array:
    with file.data_path.open("rb") as data:
        data.seek(file.data_offset)
        array = _voxels(file.header, data)
    order, rank = _axis_order(file.header)
    array = np.expand_dims(volumes.native(array).transpose(order), tuple(range(rank, 3)))
    return volumes.channels_first(array)


def _segments(file: _File) -> list[_Segment]:
    if "Segment0_Name" not in file.header:
        return []
    entries: dict[int, dict[str, str]] = defaultdict(dict)
    for number, key, text in _SEGMENT_ENTRY.findall(file.raw_header.decode(errors="replace")):
        entries[int(number)][key] = text.strip()
    # Before version 4.11, each segment had a layer of its own.
    return [
        _Segment(
            own.get("Name") or f"Segment {number}",
            int(own.get("Layer", number)),
            int(own.get("LabelValue", 1)),
        )
        for number, own in sorted(entries.items())
    ]


def _voxels(header: dict[str, Any], data: IO[bytes]) -> Array:
    if header["encoding"] not in (*_GZIP, *_BZIP2):
        attached = {key: header[key] for key in header.keys() - {"data file", "datafile"}}
        plain: Array = nrrd.read_data(attached, data, index_order="F")
        return plain
    # pynrrd would inflate all that there is, however little the header describes.
    for _ in range(_skip(header, "line")):
        data.readline()
    nbytes, skip = _nbytes(header), _skip(header, "byte")
    surplus = contents.MOST_SURPLUS if skip < 0 else 0  # -1 says that the voxels come last.
    inflated = contents.inflate(
        data.read(), max(skip, 0) + nbytes, surplus=surplus, bzip2=header["encoding"] in _BZIP2
    )
    flat = np.frombuffer(inflated, _dtype(header), offset=len(inflated) - nbytes)
    return flat.copy().reshape(header["sizes"], order="F")


def _dtype(header: dict[str, Any]) -> np.dtype[Any]:
    """pynrrd tells a type only by reading data, so it is given one voxel to read."""
    voxel = {"dimension": 1, "sizes": np.array([1]), "type": header["type"], "encoding": "raw"}
    if header["encoding"] not in ("raw", *_GZIP, *_BZIP2):
        voxel["endian"] = "little"  # Text needs none.
    elif "endian" in header:
        voxel["endian"] = header["endian"]
    sample: Array = nrrd.read_data(voxel, io.BytesIO(bytes(8)))
    return sample.dtype


def _nbytes(header: dict[str, Any]) -> int:
    return math.prod(map(int, header["sizes"])) * _dtype(header).itemsize


def _skip(header: dict[str, Any], unit: str) -> int:
    return int(header.get(f"{unit}skip", header.get(f"{unit} skip", 0)))


def _check_data(header: dict[str, Any], held: int, where: str) -> None:
    """`held` bytes of data lie in the file that messages call `where`."""
    encoding = header["encoding"]
    if header["dimension"] != len(header["sizes"]):
        raise Refusal(f"has {len(header['sizes'])} sizes for {header['dimension']} axes")
    lines, skipped = _skip(header, "line"), _skip(header, "byte")
    if not (0 <= lines <= held and -1 <= skipped <= max(held, contents.MOST_SURPLUS)):
        raise Refusal(f"has a damaged header, which skips {lines:,} lines and {skipped:,} bytes")
    if encoding in _GZIP:
        contents.check_holds(_nbytes(header), held * contents.BEST_DEFLATE_RATIO, where)
    elif encoding == "raw":
        contents.check_holds(_nbytes(header), held, where)
    elif encoding not in _BZIP2:  # Text takes at least a character for each voxel.
        contents.check_holds(math.prod(map(int, header["sizes"])), held, where)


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
