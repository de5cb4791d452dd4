"""How much a worker's private memory has grown, at a small cost for each batch.

It grows by what the worker allocates, which is quick to read. A forked worker also copies each
inherited page that it writes to, if only to count a reference. That takes milliseconds to read,
so it is read now and then, and whenever the page faults say that the limit may have been passed.
"""

import math
import mmap
import re
import sys
import time
from pathlib import Path

import psutil

_LOOK_SECONDS = 0.005  # Quicker batches than this would notice even the quick reading.
_SURVEY_SECONDS = 1.0
_SURVEY_SHARE = 0.005  # Of the worker's time.
_FINEST_STEP = 1 / 16  # Of the limit.


class Growth:
    """Made in the worker, once that is ready for its first batch."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._process = limit, psutil.Process()
        self._bytes = self._copied = 0
        self._allocated_at_start = _allocated(self._process)
        self._inherited_at_start: int | None = None
        self._next_look, self._next_survey = 0.0, time.monotonic() + _SURVEY_SECONDS
        self._faults_at_survey = 0
        if limit:
            self._survey(self._allocated_at_start)

    def measure(self) -> int:
        now = time.monotonic()
        if now < self._next_look and not self._limit:
            return self._bytes
        self._next_look = now + _LOOK_SECONDS
        allocated = _allocated(self._process)
        new = allocated - self._allocated_at_start
        may_have_copied = (_faults() - self._faults_at_survey) * mmap.PAGESIZE
        if now > self._next_survey or may_have_copied > self._room(new + self._copied):
            self._survey(allocated)
        self._bytes = max(new + self._copied, 0)
        return self._bytes

    def _room(self, grown: int) -> float:
        return max(self._limit - grown, self._limit * _FINEST_STEP) if self._limit else math.inf

    def _survey(self, allocated: int) -> None:
        began = time.monotonic()
        inherited = _still_inherited(allocated)
        if self._inherited_at_start is None:
            self._inherited_at_start = inherited
        self._copied = self._inherited_at_start - inherited
        self._faults_at_survey = _faults()
        pause = (time.monotonic() - began) / _SURVEY_SHARE
        self._next_survey = began + max(pause, _SURVEY_SECONDS)


if sys.platform == "linux":
    import resource

    # Of each private mapping. The ring and the shards are shared ones.
    _WRITTEN_KB = re.compile(rb"^\S+ ...p .*\n(?:.*\n)+?Private_Dirty: +(\d+)", re.MULTILINE)

    def _allocated(process: psutil.Process) -> int:
        """The resident bytes that no file backs. Inherited ones count, copied or not."""
        memory = process.memory_info()
        return int(memory.rss - memory.shared)

    def _still_inherited(allocated: int) -> int:
        written = _WRITTEN_KB.findall(Path("/proc/self/smaps").read_bytes())
        return allocated - 1024 * sum(map(int, written))

    def _faults() -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt

else:

    def _allocated(process: psutil.Process) -> int:
        if sys.platform == "win32":
            return int(process.memory_info().private)
        return int(process.memory_full_info().uss)

    def _still_inherited(allocated: int) -> int:
        """What `_allocated` gives here includes any copies."""
        return 0

    def _faults() -> int:
        return 0
