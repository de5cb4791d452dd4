"""Which files the cache holds: admitting them, and evicting those that nobody uses.

A file counts with its full size from the moment it is made, and its name says that size. So a
listing tells how full the cache is, and a kill leaves nothing to repair. To spare listings, the
file `taken` has an upper bound on that sum. It grows before a file is made.

A lease lists the files of a dataset, and counts for as long as a reader shares its lock.
Eviction only ever unlinks a file. Whoever has it mapped keeps all of its bytes.
"""

import os
import re
import time
from collections.abc import Collection, Sequence
from contextlib import suppress

import xxhash

from shardloader.storage.cache.folder import CacheFolder, despite_purges

_ENTRY = re.compile(r"\w+-(\d+)\.(?:mirror|spool)")
_LEASE = re.compile(r"(\d+)\.lease")
_ADMISSION_LOCK = 0
_RESERVE_BYTES = 64 << 10  # For the folder itself, and the file system's records of sparse files.
_SPARE_SHARE = 16  # Of the cache is evicted ahead of need, so that few listings are made.
ASK_AGAIN_SECONDS = 60  # For room, which another job may have freed.


class Room:
    """One open dataset's claim on the cache, in one process. Its leases end with it."""

    def __init__(self, folder: CacheFolder, mirrors: Sequence[str]) -> None:
        self._folder, self._mirrors = folder, _Lease(mirrors)
        self.capacity = folder.nbytes - _RESERVE_BYTES
        self.wanted = sum(map(_size_in, set(mirrors)))
        self._full_until = 0.0
        self._shrink_to_fit()

    @despite_purges
    def _shrink_to_fit(self) -> None:
        """An earlier job may have had a larger limit."""
        with self._folder.locks().holding(_ADMISSION_LOCK):
            entries, own, leased = self._entries(), self._mirrors.names, self._leased()
            others_first = sorted(self._oldest_first(entries.keys() - leased), key=own.__contains__)
            self._evict(entries, others_first, self.capacity)

    @despite_purges
    def open_mirror(self, name: str) -> int | None:
        """A descriptor of the file, which is all zeros if it is new. None if there is no room."""
        with self._folder.locks().holding(_ADMISSION_LOCK):
            self._mirrors.hold(self._folder)
            if not ((self._folder.path / name).exists() or self._admit(_size_in(name))):
                return None
            return self._open(name)

    @despite_purges
    def open_spool(self, wanted: int, least: int) -> int | None:
        """A descriptor of the one spool. A new one gets `wanted` bytes if there is room."""
        with self._folder.locks().holding(_ADMISSION_LOCK):
            entries, leased = self._entries(), self._leased()
            spools = [name for name in entries if name.endswith(".spool")]
            name = next((n for n in spools if n in leased or entries[n] >= wanted), None)
            if name is None:
                in_use = sum(entries[name] for name in leased & entries.keys())
                nbytes = min(wanted, self.capacity - in_use) // 4096 * 4096
                if nbytes < least:
                    return None
                for name in spools:
                    (self._folder.path / name).unlink(missing_ok=True)
                self._make_room(nbytes)
                self._take(nbytes)
                name = f"recent-{nbytes}.spool"
            self._spool = _Lease([name])
            self._spool.hold(self._folder)
            return self._open(name)

    def _admit(self, nbytes: int) -> bool:
        if self._taken() + nbytes > self.capacity:
            if time.monotonic() < self._full_until:
                return False
            if not self._make_room(nbytes):
                self._full_until = time.monotonic() + ASK_AGAIN_SECONDS
                return False
        self._take(nbytes)
        return True

    def _make_room(self, nbytes: int) -> bool:
        """Evict the unused files that were opened longest ago, but none unless that is enough."""
        entries, leased = self._entries(), self._leased()
        if sum(entries[name] for name in leased & entries.keys()) + nbytes > self.capacity:
            return False
        lacking = self.wanted - sum(entries.get(name, 0) for name in self._mirrors.names)
        free = max(nbytes, min(lacking, self.capacity // _SPARE_SHARE))
        self._evict(entries, self._oldest_first(entries.keys() - leased), self.capacity - free)
        return True

    def _evict(self, entries: dict[str, int], victims: list[str], most: int) -> None:
        taken = sum(entries.values())
        for name in victims:
            if taken > most:
                (self._folder.path / name).unlink(missing_ok=True)
                taken -= entries[name]
        self._write_taken(taken)

    def _entries(self) -> dict[str, int]:
        names = filter(_ENTRY.fullmatch, os.listdir(self._folder.path))
        return {name: _size_in(name) for name in names}

    def _leased(self) -> set[str]:
        names, locks = set(), self._folder.locks()
        for lease in filter(None, map(_LEASE.fullmatch, os.listdir(self._folder.path))):
            path = self._folder.path / lease[0]
            with suppress(FileNotFoundError), locks.taking_free([int(lease[1])]) as has_ended:
                if has_ended:
                    path.unlink()
                else:
                    names.update(path.read_text().split())
        return names

    def _oldest_first(self, names: Collection[str]) -> list[str]:
        times = {}
        for name in names:
            with suppress(FileNotFoundError):
                times[name] = (self._folder.path / name).stat().st_mtime
        return sorted(times, key=times.__getitem__)

    def _taken(self) -> int:
        try:
            return int((self._folder.path / "taken").read_bytes())
        except (FileNotFoundError, ValueError):  # Purged, or its writer was killed.
            return sum(self._entries().values())

    def _take(self, nbytes: int) -> None:
        self._write_taken(self._taken() + nbytes)

    def _write_taken(self, nbytes: int) -> None:
        self._folder.write("taken", f"{nbytes:20}")

    def _open(self, name: str) -> int:
        path, nbytes = self._folder.path / name, _size_in(name)
        with suppress(FileNotFoundError):
            if path.stat().st_size != nbytes:  # Its maker was killed, or somebody cut it short.
                path.unlink()
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if not os.fstat(descriptor).st_size:
                os.ftruncate(descriptor, nbytes)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor


class _Lease:
    def __init__(self, names: Sequence[str]) -> None:
        self.names, self._text = set(names), "\n".join(names)
        self._lock = (1 << 62) + (xxhash.xxh3_64_intdigest(self._text.encode()) >> 3)

    def hold(self, folder: CacheFolder) -> None:
        """Again for each file, since the cache may have been purged."""
        path = folder.path / f"{self._lock}.lease"
        if not (path.exists() and path.stat().st_size == len(self._text)):
            folder.write(path.name, self._text)
        folder.locks().share(self._lock, self)


def _size_in(name: str) -> int:
    return int(name.rpartition("-")[2].partition(".")[0])
