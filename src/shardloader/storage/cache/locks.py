"""Locks that all threads and processes on a node respect, and that end with their holder."""

from __future__ import annotations

import errno
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from shardloader.errors import StorageError
from shardloader.per_process import PerProcess

POLL_SECONDS = 0.002
_PATIENCE_SECONDS = 120
_OPEN: PerProcess[dict[tuple[int, int], NodeLocks]] = PerProcess()


class NodeLocks:
    """Lock number n is a POSIX lock on byte n of one empty file.

    Such a lock belongs to a process and not to its forks, so a set tells threads apart. Closing
    any descriptor of the file would end them all, so a process opens it once and keeps it.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDWR)
        self._held: set[int] = set()
        self._sharers: dict[int, weakref.WeakSet[object]] = {}
        self._mutex = threading.RLock()

    @classmethod
    def at(cls, path: Path) -> NodeLocks:
        if not path.exists():
            path.touch(0o600)
        status, opened = path.stat(), _OPEN.get(dict)
        if (file := (status.st_dev, status.st_ino)) not in opened:
            opened.setdefault(file, cls(path))
        return opened[file]

    @contextmanager
    def taking_free(self, numbers: Iterable[int]) -> Iterator[list[int]]:
        """Hold those of the locks that nobody has, without waiting for the others."""
        import fcntl

        taken: list[int] = []
        try:
            with self._mutex:
                taken.extend(number for number in numbers if self._take(number))
            yield taken
        finally:
            with self._mutex:
                for number in taken:
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, number)
                    self._held.remove(number)

    @contextmanager
    def holding(self, number: int) -> Iterator[None]:
        """For work on the local disk only, so that nobody waits long."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            with self.taking_free([number]) as taken:
                if taken:
                    yield
                    return
            time.sleep(POLL_SECONDS)
        raise StorageError(
            f"Another process has kept {self._path} locked for {_PATIENCE_SECONDS} s. If one of "
            "your jobs on this node is suspended, resume or end it."
        )

    def share(self, number: int, owner: object) -> None:
        """Hold a lock beside any others who share it, until `owner` is gone. Nobody may have it."""
        import fcntl

        with self._mutex:
            sharers = self._sharers.setdefault(number, weakref.WeakSet())
            if owner not in sharers:
                sharers.add(owner)
                weakref.finalize(owner, self._stop_sharing, number, os.getpid()).atexit = False
                fcntl.lockf(self._descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, number)

    def _stop_sharing(self, number: int, pid: int) -> None:
        import fcntl

        if pid == os.getpid():  # A fork has none of these locks, but may have the same as its own.
            with self._mutex:
                if not list(self._sharers[number]):
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, number)

    def _take(self, number: int) -> bool:
        import fcntl

        if number in self._held or self._sharers.get(number):
            return False
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        self._held.add(number)
        return True
