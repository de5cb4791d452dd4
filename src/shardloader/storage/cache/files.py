"""Shards that are read through the node cache.

A shard with a mirror is mapped and read in place, once the pages in question have arrived.

A shard that finds no room is streamed. Each window gets private, untouched memory of the shard's
size, and only the ranges that are required are copied there, from the spool or the store.

Either way, bytes that a window has shown once stay as they are for as long as it is held.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from shardloader.mapping import map_untouched
from shardloader.per_process import PerProcess
from shardloader.schema import Array
from shardloader.sizes import format_size
from shardloader.storage.cache.fetch import Limit, Order, fetch
from shardloader.storage.cache.folder import CacheFolder
from shardloader.storage.cache.mirror import (
    MARK_BYTES,
    Mirror,
    marks_start,
    mirror_bytes,
    mirror_name,
)
from shardloader.storage.cache.remote_file import RemoteFile
from shardloader.storage.cache.room import ASK_AGAIN_SECONDS, Room
from shardloader.storage.cache.spool import (
    MIN_SPOOL_BYTES,
    Spans,
    Spool,
    SpooledPages,
    StreamedRanges,
)
from shardloader.storage.pages import PAGE_BYTES, PAGE_SHIFT, pages_under
from shardloader.storage.stores import CacheOptions, Store, StoredFile
from shardloader.storage.threads import MOST_AT_ONCE, at_once
from shardloader.storage.window import Gate, MappedShards, Ranges, Window

# When the shards do not all fit, the spool gets a tenth of the cache, or this much if that is more.
SPOOL_BYTES = 2 << 30
_LOOK_AGAIN_SECONDS = 0.2  # At whether other processes have completed a mirror.
# 64 MiB for the batch that is being built, and 16 MiB for each of six that are prefetched.
_REQUIRING, _PREFETCHING = Limit(MOST_AT_ONCE, pages=512), Limit(requests=8, pages=128)

_log = logging.getLogger("shardloader")


class CachedFiles:
    """Nothing is fetched, and no room is taken, before a file is first read."""

    def __init__(self, store: Store, options: CacheOptions, entries: Sequence[StoredFile]) -> None:
        self._options = replace(options, nbytes=CacheFolder(options).nbytes)
        openers = [partial(RemoteFile, store, entry) for entry in entries]
        asks_the_store = any(entry.page_checksums is None for entry in entries)
        self._files = at_once(openers) if asks_the_store else [opener() for opener in openers]
        self.paths = [file.path for file in self._files]
        self._own: PerProcess[_OpenFiles] = PerProcess()

    def map(self, files: Array, nbytes_each: int) -> tuple[Window, Gate | None]:
        """A window that shows `files`, for reading about `nbytes_each` per entry."""
        opened = self._own.get(lambda: _OpenFiles(CacheFolder(self._options), self._files))
        return opened.map(files, nbytes_each)

    def whole(self, number: int) -> Array:
        """All bytes of one file."""
        files, nbytes = np.array([number]), self._files[number].nbytes
        window, gate = self.map(files, nbytes)
        if gate:
            gate.require((files, np.array([0]), np.array([nbytes])))
        return window.bytes[window.starts[number] :][:nbytes]


@dataclass(frozen=True)
class _CacheGate:
    opened: _OpenFiles
    window: Window
    mirrors: dict[int, Mirror]  # The window's other shards are streamed.
    spool: Spool | None

    def require(self, ranges: Ranges) -> None:
        orders = []
        for shard, file, spans in self._lacking(ranges):
            streamed = StreamedRanges(file, spans, self.window.maps[shard], self.spool)
            orders.append(Order(file, sorted(spans), self.mirrors.get(shard, streamed)))
        self._fetch(orders, _REQUIRING)

    def prefetch(self, ranges: Ranges) -> None:
        orders = []
        for shard, file, spans in self._lacking(ranges):
            if shard in self.mirrors:
                orders.append(Order(file, sorted(spans), self.mirrors[shard]))
            elif self.spool:
                orders.append(Order(file, sorted(spans), SpooledPages(file, self.spool)))
        self._fetch(orders, _PREFETCHING)

    def _fetch(self, orders: list[Order], limit: Limit) -> None:
        with self.opened.folder.explaining_errors():
            fetch(orders, self.opened.folder, limit)

    def _lacking(self, ranges: Ranges) -> Iterator[tuple[int, RemoteFile, Spans]]:
        """A streamed shard's memory is laid out like a mirror, and no page of it is ever marked."""
        shards, offsets, sizes = ranges
        marks = self.window.rows(MARK_BYTES)
        marks_at = self.window.starts[shards] + self.opened.marks_at[shards]
        if sizes.max() <= PAGE_BYTES:  # The quick way, for many small samples.
            firsts, lasts = offsets >> PAGE_SHIFT, (offsets + sizes - 1) >> PAGE_SHIFT
            if marks[marks_at + MARK_BYTES * np.array([firsts, lasts])].all():
                return
        numbers, pages = pages_under(offsets, sizes)
        lacking = marks[marks_at[numbers] + MARK_BYTES * pages] == 0
        wanted: dict[int, Spans] = defaultdict(lambda: defaultdict(list))
        numbers = numbers[lacking]
        columns = (shards[numbers], pages[lacking], offsets[numbers], sizes[numbers])
        for shard, page, offset, size in zip(*(c.tolist() for c in columns), strict=True):
            wanted[shard][page].append((offset, offset + size))
        for shard, spans in wanted.items():
            yield shard, self.opened.files[shard], spans


