"""What a training job feels: start-up, waiting under a simulated step, and memory over epochs."""

import time

from benchmarks.harness import interleaved, median, table, touch
from benchmarks.workloads import WORKLOADS, warm
from shardloader import ShardLoader
from shardloader.bench import meter

STEP_SECONDS = {"volumes": 0.05, "images": 0.02, "small": 0.01}


def trial(workload, epochs):
    path, step = workload.shards(), STEP_SECONDS[workload.name]
    warm(path)
    start = time.perf_counter()
    loader = ShardLoader(path, workload.batch_size, shuffle=True)
    batches = meter.endless(loader)
    touch(next(batches))
    first_batch, start, stepping = time.perf_counter() - start, time.perf_counter(), 0.0
    for _ in range(max(int(epochs * len(loader)), 2)):
        began = time.perf_counter()
        time.sleep(step)  # The host waits for a GPU.
        stepping += time.perf_counter() - began
        touch(next(batches))
    waiting = 1 - stepping / (time.perf_counter() - start)
    loader.close()
    loader, memory = ShardLoader(path, workload.batch_size, shuffle=True), []
    for _ in range(10):
        sum(map(touch, loader))
        memory.append(meter.memory_now().unreclaimable)
    return {"first_batch": first_batch, "waiting": waiting, "first": memory[0], "tenth": memory[-1]}


def run(effort):
    epochs = {"volumes": 3.1, "images": 2.1, "small": 1.1}
    trials = {n: (trial, w.scaled(effort.scale), epochs[n]) for n, w in WORKLOADS.items()}
    return interleaved(trials, min(effort.repeats, 3))


def report(results):
    titles = ["workload", "open and first batch", "step", "waiting", "memory, epoch 1", "epoch 10"]
    rows = [
        [
            name,
            f"{median(one['first_batch']):.3f} s",
            f"{STEP_SECONDS[name] * 1000:.0f} ms",
            f"{median(one['waiting']):.2%}",
            *(f"{median(one[epoch]) / 1e6:.0f} MB" for epoch in ("first", "tenth")),
        ]
        for name, one in results.items()
    ]
    return table(titles, rows)
