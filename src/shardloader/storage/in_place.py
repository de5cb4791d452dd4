"""Shards on a mounted disk, read in place."""

from __future__ import annotations

import os
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardloader.errors import FormatError
from shardloader.mapping import map_descriptor
from shardloader.per_process import PerProcess
from shardloader.schema import Array
from shardloader.storage.pages import (
    PAGE_BYTES,
    checksums,
    page_checksum,
    page_count,
    pages_under,
    parse_page_checksums,
)
from shardloader.storage.stores import Store, StoredFile
from shardloader.storage.window import Gate, MappedShards, Ranges, Window


class FilesInPlace:
    """Checks the files' sizes at once, and maps each when it is first read.

    A file with a new modification time may have been touched, copied again or replaced. Its
    checksums decide: page by page as it is read, or in format 1 for the whole file at once.
    """

    def __init__(self, store: Store, shards: Sequence[StoredFile]) -> None:
        self.paths = [store.describe(shard.file) for shard in shards]
        self._times = [int(store.checked_status(shard).version) for shard in shards]
        self._sizes = np.array([shard.nbytes for shard in shards], np.int64)
        self._checksums = [(shard.checksum, shard.page_checksums) for shard in shards]
        self._mapped: PerProcess[MappedShards] = PerProcess()
        self._doubts: dict[int, _Doubt] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_doubts": {}}

    def map(self, shards: Array, nbytes_each: int) -> tuple[Window, Gate | None]:
        """A window that shows `shards`, for reading about `nbytes_each` per entry."""
        mapped = self._mapped.get(lambda: MappedShards(self._sizes))
        window = mapped.window(shards, nbytes_each, self._map_file)
        if not self._doubts or self._doubts.keys().isdisjoint(shards.tolist()):
            return window, None
        return window, _Checking(window, self._doubts)

    def _map_file(self, shard: int) -> Array:
        path = self.paths[shard]
        try:
            with open(path, "rb", buffering=0) as file:
                status = os.fstat(file.fileno())
                if status.st_size != self._sizes[shard]:
                    raise _changed(path)
                memory = map_descriptor(file.fileno(), status.st_size)
        except FileNotFoundError:
            raise _changed(path) from None
        checksum, page_checksums = self._checksums[shard]
        if page_checksums is None:
            if status.st_mtime_ns != self._times[shard] and checksums([memory.data])[0] != checksum:
                raise _changed(path)
            self._times[shard] = status.st_mtime_ns
        elif status.st_mtime_ns != self._times[shard] or shard in self._doubts:
            self._doubts[shard] = _Doubt(path, memory, page_checksums)
        return memory


class _Doubt:
    """Which pages of one map of a touched shard have been found unchanged."""

    def __init__(self, path: str, memory: Array, page_checksums: str) -> None:
        self._path, self._expected = path, parse_page_checksums(page_checksums)
        self._memory = weakref.ref(memory)
        self._checked = np.zeros(page_count(len(memory)), bool)

    def check(self, memory: Array, page: int) -> None:
        is_ours = self._memory() is memory  # Another thread may have mapped the shard anew.
        if is_ours and self._checked[page]:
            return
        data = memory.data[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]
        if page_checksum(data) != self._expected[page]:
            raise _changed(self._path)
        self._checked[page] |= is_ours


class _Checking(NamedTuple):
    window: Window
    doubts: dict[int, _Doubt]

    def require(self, ranges: Ranges) -> None:
        shards, offsets, sizes = ranges
        numbers, pages = pages_under(offsets, sizes)
        for shard, page in set(zip(shards[numbers].tolist(), pages.tolist(), strict=True)):
            if shard in self.doubts:
                self.doubts[shard].check(self.window.maps[shard], page)

    def prefetch(self, ranges: Ranges) -> None:
        """There is no cache to fill."""


def _changed(path: str) -> FormatError:
    return FormatError(f"{path} was changed or removed after it was opened. Open it again.")
