"""The node cache: one private folder that all of a user's processes on a node share.

    CACHE/shardloader-UID/
        locks                    see locks.py
        NAME-BYTES.mirror        a copy of one shard, filled in as it is read (mirror.py)
        recent-BYTES.spool       recent pages of shards that found no room (spool.py)

There is no index to repair after a kill. A file counts with its full size from the moment it is
made, and its name says that size, so a listing tells how full the cache is.

Eviction only ever unlinks a file. Whoever has it mapped keeps all of its bytes.
"""

from __future__ import annotations

import errno
import os
import re
import shutil
import stat
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shardloader.errors import StorageError
from shardloader.sizes import format_size
from shardloader.storage.locks import NodeLocks
from shardloader.storage.stores import CacheOptions

_ENTRY = re.compile(r"\w+-(\d+)\.(?:mirror|spool)")
_ADMISSION_LOCK = 0
_RESERVE_BYTES = 64 << 10  # For the folder itself, and the file system's records of sparse files.


class NodeCache:
    """Decides which files the cache holds. One that is open or mapped anywhere is not evicted."""

    def __init__(self, options: CacheOptions) -> None:
        if sys.platform == "win32":
            raise StorageError(
                "URLs and cache= need Linux or macOS. On Windows, copy the shard folder to a disk, "
                "or use WSL."
            )
        parent = options.folder or Path(tempfile.gettempdir())
        self.folder = parent / f"shardloader-{os.getuid()}"
        self.nbytes = options.nbytes or 0
        with self.explaining_errors():
            make_private_folder(self.folder)
            self.nbytes = self.nbytes or self._half_of_the_room()
        self.capacity = self.nbytes - _RESERVE_BYTES

    def locks(self) -> NodeLocks:
        make_private_folder(self.folder)  # Again, since scratch folders get purged.
        return NodeLocks.at(self.folder / "locks")

    def open(self, name: str, keep: Collection[str] = ()) -> int | None:
        """A descriptor of the file, which is all zeros if it is new. None if there is no room.

        Files in `keep` are not evicted for it.
        """
        with self.locks().holding(_ADMISSION_LOCK):
            return self._open(name) if self._make_room(name, keep) else None

    def open_spool(self, wanted: int, least: int) -> int | None:
        """A descriptor of the one spool. A new one gets `wanted` bytes if there is room."""
        with self.locks().holding(_ADMISSION_LOCK):
            entries = self._entries()
            for name in entries:
                is_useful = name.endswith(".spool") and (
                    entries[name] >= wanted or self._used(name)
                )
                if is_useful and self._make_room(name, ()):
                    return self._open(name)
                if name.endswith(".spool") and not self._used(name):
                    (self.folder / name).unlink()
            in_use = sum(nbytes for name, nbytes in entries.items() if self._used(name))
            nbytes = min(wanted, self.capacity - in_use) // 4096 * 4096
            name = f"recent-{nbytes}.spool"
            return self._open(name) if nbytes >= least and self._make_room(name, ()) else None

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise StorageError(
                    f"The disk of the cache {self.folder} is full ({error.strerror}), though "
                    f"cache_size allows {format_size(self.nbytes)}. Lower cache_size, free some "
                    "space, or give cache= a folder on another disk."
                ) from None
            raise StorageError(
                f"The cache {self.folder} cannot be used ({error.strerror}). Give cache= a folder "
                "on a local disk that you may write to."
            ) from None

    def _half_of_the_room(self) -> int:
        """What the cache has filled counts as room, or the default would shrink with each job."""
        filled = 0
        for name in self._entries():
            with suppress(FileNotFoundError):
                filled += (self.folder / name).stat().st_blocks * 512
        return (shutil.disk_usage(self.folder).free + filled) // 2

    def _entries(self) -> dict[str, int]:
        matches = map(_ENTRY.fullmatch, os.listdir(self.folder))
        return {match[0]: int(match[1]) for match in matches if match}

    def _make_room(self, name: str, keep: Collection[str]) -> bool:
        """Evict the unused files that were opened longest ago, but none unless that is enough."""
        entries = self._entries()
        exists = entries.pop(name, None) is not None
        excess = sum(entries.values()) + _size_in(name) - self.capacity
        if excess <= 0:
            return True
        victims = []
        for other in sorted(entries.keys() - set(keep), key=self._last_opened):
            if excess > 0 and not self._used(other):
                victims.append(other)
                excess -= entries[other]
        if exists and excess > 0:
            if self._used(name):  # A job with a larger cache_size has it, so it costs nothing.
                return True
            victims.append(name)
        if exists or excess <= 0:
            for victim in victims:
                (self.folder / victim).unlink(missing_ok=True)
        return excess <= 0

    def _open(self, name: str) -> int:
        import fcntl

        path, nbytes = self.folder / name, _size_in(name)
        with suppress(FileNotFoundError):
            if path.stat().st_size != nbytes:  # Its maker was killed, or somebody cut it short.
                path.unlink()
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            # On Linux a map keeps this lock after the descriptor is closed.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            if not os.fstat(descriptor).st_size:
                os.ftruncate(descriptor, nbytes)
        except BaseException:
            os.close(descriptor)
            raise
        return descriptor

    def _used(self, name: str) -> bool:
        import fcntl

        try:
            with open(self.folder / name, "r+b", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)  # Closing is not enough if another thread forked.
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _last_opened(self, name: str) -> float:
        try:
            return (self.folder / name).stat().st_mtime
        except FileNotFoundError:
            return 0


def make_private_folder(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    is_ours = sys.platform == "win32" or status.st_uid == os.getuid()
    if not (is_ours and stat.S_ISDIR(status.st_mode)):
        raise StorageError(
            f"{folder} is a link, or belongs to another user, so it cannot be kept private. "
            f"Remove it, or choose another folder than {folder.parent}."
        )
    if status.st_mode & 0o077:
        folder.chmod(0o700)


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Unlike a store into a map, this reports a full disk as an error."""
    view = memoryview(data).cast("B")
    while view:
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count


def _size_in(name: str) -> int:
    match = _ENTRY.fullmatch(name)
    assert match is not None
    return int(match[1])
