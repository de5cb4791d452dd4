"""MetaImage (.mha, .mhd): a few lines of text, then raw or zlib-compressed voxels.

Read directly, because ITK's reader reports damaged compressed data only on stderr.
"""

from __future__ import annotations

import math
import re
from contextlib import suppress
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
_MOST_AXES = 10  # As in ITK.


@dataclass(frozen=True)
class _Storage:
    fields: dict[str, str]
    rank: int
    sizes: tuple[int, ...]  # With at least three axes.
    channels: int
    dtype: np.dtype[Any]
    compressed: bool
    parts: list[tuple[Path, int]]  # Each data file, and where its voxels start.
    part_nbytes: int


def read_header(item: Item) -> Header:
    storage = _parse(item)
    shape = (*storage.sizes, storage.channels)
    return volumes.volume_header(shape, storage.dtype, *_affine(storage.fields, storage.rank))


def read(item: Item, colours: Colours) -> dict[str, Array]:
    storage = _parse(item)
    pieces = []
    for path, offset in storage.parts:
        if storage.compressed:
            inflated = contents.inflate(path.read_bytes()[offset:], storage.part_nbytes)
            pieces.append(np.frombuffer(inflated, np.uint8))
        else:
            pieces.append(contents.read_bytes(path, offset, storage.part_nbytes, gzipped=False))
    flat = volumes.native(np.concatenate(pieces).view(storage.dtype))
    array = flat.reshape((storage.channels, *storage.sizes), order="F")
    return {"image": volumes.channels_first(np.moveaxis(array, 0, -1))}


def _parse(item: Item) -> _Storage:
    fields, header_end = detached.metaimage_fields(item.path)
    if not _flag(fields, "BinaryData", default=True):
        raise Refusal("stores its voxels as text", "Save it as binary MetaImage")
    (rank,) = _integers(fields, "NDims", 1)
    if not 1 <= rank <= _MOST_AXES:
        raise _bad_entry(fields, "NDims", f"1 to {_MOST_AXES}")
    sizes = _integers(fields, "DimSize", rank)
    volumes.check_has_voxels(sizes)
    big = _flag(fields, "BinaryDataByteOrderMSB", _flag(fields, "ElementByteOrderMSB"))
    code = _TYPES.get(fields.get("ElementType", "").removeprefix("MET_").removesuffix("_ARRAY"))
    if code is None:
        raise _bad_entry(fields, "ElementType", "a number type such as MET_SHORT")
    dtype = np.dtype((">" if big else "<") + code)
    (channels,) = _integers(fields, "ElementNumberOfChannels", 1, default="1")
    if channels < 1:
        raise _bad_entry(fields, "ElementNumberOfChannels", "1 or more")
    compressed = _flag(fields, "CompressedData")

    paths = detached.metaimage_data(item.path)
    nbytes, uneven = divmod(math.prod(sizes) * channels * dtype.itemsize, len(paths) or 1)
    if uneven or (len(paths) > 1 and math.prod(sizes[2:]) % len(paths)):
        raise Refusal(f"lists {len(paths)} data files, which do not match its size {sizes}")
    (skip,) = _integers(fields, "HeaderSize", 1, default="0")
    parts = []
    for path in paths or [item.path]:
        size, where = path.stat().st_size, path.name if paths else "it"
        # A header size of -1 means that the voxels are the file's last bytes.
        stated = size - nbytes if skip < 0 and not compressed else skip
        offset = max(stated, 0 if paths else header_end)
        if compressed:
            (packed_nbytes,) = _integers(fields, "CompressedDataSize", 1, default="0")
            contents.check_holds(packed_nbytes, size - offset, where)
        ratio = contents.BEST_DEFLATE_RATIO if compressed else 1
        contents.check_holds(nbytes, (size - offset) * ratio, where)
        if not compressed and size - offset >= 2 * nbytes:
            raise Refusal(f"describes {nbytes:,} bytes of voxels, but {where} holds {size:,}")
        parts.append((path, offset))
    return _Storage(
        fields, rank, volumes.at_least_3d(sizes), channels, dtype, compressed, parts, nbytes
    )


def _flag(fields: dict[str, str], name: str, default: bool = False) -> bool:
    return fields[name][:1] in "Tt1" if fields.get(name) else default


def _integers(fields: dict[str, str], name: str, count: int, default: str = "") -> tuple[int, ...]:
    words = fields.get(name, default).split()[:count]
    if len(words) < count or not all(re.fullmatch(r"[-+]?[0-9]{1,18}", word) for word in words):
        raise _bad_entry(fields, name, "a whole number" if count == 1 else f"{count} whole numbers")
    return tuple(map(int, words))


def _numbers(fields: dict[str, str], shape: tuple[int, ...], *synonyms: str) -> Array | None:
    """From whichever entry is there. A vector may be longer than needed."""
    for name in filter(fields.get, synonyms):
        words = fields[name].split()
        with suppress(ValueError):
            return np.array(words[: shape[0]] if len(shape) == 1 else words, float).reshape(shape)
        raise _bad_entry(fields, name, f"{math.prod(shape)} numbers")
    return None


def _bad_entry(fields: dict[str, str], name: str, wanted: str) -> Refusal:
    found = repr(fields[name][:60]) if name in fields else "missing"
    return Refusal(f"has a damaged header: {name} is {found}, but should be {wanted}")


def _affine(fields: dict[str, str], rank: int) -> tuple[Array, list[str]]:
    spacing = _numbers(fields, (rank,), "ElementSpacing", "ElementSize")
    origin = _numbers(fields, (min(rank, 3),), "Offset", "Position", "Origin")
    matrix = _numbers(fields, (rank, rank), "TransformMatrix", "Rotation", "Orientation")
    axes = np.eye(rank) if matrix is None else matrix
    if spacing is not None:
        axes = axes * spacing[:, None]
    affine = volumes.affine_from_axes(axes, np.zeros(rank) if origin is None else origin)
    warnings = []
    if matrix is None and origin is None:
        warnings.append("has no position or orientation, so ITK's default (LPS) is assumed")
    return volumes.LPS_TO_RAS @ affine, warnings
