"""A mirror: one shard's copy in the cache, which is mapped and read like the shard itself.

    | the shard's pages, holes at first | a mark for each page | seal |

A page is written, then marked, and from then on never changes. A writer that is killed leaves
an unmarked page, which nobody reads.

The seal holds the file's modification time and this boot's id. If either differs on opening, then
a writer was killed, the power failed or something else wrote to the file. A mark is also its
page's checksum, so every marked page is then checked again.
"""

from __future__ import annotations

import errno
import functools
import os
import time
from pathlib import Path

import numpy as np
import psutil
import xxhash

from shardloader.mapping import map_descriptor
from shardloader.schema import Array
from shardloader.storage.cache.folder import write_at
from shardloader.storage.cache.locks import NodeLocks
from shardloader.storage.cache.remote_file import RemoteFile
from shardloader.storage.pages import PAGE_BYTES, page_checksum, page_count

MARK_BYTES = 4
_SEAL_BYTES = 8
_PIPE_BYTES = 4096  # What every pipe holds.


def marks_start(nbytes: int) -> int:
    return -(-nbytes // 8) * 8


def mirror_bytes(nbytes: int) -> int:
    return -(-(marks_start(nbytes) + MARK_BYTES * page_count(nbytes) + _SEAL_BYTES) // 4096) * 4096


def mirror_name(file: RemoteFile) -> str:
    return f"{file.content_id}-{mirror_bytes(file.nbytes)}.mirror"


class Mirror:
    """Holds no descriptor, since a process may have thousands of these."""

    def __init__(self, path: Path, descriptor: int, file: RemoteFile, locks: NodeLocks) -> None:
        self._path, self._file, self._locks = path, file, locks
        self._inode = os.fstat(descriptor).st_ino
        self._marks_at = marks_start(file.nbytes)
        self.memory = map_descriptor(descriptor, mirror_bytes(file.nbytes), writable=True)
        self._seal_at = len(self.memory) - _SEAL_BYTES
        self._marks = self.memory[self._marks_at :].view("<u4")[: page_count(file.nbytes)]
        # True once the file has been deleted. The map still works, but others cannot find it.
        self.is_lost = False
        with locks.holding(file.write_lock):
            self._check_unless_sealed(descriptor)
            self._seal(descriptor)

    def is_complete(self) -> bool:
        return bool(self._marks.all())

    def take_cached(self, pages: list[int]) -> list[int]:
        return [page for page in pages if not self._marks[page]]

    def put(self, first: int, data: bytes, page_checksums: Array) -> None:
        """Store checked pages, from page `first` on."""
        marks = (page_checksums | 1).astype("<u4")  # 0 stands for a missing page.
        with self._locks.holding(self._file.write_lock):
            descriptor = self._reopen()
            if descriptor is None:
                self.is_lost = True
                _write_through_map(self.memory[first * PAGE_BYTES :], data)
                self._marks[first : first + len(marks)] = marks
                return
            try:
                self._check_unless_sealed(descriptor)
                write_at(descriptor, data, first * PAGE_BYTES)
                write_at(descriptor, marks.data, self._marks_at + MARK_BYTES * first)
                self._seal(descriptor)
            finally:
                os.close(descriptor)

    def _reopen(self) -> int | None:
        try:
            descriptor = os.open(self._path, os.O_RDWR)
        except FileNotFoundError:
            return None
        if os.fstat(descriptor).st_ino == self._inode:
            return descriptor
        os.close(descriptor)
        return None

    def _check_unless_sealed(self, descriptor: int) -> None:
        seal = os.pread(descriptor, _SEAL_BYTES, self._seal_at)
        if seal == _seal_for(os.fstat(descriptor).st_mtime_ns):
            return
        marks = np.frombuffer(
            os.pread(descriptor, self._marks.nbytes, self._marks_at), "<u4"
        ).copy()
        data = self.memory.data[: self._file.nbytes]
        for page in np.flatnonzero(marks).tolist():
            if page_checksum(data[page * PAGE_BYTES : (page + 1) * PAGE_BYTES]) | 1 != marks[page]:
                marks[page] = 0
        write_at(descriptor, marks.data, self._marks_at)  # This also gives a new file's marks room.

    def _seal(self, descriptor: int) -> None:
        # A little in the past, so that any later write gives the file another time.
        moment = (int(time.time()) - 2) * 10**9
        write_at(descriptor, _seal_for(moment), self._seal_at)
        os.utime(descriptor, ns=(moment, moment))


def _write_through_map(memory: Array, data: bytes) -> None:
    """On a full disk a plain store is a SIGBUS. If the kernel does the copying, it is an error."""
    reading, writing = os.pipe()
    try:
        for start in range(0, len(data), _PIPE_BYTES):
            count = os.write(writing, data[start : start + _PIPE_BYTES])
            if os.readv(reading, [memory.data[start : start + count]]) != count:
                raise OSError(errno.EFAULT, "")
    except OSError as error:
        number = errno.ENOSPC if error.errno == errno.EFAULT else error.errno or 0
        raise OSError(number, os.strerror(number)) from None
    finally:
        os.close(reading)
        os.close(writing)


def _seal_for(modified_ns: int) -> bytes:
    return xxhash.xxh3_64_digest(f"{_boot()} {modified_ns}".encode())


@functools.cache
def _boot() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return str(psutil.boot_time())
