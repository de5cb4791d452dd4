"""One shuffled epoch from a disk."""

import gc
import statistics
import time
from functools import partial

import numpy as np
import psutil

from benchmarks.measuring import evict, read_through, touch
from benchmarks.workloads import IMAGES, SMALL, VOLUMES
from shardloader import ShardDataset, ShardLoader


def first_epoch(bench):
    """How fast is the first epoch from a disk?

    The shards are dropped from the page cache before each epoch. The time includes starting the
    workers, so there are four times as many volumes as elsewhere.
    """
    volumes = VOLUMES.sized(bench, times=4)
    trials = {
        workload.name: partial(epoch_trial, workload.shards(bench), workload)
        for workload in (volumes, IMAGES.sized(bench), SMALL.sized(bench))
    }
    trials["volumes, read in order without a loader"] = partial(in_order, volumes.shards(bench))
    trials = {name: partial(repeated, trial, 3 * bench.seconds) for name, trial in trials.items()}
    for name, one in bench.compare(trials).items():
        yield {"samples": name, "GB/s": one["gb_per_second"], "read / needed": one.get("read")}


def repeated(trial, seconds):
    """The medians of as many runs as fill that time. One epoch is too short to be steady."""
    deadline, runs = time.monotonic() + seconds, [trial()]
    while time.monotonic() < deadline:
        runs.append(trial())
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def epoch_trial(shards, workload):
    gc.collect()  # Pages that an earlier epoch still maps would stay in the cache.
    dataset = ShardDataset(shards)
    evict(shards)
    before, start = bytes_read(), time.perf_counter()
    # With a sampler there is no prefetch into the next epoch, whose bytes would count here.
    order = np.random.default_rng(0).permutation(len(dataset)).tolist()
    with ShardLoader(dataset, workload.batch_size, sampler=order) as loader:
        needed = sum(map(touch, loader)) * workload.sample_bytes
        seconds = time.perf_counter() - start
        return {"gb_per_second": needed / seconds / 1e9, "read": (bytes_read() - before) / needed}


def bytes_read():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.io_counters().read_bytes for process in family)


def in_order(shards):
    evict(shards)
    start = time.perf_counter()
    return {"gb_per_second": read_through(shards) / (time.perf_counter() - start) / 1e9}
