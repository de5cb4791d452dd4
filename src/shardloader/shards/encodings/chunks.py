"""The "chunks" encoding: an array cut into blocks of about 32³ voxels, each compressed alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from shardloader.schema import Array
from shardloader.shards.encodings import codecs
from shardloader.shards.encodings.levels import MOST_LEVELS, as_levels, code_type
from shardloader.shards.samples import Box, Shape, whole

# A 96³ patch touches twice its own voxels. Smaller chunks cost more in Python and compress worse.
CHUNK_VOXELS = 32**3
_LARGEST_CHUNK_VOXELS = 8 * CHUNK_VOXELS
_SMALLEST_CHANNEL_VOXELS = 4096
_TRIED_ALONG_DIAGONAL = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_WORTHWHILE_SAVING = 0.99

# A chunk's number, the part of the chunk that a box covers, and where that lies in the box.
Piece = tuple[int, Box, Box]


@dataclass(frozen=True)
class Chunking:
    """How one array is stored. Its chunks come in C order, then one for each row of levels.

    `level_shape` is (0, 0) if the chunks hold the values themselves. With `differences`, each
    plane of a chunk is stored less the plane before it.
    """

    shape: Shape
    dtype: np.dtype[Any]
    chunk_shape: Shape
    level_shape: Shape = (0, 0)
    differences: bool = False

    @classmethod
    def from_options(cls, shape: Shape, dtype: np.dtype[Any], options: Sequence[int]) -> Chunking:
        shape = shape or (1,)
        differences, level_rows, level_count, *rest = options
        chunk_shape = tuple(rest[: len(shape)])
        sound = (
            0 < math.prod(chunk_shape) <= _LARGEST_CHUNK_VOXELS
            and level_count <= MOST_LEVELS
            and (level_rows <= 1 or (level_rows, chunk_shape[0]) == (shape[0], 1))
        )
        if not sound:
            raise ValueError(f"chunks of {chunk_shape} with {level_rows} x {level_count} levels")
        return cls(shape, dtype, chunk_shape, (level_rows, level_count), bool(differences))

    def options(self, rank: int) -> list[int]:
        """The numbers for a header, in a field that has `rank` axes."""
        unused_axes = [0] * (rank - len(self.chunk_shape))
        return [self.differences, *self.level_shape, *self.chunk_shape, *unused_axes]

    @cached_property
    def stored_dtype(self) -> np.dtype[Any]:
        return np.dtype(code_type(self.level_shape[1])) if self.level_shape[0] else self.dtype

    @cached_property
    def counts(self) -> Shape:
        """The number of chunks along each axis."""
        pairs = zip(self.shape, self.chunk_shape, strict=True)
        return tuple(-(-size // edge) for size, edge in pairs)

    @property
    def total(self) -> int:
        return math.prod(self.counts) + self.level_shape[0]

    def pieces(self, box: Box) -> list[Piece]:
        """The chunks that a box touches."""
        cuts, stride = [], math.prod(self.counts)
        for wanted, edge, count in zip(box, self.chunk_shape, self.counts, strict=True):
            if wanted.start >= wanted.stop:
                return []
            stride //= count
            cuts.append(zip(*_cut_axis(wanted, edge, stride), strict=True))
        offsets, in_chunk, in_box = (product(*axes) for axes in zip(*cuts, strict=True))
        return list(zip(map(sum, offsets), in_chunk, in_box, strict=True))

    def level_numbers(self, box: Box) -> range:
        """The chunks with a box's levels: none, one for all of it, or one for each channel."""
        first, rows = math.prod(self.counts), self.level_shape[0]
        if rows > 1:
            return range(first + box[0].start, first + box[0].stop)
        return range(first, first + rows)

    def unpack_planes(self, packed: memoryview, codec: str) -> Array:
        """A chunk's byte planes, as (bytes an item, items)."""
        if self.differences:
            chunk = _running_sum(codecs.unpack(packed, codec, self.chunk_shape, self.stored_dtype))
            return codecs.planes_of(chunk)
        items, itemsize = math.prod(self.chunk_shape), self.stored_dtype.itemsize
        return codecs.byte_planes(packed, codec, items, itemsize)

    def unpack_chunk(self, packed: memoryview, codec: str) -> Array:
        planes = self.unpack_planes(packed, codec)
        return codecs.interleaved(planes, self.chunk_shape, self.stored_dtype)

    def unpack_levels(self, packed: memoryview, codec: str) -> Array:
        return codecs.unpack(packed, codec, self.level_shape[1:], self.dtype)


