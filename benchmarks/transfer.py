"""Host-to-device speed and device idle time, against DataLoader(pin_memory=True).

python -m benchmarks.transfer [--device cuda] [--workers 8]

The goal is 90% of a bare copy from pinned memory.
"""

import argparse
import time
from functools import partial

import torch

from benchmarks.contenders import CORES, stock
from benchmarks.harness import median, table, with_spread
from benchmarks.workloads import WORKLOADS, MemmapDataset, warm
from shardloader import ShardLoader
from shardloader.bench import meter
from shardloader.loading.device import backend as devices

BARE = "bare pinned copy"


def sources(workload, device, workers):
    """For each way to the device, a function that starts an endless stream of images there."""
    pin = device.type != "cpu"

    def bare():
        shape = (workload.batch_size, *workload.shape)
        image = torch.ones(shape, dtype=getattr(torch, workload.dtype), pin_memory=pin)
        while True:
            yield image.to(device, non_blocking=True, copy=True)

    def through(loader):
        return (batch["image"].to(device, non_blocking=True) for batch in meter.endless(loader))

    def ours(**options):
        return through(
            ShardLoader(
                workload.shards(), workload.batch_size, True, num_workers=workers, **options
            )
        )

    return {
        BARE: bare,
        "ShardLoader(device=)": lambda: ours(device=device),
        "ShardLoader(pin_memory=True)": lambda: ours(pin_memory=pin),
        "DataLoader(pin_memory=True)": lambda: through(
            stock(MemmapDataset(workload.npy()), workload.batch_size, workers, pin_memory=pin)
        ),
    }


def make_step(device, synchronize, seconds):
    """A step of about `seconds` on the device that ends, like most, by reading its loss."""
    side = 256 if device.type == "cpu" else 4096
    matrix = torch.ones(side, side, device=device)

    def multiply(times):
        start = time.perf_counter()
        for _ in range(times):
            matrix @ matrix
        synchronize()
        return time.perf_counter() - start

    multiply(3)
    times = max(round(seconds / (multiply(10) / 10)), 1)

    def step(image):
        image.view(-1)[:1] + 1
        multiply(times)
        return len(image)

    return step, median([multiply(times) for _ in range(20)])


def run(workload, device, workers, seconds=3.0, repeats=3):
    synchronize = partial(devices.synchronize, device)
    step, step_seconds = make_step(device, synchronize, 0.02)
    warm(workload.shards()), warm(workload.npy())
    results = {}
    for _ in range(repeats):
        for name, start in sources(workload, device, workers).items():
            images, one = start(), results.setdefault(name, {"rate": [], "idle": []})
            meter.measure_speed(images, len, seconds / 3, synchronize)
            rate = meter.measure_speed(images, len, seconds, synchronize).rate
            one["rate"].append(rate * workload.sample_bytes / 1e9)
            steps = meter.measure_speed(images, step, seconds).rate / workload.batch_size
            one["idle"].append(max(1 - steps * step_seconds, 0))
            images.close()
    bare = median(results[BARE]["rate"])
    rows = [
        [
            name,
            with_spread(one["rate"]),
            f"{median(one['rate']) / bare:.0%}",
            f"{median(one['idle']):.1%}",
        ]
        for name, one in results.items()
    ]
    return table([workload.name, "GB/s", "of the bare copy", "device idle, 20 ms steps"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workers", type=int, default=min(CORES, 8))
    arguments = parser.parse_args()
    try:
        chosen = devices.require_device(arguments.device)
    except ValueError as error:
        parser.error(str(error))
    for label in ("volumes", "images"):
        print(run(WORKLOADS[label], chosen, arguments.workers))
