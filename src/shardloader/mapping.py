"""Memory maps that hold no descriptor and unmap themselves when their last view dies."""

import ctypes
import errno
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np

from shardloader.schema import Array


class _Memory:
    """Shows a range of addresses to NumPy, and keeps `owner` alive for as long as it looks."""

    def __init__(self, address: int, nbytes: int, writable: bool, owner: object = None) -> None:
        self.owner = owner
        self.__array_interface__: dict[str, Any] = {
            "version": 3,
            "data": (address, not writable),
            "shape": (nbytes,),
            "typestr": "|u1",
        }


def view_addresses(address: int, nbytes: int, owner: object) -> Array:
    """Read-only bytes at `address`, which `owner` keeps mapped."""
    return np.asarray(_Memory(address, nbytes, False, owner))


def address_of(array: Array) -> int:
    return array.ctypes.data


if sys.platform == "win32":

    def map_descriptor(fd: int, nbytes: int, *, writable: bool = False, offset: int = 0) -> Array:
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        return np.frombuffer(mmap.mmap(fd, nbytes, access=access, offset=offset), np.uint8)

    def map_untouched(nbytes: int) -> Array:
        return np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)

    def advise(address: int, nbytes: int, advice: str) -> None:
        """Windows has no madvise."""

    def populate(address: int, nbytes: int) -> int:
        return errno.ENOSYS

else:
    # Python's own mmap keeps a duplicate of the descriptor, so 10,000 shards would need 10,000.
    _libc = ctypes.CDLL(None, use_errno=True)
    _RANGE = (ctypes.c_void_p, ctypes.c_size_t)
    _libc.mmap.restype = ctypes.c_ssize_t
    _libc.mmap.argtypes = (*_RANGE, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    _libc.munmap.argtypes = _RANGE
    _libc.madvise.argtypes = (*_RANGE, ctypes.c_int)
    # Python names it from 3.13 on. Its number differs between systems and processors.
    _IS_USUAL_LINUX = sys.platform == "linux" and os.uname().machine in ("x86_64", "aarch64")
    _MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if _IS_USUAL_LINUX else 0)
    _MADV_POPULATE_READ = 22  # Shared memory comes out writable too, and sooner than by _WRITE.

    def map_descriptor(fd: int, nbytes: int, *, writable: bool = False, offset: int = 0) -> Array:
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        return _map(nbytes, protection, mmap.MAP_SHARED, fd, offset)

    def map_untouched(nbytes: int) -> Array:
        """Private zeros, which take memory only where they are written."""
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
        memory = _map(nbytes, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1)
        advise(address_of(memory), nbytes, "MADV_NOHUGEPAGE")
        return memory

    def _map(nbytes: int, protection: int, flags: int, fd: int, offset: int = 0) -> Array:
        address = _libc.mmap(None, nbytes, protection, flags, fd, offset)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        memory = _Memory(address, nbytes, bool(protection & mmap.PROT_WRITE))
        # Not at exit: tensors over this memory may still be read by later exit handlers.
        weakref.finalize(memory, _libc.munmap, address, nbytes).atexit = False
        return np.asarray(memory)

    def advise(address: int, nbytes: int, advice: str) -> None:
        """Pass on a hint such as "MADV_WILLNEED", where this system knows it."""
        if hasattr(mmap, advice):
            slack = address % mmap.PAGESIZE
            _libc.madvise(address - slack, nbytes + slack, getattr(mmap, advice))

    def populate(address: int, nbytes: int) -> int:
        """Fault pages in, on Linux. Returns 0, or the number of the error."""
        return ctypes.get_errno() if _libc.madvise(address, nbytes, _MADV_POPULATE_READ) else 0
