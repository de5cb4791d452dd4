"""What a training job feels: start-up, waiting under a simulated step, and memory over epochs."""

import time

import numpy as np
from torch.utils.data import Subset

from benchmarks.contenders import STOCK, stock
from benchmarks.harness import interleaved, median, table, touch
from benchmarks.workloads import WORKLOADS, MemmapDataset, warm
from shardloader import ShardDataset, ShardLoader
from shardloader.bench import meter

STEPS_MS = (20, 100)
WAITERS = ("ShardLoader", STOCK, "a list of batches")
BATCHES_IN_AN_EPOCH = 12  # Few, so that ends of epochs weigh heavily.


def share_waiting(loader, step_seconds):
    batches = meter.endless(loader)
    meter.measure_speed(batches, touch, 0.1)
    start, stepping = time.perf_counter(), 0.0
    for _ in range(3 * BATCHES_IN_AN_EPOCH):
        began = time.perf_counter()
        time.sleep(step_seconds)  # The host waits for a GPU.
        stepping += time.perf_counter() - began
        touch(next(batches))
    return 1 - stepping / (time.perf_counter() - start)


def waiting(workload):
    def shares(name, loader):
        return {f"{name}, {step} ms": share_waiting(loader, step / 1000) for step in STEPS_MS}

    size = workload.batch_size
    indices = np.random.default_rng(0).permutation(workload.length)[: BATCHES_IN_AN_EPOCH * size]
    ours, theirs, floor = WAITERS
    with ShardLoader(Subset(ShardDataset(workload.shards()), indices), size, True) as loader:
        figures = shares(ours, loader) | shares(floor, list(loader))
    return figures | shares(theirs, stock(Subset(MemmapDataset(workload.npy()), indices), size, 2))


def trial(workload):
    warm(path := workload.shards())
    start = time.perf_counter()
    with ShardLoader(path, workload.batch_size, shuffle=True) as loader:
        touch(next(iter(loader)))
        first_batch, memory = time.perf_counter() - start, []
        for _ in range(10):
            sum(map(touch, loader))
            memory.append(meter.memory_now().unreclaimable)
    return {
        "first_batch": first_batch,
        "first": memory[0],
        "tenth": memory[-1],
        **waiting(workload),
    }


def billion():
    """Seconds for the last of 1,024 ranks to get its first batch, and to resume near the end."""
    seconds, state = {}, None
    for name in ("first_batch", "resume"):
        start = time.perf_counter()
        loader = ShardLoader(range(10**9), 256, shuffle=True, rank=1023, world_size=1024)
        if state:
            loader.load_state_dict({**state, "delivered": 999_000_000})
        next(iter(loader))
        seconds[name], state = time.perf_counter() - start, loader.state_dict()
    return seconds


def run(effort):
    trials = {name: (trial, workload.scaled(effort.scale)) for name, workload in WORKLOADS.items()}
    return interleaved(trials | {"billion": (billion,)}, effort.repeats)


def report(results):
    def waits(one, name):
        return " / ".join(f"{median(one[f'{name}, {step} ms']):.2%}" for step in STEPS_MS)

    rows = [
        [
            name,
            f"{median(one['first_batch']):.3f} s",
            *(waits(one, waiter) for waiter in WAITERS),
            *(f"{median(one[epoch]) / 1e6:.0f} MB" for epoch in ("first", "tenth")),
        ]
        for name, one in results.items()
        if name in WORKLOADS
    ]
    first, resume = (median(values) * 1000 for values in results["billion"].values())
    titles = ["workload", "open and first batch", *WAITERS, "memory, epoch 1", "epoch 10"]
    steps = " / ".join(map(str, STEPS_MS))
    return (
        f"Shares are of the time spent between steps of {steps} ms.\n\n"
        f"{table(titles, rows)}\nRank 1,023 of 1,024, over a billion samples, gets its first batch "
        f"in {first:.0f} ms and resumes in {resume:.0f} ms.\n"
    )
