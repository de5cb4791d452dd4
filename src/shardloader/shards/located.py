"""Where some samples' bytes lie. Whatever is read from a shard is first announced here."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from shardloader.errors import DamagedSample
from shardloader.schema import Array
from shardloader.shards import page_hints
from shardloader.shards.samples import ALL

if TYPE_CHECKING:
    from shardloader.shards.reader import ShardReader


class LocatedRows:
    """A row counts from 0 within these samples, and a start is a position in `window.bytes`."""

    def __init__(self, reader: ShardReader, indices: Array) -> None:
        self._reader, self._indices = reader, indices
        self._blocks = reader.blocks_of(indices)
        self._rows_in_block = indices - reader.block_starts[self._blocks]
        self._shards = reader.block_shards[self._blocks]
        self.window, self._gate = reader.files.window(self._shards, reader.sample_bytes)
        self._file_starts = self.window.starts[self._shards]
        self._is_cold = reader.cache is not None and reader.cache.is_cold()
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
        starts: Array = self._reader.offsets[name, column][self._blocks]
        starts += self._file_starts
        starts += self._rows_in_block * width
        return starts

    def lengths(self, name: str, column: str) -> Array:
        """For each sample, the bytes that the column takes in its block."""
        lengths: Array = self._reader.lengths[name, column][self._blocks]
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
        path = self._reader.files.paths[self._shards[row]]
        return DamagedSample(
            f"{path} has {what} in field {name!r} of {self._title(row, name)}. "
            "Copy or convert it again."
        )

    def _title(self, row: int, damaged_field: str) -> str:
        reader, index = self._reader, int(self._indices[row])
        if damaged_field != "key" and "key" in reader.fields and reader.fields["key"].is_text:
            return f"sample {reader.value('key', index)!r}"
        first_block = reader.block_shards.searchsorted(self._shards[row])
        return f"its sample number {index - reader.block_starts[first_block]}"
