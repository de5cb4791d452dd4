"""Where some samples' bytes lie. Whatever is read from a shard is first announced here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from shardloader.errors import DamagedSample, FormatError
from shardloader.machine import available_memory
from shardloader.schema import Array, Field, Value
from shardloader.shards import page_hints
from shardloader.shards.columns import CHECKSUM, element_type, raw_checksums, row_bytes
from shardloader.shards.manifest import MANIFEST_NAME, Shard
from shardloader.shards.samples import ALL
from shardloader.storage.cache import CachedFiles
from shardloader.storage.in_place import FilesInPlace
from shardloader.storage.stores import Store
from shardloader.storage.window import Ranges

SMALL_ROW_BYTES = 8 << 10  # Rows below this size are gathered in one call.


class Locator:
    """The shards' files, and where each block of each column lies in them."""

    def __init__(self, store: Store, shards: Sequence[Shard], fields: Mapping[str, Field]) -> None:
        cache = store.cache
        self.files = CachedFiles(store, cache, shards) if cache else FilesInPlace(store, shards)
        counts = np.fromiter(chain.from_iterable(shard.blocks for shard in shards), np.int64)
        self.block_ends = np.cumsum(counts)
        self.block_starts = self.block_ends - counts
        self.block_shards = np.repeat(np.arange(len(shards)), [len(s.blocks) for s in shards])
        self.samples = int(counts.sum())
        # A coarse table from index to block. Searching costs several times more on shuffled input.
        self._shift = max(self.samples // min(32 * len(counts) + 1, 1 << 16), 1).bit_length() - 1
        firsts = np.arange(0, self.samples, 1 << self._shift)
        self._coarse = self.block_ends.searchsorted(firsts, "right")
        self.offsets: dict[tuple[str, str], Array] = {}
        self.lengths: dict[tuple[str, str], Array] = {}
        for name, field in fields.items():
            for column, width in row_bytes(field).items():
                self._load_extents(store, shards, counts, name, column, width)
            if any(CHECKSUM in shard.extents[name] for shard in shards):
                self._load_extents(store, shards, counts, name, CHECKSUM, 8)
        total = sum(shard.nbytes for shard in shards)
        self.sample_bytes = total // max(self.samples, 1)
        # Small samples share pages, so if they all fit in memory, reading around them is no waste.
        wants_advice = self.sample_bytes >= SMALL_ROW_BYTES or total > available_memory() // 2
        self.page_cache = page_hints.watch_page_cache() if wants_advice else None

    def blocks_of(self, indices: Array) -> Array:
        blocks: Array = self._coarse[indices >> self._shift]
        if (beyond := indices >= self.block_ends[blocks]).any():
            blocks[beyond] = self.block_ends.searchsorted(indices[beyond], "right")
        return blocks

    def _load_extents(
        self,
        store: Store,
        shards: Sequence[Shard],
        counts: Array,
        name: str,
        column: str,
        width: int | None,
    ) -> None:
        # After an update, shards from before there were checksums lie beside those that have them.
        optional = column == CHECKSUM
        lacking = np.array([optional and column not in s.extents[name] for s in shards], bool)
        try:
            flat = chain.from_iterable(
                [0, 0] * len(shard.blocks) if lacks else shard.extents[name][column]
                for shard, lacks in zip(shards, lacking, strict=True)
            )
            offsets, lengths = np.fromiter(flat, np.int64).reshape(len(counts), 2).T.copy()
        except (KeyError, OverflowError, TypeError, ValueError) as error:
            raise FormatError(
                f"{store.describe(MANIFEST_NAME)} is damaged in the extents of field {name!r} "
                f"({error!r}). Copy or convert again."
            ) from None
        sizes = np.array([shard.nbytes for shard in shards], np.int64)[self.block_shards]
        wrong = (offsets < 0) | (lengths < 0) | (lengths > sizes - offsets)
        if width is not None:
            wrong |= (lengths % width != 0) | (lengths // width != counts + (column == "offsets"))
        if (wrong := wrong & ~lacking[self.block_shards]).any():
            block = int(wrong.argmax())
            raise FormatError(
                f"{self.files.paths[self.block_shards[block]]} has {sizes[block]} bytes, but the "
                f"manifest puts {lengths[block]} bytes for {counts[block]} samples of field "
                f"{name!r} at offset {offsets[block]}. Copy or convert it again."
            )
        self.offsets[name, column], self.lengths[name, column] = offsets, lengths


class RowBytes(NamedTuple):
    """Ranges of a window. `rows` says to which sample each belongs."""

    rows: Array | slice
    starts: Array
    sizes: Array | int


class LocatedRows:
    """A row counts from 0 within these samples, and a start is a position in `window.bytes`.

    `key_of` names the sample at an index in errors, if it has a key.
    """

    def __init__(
        self, locator: Locator, indices: Array, key_of: Callable[[int], Value | None]
    ) -> None:
        self._locator, self._indices, self._key_of = locator, indices, key_of
        self._blocks = locator.blocks_of(indices)
        self._rows_in_block = indices - locator.block_starts[self._blocks]
        self._shards = locator.block_shards[self._blocks]
        self.window, self._gate = locator.files.map(self._shards, locator.sample_bytes)
        self._file_starts = self.window.starts[self._shards]
        self._is_cold = locator.page_cache is not None and locator.page_cache.is_cold()
        # False while requiring would change nothing, so that callers can spare the work.
        self.wants_ranges = self._is_cold or self._gate is not None
        self._spans: dict[str, tuple[Array, Array]] = {}
        self._checked: set[str] = set()

    def __len__(self) -> int:
        return len(self._blocks)

    def require(self, wanted: RowBytes) -> None:
        """Only now may these bytes be read."""
        if self._gate is not None and (ranges := self._in_files(wanted)):
            self._gate.require(ranges)
        if self._is_cold:
            sizes = np.broadcast_to(wanted.sizes, wanted.starts.shape)
            page_hints.request_ranges(wanted.starts + self.window.address, sizes)

    def prefetch(self, wanted: RowBytes) -> None:
        """They only get into the node cache, and may not be read through these rows."""
        if self._gate is not None and (ranges := self._in_files(wanted)):
            self._gate.prefetch(ranges)

    def bytes_under(self, views: dict[int, Array]) -> RowBytes:
        """Of a box cut from each of these rows' raw arrays."""
        runs = [page_hints.runs_under(view) for view in views.values()]
        counts = [len(addresses) for addresses, _ in runs]
        starts = np.concatenate([addresses for addresses, _ in runs]) - self.window.address
        sizes = np.repeat([nbytes for _, nbytes in runs], counts)
        return RowBytes(np.repeat(list(views), counts), starts, sizes)

    def _in_files(self, wanted: RowBytes) -> Ranges | None:
        shards, offsets = self._shards[wanted.rows], wanted.starts - self._file_starts[wanted.rows]
        sizes = np.broadcast_to(wanted.sizes, offsets.shape)
        if not sizes.all():
            shards, offsets, sizes = shards[sizes > 0], offsets[sizes > 0], sizes[sizes > 0]
        return (shards, offsets, sizes) if len(sizes) else None

    def starts(self, name: str, column: str, width: int) -> Array:
        """Each sample's start in a column of `width` bytes a sample. With 0, its block's start."""
        starts: Array = self._locator.offsets[name, column][self._blocks]
        starts += self._file_starts
        starts += self._rows_in_block * width
        return starts

    def lengths(self, name: str, column: str) -> Array:
        """For each sample, the bytes that the column takes in its block."""
        lengths: Array = self._locator.lengths[name, column][self._blocks]
        return lengths

    def integers(self, name: str, column: str, stride: int, count: int) -> Array:
        """`count` int64 for each sample, from a column of `stride` bytes a sample."""
        starts = self.starts(name, column, stride)
        self.require(RowBytes(ALL, starts, 8 * count))
        return self.window.rows(8 * count)[starts].view(np.int64).reshape(-1, count)

    def ragged(
        self, name: str, itemsize: int, span: slice = ALL, column: str = "values"
    ) -> tuple[Array, Array]:
        """Start and size in bytes of each sample, from offsets in the file: so check them."""
        if name not in self._spans:
            first, last = self.integers(name, "offsets", 8, 2).T
            limit = self.lengths(name, column) // itemsize
            sound = (first >= 0) & (last >= first) & (last <= limit)
            starts = self.starts(name, column, 0) + first * itemsize
            self._spans[name] = starts, np.where(sound, (last - first) * itemsize, -1)
        starts, sizes = (values[span] for values in self._spans[name])
        if sizes.min() < 0:
            row = range(len(self))[span][int(sizes.argmin())]
            raise self.damaged(name, row, "an offset out of bounds")
        return starts, sizes

    def shapes(self, name: str, field: Field) -> Array:
        """The column `shape`."""
        return self.integers(name, "shape", 8 * len(field.shape), len(field.shape))

    def values(self, name: str, field: Field, span: slice = ALL) -> tuple[Array, Array]:
        """Start and size in bytes of each sample of a raw field."""
        if field.is_text or field.varies:
            return self.ragged(name, element_type(field).itemsize, span)
        starts = self.starts(name, "values", field.max_nbytes)[span]
        return starts, np.full(len(starts), field.max_nbytes)

    def check(self, name: str, field: Field) -> None:
        """Compare a raw field of all these samples with its checksums, if it has any."""
        if (name, CHECKSUM) not in self._locator.offsets or name in self._checked:
            return
        rows = np.flatnonzero(self.lengths(name, CHECKSUM))
        starts, sizes = self.values(name, field)
        shapes = self.shapes(name, field)[rows] if field.varies else None
        starts, sizes, places = starts[rows], sizes[rows], self.starts(name, CHECKSUM, 8)[rows]
        self.require(RowBytes(rows, starts, sizes))
        self.require(RowBytes(rows, places, 8))
        memory, spans = self.window.bytes.data, zip(starts.tolist(), sizes.tolist(), strict=True)
        found = raw_checksums([memory[start : start + size] for start, size in spans], shapes)
        wrong = np.array(found, np.uint64) != self.window.rows(8)[places]
        if wrong.any():
            raise self.damaged(name, int(rows[wrong.argmax()]), "a value that fails its checksum")
        self._checked.add(name)

    def damaged(self, name: str, row: int, what: str) -> DamagedSample:
        path = self._locator.files.paths[self._shards[row]]
        return DamagedSample(
            f"{path} has {what} in field {name!r} of {self._title(row, name)}. "
            "Copy or convert it again."
        )

    def _title(self, row: int, damaged_field: str) -> str:
        locator, index = self._locator, int(self._indices[row])
        if damaged_field != "key" and (key := self._key_of(index)) is not None:
            return f"sample {key!r}"
        first_block = locator.block_shards.searchsorted(self._shards[row])
        return f"its sample number {index - locator.block_starts[first_block]}"
