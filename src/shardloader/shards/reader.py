"""Read samples by offset from mapped shards. Arrow and HDF5 take the same path."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from shardloader.errors import FormatError
from shardloader.machine import available_memory
from shardloader.mapping import address_of
from shardloader.schema import Array, Field, Value
from shardloader.shards import readahead
from shardloader.shards.columns import NO_AXIS, element_type, row_bytes
from shardloader.shards.manifest import MANIFEST_NAME, Manifest, Shard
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
        return selection.texts(name)[0] if self.fields[name].is_text else selection.views(name)[0]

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
    """Some samples, located and mapped, ready to be read field by field."""

    def __init__(self, reader: ShardReader, indices: Array) -> None:
        self._reader = reader
        self._blocks = reader.blocks_of(indices)
        self._rows = indices - reader.block_starts[self._blocks]
        self._shards = reader.block_shards[self._blocks]
        self._window = reader.files.window(self._shards, reader.sample_bytes)
        self._file_starts = self._window.starts[self._shards]
        self._cold = reader.cache is not None and reader.cache.is_cold()

    def __len__(self) -> int:
        return len(self._rows)

    def expect(self, views: Sequence[Array]) -> None:
        """Say which views, or boxes within them, are about to be copied."""
        if self._cold:
            for view in views:
                readahead.request_view(view)

    def gather(self, name: str, out: Array) -> None:
        """Copy a fixed-shape field into `out`, which is contiguous and of the stored type."""
        width = out.nbytes // len(out)
        target = out.reshape(-1).view(np.uint8)
        if width >= SMALL_ROW_BYTES:
            starts = self._starts(name, "values", width)
            self._request(starts, width)
            source, into = self._window.bytes.data, target.data
            for done, start in zip(range(0, len(into), width), starts.tolist(), strict=True):
                into[done : done + width] = source[start : start + width]
            return
        (rows, starts), step = self.small_rows(name), _GATHER_BYTES // width
        for first in range(0, len(starts), step):
            gathered = rows[starts[first : first + step]].view(np.uint8)
            target[first * width : (first + step) * width] = gathered

    def small_rows(self, name: str) -> tuple[Array, Array]:
        """For a small fixed-shape field, (rows, picks): rows[picks[a:b]] copies samples a to b."""
        width = self._reader.fields[name].max_nbytes
        starts = self._starts(name, "values", width)
        self._request(starts, width)
        return self._window.rows(width), starts

    def views(self, name: str) -> list[Array]:
        """Each sample's array, as a read-only view of its file. No values are read."""
        field = self._reader.fields[name]
        dtype = element_type(field)
        if field.varies:
            starts, sizes = self._ragged(name, dtype.itemsize)
            shapes = self._shapes(name, field, sizes // dtype.itemsize)
        else:
            starts = self._starts(name, "values", field.max_nbytes)
            shapes = [field.max_shape] * len(starts)
        memory = self._window.bytes
        pairs = zip(shapes, starts.tolist(), strict=True)
        return [np.ndarray(shape, dtype, memory, start) for shape, start in pairs]

    def texts(self, name: str) -> list[str] | list[bytes]:
        starts, sizes = self._ragged(name, 1)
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
            raise self._damaged(name, len(texts), "text that is not UTF-8") from None
        return texts

    def _starts(self, name: str, column: str, width: int) -> Array:
        starts: Array = self._reader.offsets[name, column][self._blocks]
        starts += self._file_starts
        starts += self._rows * width
        return starts

    def _integers(self, name: str, column: str, stride: int, count: int) -> Array:
        starts = self._starts(name, column, stride)
        self._request(starts, 8 * count)
        return self._window.rows(8 * count)[starts].view(np.int64).reshape(-1, count)

    def _ragged(self, name: str, itemsize: int) -> tuple[Array, Array]:
        """Start and size in bytes of each sample, from offsets in the file: so check them."""
        first, last = self._integers(name, "offsets", 8, 2).T
        limit = self._reader.lengths[name, "values"][self._blocks] // itemsize
        wrong = (first < 0) | (last < first) | (last > limit)
        if wrong.any():
            raise self._damaged(name, int(wrong.argmax()), "an offset out of bounds")
        return self._starts(name, "values", 0) + first * itemsize, (last - first) * itemsize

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

    def _damaged(self, name: str, row: int, what: str) -> FormatError:
        path = self._reader.files.paths[self._shards[row]]
        return FormatError(f"{path} has {what} in field {name!r}. Copy or convert it again.")
