"""One shuffled epoch from disk, and one through less memory than the dataset takes. Linux only."""

import os
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import interleaved, median, table, touch, with_spread
from benchmarks.workloads import WORKLOADS, evict, files_under
from shardloader import ShardDataset, ShardLoader
from shardloader.bench import meter

MEMORY_ALLOWED = 600 << 20


def bytes_read():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.io_counters().read_bytes for process in family)


def cold_epoch(source, path, batch_size, sample_bytes):
    evict(path)
    before, start = bytes_read(), time.perf_counter()
    # With a sampler there is no prefetch into the next epoch, whose bytes would count here.
    order = np.random.default_rng(0).permutation(len(source)).tolist()
    loader = ShardLoader(source, batch_size, sampler=order)
    samples = sum(map(touch, loader))
    seconds, nbytes = time.perf_counter() - start, bytes_read() - before
    return {
        "samples_per_second": samples / seconds,
        "gb_per_second": samples * sample_bytes / seconds / 1e9,
        "read_ratio": nbytes / (samples * sample_bytes),
        "unreclaimable": meter.memory_now().unreclaimable,
    }


def sequential(path):
    evict(path)
    buffer, nbytes, start = bytearray(8 << 20), 0, time.perf_counter()
    for name in files_under(path):
        with name.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            while count := file.readinto(buffer):
                nbytes += count
    return {"gb_per_second": nbytes / (time.perf_counter() - start) / 1e9}


@contextmanager
def limited_memory(nbytes):
    """Move this process into a new cgroup under its own. Raises OSError where not permitted."""
    lines = [line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()]
    version_1 = [path for _, controllers, path in lines if controllers == "memory"]
    own = Path("/sys/fs/cgroup" + (f"/memory{version_1[0]}" if version_1 else lines[-1][2]))
    group = own / f"shardloader-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / ("memory.limit_in_bytes" if version_1 else "memory.max")).write_text(str(nbytes))
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        if (group / "cgroup.procs").read_text():
            (own / "cgroup.procs").write_text(str(os.getpid()))
        group.rmdir()


def limited_epoch(*arguments):
    try:
        with limited_memory(MEMORY_ALLOWED):
            return cold_epoch(*arguments)
    except OSError:
        return {}


def run(effort):
    def arguments(workload):
        return (
            ShardDataset(workload.shards()),
            workload.shards(),
            workload.batch_size,
            workload.sample_bytes,
        )

    workloads = {name: workload.scaled(effort.scale) for name, workload in WORKLOADS.items()}
    workloads["volumes"] = workloads["volumes"].scaled(4)  # Or starting up would be half the time.
    trials = {name: (cold_epoch, *arguments(workload)) for name, workload in workloads.items()}
    trials["sequential read of the volumes"] = (sequential, workloads["volumes"].shards())
    for name in ("volumes", "images"):
        large = workloads[name]
        size = f"{large.length * large.sample_bytes / 1e9:.1f} GB"
        label = f"{size} of {name} in a {MEMORY_ALLOWED >> 20} MiB cgroup"
        trials[label] = (limited_epoch, *arguments(large))
    return interleaved(trials, effort.repeats)


def report(results):
    rows = [
        [
            name,
            with_spread(one["gb_per_second"]) if one else "not run",
            f"{median(one['read_ratio']):.2f}" if "read_ratio" in one else "",
            f"{median(one['unreclaimable']) / 1e6:.0f} MB" if "read_ratio" in one else "",
        ]
        for name, one in results.items()
    ]
    return table(["cold epoch", "GB/s", "bytes read / needed", "unreclaimable memory"], rows)
