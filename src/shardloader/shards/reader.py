"""Read samples by offset from mapped shards. Arrow and HDF5 take the same path."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from shardloader.errors import DamagedSample, FormatError
from shardloader.machine import available_memory
from shardloader.mapping import address_of
from shardloader.schema import Array, Field, Value
from shardloader.shards import readahead
from shardloader.shards.columns import NO_AXIS, element_type, row_bytes
from shardloader.shards.manifest import MANIFEST_NAME, Manifest, Shard
from shardloader.shards.samples import ALL, Box, Shape, copy_array
from shardloader.shards.window import ShardFiles

# Rows below this size are gathered in one call, through a buffer that stays in the CPU's cache.
SMALL_ROW_BYTES = 8 << 10
_GATHER_BYTES = 256 << 10


class ShardReader:
    """The samples of `shards` (default: all) in order, with the fields that they share."""

    def __init__(
        self, folder: Path, manifest: Manifest, shards: Sequence[Shard] | None = None
    ) -> None:
        shards = manifest.shards if shards is None else shards
        self.fields = {
            name: field
            for name, field in manifest.fields.items()
            if all(name in shard.extents for shard in shards)
        }
        self.files = ShardFiles(folder, shards)
        counts = np.fromiter(chain.from_iterable(shard.blocks for shard in shards), np.int64)
        self.block_ends = np.cumsum(counts)
        self.block_starts = self.block_ends - counts
        self.block_shards = np.repeat(np.arange(len(shards)), [len(s.blocks) for s in shards])
        self._length = int(counts.sum())
        # A coarse table from index to block. Searching costs several times more on shuffled input.
        self._shift = max(self._length // min(32 * len(counts) + 1, 1 << 16), 1).bit_length() - 1
        firsts = np.arange(0, self._length, 1 << self._shift)
        self._coarse = self.block_ends.searchsorted(firsts, "right")
        self.offsets: dict[tuple[str, str], Array] = {}
        self.lengths: dict[tuple[str, str], Array] = {}
        for name, field in self.fields.items():
            for column, width in row_bytes(field).items():
                self._load_extents(folder, shards, counts, name, column, width)
        total = sum(shard.nbytes for shard in shards)
        self.sample_bytes = total // max(self._length, 1)
        # Small samples share pages, so if they all fit in memory, reading around them is no waste.
        wants_advice = self.sample_bytes >= SMALL_ROW_BYTES or total > available_memory() // 2
        self.cache = readahead.CacheWatch() if wants_advice else None

    def __len__(self) -> int:
        return self._length

    def mean_bytes(self, name: str) -> int:
        """What one sample's values of this field take on average, as stored."""
        return int(self.lengths[name, "values"].sum()) // max(self._length, 1)

    def select(self, indices: Array) -> Selection:
        """`indices` is int64, each from 0 to len - 1. The caller has checked that."""
        return Selection(self, indices)

    def blocks_of(self, indices: Array) -> Array:
        blocks: Array = self._coarse[indices >> self._shift]
        if (beyond := indices >= self.block_ends[blocks]).any():
            blocks[beyond] = self.block_ends.searchsorted(indices[beyond], "right")
        return blocks

    def value(self, name: str, index: int) -> Value:
        """One stored value. An array is a read-only view of the file."""
        selection = self.select(np.array([range(self._length)[index]], np.int64))
        if self.fields[name].is_text:
            return selection.texts(name)[0]
        return selection.read_box(name, 0, ())

    def _load_extents(
        self,
        folder: Path,
        shards: Sequence[Shard],
        counts: Array,
        name: str,
        column: str,
        width: int | None,
    ) -> None:
        try:
            flat = chain.from_iterable(shard.extents[name][column] for shard in shards)
            offsets, lengths = np.fromiter(flat, np.int64).reshape(len(counts), 2).T.copy()
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise FormatError(
                f"{folder / MANIFEST_NAME} is damaged in the extents of field {name!r} "
                f"({error!r}). Copy or convert again."
            ) from None
        sizes = np.array([shard.nbytes for shard in shards], np.int64)[self.block_shards]
        wrong = (offsets < 0) | (lengths < 0) | (lengths > sizes - offsets)
        if width is not None:
            wrong |= (lengths % width != 0) | (lengths // width != counts + (column == "offsets"))
        if wrong.any():
            block = int(wrong.argmax())
            raise FormatError(
                f"{self.files.paths[self.block_shards[block]]} has {sizes[block]} bytes, but the "
                f"manifest puts {lengths[block]} bytes for {counts[block]} samples of field "
                f"{name!r} at offset {offsets[block]}. Copy or convert it again."
            )
        self.offsets[name, column], self.lengths[name, column] = offsets, lengths


class Selection:
    """Some samples, located and mapped. Each field is located once, when it is first read."""

    def __init__(self, reader: ShardReader, indices: Array) -> None:
        self._reader = reader
        self._blocks = reader.blocks_of(indices)
        self._rows = indices - reader.block_starts[self._blocks]
        self._shards = reader.block_shards[self._blocks]
        self._window = reader.files.window(self._shards, reader.sample_bytes)
        self._file_starts = self._window.starts[self._shards]
        self._cold = reader.cache is not None and reader.cache.is_cold()
        self._arrays: dict[str, list[Array]] = {}
        self._fixed_starts: dict[str, Array] = {}
        self._ragged_spans: dict[str, tuple[Array, Array]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def shapes(self, name: str) -> list[Shape]:
        field = self._reader.fields[name]
        if not field.varies:
            return [field.max_shape] * len(self)
        return [view.shape for view in self.views(name)]

    def expect(self, name: str, boxes: dict[int, Box]) -> None:
        if self._cold:
            for row, box in boxes.items():
                readahead.request_view(self.read_box(name, row, box))

    def copy_box(self, name: str, row: int, box: Box, out: Array) -> None:
        copy_array(out, self.read_box(name, row, box))

    def read_box(self, name: str, row: int, box: Box) -> Array:
        return self.views(name)[row][(*box, ...)]

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        field = self._reader.fields[name]
        width, starts = field.max_nbytes, self._located(name)[span]
        if out is None and width < SMALL_ROW_BYTES:
            return self._window.rows(width)[starts].view(field.dtype).reshape(-1, *field.max_shape)
        if out is None:
            out = np.empty((len(starts), *field.max_shape), field.dtype)
        target = out.reshape(-1).view(np.uint8)
        if width >= SMALL_ROW_BYTES:
            source, into = self._window.bytes.data, target.data
            for done, start in zip(range(0, len(into), width), starts.tolist(), strict=True):
                into[done : done + width] = source[start : start + width]
            return out
        rows, step = self._window.rows(width), _GATHER_BYTES // width
        for first in range(0, len(starts), step):
            gathered = rows[starts[first : first + step]].view(np.uint8)
            target[first * width : (first + step) * width] = gathered
        return out

    def texts(self, name: str, span: slice = ALL) -> list[str] | list[bytes]:
        starts, sizes = self._ragged(name, 1, span)
        self._request(starts, int(sizes.max()))
        memory = self._window.bytes.data
        spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        if self._reader.fields[name].dtype == "bytes":
            return [bytes(memory[start:end]) for start, end in spans]
        texts = []
        try:
            for start, end in spans:
                texts.append(str(memory[start:end], "utf-8"))
        except UnicodeDecodeError:
            row = range(len(self))[span][len(texts)]
            raise self._damaged(name, row, "text that is not UTF-8") from None
        return texts

    def views(self, name: str) -> list[Array]:
        """Each sample's array, as a read-only view of its file. No values are read."""
        if name not in self._arrays:
            field = self._reader.fields[name]
            dtype = element_type(field)
            if field.varies:
                starts, sizes = self._ragged(name, dtype.itemsize, ALL)
                shapes = self._shapes(name, field, sizes // dtype.itemsize)
            else:
                starts = self._starts(name, "values", field.max_nbytes)
                shapes = [field.max_shape] * len(starts)
            memory = self._window.bytes
            pairs = zip(shapes, starts.tolist(), strict=True)
            self._arrays[name] = [np.ndarray(shape, dtype, memory, start) for shape, start in pairs]
        return self._arrays[name]

    def _located(self, name: str) -> Array:
        """Where each sample of a fixed-shape field starts. All of them are about to be read."""
        if name not in self._fixed_starts:
            width = self._reader.fields[name].max_nbytes
            self._fixed_starts[name] = self._starts(name, "values", width)
            self._request(self._fixed_starts[name], width)
        return self._fixed_starts[name]

    def _starts(self, name: str, column: str, width: int) -> Array:
        starts: Array = self._reader.offsets[name, column][self._blocks]
        starts += self._file_starts
        starts += self._rows * width
        return starts

    def _integers(self, name: str, column: str, stride: int, count: int) -> Array:
        starts = self._starts(name, column, stride)
        self._request(starts, 8 * count)
        return self._window.rows(8 * count)[starts].view(np.int64).reshape(-1, count)

    def _ragged(self, name: str, itemsize: int, span: slice) -> tuple[Array, Array]:
        """Start and size in bytes of each sample, from offsets in the file: so check them."""
        if name not in self._ragged_spans:
            first, last = self._integers(name, "offsets", 8, 2).T
            limit = self._reader.lengths[name, "values"][self._blocks] // itemsize
            sound = (first >= 0) & (last >= first) & (last <= limit)
            starts = self._starts(name, "values", 0) + first * itemsize
            self._ragged_spans[name] = starts, np.where(sound, (last - first) * itemsize, -1)
        starts, sizes = (values[span] for values in self._ragged_spans[name])
        if sizes.min() < 0:
            row = range(len(self))[span][int(sizes.argmin())]
            raise self._damaged(name, row, "an offset out of bounds")
        return starts, sizes

    def _shapes(self, name: str, field: Field, sizes: Array) -> list[tuple[int, ...]]:
        rank = len(field.shape)
        stored = self._integers(name, "shape", 8 * rank, rank)
        shapes = [tuple(size for size in row if size != NO_AXIS) for row in stored.tolist()]
        fits = ((stored >= NO_AXIS) & (stored <= field.max_shape)).tolist()
        for row, (shape, size) in enumerate(zip(shapes, sizes.tolist(), strict=True)):
            if not all(fits[row]) or math.prod(shape) != size:
                raise self._damaged(name, row, f"the shape {shape} for {size} values")
        return shapes

    def _request(self, starts: Array, nbytes: int) -> None:
        if self._cold:
            readahead.request_ranges(starts + address_of(self._window.bytes), nbytes)

    def _damaged(self, name: str, row: int, what: str) -> DamagedSample:
        path = self._reader.files.paths[self._shards[row]]
        return DamagedSample(f"{path} has {what} in field {name!r}. Copy or convert it again.")
