"""The spool: the most recent pages of shards that have no mirror, in one file of fixed size.

    | an entry for each slot: tag, checksum, time | slot 0 | slot 1 | ...

A page can lie in any slot of one group, and replaces the oldest there. Slots are overwritten
while others read them, so the spool is never mapped for reading. A reader copies a page out, and
believes the copy only if it has the checksum, which depends on the page's tag too. So a page
that is torn, half written or replaced is just a miss.
"""

from __future__ import annotations

import os
import time
import weakref
from typing import TypeAlias

import numpy as np
import xxhash

from shardloader.mapping import map_descriptor
from shardloader.schema import Array
from shardloader.storage.cache.folder import write_at
from shardloader.storage.cache.locks import NodeLocks
from shardloader.storage.cache.remote_file import RemoteFile
from shardloader.storage.pages import PAGE_BYTES, split_pages

_ENTRY = np.dtype([("tag", "<u8"), ("checksum", "<u8"), ("time", "<u8")])
_GROUP_SLOTS = 16
_WRITE_LOCK = 1
MIN_SPOOL_BYTES = 2 * PAGE_BYTES

# For each page, the start and stop of each byte range that touches it.
Spans: TypeAlias = dict[int, list[tuple[int, int]]]


class Spool:
    def __init__(self, descriptor: int, locks: NodeLocks) -> None:
        """Takes over the descriptor."""
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._descriptor, self._locks = descriptor, locks
        nbytes = os.fstat(descriptor).st_size
        slots = nbytes // (PAGE_BYTES + _ENTRY.itemsize)
        self._groups = max(slots // _GROUP_SLOTS, 1)
        self._group_slots = slots // self._groups
        slots = self._groups * self._group_slots
        self._slots_at = nbytes - slots * PAGE_BYTES
        with locks.holding(_WRITE_LOCK):  # Reading a hole through a map crashes on a full tmpfs.
            write_at(descriptor, os.pread(descriptor, slots * _ENTRY.itemsize, 0), 0)
        self._entries = map_descriptor(descriptor, slots * _ENTRY.itemsize).view(_ENTRY)
        self._tags, self._checksums = self._entries["tag"], self._entries["checksum"]

    def has(self, file: RemoteFile, page: int) -> bool:
        """A good guess, as `get` may still miss."""
        return self._slot_of(file.tag(page)) is not None

    def get(self, file: RemoteFile, page: int) -> bytes | None:
        tag = file.tag(page)
        if (slot := self._slot_of(tag)) is None:
            return None
        nbytes = min(PAGE_BYTES, file.nbytes - page * PAGE_BYTES)
        data = os.pread(self._descriptor, nbytes, self._slots_at + slot * PAGE_BYTES)
        return data if xxhash.xxh3_64_intdigest(data, tag) == int(self._checksums[slot]) else None

    def put(self, file: RemoteFile, first: int, data: bytes) -> None:
        pages = [(file.tag(first + n), page) for n, page in enumerate(split_pages(data))]
        checksums = [xxhash.xxh3_64_intdigest(page, tag) for tag, page in pages]
        with self._locks.holding(_WRITE_LOCK):
            for (tag, page), checksum in zip(pages, checksums, strict=True):
                slot = self._slot_of(tag)
                if slot is None:
                    group = self._group_of(tag)
                    slot = group.start + int(self._entries["time"][group].argmin())
                write_at(self._descriptor, page, self._slots_at + slot * PAGE_BYTES)
                entry = np.array((tag, checksum, time.time_ns()), _ENTRY).tobytes()
                write_at(self._descriptor, entry, slot * _ENTRY.itemsize)

    def _group_of(self, tag: int) -> slice:
        """A file's pages have consecutive tags, so they fill the groups evenly."""
        start = tag % self._groups * self._group_slots
        return slice(start, start + self._group_slots)

    def _slot_of(self, tag: int) -> int | None:
        group = self._group_of(tag)
        tags: list[int] = self._tags[group].tolist()
        return group.start + tags.index(tag) if tag in tags else None


class SpooledPages:
    """Only puts one file's pages into the spool, for whoever reads them later."""

    def __init__(self, file: RemoteFile, spool: Spool) -> None:
        self._file, self._spool = file, spool

    def take_cached(self, pages: list[int]) -> list[int]:
        return [page for page in pages if not self._spool.has(self._file, page)]

    def put(self, first: int, data: bytes, page_checksums: Array) -> None:
        self._spool.put(self._file, first, data)


class StreamedRanges:
    """Copies byte ranges of one file to the same offsets of private memory."""

    def __init__(self, file: RemoteFile, spans: Spans, memory: Array, spool: Spool | None) -> None:
        self._file, self._spans, self._memory, self._spool = file, spans, memory.data, spool

    def take_cached(self, pages: list[int]) -> list[int]:
        lacking = []
        for page in pages:
            data = self._spool.get(self._file, page) if self._spool else None
            if data is None:
                lacking.append(page)
            else:
                self._copy(page, memoryview(data))
        return lacking

    def put(self, first: int, data: bytes, page_checksums: Array) -> None:
        if self._spool:
            self._spool.put(self._file, first, data)
        for page, part in enumerate(split_pages(data), first):
            self._copy(page, part)

    def _copy(self, page: int, data: memoryview) -> None:
        base = page * PAGE_BYTES
        for start, stop in self._spans.get(page, ()):
            start, stop = max(start, base), min(stop, base + len(data))
            self._memory[start:stop] = data[start - base : stop - base]