@dataclass(frozen=True)
class ChunkedArray:
    """`shape` is the array's own, where `chunking` gives a lone number one axis."""

    shape: Shape
    chunking: Chunking
    chunks: list[bytes]

    @property
    def nbytes(self) -> int:
        return sum(map(len, self.chunks))


def encode_chunks(array: Array, codec: str, *, for_hdf5: bool) -> ChunkedArray:
    """`for_hdf5` keeps to what HDF5's own filters can undo."""
    stored = np.atleast_1d(array)
    shape = stored.shape
    channels = shape[0] if _has_channels(shape) else 1
    levels: Array = np.empty((0, 0))
    if (
        array.dtype.kind == "f"
        and array.size
        and (found := as_levels(stored.reshape(channels, -1)))
    ):
        stored, levels = found[0].reshape(shape), found[1]
    chunk_shape = choose_chunk_shape(shape)
    differences = codec == "zstd" and not for_hdf5 and _gains_by_differences(stored, chunk_shape)
    chunking = Chunking(shape, array.dtype, chunk_shape, levels.shape, differences)
    chunks, background = [], b""
    for _, in_chunk, in_array in chunking.pieces(whole(shape)):
        chunk = np.zeros(chunk_shape, stored.dtype)  # As in HDF5, an edge chunk has the full size.
        chunk[in_chunk] = stored[in_array]
        if chunk.view(np.uint8).any():
            chunks.append(codecs.pack(_differences(chunk) if differences else chunk, codec))
        else:
            background = background or codecs.pack(chunk, codec)
            chunks.append(background)
    chunks += [codecs.pack(row, codec) for row in levels]
    return ChunkedArray(array.shape, chunking, chunks)


def choose_chunk_shape(shape: Shape) -> Shape:
    """Near a cube, one channel deep, and dividing each axis evenly so that little is padding."""
    edges = [1] * len(shape)
    axes = sorted(range(_has_channels(shape), len(shape)), key=shape.__getitem__)
    voxels_left = float(CHUNK_VOXELS)
    for done, axis in enumerate(axes):  # What a thin axis cannot use goes to the longer ones.
        size = max(shape[axis], 1)
        wanted = max(voxels_left ** (1 / (len(axes) - done)), 1)
        edges[axis] = math.ceil(size / max(round(size / wanted), 1))
        voxels_left /= edges[axis]
    return tuple(edges)


def _has_channels(shape: Shape) -> bool:
    return len(shape) >= 4 and math.prod(shape[1:]) >= _SMALLEST_CHANNEL_VOXELS


def _cut_axis(wanted: slice, edge: int, stride: int) -> Iterator[tuple[int, slice, slice]]:
    for position in range(wanted.start // edge, (wanted.stop - 1) // edge + 1):
        origin = position * edge
        start, stop = max(wanted.start, origin), min(wanted.stop, origin + edge)
        in_box = slice(start - wanted.start, stop - wanted.start)
        yield position * stride, slice(start - origin, stop - origin), in_box


def _gains_by_differences(stored: Array, chunk_shape: Shape) -> bool:
    """An 8-bit scan has no bytes to shuffle, and needs this to beat gzip. A mask may lose."""
    if stored.dtype != np.uint8 or not stored.size:
        return False
    room = np.subtract(stored.shape, chunk_shape)
    plain = differenced = 0
    for corner in {tuple((room * share).astype(int).tolist()) for share in _TRIED_ALONG_DIAGONAL}:
        chunk = stored[tuple(slice(at, at + n) for at, n in zip(corner, chunk_shape, strict=True))]
        plain += len(codecs.pack(chunk, "zstd"))
        differenced += len(codecs.pack(_differences(chunk), "zstd"))
    return differenced < _WORTHWHILE_SAVING * plain


def _planes(chunk: Array) -> Array:
    """A chunk as rows, along its first axis that is longer than one."""
    return chunk.reshape(next((size for size in chunk.shape if size > 1), 1), -1)


def _differences(chunk: Array) -> Array:
    planes = _planes(chunk).copy()
    planes[1:] = planes[1:] - planes[:-1]
    return planes.reshape(chunk.shape)


def _running_sum(chunk: Array) -> Array:
    """np.cumsum over the planes, in log2(planes) vectorised steps, which is seven times as fast."""
    planes, reach = _planes(chunk).copy(), 1
    while reach < len(planes):
        planes[reach:] = planes[reach:] + planes[:-reach]
        reach *= 2
    return planes.reshape(chunk.shape)
