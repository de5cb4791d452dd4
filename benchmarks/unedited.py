"""Whole epochs of a dataset that is not converted: stock, under `shardloader run`, and ours."""

import gc
import time
import warnings
from dataclasses import dataclass, field
from importlib import import_module

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from benchmarks.harness import interleaved, median, table, with_spread
from benchmarks.workloads import WORKLOADS, MemmapDataset, warm
from shardloader import ShardLoader, patch_dataloader

STOCK, RUN, OURS = KINDS = ("DataLoader", "under `run`", "ShardLoader")
# One batch of each size, from 1 kB to 200 MB, in an order in which the largest come late.
UNEVEN_BYTES = np.geomspace(1e3, 2e8, 24).astype(int).reshape(6, 4).T.reshape(-1).tolist()
SLOW_EVERY, SLOW_SECONDS, QUICK_SECONDS = 21, 0.1, 0.005
PERSISTENT = {"persistent_workers": True}


class Uneven:
    def __len__(self):
        return len(UNEVEN_BYTES)

    def __getitem__(self, index):
        image = torch.full((UNEVEN_BYTES[index],), index, dtype=torch.uint8)
        return {"image": image, "label": index}


class SometimesSlow:
    def __len__(self):
        return 8 * SLOW_EVERY

    def __getitem__(self, index):
        time.sleep(SLOW_SECONDS if index % SLOW_EVERY == 0 else QUICK_SECONDS)
        return {"image": torch.tensor([index]), "label": index}


def own_collate(samples):
    return torch.utils.data.default_collate(samples)


@dataclass(frozen=True)
class Job:
    dataset: object
    epochs: int
    options: dict = field(default_factory=dict)


def jobs(effort):
    found = {}
    for name in effort.workloads:
        workload = WORKLOADS[name].scaled(effort.scale)
        rows, options = MemmapDataset(workload.npy()), {"batch_size": workload.batch_size}
        short = Subset(rows, range(min(4 * workload.batch_size, len(rows))))
        options["shuffle"] = True
        epochs = 2 if name == "small" else 10  # Its epochs have many more batches.
        found[name] = Job(rows, epochs, options)
        found[f"{name}, persistent workers"] = Job(rows, epochs, options | PERSISTENT)
        found[f"{name}, own `collate_fn`"] = Job(
            rows, epochs // 2, options | {"collate_fn": own_collate}
        )
        found[f"{name}, epochs of 4 batches"] = Job(short, 20, options)
    return found | {
        "one tiny batch an epoch": Job(Subset(Uneven(), [0]), 30),
        "the same, spawned": Job(Subset(Uneven(), [0]), 1, {"multiprocessing_context": "spawn"}),
        "1 kB to 200 MB, first epoch": Job(Uneven(), 1),
        "1 kB to 200 MB": Job(Uneven(), 3),
        "1 kB to 200 MB, persistent workers": Job(Uneven(), 3, PERSISTENT),
        "one slow sample in 21, `in_order=False`": Job(
            SometimesSlow(), 1, {"num_workers": 4, "in_order": False}
        ),
    }


def seconds(kind, job):
    """From making the loader to the end of its workers."""
    warnings.simplefilter("ignore")
    if isinstance(job.dataset, MemmapDataset):
        warm(job.dataset.path)
    if kind == RUN:
        patch_dataloader()
        import_module("shardloader.dataloader.iterator")  # No contender's imports are timed.
    make = ShardLoader if kind == OURS else DataLoader
    gc.collect()
    start = time.perf_counter()
    loader, seen = make(job.dataset, **{"num_workers": 2, **job.options}), []
    for _ in range(job.epochs):
        for batch in loader:
            batch["image"].numpy().item(0)
            seen.append(batch["label"].clone())
    del loader, batch
    taken = time.perf_counter() - start
    if torch.cat(seen).bincount().tolist() != [job.epochs] * len(job.dataset):
        raise AssertionError(f"{kind} delivered the wrong samples")
    return {"seconds": taken}


def run(effort):
    return {
        name: {
            "epochs": job.epochs,
            **interleaved({kind: (seconds, kind, job) for kind in KINDS}, effort.repeats),
        }
        for name, job in jobs(effort).items()
    }


def report(results):
    def row(name, result):
        stock, *ours = (result[kind]["seconds"] for kind in KINDS)
        ratios = [f"{median(stock) / median(one):.2f}x" for one in ours]
        return [name, result["epochs"], with_spread(stock), *ratios]

    titles = ["dataset", "epochs", "DataLoader, seconds", RUN, OURS]
    return table(titles, [row(*item) for item in results.items()])
