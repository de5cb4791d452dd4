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
from collections.abc import Sequence
from functools import partial

import numpy as np

from shardloader.mapping import map_untouched
from shardloader.per_process import PerProcess
from shardloader.schema import Array
from shardloader.shards.manifest import Shard, TableEntry
from shardloader.shards.window import Gate, MappedShards, Window
from shardloader.sizes import format_size
from shardloader.storage.cache import NodeCache
from shardloader.storage.fetcher import Destination, Order, at_once, fill
from shardloader.storage.mirror import MARK_BYTES, Mirror, marks_start, mirror_bytes, mirror_name
from shardloader.storage.pages import PAGE_BYTES, PAGE_SHIFT, pages_under
from shardloader.storage.remote_file import RemoteFile
from shardloader.storage.spool import MIN_SPOOL_BYTES, Spool, SpooledPages, StreamedRanges
from shardloader.storage.stores import CacheOptions, Store

# When the shards do not all fit, the spool gets a tenth of the cache, or this much if that is more.
SPOOL_BYTES = 2 << 30
_ASK_AGAIN_SECONDS = 60  # For room, which another job may have freed.
_LOOK_AGAIN_SECONDS = 0.2  # At whether other processes have completed a mirror.

_log = logging.getLogger("shardloader")


class CachedShards:
    """Nothing is fetched, and no room is taken, before a shard is first read."""

    def __init__(
        self, store: Store, options: CacheOptions, shards: Sequence[Shard | TableEntry]
    ) -> None:
        self._cache = NodeCache(options)
        openers = [
            partial(RemoteFile, store, s.file, s.nbytes, s.checksum, s.page_checksums)
            for s in shards
        ]
        asks_the_store = any(shard.page_checksums is None for shard in shards)
        self._files = at_once(openers) if asks_the_store else [opener() for opener in openers]
        self.paths = [file.path for file in self._files]
        self._own: PerProcess[_OpenCache] = PerProcess()

    def window(self, shards: Array, nbytes_each: int) -> tuple[Window, Gate | None]:
        """A window that shows `shards`, for reading about `nbytes_each` per entry."""
        opened = self._own.get(lambda: _OpenCache(self._cache, self._files))
        return opened.window(shards, nbytes_each)

    def whole(self, shard: int) -> Array:
        """All bytes of one file."""
        shards, nbytes = np.array([shard]), self._files[shard].nbytes
        window, require = self.window(shards, nbytes)
        if require:
            require(shards, np.array([0]), np.array([nbytes]), False)
        return window.bytes[window.starts[shard] :][:nbytes]


class _OpenCache:
    """One process's mirrors and spool."""

    def __init__(self, cache: NodeCache, files: list[RemoteFile]) -> None:
        self._cache, self._files = cache, files
        self._names = [mirror_name(file) for file in files]
        self._sizes = np.array([mirror_bytes(file.nbytes) for file in files], np.int64)
        self._marks_at = np.array([marks_start(file.nbytes) for file in files], np.int64)
        self._mapped = MappedShards(self._sizes)
        self._lock = threading.RLock()
        self._mirrors: dict[int, Mirror] = {}
        self._complete = np.zeros(len(files), bool)
        self._refused: set[int] = set()
        self._spool: Spool | None = None
        self._wants_spool = bool(self._sizes.sum() > cache.capacity)
        self._ask_again_at = self._look_again_at = 0.0
        self._has_warned = False

    def window(self, shards: Array, nbytes_each: int) -> tuple[Window, Gate | None]:
        with self._lock:
            if time.monotonic() > self._look_again_at:
                self._look_again()
            window = self._mapped.window(shards, nbytes_each, self._open_mirror, self._forget_all)
            if len(self._mirrors) > len(window.maps):
                self._forget([shard for shard in self._mirrors if shard not in window.maps])
            if self._complete[shards].all():
                return window, None
            mirrors, spool = dict(self._mirrors), self._spool
        if streamed := window.missing(shards):
            window = window.adding({s: map_untouched(int(self._sizes[s])) for s in streamed})
        return window, partial(self._require, window, mirrors, spool)

    def _require(
        self,
        window: Window,
        mirrors: dict[int, Mirror],
        spool: Spool | None,
        shards: Array,
        offsets: Array,
        sizes: Array,
        for_later: bool,
    ) -> None:
        # A streamed shard's memory is laid out like a mirror, and no page of it is ever marked.
        marks, marks_at = window.rows(MARK_BYTES), (window.starts + self._marks_at)[shards]
        if sizes.max() <= PAGE_BYTES:  # The quick way, for many small samples.
            firsts, lasts = offsets >> PAGE_SHIFT, (offsets + sizes - 1) >> PAGE_SHIFT
            if marks[marks_at + MARK_BYTES * np.array([firsts, lasts])].all():
                return
        ranges, pages = pages_under(offsets, sizes)
        lacking = marks[marks_at[ranges] + MARK_BYTES * pages] == 0
        wanted: dict[int, dict[int, list[tuple[int, int]]]] = defaultdict(lambda: defaultdict(list))
        ranges = ranges[lacking]
        columns = (shards[ranges], pages[lacking], offsets[ranges], sizes[ranges])
        for shard, page, offset, size in zip(*(c.tolist() for c in columns), strict=True):
            wanted[shard][page].append((offset, offset + size))
        orders = []
        for shard, spans in wanted.items():
            file = self._files[shard]
            destination: Destination
            if shard in mirrors:
                destination = mirrors[shard]
            elif not for_later:
                destination = StreamedRanges(file, spans, window.maps[shard], spool)
            elif spool:
                destination = SpooledPages(file, spool)
            else:
                continue
            orders.append(Order(file, sorted(spans), destination))
        with self._cache.explaining_errors():
            fill(orders, self._cache.locks)

    def _open_mirror(self, shard: int) -> Array | None:
        if shard in self._refused:
            return None
        with self._cache.explaining_errors():
            if self._wants_spool and not self._refused:
                self._open_spool()  # First, or the mirrors would leave it no room.
            descriptor = self._cache.open(self._names[shard], keep=self._names)
            if descriptor is None:
                self._refuse(shard)
                return None
            try:
                path = self._cache.folder / self._names[shard]
                mirror = Mirror(path, descriptor, self._files[shard], self._cache.locks())
            finally:
                os.close(descriptor)
        self._mirrors[shard], self._complete[shard] = mirror, mirror.is_complete()
        return mirror.memory

    def _refuse(self, shard: int) -> None:
        if not self._refused:
            self._ask_again_at = time.monotonic() + _ASK_AGAIN_SECONDS
            self._open_spool()
        self._refused.add(shard)
        if self._spool is None and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "Datasets that are still open fill all %s of the cache %s, so %s is fetched anew "
                "each time it is read. Raise cache_size.",
                *(format_size(self._cache.nbytes), self._cache.folder, self._files[shard].path),
            )

    def _open_spool(self) -> None:
        if self._spool is None:
            capacity = self._cache.capacity
            wanted = min(capacity, max(capacity // 10, SPOOL_BYTES))
            descriptor = self._cache.open_spool(wanted, MIN_SPOOL_BYTES)
            self._spool = None if descriptor is None else Spool(descriptor, self._cache.locks())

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
