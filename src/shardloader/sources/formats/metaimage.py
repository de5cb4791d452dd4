"""MetaImage (.mha, .mhd): a few lines of text, then raw or zlib-compressed voxels.

Read directly, because ITK's reader reports damaged compressed data only on stderr.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats import contents, detached, volumes
from shardloader.sources.formats.item import Colours, Header, Item, Refusal

_INTEGER_BYTES = {"CHAR": 1, "SHORT": 2, "INT": 4, "LONG": 4, "LONG_LONG": 8}
_TYPES = {
    **{name: f"i{size}" for name, size in _INTEGER_BYTES.items()},
    **{"U" + name: f"u{size}" for name, size in _INTEGER_BYTES.items()},
    "FLOAT": "f4",
    "DOUBLE": "f8",
}


@dataclass(frozen=True)
class _Layout:
    fields: dict[str, str]
    sizes: tuple[int, ...]  # With at least three axes.
    channels: int
    dtype: np.dtype[Any]
    compressed: bool
    parts: list[tuple[Path, int]]  # Each data file, and where its voxels start.
    part_nbytes: int


def read_header(item: Item) -> Header:
    layout = _parse(item)
    shape = (*layout.sizes, layout.channels)
    return volumes.volume_header(shape, layout.dtype, *_affine(layout.fields))


def read(item: Item, colours: Colours) -> dict[str, Array]:
    layout = _parse(item)
    pieces = []
    for path, offset in layout.parts:
        if layout.compressed:
            inflated = contents.inflate(path.read_bytes()[offset:], layout.part_nbytes)
            pieces.append(np.frombuffer(inflated, np.uint8))
        else:
            pieces.append(contents.read_bytes(path, offset, layout.part_nbytes, gzipped=False))
    flat = volumes.native(np.concatenate(pieces).view(layout.dtype))
    array = flat.reshape((layout.channels, *layout.sizes), order="F")
    return {"image": volumes.channels_first(np.moveaxis(array, 0, -1))}


def _parse(item: Item) -> _Layout:
    fields, header_end = detached.metaimage_fields(item.path)
    if not _flag(fields, "BinaryData", default=True):
        raise Refusal("stores its voxels as text", "Save it as binary MetaImage")
    rank = int(fields["NDims"])
    sizes = tuple(map(int, fields["DimSize"].split()[:rank]))
    if len(sizes) != rank:
        raise Refusal(f"has a damaged header, with {len(sizes)} sizes for {rank} axes")
    volumes.volume_shape(sizes)
    big = _flag(fields, "BinaryDataByteOrderMSB", _flag(fields, "ElementByteOrderMSB"))
    code = _TYPES[fields["ElementType"].removeprefix("MET_").removesuffix("_ARRAY")]
    dtype = np.dtype((">" if big else "<") + code)
    channels = int(fields.get("ElementNumberOfChannels", 1))
    compressed = _flag(fields, "CompressedData")

    paths = detached.metaimage_data(item.path)
    nbytes, uneven = divmod(math.prod(sizes) * channels * dtype.itemsize, len(paths) or 1)
    if uneven or (len(paths) > 1 and math.prod(sizes[2:]) % len(paths)):
        raise Refusal(f"lists {len(paths)} data files, which do not match its size {sizes}")
    skip = int(fields.get("HeaderSize", 0))
    parts = []
    for path in paths or [item.path]:
        size, where = path.stat().st_size, path.name if paths else "it"
        # A header size of -1 means that the voxels are the file's last bytes.
        offset = max(
            size - nbytes if skip < 0 and not compressed else skip, 0 if paths else header_end
        )
        if compressed:
            contents.check_holds(int(fields.get("CompressedDataSize", 0)), size - offset, where)
        ratio = contents.BEST_DEFLATE_RATIO if compressed else 1
        contents.check_holds(nbytes, (size - offset) * ratio, where)
        if not compressed and size - offset >= 2 * nbytes:
            raise Refusal(f"describes {nbytes:,} bytes of voxels, but {where} holds {size:,}")
        parts.append((path, offset))
    return _Layout(
        fields, (*sizes, 1, 1)[: max(rank, 3)], channels, dtype, compressed, parts, nbytes
    )


def _flag(fields: dict[str, str], name: str, default: bool = False) -> bool:
    return fields[name][:1] in "Tt1" if fields.get(name) else default


def _numbers(fields: dict[str, str], *synonyms: str) -> Array | None:
    text = next((fields[name] for name in synonyms if fields.get(name)), None)
    return np.array(text.split(), float) if text else None


def _affine(fields: dict[str, str]) -> tuple[Array, list[str]]:
    rank = int(fields["NDims"])
    spacing = _numbers(fields, "ElementSpacing", "ElementSize")
    origin = _numbers(fields, "Offset", "Position", "Origin")
    matrix = _numbers(fields, "TransformMatrix", "Rotation", "Orientation")
    axes = np.eye(rank) if matrix is None else matrix.reshape(rank, rank)
    if spacing is not None:
        axes = axes * spacing[:rank, None]
    affine = volumes.affine_from_axes(axes, np.zeros(rank) if origin is None else origin[:rank])
    unplaced = matrix is None and origin is None
    warnings = ["has no position or orientation, so ITK's default (LPS) is assumed"] * unplaced
    return volumes.LPS_TO_RAS @ affine, warnings
