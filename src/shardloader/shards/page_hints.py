"""Ask the disk for exactly the bytes about to be copied, while the page cache is cold.

Left alone, each page fault waits for the disk and reads around itself, which in a shuffled order
is slow and mostly waste. Advice is itself waste once the cache is warm, so it stops when reading
has caused no I/O for a while, and resumes when it does.
"""

import sys
from collections.abc import Callable

import numpy as np

from shardloader.mapping import address_of, advise
from shardloader.schema import Array

_HINT_BYTES = 128 << 10  # The kernel cuts each request down to the device's readahead size.
_PAGE = 4096
_QUIET_READS = 3

if sys.platform == "win32":

    def _disk_activity() -> int:
        return 0

else:
    import resource

    def _disk_activity() -> int:
        usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
        return usage.ru_inblock + usage.ru_majflt


class ColdWatch:
    """Asking ahead is waste once a cache has everything. It pays again after the next miss.

    `count_misses` gives a number that grows with each miss. The cache counts as warm once that has
    stood still for `patience` calls.
    """

    def __init__(self, count_misses: Callable[[], int], patience: int) -> None:
        self._count_misses, self._patience = count_misses, patience
        self._misses, self._quiet_calls = -1, 0

    def is_cold(self) -> bool:
        """Call once before each read."""
        misses = self._count_misses()
        self._quiet_calls = self._quiet_calls + 1 if misses == self._misses else 0
        self._misses = misses
        return self._quiet_calls < self._patience


def watch_page_cache() -> ColdWatch:
    return ColdWatch(_disk_activity, _QUIET_READS)


def request_ranges(addresses: Array, sizes: Array) -> None:
    for address, nbytes in zip(addresses.tolist(), sizes.tolist(), strict=True):
        for done in range(0, nbytes, _HINT_BYTES):
            advise(address + done, min(_HINT_BYTES, nbytes - done), "MADV_WILLNEED")


def runs_under(view: Array) -> tuple[Array, int]:
    """Runs of bytes that cover a box cut from a C-ordered array: their addresses, and their size.

    Gaps of less than a memory page are included.
    """
    starts, run = np.array([address_of(view)], np.int64), view.itemsize
    if not view.size:
        return starts, 0
    for size, stride in zip(view.shape[::-1], view.strides[::-1], strict=True):
        if len(starts) == 1 and stride - run < _PAGE:
            run += (size - 1) * stride
        else:
            starts = np.add.outer(np.arange(size) * stride, starts).reshape(-1)
    return starts, run