class _OpenFiles:
    """One process's mirrors and spool."""

    def __init__(self, folder: CacheFolder, files: list[RemoteFile]) -> None:
        self.folder, self.files = folder, files
        self.marks_at = np.array([marks_start(file.nbytes) for file in files], np.int64)
        self._names = [mirror_name(file) for file in files]
        self._sizes = np.array([mirror_bytes(file.nbytes) for file in files], np.int64)
        self._mapped = MappedShards(self._sizes)
        self._lock = threading.RLock()
        self._mirrors: dict[int, Mirror] = {}
        self._complete = np.zeros(len(files), bool)
        self._refused: set[int] = set()
        self._spool: Spool | None = None
        self._ask_again_at = self._look_again_at = 0.0
        self._has_warned = False
        with folder.explaining_errors():
            self._room = Room(folder, self._names)
            if self._room.wanted > self._room.capacity:
                self._open_spool()  # First, or the mirrors would leave it no room.

    def map(self, shards: Array, nbytes_each: int) -> tuple[Window, Gate | None]:
        with self._lock:
            if time.monotonic() > self._look_again_at:
                self._look_again()
            window = self._mapped.window(shards, nbytes_each, self._open_mirror, self._forget_all)
            if len(self._mirrors) > len(window.maps):
                self._forget([shard for shard in self._mirrors if shard not in window.maps])
            if self._complete[shards].all():
                return window, None
            mirrors = {n: self._mirrors[n] for n in set(shards.tolist()) if n in self._mirrors}
        if streamed := window.missing(shards):
            window = window.adding({s: map_untouched(int(self._sizes[s])) for s in streamed})
        return window, _CacheGate(self, window, mirrors, self._spool)

    def _open_mirror(self, shard: int) -> Array | None:
        if shard in self._refused:
            return None
        with self.folder.explaining_errors():
            descriptor = self._room.open_mirror(self._names[shard])
            if descriptor is None:
                self._refuse(shard)
                return None
            try:
                path = self.folder.path / self._names[shard]
                mirror = Mirror(path, descriptor, self.files[shard], self.folder.locks())
            finally:
                os.close(descriptor)
        self._mirrors[shard], self._complete[shard] = mirror, mirror.is_complete()
        return mirror.memory

    def _refuse(self, shard: int) -> None:
        if not self._refused:
            self._ask_again_at = time.monotonic() + ASK_AGAIN_SECONDS
            self._open_spool()
        self._refused.add(shard)
        if self._spool is None and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Datasets that are still open fill all %s of the cache %s, so %s is fetched anew "
                "each time it is read. Raise cache_size.",
                *(format_size(self.folder.nbytes), self.folder.path, self.files[shard].path),
            )

    def _open_spool(self) -> None:
        if self._spool is None:
            capacity = self._room.capacity
            wanted = min(capacity, max(capacity // 10, SPOOL_BYTES))
            descriptor = self._room.open_spool(wanted, MIN_SPOOL_BYTES)
            self._spool = None if descriptor is None else Spool(descriptor, self.folder.locks())

    def _look_again(self) -> None:
        now = time.monotonic()
        self._look_again_at = now + _LOOK_AGAIN_SECONDS * (1 + len(self._mirrors) // 500)
        if now > self._ask_again_at:
            self._refused.clear()
        if lost := [shard for shard, mirror in self._mirrors.items() if mirror.is_lost]:
            self._mapped.drop(lost)
            self._forget(lost)
        for shard, mirror in self._mirrors.items():
            self._complete[shard] = self._complete[shard] or mirror.is_complete()

    def _forget(self, shards: list[int]) -> None:
        self._complete[shards] = False
        for shard in shards:
            del self._mirrors[shard]

    def _forget_all(self) -> None:
        self._forget(list(self._mirrors))
