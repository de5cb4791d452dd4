"""Loading with the user's code in the way: a transform, or a whole dataset."""

import gc
import time
from functools import partial
from importlib import import_module

import torch
from torch.utils.data import DataLoader, Subset, default_collate

from benchmarks.measuring import WORKERS, rate, read_through
from benchmarks.workloads import IMAGES, SMALL, VOLUMES, WORKLOADS, MemmapDataset, ours, stock
from shardloader import ShardDataset, ShardLoader, patch_dataloader
from shardloader.bench import meter

STOCK, RUN, OURS = "DataLoader", "under `run`", "ShardLoader"


def transform(bench):
    """What does a transform of your own cost?

    Both loaders start new workers for each epoch, which is their default with a transform.
    """
    loaders = {
        "ShardLoader, flip and scale": (ours, flip_and_scale, WORKERS),
        "DataLoader, flip and scale": (stock, flip_and_scale, WORKERS),
        "ShardLoader, identity, no workers": (ours, identity, 0),
        "DataLoader, memory map, no workers": (stock, None, 0),
    }
    rows = {name: {"samples/s": name} for name in loaders}
    for full in WORKLOADS:
        workload, trials = full.sized(bench), {}
        for name, (make, change, workers) in loaders.items():
            path = workload.shards(bench) if change else workload.npy(bench)
            make = partial(make, batch_size=workload.batch_size, workers=workers)
            trials[name] = partial(transform_trial, make, path, change, bench.seconds)
        for name, found in bench.compare(trials).items():
            rows[name][workload.name] = found["rate"]
    yield from rows.values()


def identity(sample):
    return sample


def flip_and_scale(sample):
    return {**sample, "image": sample["image"].flip(-1).float().mul_(1 / 255)}


def transform_trial(make_loader, path, change, seconds):
    read_through(path)
    dataset = ShardDataset(path, transform=change) if change else MemmapDataset(path)
    return {"rate": rate(meter.endless(make_loader(dataset, persistent_workers=False)), seconds)}


def own_collate(samples):
    return default_collate(samples)


# The title, the workload, the epochs, the batches in each if not all, and the loader's options.
JOBS = [
    ("volumes", VOLUMES, 10, None, {}),
    ("volumes, persistent workers", VOLUMES, 10, None, {"persistent_workers": True}),
    ("volumes, own `collate_fn`", VOLUMES, 5, None, {"collate_fn": own_collate}),
    ("images", IMAGES, 10, None, {}),
    ("small", SMALL, 2, None, {}),
    ("small, epochs of 4 batches", SMALL, 20, 4, {}),
]


def unedited(bench):
    """How much faster is an unedited script?

    Whole epochs are timed, from making the loader to the end of its workers. The labels are checked
    for each sample having come once in each epoch.
    """
    for title, full, epochs, batches, options in JOBS:
        workload = full.sized(bench)
        length = batches * workload.batch_size if batches else workload.length
        options = {"batch_size": workload.batch_size, **options}
        job = (workload.npy(bench), length, bench.count(epochs, least=2), options)
        found = bench.compare({way: partial(epochs_trial, way, *job) for way in (STOCK, RUN, OURS)})
        gains = {way: found[STOCK]["seconds"] / found[way]["seconds"] for way in (RUN, OURS)}
        yield {"gain over DataLoader": title, **gains}


def epochs_trial(way, npy, length, epochs, options):
    read_through(npy)
    dataset = MemmapDataset(npy)
    if length < len(dataset):
        dataset = Subset(dataset, range(length))
    if way == RUN:
        patch_dataloader()
        import_module("shardloader.dataloader.iterator")  # No contender's imports are timed.
    make = ShardLoader if way == OURS else DataLoader
    gc.collect()
    start = time.perf_counter()
    loader, labels = make(dataset, shuffle=True, num_workers=WORKERS, **options), []
    for _ in range(epochs):
        for batch in loader:
            batch["image"].numpy().item(0)
            labels.append(batch["label"].clone())
    del loader, batch
    seconds = time.perf_counter() - start
    if torch.cat(labels).bincount().tolist() != [epochs] * length:
        raise AssertionError(f"{way} delivered the wrong samples")
    return {"seconds": seconds}
