"""Loading with the user's code in the way: transforms, uneven batches and slow samples."""

import time
import warnings

import numpy as np
import torch

from benchmarks.contenders import stock
from benchmarks.harness import interleaved, median, table, touch, with_spread
from benchmarks.workloads import WORKLOADS, MemmapDataset, warm
from shardloader import ShardDataset, ShardLoader
from shardloader.bench import meter

# One batch of each size, from 1 kB to 200 MB, in an order in which the largest come late.
UNEVEN_BYTES = np.geomspace(1e3, 2e8, 24).astype(int).reshape(6, 4).T.reshape(-1).tolist()
SLOW_EVERY, SLOW_SECONDS, QUICK_SECONDS = 21, 0.1, 0.005


def identity(sample):
    return sample


def flip_and_scale(sample):
    return {**sample, "image": sample["image"].flip(-1).float().mul_(1 / 255)}


def ours(workload, transform, workers):
    warm(path := workload.shards())
    dataset = ShardDataset(path, transform=transform)
    return ShardLoader(dataset, workload.batch_size, True, num_workers=workers)


def stock_on_shards(workload, transform, workers):
    """With its default of new workers for each epoch, like ours."""
    warm(path := workload.shards())
    dataset = ShardDataset(path, transform=transform)
    return torch.utils.data.DataLoader(dataset, workload.batch_size, True, num_workers=workers)


def stock_on_a_map(workload, transform, workers):
    warm(workload.npy())
    return stock(MemmapDataset(workload.npy()), workload.batch_size, workers)


ROWS = {
    "ShardLoader, no transform, no workers": (ours, None, 0),
    "ShardLoader, identity transform, no workers": (ours, identity, 0),
    "stock over a memory map, no workers": (stock_on_a_map, None, 0),
    "ShardLoader, flip and scale, 2 workers": (ours, flip_and_scale, 2),
    "stock on the same shards, flip and scale, 2 workers": (stock_on_shards, flip_and_scale, 2),
}


def speeds(workload, seconds):
    """All in one process, since each takes only a moment."""
    warnings.simplefilter("ignore")
    rates = {}
    for name, (make, transform, workers) in ROWS.items():
        batches = meter.endless(make(workload, transform, workers))
        meter.measure_speed(batches, touch, seconds / 2)
        rates[name] = meter.measure_speed(batches, touch, seconds).rate
        batches.close()
    return rates


class Uneven:
    def __len__(self):
        return len(UNEVEN_BYTES)

    def __getitem__(self, index):
        return torch.full((UNEVEN_BYTES[index],), index, dtype=torch.uint8)


class SometimesSlow:
    def __len__(self):
        return 8 * SLOW_EVERY

    def __getitem__(self, index):
        time.sleep(SLOW_SECONDS if index % SLOW_EVERY == 0 else QUICK_SECONDS)
        return torch.tensor([index])


def epoch_seconds(dataset, epochs, options):
    """For each loader, the seconds for some epochs, start-up included."""
    warnings.simplefilter("ignore")
    seconds = {}
    for kind in (ShardLoader, torch.utils.data.DataLoader):
        start, loader = time.perf_counter(), kind(dataset, **options)
        seen = sorted(int(batch[0, -1]) for _ in range(epochs) for batch in loader)
        seconds[kind.__name__] = time.perf_counter() - start
        if seen != sorted([*range(len(dataset))] * epochs):
            raise AssertionError(f"{kind.__name__} delivered the wrong samples")
    return seconds


EPOCHS = {
    "batches of 1 kB to 200 MB, first epoch": (Uneven(), 1, {"num_workers": 2}),
    "batches of 1 kB to 200 MB, three epochs": (Uneven(), 3, {"num_workers": 2}),
    "the same, with persistent_workers=True": (
        Uneven(),
        3,
        {"num_workers": 2, "persistent_workers": True},
    ),
    "one slow sample in 21, in_order=False": (
        SometimesSlow(),
        1,
        {"num_workers": 4, "in_order": False},
    ),
}


def run(effort):
    workloads = {name: WORKLOADS[name].scaled(effort.scale) for name in effort.workloads}
    for workload in workloads.values():
        workload.shards()
    trials = {name: (speeds, workload, effort.seconds) for name, workload in workloads.items()}
    trials |= {name: (epoch_seconds, *arguments) for name, arguments in EPOCHS.items()}
    return interleaved(trials, effort.repeats)


def report(results):
    workloads = [name for name in results if name in WORKLOADS]
    rates = [[row, *(with_spread(results[name][row]) for name in workloads)] for row in ROWS]
    times = [[name, *(f"{median(s):.2f}" for s in results[name].values())] for name in EPOCHS]
    return "\n".join(
        [
            table(["samples/s", *workloads], rates),
            table(["seconds", "ShardLoader", "DataLoader"], times),
        ]
    )
