"""Get memory for a slot's pages just before they are first written, and only for those."""

import ctypes
import errno
import mmap
import sys
from functools import cache

import numpy as np

from shardloader.machine import describe_limits
from shardloader.mapping import address_of, populate
from shardloader.schema import Array
from shardloader.sizes import format_size


@cache
def can_reserve_late() -> bool:
    """Whether the kernel can refuse a page with an error, and not a bus error: Linux from 5.14."""
    if sys.platform != "linux":
        return False
    with mmap.mmap(-1, mmap.PAGESIZE) as trial:
        return populate(ctypes.addressof(ctypes.c_char.from_buffer(trial)), mmap.PAGESIZE) == 0


class Pages:
    """One process's mapping of a slot.

    Reserving also maps the pages in one call, which takes a sixth of the time of their faults.
    """

    def __init__(self, memory: Array) -> None:
        self.memory = memory
        self._reserved = 0 if can_reserve_late() else len(memory)

    def reserve(self, end: int) -> None:
        """Make the first `end` bytes safe to write."""
        if end <= self._reserved:
            return
        start = self._reserved - self._reserved % mmap.PAGESIZE
        if populate(address_of(self.memory) + start, end - start) in (errno.ENOMEM, errno.EFAULT):
            raise MemoryError(
                f"The system has no memory for a batch of {format_size(end)}. {describe_limits()} "
                "Lower batch_size or num_workers, or give the job more memory."
            )
        self._reserved = end


NO_PAGES = Pages(np.empty(0, np.uint8))
