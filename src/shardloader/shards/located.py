"""Where some samples' bytes lie. Whatever is read from a shard is first announced here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np

from shardloader.errors import DamagedSample, FormatError
from shardloader.machine import available_memory
from shardloader.schema import Array, Field, Value
from shardloader.shards import page_hints
from shardloader.shards.cached import CachedShards
from shardloader.shards.columns import row_bytes
from shardloader.shards.local import LocalShards
from shardloader.shards.manifest import MANIFEST_NAME, Shard
from shardloader.shards.samples import ALL
from shardloader.storage.stores import Store

SMALL_ROW_BYTES = 8 << 10  # Rows below this size are gathered in one call.


class Locator:
    """The shards' files, and where each block of each column lies in them."""

    def __init__(self, store: Store, shards: Sequence[Shard], fields: Mapping[str, Field]) -> None:
        self.files = _open_files(store, shards)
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
        total = sum(shard.nbytes for shard in shards)
        self.sample_bytes = total // max(self.samples, 1)
        # Small samples share pages, so if they all fit in memory, reading around them is no waste.
        wants_advice = self.sample_bytes >= SMALL_ROW_BYTES or total > available_memory() // 2
        self.cache = page_hints.watch_page_cache() if wants_advice else None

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
        try:
            flat = chain.from_iterable(shard.extents[name][column] for shard in shards)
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
        if wrong.any():
            block = int(wrong.argmax())
            raise FormatError(
                f"{self.files.paths[self.block_shards[block]]} has {sizes[block]} bytes, but the "
                f"manifest puts {lengths[block]} bytes for {counts[block]} samples of field "
                f"{name!r} at offset {offsets[block]}. Copy or convert it again."
            )
        self.offsets[name, column], self.lengths[name, column] = offsets, lengths


def _open_files(store: Store, shards: Sequence[Shard]) -> CachedShards | LocalShards:
    if store.cache is not None:
        return CachedShards(store, store.cache, shards)
    return LocalShards(Path(store.path), shards)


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
        self.window, self._gate = locator.files.window(self._shards, locator.sample_bytes)
        self._file_starts = self.window.starts[self._shards]
        self._is_cold = locator.cache is not None and locator.cache.is_cold()
        # False while announcing would change nothing, so that callers can spare the work.
        self.listens = self._is_cold or self._gate is not None
        self._spans: dict[str, tuple[Array, Array]] = {}

    def __len__(self) -> int:
        return len(self._blocks)

    def announce(
        self, rows: Array | slice, starts: Array, sizes: Array | int, for_later: bool = False
    ) -> None:
        """Only now may these bytes be read. `rows` says to which sample each range belongs.

        With `for_later` they only get into the node cache, and may not be read through these rows.
        """
        if not self.listens:
            return
        sizes = np.broadcast_to(sizes, starts.shape)
        if self._gate is not None:
            ranges = [self._shards[rows], starts - self._file_starts[rows], sizes]
            if not sizes.all():
                ranges = [values[sizes > 0] for values in ranges]
            if len(ranges[0]):
                self._gate(ranges[0], ranges[1], ranges[2], for_later)
        if self._is_cold:
            page_hints.request_ranges(starts + self.window.address, sizes)

    def announce_views(self, views: dict[int, Array], for_later: bool) -> None:
        """Like `announce`, for a box cut from each of these rows' raw arrays."""
        runs = [page_hints.runs_under(view) for view in views.values()]
        counts = [len(addresses) for addresses, _ in runs]
        starts = np.concatenate([addresses for addresses, _ in runs]) - self.window.address
        sizes = np.repeat([nbytes for _, nbytes in runs], counts)
        self.announce(np.repeat(list(views), counts), starts, sizes, for_later)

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
        self.announce(ALL, starts, 8 * count)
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
