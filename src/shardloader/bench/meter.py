"""Measure any iterable of batches: speed, CPU time and memory, its worker processes included."""

from __future__ import annotations

import os
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

Consumer = Callable[[Any], int]  # Uses a batch, and returns its number of samples.
_SHM = "/dev/shm"


@dataclass(frozen=True)
class Speed:
    samples: int
    seconds: float
    cpu_seconds: float

    @property
    def rate(self) -> float:
        return self.samples / self.seconds


@dataclass(frozen=True)
class Memory:
    pss: int = 0  # Counts mapped page cache too, which the kernel can take back at any time.
    unreclaimable: int = 0  # The anonymous and shared part of `pss`, plus page tables.
    dev_shm: int = 0


def endless(loader: Iterable[Any]) -> Iterator[Any]:
    while True:
        empty = True
        for batch in loader:
            empty = False
            yield batch
        if empty:
            raise ValueError("The loader gives no batches.")


def last_line(error: Exception) -> str:
    """A worker's error comes with its traceback, which ends in the reason."""
    return (str(error).strip() or repr(error)).splitlines()[-1]


def measure_speed(
    batches: Iterator[Any],
    consume: Consumer,
    seconds: float,
    settle: Callable[[], None] | None = None,
) -> Speed:
    """`settle` waits for work that `consume` has only started, as on a GPU."""
    cpu, began = cpu_seconds_used(), time.perf_counter()  # Slow to read, so workers get ahead.
    for _ in range(8):  # What was prefetched while the clock stood still does not count.
        consume(next(batches))
    samples, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        samples += consume(next(batches))
    if settle:
        settle()
    end = time.perf_counter()
    timed_share = (end - start) / (end - began)
    return Speed(samples, end - start, (cpu_seconds_used() - cpu) * timed_share)


def measure_memory(
    batches: Iterator[Any], consume: Consumer, seconds: float, idle_shm: int
) -> Memory:
    """Peaks, taken apart from the timing because looking is itself slow."""
    seen, done = [memory_now(idle_shm)], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            seen.append(memory_now(idle_shm))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        measure_speed(batches, consume, seconds)
    finally:
        done.set()
        watcher.join()
    return Memory(
        pss=max(one.pss for one in seen),
        unreclaimable=max(one.unreclaimable for one in seen),
        dev_shm=max(one.dev_shm for one in seen),
    )


def memory_now(idle_shm: int = 0, root: psutil.Process | None = None) -> Memory:
    """Of `root`, which is this process by default, and all of its descendants."""
    pss = unreclaimable = 0
    for process in _family(root):
        with suppress(psutil.Error, FileNotFoundError, ProcessLookupError):
            if sys.platform == "linux" and os.path.exists("/proc/self/smaps_rollup"):
                sizes = _kilobytes(process.pid, "smaps_rollup") | _kilobytes(process.pid, "status")
                pss += sizes.get("Pss", 0)
                unreclaimable += sum(sizes.get(k, 0) for k in ("Pss_Anon", "Pss_Shmem", "VmPTE"))
            else:
                private = _nearest_to_pss(process)
                pss, unreclaimable = pss + private, unreclaimable + private
    return Memory(pss, unreclaimable, max(shm_in_use() - idle_shm, 0))


def shm_in_use() -> int:
    return shutil.disk_usage(_SHM).used if os.path.isdir(_SHM) else 0


def _nearest_to_pss(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().uss)
    except (OSError, psutil.AccessDenied):  # macOS tells only root, and Wine nobody.
        return int(process.memory_info().rss)


def _kilobytes(pid: int, file: str) -> dict[str, int]:
    rows = (line.split() for line in Path(f"/proc/{pid}/{file}").read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) * 1024 for row in rows if row[-1] == "kB"}


def cpu_seconds_used() -> float:
    """By this process and all of its descendants."""
    total = 0.0
    for process in _family():
        with suppress(psutil.Error):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _family(root: psutil.Process | None = None) -> list[psutil.Process]:
    root = root or psutil.Process()
    return [root, *root.children(recursive=True)]
