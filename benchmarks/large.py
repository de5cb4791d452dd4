"""Shuffled images from datasets below and above the page-table limit, and past memory. Linux only.

Every shard has the same bytes. "On disk" they are copies, read with a cold page cache. "In memory"
they are hard links to one file, so that only the cost of mapping grows with the size.
"""

import argparse
import dataclasses
import json
import os
import re
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import interleaved, median, table, touch, with_spread
from benchmarks.workloads import WORKLOADS, evict
from shardloader import ShardLoader
from shardloader.shards.manifest import Manifest
from shardloader.shards.writer import ShardWriter

IMAGES = WORKLOADS["images"]


def first_shard(folder, nbytes):
    rng = np.random.default_rng(0)
    with ShardWriter(folder / "first.arrow") as writer:
        for _ in range(max(nbytes // IMAGES.sample_bytes, 1)):
            writer.add({"image": rng.integers(0, 256, IMAGES.shape, np.uint8)})
        return writer.finish()


def repeated(folder, written, name, gigabytes, duplicate):
    """A dataset of that size, whose files are made by `duplicate(source, target)`."""
    (folder / name).mkdir()
    count = max(round(gigabytes * 1e9 / written.shard.nbytes), 1)
    shards = [dataclasses.replace(written.shard, file=f"{n:05}.arrow") for n in range(count)]
    targets = [folder / name / shard.file for shard in shards]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(duplicate, repeat(folder / written.shard.file), targets))
    Manifest("arrow", written.fields, shards, version=1).save(folder / name)
    return folder / name


def family_costs():
    """CPU seconds and bytes of page tables, of this process and its workers."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    tables = [
        re.search(r"VmPTE:\s*(\d+)", Path(f"/proc/{p.pid}/status").read_text()) for p in family
    ]
    return sum(sum(p.cpu_times()[:2]) for p in family), max(int(m[1]) << 10 for m in tables if m)


def load(folder, seconds, is_cold):
    if is_cold:
        evict(folder)
    with ShardLoader(folder, IMAGES.batch_size, True) as loader:
        batches = chain.from_iterable(repeat(loader))
        for _ in ("warming up", "timed"):
            start, samples, cpu = time.perf_counter(), 0, family_costs()[0]
            while not samples or time.perf_counter() - start < seconds:
                samples += touch(next(batches))
        elapsed, (cpu_now, tables) = time.perf_counter() - start, family_costs()
    gigabytes = samples * IMAGES.sample_bytes / 1e9
    return {
        "gb_per_second": gigabytes / elapsed,
        "cpu": (cpu_now - cpu) / gigabytes,
        "tables": tables,
    }


def bare_reads(folder, seconds):
    """16 threads that each read a random sample's worth of bytes after another."""
    evict(folder)
    paths, deadline = sorted(folder.glob("*.arrow")), time.perf_counter() + seconds
    places = max(paths[0].stat().st_size // IMAGES.sample_bytes, 1)

    def read(seed):
        rng, nbytes = np.random.default_rng(seed), 0
        while time.perf_counter() < deadline:
            with paths[rng.integers(len(paths))].open("rb", buffering=0) as file:
                file.seek(int(rng.integers(places)) * IMAGES.sample_bytes)
                nbytes += len(file.read(IMAGES.sample_bytes))
        return nbytes

    with ThreadPoolExecutor(16) as threads:
        return {"gb_per_second": sum(threads.map(read, range(16))) / seconds / 1e9}


def report(results):
    rows = [
        [
            name,
            with_spread(one["gb_per_second"]),
            f"{median(one['cpu']):.2f}" if "cpu" in one else "",
            f"{median(one['tables']) / 1e6:.0f} MB" if "tables" in one else "",
        ]
        for name, one in results.items()
    ]
    return table(["dataset", "GB/s", "CPU s per GB", "page tables of a worker"], rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--on-disk", type=float, default=32, help="GB; needs that much free space")
    parser.add_argument("--in-memory", type=float, nargs="*", default=(16, 32, 256), help="GB")
    parser.add_argument("--shard-bytes", type=int, default=256 << 20)
    parser.add_argument("--seconds", type=float, default=3.0, help="of warming up, and of timing")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--folder", help="where to work (default: the temporary folder)")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder, seconds, trials = Path(name), options.seconds, {}
        written = first_shard(folder, options.shard_bytes)
        for size in options.in_memory:
            links = repeated(folder, written, f"links-{size}", size, os.link)
            trials[f"{size:g} GB in memory"] = (load, links, seconds, False)
        results = interleaved(trials, options.repeats)
        if size := options.on_disk:
            copies = repeated(folder, written, "copies", size, shutil.copyfile)
            trials = {
                f"{size:g} GB on disk": (load, copies, seconds, True),
                f"{size:g} GB on disk, bare random reads": (bare_reads, copies, seconds),
            }
            results |= interleaved(trials, options.repeats)
    print(json.dumps(results, indent=2) if options.json else report(results))


if __name__ == "__main__":
    main()
