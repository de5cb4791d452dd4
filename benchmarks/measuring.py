"""What trials measure, and the state of the page cache that they start from."""

import multiprocessing
import os
import time

import numpy as np
import psutil

from shardloader.bench import meter
from shardloader.machine import usable_cores

WORKERS = 2  # Of every loader, unless a benchmark tunes them.


def touch(batch):
    """Use a batch as a GPU job does, whose copy engine does the reading. Returns its length."""
    image = np.asarray(batch["image"])
    image.item(0)
    return len(image)


def rate(batches, seconds, least=1, consume=touch, settle=lambda: None):
    """Samples a second from an endless iterator, over `seconds` and `least` samples or more.

    A third as long is spent on warming up, which also uses up what was prefetched. Batches are
    taken in whole rounds of the workers, since a slow loader's arrive together. `settle` waits for
    work that `consume` has only started.
    """

    def timed(seconds, least):
        samples, start = 0, time.perf_counter()
        while samples < least or time.perf_counter() - start < seconds:
            samples += sum(consume(next(batches)) for _ in range(WORKERS))
        settle()
        return samples / (time.perf_counter() - start)

    consume(next(batches))  # This starts the workers.
    timed(seconds / 3, 1)
    return timed(seconds, least)


def on_every_core(function):
    """The sum of `function(core)`, run in a process for each core at once."""
    with multiprocessing.Pool(usable_cores()) as pool:
        return sum(pool.map(function, range(usable_cores()), chunksize=1))


def unreclaimable_mb():
    """Of a trial and its workers, with the server that it was forked from and shares pages with."""
    return meter.memory_now(root=psutil.Process().parent()).unreclaimable / 1e6


def files_under(path):
    return [path] if path.is_file() else sorted(f for f in path.rglob("*") if f.is_file())


def read_through(path):
    """Read every file, which brings it into the page cache. Returns the number of bytes."""
    buffer, nbytes = bytearray(8 << 20), 0
    for name in files_under(path):
        with name.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            while count := file.readinto(buffer):
                nbytes += count
    return nbytes


def evict(path):
    for name in files_under(path):
        with name.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
