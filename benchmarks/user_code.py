"""Loading with the user's code in the way: a transform on the samples of shards."""

import warnings

import torch

from benchmarks.contenders import stock
from benchmarks.harness import interleaved, table, touch, with_spread
from benchmarks.workloads import WORKLOADS, MemmapDataset, warm
from shardloader import ShardDataset, ShardLoader
from shardloader.bench import meter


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


def run(effort):
    workloads = {name: WORKLOADS[name].scaled(effort.scale) for name in effort.workloads}
    for workload in workloads.values():
        workload.shards()
    trials = {name: (speeds, workload, effort.seconds) for name, workload in workloads.items()}
    return interleaved(trials, effort.repeats)


def report(results):
    rates = [[row, *(with_spread(one[row]) for one in results.values())] for row in ROWS]
    return table(["samples/s", *results], rates)
