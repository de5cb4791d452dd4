"""The cache's folder, which all of a user's processes on a node share.

CACHE/shardloader-UID[-HOST]/
    NAME-BYTES.mirror        a copy of one shard, filled in as it is read (mirror.py)
    recent-BYTES.spool       recent pages of shards that found no room (spool.py)
    NUMBER.lease, taken      which files are in use, and how full the cache is (room.py)
    locks                    see locks.py
"""

import errno
import os
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import tenacity

from shardloader.errors import StorageError
from shardloader.sizes import format_size
from shardloader.storage.cache.locks import NodeLocks
from shardloader.storage.stores import CacheOptions, make_private_folder

_LOCAL_FILE_SYSTEMS = {"apfs", "btrfs", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"}


# Scratch folders get purged, and that may happen between any two steps.
despite_purges = tenacity.retry(
    retry=tenacity.retry_if_exception_type((FileNotFoundError, FileExistsError)),
    stop=tenacity.stop_after_attempt(20),
    wait=tenacity.wait_fixed(0.05),
    reraise=True,
)


class CacheFolder:
    def __init__(self, options: CacheOptions) -> None:
        if sys.platform == "win32":
            raise StorageError(
                "URLs and cache= need Linux or macOS. On Windows, copy the shard folder to a disk, "
                "or use WSL."
            )
        # Nodes must not share a cache, since a network file system keeps no maps in step. But
        # containers on one node, whose host names differ, may share a disk that they were given.
        is_own_disk = options.folder and _file_system(options.folder) in _LOCAL_FILE_SYSTEMS
        host = "" if is_own_disk else f"-{socket.gethostname()}"
        parent = options.folder or Path(tempfile.gettempdir())
        self.path = parent / f"shardloader-{os.getuid()}{host}"
        self.nbytes = options.nbytes or 0
        with self.explaining_errors():
            self.locks()
            self.nbytes = self.nbytes or self._half_of_the_room()

    @despite_purges
    def locks(self) -> NodeLocks:
        make_private_folder(self.path)
        return NodeLocks.at(self.path / "locks")

    def write(self, name: str, text: str) -> None:
        """In place, so that a file that keeps its size needs no new space."""
        descriptor = os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            write_at(descriptor, text.encode(), 0)
        finally:
            os.close(descriptor)

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise StorageError(
                    f"The disk of the cache {self.path} is full ({error.strerror}), though "
                    f"cache_size allows {format_size(self.nbytes)}. Lower cache_size, free some "
                    "space, or give cache= a folder on another disk."
                ) from None
            raise StorageError(
                f"The cache {self.path} cannot be used ({error.strerror}). Give cache= a folder "
                "on a local disk that you may write to."
            ) from None

    @despite_purges
    def _half_of_the_room(self) -> int:
        """What the cache has filled counts as room, or the default would shrink with each job."""
        make_private_folder(self.path)
        filled = 0
        for path in self.path.iterdir():
            with suppress(FileNotFoundError):
                filled += path.stat().st_blocks * 512
        return (shutil.disk_usage(self.path).free + filled) // 2


def write_at(descriptor: int, data: bytes | memoryview, offset: int) -> None:
    """Unlike a store into a map, this reports a full disk as an error."""
    view = memoryview(data).cast("B")
    while view:
        count = os.pwrite(descriptor, view, offset)
        view, offset = view[count:], offset + count


def _file_system(folder: Path) -> str:
    """The type of the one that holds `folder`. A later mount hides an earlier one."""
    types = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    return next((types[place] for place in (real, *real.parents) if place in types), "")
