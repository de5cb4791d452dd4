"""Loading for minutes on end, while workers die and a dataset leaks."""

import random
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import psutil

from benchmarks.harness import Figure, isolated
from benchmarks.measuring import WORKERS, unreclaimable_mb
from benchmarks.workloads import IMAGES, MemmapDataset, ours

BATCH_SIZE, LEAK_BYTES, WORKER_MEMORY = 16, 20_000, "50MB"


def soak(bench):
    """Does it stay right, and its memory flat?

    Two loaders run in step, one over shards and one over a dataset that leaks. Batches are kept for
    a while and checked late, to catch an overwrite. Now and then an epoch is abandoned. Memory is
    the most in the first and in the last tenth of the epochs.
    """
    images = IMAGES.sized(bench, times=2)
    for minutes, kills in ((3, False), (2, True)):
        seconds = bench.count(60 * minutes, least=1)
        found = isolated(partial(trial, images.npy(bench), images.shards(bench), seconds, kills))
        yield {"minutes": minutes, **found}


class Leaking(MemmapDataset):
    """Keeps a part of each sample that it reads, as a faulty decoder does."""

    leaked = []  # noqa: RUF012

    def __getitem__(self, index):
        self.leaked.append(np.ones(LEAK_BYTES, np.uint8))
        return super().__getitem__(index)


def trial(npy, shards, seconds, kills):
    rows = MemmapDataset(npy).rows
    options = {"seed": 0, "persistent_workers": True}
    plain = ours(shards, BATCH_SIZE, WORKERS, **options)
    leaking = ours(Leaking(npy), BATCH_SIZE, WORKERS, worker_memory=WORKER_MEMORY, **options)
    orders = ours(range(len(rows)), BATCH_SIZE, 0, seed=0)
    done = threading.Event()
    if kills:
        threading.Thread(target=kill_workers, args=(done,), daemon=True).start()
    kept, memory, checked, deadline = [], [], 0, time.monotonic() + seconds
    while time.monotonic() < deadline:
        for order, *batches in zip(orders, plain, leaking, strict=True):
            kept += [(batch, order) for batch in batches]
            while len(kept) > random.choice([0, 1, 12]):
                check(*kept.pop(random.randrange(len(kept))), rows)
                checked += 1
            if random.random() < 0.001:
                break
        memory.append(unreclaimable_mb())
    done.set()
    tenth = max(len(memory) // 10, 1)
    return {
        "batches right": checked,
        "workers killed": plain.stats().restarts + leaking.stats().restarts,
        "renewed": leaking.stats().renewals,
        "MB early": Figure(max(memory[:tenth])),
        "MB late": Figure(max(memory[-tenth:])),
    }


def check(batch, indices, rows):
    is_right = np.array_equal(batch["image"].numpy(), rows[indices.numpy()])
    if not (is_right and batch["label"].equal(indices)):
        raise AssertionError(f"wrong batch for the samples {indices.tolist()}")


def kill_workers(done):
    while not done.wait(random.uniform(0.1, 1.0)):
        with suppress(psutil.Error, IndexError):
            random.choice(psutil.Process().children()).kill()
