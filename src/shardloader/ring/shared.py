"""Memory that worker processes can map, with no name in any file system.

It is handed to workers while still empty, and grows in pieces that are mapped one by one.
"""

import ctypes
import mmap
import os
import platform
import secrets
import sys
from multiprocessing import reduction
from typing import Any

import numpy as np
import psutil

from shardloader.mapping import map_descriptor
from shardloader.ring.pages import can_reserve_late
from shardloader.schema import Array

if sys.platform == "win32":

    class SharedMemory:
        """Mappings under secret names, each of which Windows frees with its last user."""

        def __init__(self) -> None:
            self._name = f"shardloader-{secrets.token_hex(16)}"

        def allocate(self, nbytes: int, offset: int = 0) -> Array:
            return self.map(nbytes, offset)

        def map(self, nbytes: int, offset: int = 0) -> Array:
            name = f"{self._name}-{offset}-{nbytes}"
            return np.frombuffer(mmap.mmap(-1, nbytes, tagname=name), np.uint8)

        def unreserved(self, allocated: int) -> int:
            return 0

        def close(self) -> None:
            """There is no handle besides the mappings."""

else:

    class SharedMemory:
        def __init__(self) -> None:
            self._fd = _anonymous_file()

        def __getstate__(self) -> Any:
            return reduction.DupFd(self._fd)

        def __setstate__(self, duplicate: Any) -> None:
            self._fd = duplicate.detach()
            os.set_inheritable(self._fd, False)

        def allocate(self, nbytes: int, offset: int = 0) -> Array:
            """Write to it through `Pages`. A page that is refused later would be a bus error."""
            if can_reserve_late():
                os.ftruncate(self._fd, max(os.fstat(self._fd).st_size, offset + nbytes))
            elif sys.platform == "linux":
                os.posix_fallocate(self._fd, offset, nbytes)
            elif not os.fstat(self._fd).st_size:
                # macOS sets the size only once, but spends no memory on pages that are not used.
                os.ftruncate(self._fd, 2 * psutil.virtual_memory().total)
            return self.map(nbytes, offset)

        def map(self, nbytes: int, offset: int = 0) -> Array:
            return map_descriptor(self._fd, nbytes, writable=True, offset=offset)

        def unreserved(self, allocated: int) -> int:
            """How many of the `allocated` bytes take no memory yet."""
            if not can_reserve_late():
                return 0
            return max(allocated - 512 * os.fstat(self._fd).st_blocks, 0)

        def close(self) -> None:
            fd, self._fd = self._fd, -1  # Its number may soon be that of another file.
            os.close(fd)

    def _anonymous_file() -> int:
        if sys.platform == "linux":
            fd = _memfd("shardloader")
            os.fchmod(fd, 0o600)
            return fd
        # multiprocessing.shared_memory cannot start empty, and would involve a tracker process.
        import _posixshmem

        name = f"/sl-{secrets.token_hex(8)}"
        fd = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
        _posixshmem.shm_unlink(name)
        return int(fd)

    _CLOEXEC = 1
    _MEMFD_SYSCALL = {"x86_64": 319, "aarch64": 279, "riscv64": 279, "ppc64le": 360, "s390x": 350}

    def _memfd(name: str) -> int:
        """Many conda and uv Pythons were built without os.memfd_create, and old libcs lack it."""
        if hasattr(os, "memfd_create"):
            return os.memfd_create(name, _CLOEXEC)
        libc = ctypes.CDLL(None, use_errno=True)
        if hasattr(libc, "memfd_create"):
            fd = libc.memfd_create(name.encode(), _CLOEXEC)
        else:
            fd = libc.syscall(_MEMFD_SYSCALL[platform.machine()], name.encode(), _CLOEXEC)
        if fd < 0:
            raise OSError(ctypes.get_errno(), f"memfd_create: {os.strerror(ctypes.get_errno())}")
        return int(fd)
