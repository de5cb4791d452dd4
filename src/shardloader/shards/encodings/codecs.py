"""One chunk: an array as compressed bytes, exactly as HDF5's filters would write it."""

import math
import struct
from functools import cache
from typing import Any

import deflate
import numpy as np
import pyarrow as pa

from shardloader.schema import Array

# HDF5's LZ4 filter puts this before a block: the total size, the block size, the block's length.
_LZ4_PREFIX = struct.Struct(">QII")


def planes_of(array: Array) -> Array:
    """Its byte planes: all first bytes, then all second bytes, and so on."""
    items = np.ascontiguousarray(array).reshape(-1).view(np.uint8).reshape(-1, array.itemsize)
    return np.ascontiguousarray(items.T)


def pack(array: Array, codec: str) -> bytes:
    """Compress an array's byte planes."""
    planes = planes_of(array).reshape(-1).data
    if codec == "deflate":
        # Wider types beat gzip through their planes. Single bytes need gzip's own effort.
        return bytes(deflate.zlib_compress(planes, 6 if array.itemsize == 1 else 2))
    packed: bytes = _arrow_codec(codec).compress(planes, asbytes=True)
    if codec == "zstd":
        return packed
    block = packed if len(packed) < len(planes) else bytes(planes)
    return _LZ4_PREFIX.pack(len(planes), len(planes), len(block)) + block


def unpack(packed: memoryview, codec: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Undo `pack`."""
    return interleaved(byte_planes(packed, codec, math.prod(shape), dtype.itemsize), shape, dtype)


def byte_planes(packed: memoryview, codec: str, items: int, itemsize: int) -> Array:
    """The codec gets a buffer of the stated size, so nothing inflates past it."""
    nbytes = items * itemsize
    try:
        planes = np.frombuffer(_inflate(packed, codec, nbytes), np.uint8)
    except (deflate.DeflateError, OSError, struct.error):
        planes = np.empty(0, np.uint8)
    if len(planes) != nbytes:
        raise ValueError(f"a chunk that does not hold the stated {nbytes} bytes")
    return planes.reshape(itemsize, items)


def interleaved(planes: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return _interleave(planes).view(dtype).reshape(shape)


def _inflate(packed: memoryview, codec: str, nbytes: int) -> Any:
    if codec == "deflate":
        return deflate.zlib_decompress(packed, nbytes)
    if codec == "lz4":
        total, _, length = _LZ4_PREFIX.unpack_from(packed)
        packed = packed[_LZ4_PREFIX.size :]
        if total != nbytes:  # LZ4 itself would not report a block that ends early.
            return b""
        if length == nbytes:
            return bytes(packed)
    return _arrow_codec(codec).decompress(packed, nbytes, asbytes=True)


def _interleave(planes: Array) -> Array:
    if len(planes) == 1:
        return planes
    if len(planes) == 2:  # The usual case. Arithmetic is three times as fast as strided copies.
        items: Array = planes[1].astype(np.uint16)
        items *= 256
        items += planes[0].astype(np.uint16)
        return items
    items = np.empty(planes.shape[::-1], np.uint8)
    for position, plane in enumerate(planes):
        items[:, position] = plane
    return items


@cache
def _arrow_codec(codec: str) -> Any:
    return pa.Codec("zstd", 1) if codec == "zstd" else pa.Codec("lz4_raw")
