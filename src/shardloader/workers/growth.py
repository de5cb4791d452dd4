"""How much a worker's private memory has grown, at a small cost for each batch.

It grows by what the worker allocates, which is quick to read. A forked worker also copies each
inherited page that it writes to, if only to count a reference. That takes milliseconds to read,
so it is read now and then, and whenever the page faults say that the limit may have been passed.
"""

import mmap
import os
import re
import sys
import time
from io import FileIO

import psutil

_SURVEY_SECONDS = 1.0
_SURVEY_SHARE = 0.005  # Of the worker's time.
_FINEST_STEP = 1 / 16  # Of the limit.


class Growth:
    """Made before any code of the user's runs, which may leave no descriptor to spare."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._memory = limit, _Memory()
        self._last = self._copied = self._faults_at_survey = 0
        self._next_look = 0.0
        self._inherited_at_start: int | None = None

    def start(self) -> None:
        """Count from now."""
        self._allocated_at_start = self._memory.allocated()
        self._next_survey = time.monotonic() + _SURVEY_SECONDS
        if self._limit:
            self._survey(self._allocated_at_start)

    def measure(self) -> int:
        began = time.monotonic()
        if began < self._next_look and not self._limit:
            return self._last
        allocated = self._memory.allocated()
        self._next_look = began + (time.monotonic() - began) / _SURVEY_SHARE
        new = allocated - self._allocated_at_start
        if time.monotonic() > self._next_survey or self._may_have_passed_limit(new + self._copied):
            self._survey(allocated)
        self._last = max(new + self._copied, 0)
        return self._last

    def _may_have_passed_limit(self, known_growth: int) -> bool:
        if not self._limit:
            return False
        most_copied = (self._memory.faults() - self._faults_at_survey) * mmap.PAGESIZE
        return most_copied > max(self._limit - known_growth, self._limit * _FINEST_STEP)

    def _survey(self, allocated: int) -> None:
        began = time.monotonic()
        inherited = self._memory.still_inherited(allocated)
        if self._inherited_at_start is None:
            self._inherited_at_start = inherited
        self._copied = self._inherited_at_start - inherited
        self._faults_at_survey = self._memory.faults()
        pause = (time.monotonic() - began) / _SURVEY_SHARE
        self._next_survey = began + max(pause, _SURVEY_SECONDS)


if sys.platform == "linux":
    import resource

    _SMAPS = "/proc/self/smaps"
    # Of each private mapping. The ring and the shards are shared ones.
    _WRITTEN_KB = re.compile(rb"^\S+ ...p .*\n(?:.*\n)+?Private_Dirty: +(\d+)", re.MULTILINE)

    class _Memory:
        def __init__(self) -> None:
            self._totals = FileIO("/proc/self/statm")
            self._mappings = FileIO(_SMAPS) if os.access(_SMAPS, os.R_OK) else None

        def allocated(self) -> int:
            """The resident bytes that no file backs. Inherited ones count, copied or not."""
            _, resident, backed, *_ = os.pread(self._totals.fileno(), 256, 0).split()
            return (int(resident) - int(backed)) * mmap.PAGESIZE

        def still_inherited(self, allocated: int) -> int:
            if self._mappings is None:  # Some kernels are built without it.
                return 0
            self._mappings.seek(0)
            return allocated - 1024 * sum(map(int, _WRITTEN_KB.findall(self._mappings.readall())))

        def faults(self) -> int:
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

else:

    class _Memory:
        """Here the one reading includes any copies."""

        def __init__(self) -> None:
            self._process = psutil.Process()

        def allocated(self) -> int:
            if sys.platform == "win32":
                # On Windows, `vms` is the private bytes. Wine leaves the field `private` unset.
                return int(self._process.memory_info().vms)
            return int(self._process.memory_full_info().uss)

        def still_inherited(self, allocated: int) -> int:
            return 0

        def faults(self) -> int:
            return 0
