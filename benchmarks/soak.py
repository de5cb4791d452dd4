"""Load for a long time while workers are killed at random, checking every byte and the order.

python -m benchmarks.soak [--minutes 10] [--no-kills]

One of the two datasets leaks, which `worker_memory` must bound.
"""

import argparse
import random
import threading
import time
import warnings
from contextlib import suppress

import numpy as np
import psutil

from benchmarks.workloads import WORKLOADS, MemmapDataset
from shardloader import ShardLoader
from shardloader.bench import meter

LEAK_BYTES, WORKER_MEMORY = 20_000, "50MB"


def kill_workers(done):
    while not done.wait(random.uniform(0.1, 1.0)):
        with suppress(psutil.Error, IndexError):
            random.choice(psutil.Process().children()).kill()


class Leaking(MemmapDataset):
    """Keeps a part of each sample that it reads, as a faulty decoder does."""

    leaked = []  # noqa: RUF012

    def __getitem__(self, index):
        self.leaked.append(np.ones(LEAK_BYTES, np.uint8))
        return super().__getitem__(index)


def soak(seconds, workload, kills=True):
    dataset = MemmapDataset(workload.npy())
    options = {"batch_size": 16, "shuffle": True, "seed": 0}
    # Spawned workers would be killed faster than they start.
    workers = {"num_workers": 2, "persistent_workers": True, "multiprocessing_context": "fork"}
    loaders = [
        ShardLoader(workload.shards(), **workers, **options),
        ShardLoader(Leaking(workload.npy()), worker_memory=WORKER_MEMORY, **workers, **options),
    ]
    orders = ShardLoader(range(len(dataset)), **options)
    killer = threading.Thread(target=kill_workers, args=(done := threading.Event(),), daemon=True)
    killer.start()
    if not kills:
        done.set()
    kept, memory, checked, deadline = [], [], 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        for order, *batches in zip(orders, *loaders, strict=True):
            kept += [(batch, order) for batch in batches]
            while len(kept) > random.choice([0, 1, 12]):  # Checked late, to catch an overwrite.
                batch, indices = kept.pop(random.randrange(len(kept)))
                right = np.array_equal(batch["image"].numpy(), dataset.rows[indices.numpy()])
                if not (right and batch["label"].equal(indices)):
                    raise AssertionError(f"wrong batch for the samples {indices.tolist()}")
                checked += 1
            if random.random() < 0.001:
                break
        own = psutil.Process().memory_info()
        total = meter.memory_now().unreclaimable
        memory.append((total, own.rss - own.shared, psutil.Process().num_fds()))
    done.set()
    killer.join()
    tenth = max(len(memory) // 10, 1)
    # A leak raises the floor. What lies above it is kept batches and workers' copied pages.
    early, late = (np.min(part, axis=0) for part in (memory[:tenth], memory[-tenth:]))
    peak_early, peak_late = (np.max(part, axis=0)[0] for part in (memory[:tenth], memory[-tenth:]))
    return (
        f"{checked:,} batches right in {len(memory):,} epochs, with "
        f"{sum(loader.stats().restarts for loader in loaders):,} killed workers replaced, and "
        f"{loaders[1].stats().renewals:,} that leaked. Most in the first and last tenth: "
        f"{peak_early / 1e6:.0f} and {peak_late / 1e6:.0f} MB. "
        f"Least: {early[0] / 1e6:.0f} and {late[0] / 1e6:.0f} MB in all, "
        f"{early[1] / 1e6:.0f} and {late[1] / 1e6:.0f} MB of heap, {early[2]} and {late[2]} "
        "descriptors."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--no-kills", action="store_true", help="so that only renewal ends a leak")
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", ".*It was replaced")
    print(soak(60 * arguments.minutes, WORKLOADS["images"], not arguments.no_kills))
