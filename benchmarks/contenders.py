"""Each loader, set up as its documentation advises. All shuffle, and give image and label."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader

from benchmarks.workloads import MemmapDataset, Workload
from shardloader import ShardLoader, patch_dataloader
from shardloader.machine import usable_cores

os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
CORES = usable_cores()
PROCESSES = tuple(sorted({0, 2, min(CORES, 16)}))
THREADS = tuple(sorted({1, 2, min(CORES, 16), 2 * min(CORES, 16)}))


@dataclass(frozen=True)
class Contender:
    make: Callable  # (path, batch size, workers) -> an iterable over one epoch
    data: Callable[[Workload], Path] = Workload.npy
    workers: tuple = (2,)  # The best of these is reported.
    needs: str | None = None
    only: tuple[str, ...] = ()  # Workloads, where it does not run on all.

    @property
    def installed(self):
        return self.needs is None or find_spec(self.needs) is not None


def ours(source, batch_size, workers):
    return ShardLoader(source, batch_size, True, num_workers=workers, persistent_workers=True)


def stock(dataset, batch_size, workers, **options):
    persistent = workers > 0
    return DataLoader(
        dataset, batch_size, True, num_workers=workers, persistent_workers=persistent, **options
    )


def patched(dataset, batch_size, workers):
    patch_dataloader()  # Each contender has a process to itself.
    return stock(dataset, batch_size, workers)


def over(kind, loader):
    return lambda path, *rest: loader(kind(path), *rest)


class Gathering(MemmapDataset):
    def __getitems__(self, indices):
        indices = np.asarray(indices)
        return {"image": torch.from_numpy(self.rows[indices]), "label": torch.from_numpy(indices)}


def hand_written(path, batch_size, workers):
    return stock(Gathering(path), batch_size, workers, collate_fn=lambda batch: batch)


class Epochs:
    def __init__(self, one_epoch):
        self.one_epoch, self.number = one_epoch, 0

    def __iter__(self):
        self.number += 1
        return iter(self.one_epoch(self.number))


def grain_threads(path, batch_size, threads):
    import grain

    source = grain.MapDataset.source(MemmapDataset(path))
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return Epochs(lambda seed: source.shuffle(seed).batch(batch_size).to_iter_dataset(options))


def spdl_threads(path, batch_size, threads):
    from spdl.pipeline import PipelineBuilder

    dataset = Gathering(path)

    def one_epoch(seed):
        order = np.random.default_rng(seed).permutation(len(dataset))
        batches = np.split(order, range(batch_size, len(order), batch_size))
        builder = PipelineBuilder().add_source(batches)
        builder = builder.pipe(dataset.__getitems__, concurrency=threads).add_sink(2 * threads)
        pipeline = builder.build(num_threads=threads)
        with pipeline.auto_stop():
            yield from pipeline

    return Epochs(one_epoch)


def litdata_chunks(workload):
    from litdata.streaming import Cache

    path = workload.folder / "litdata"
    if not (path / "index.json").exists():
        path.mkdir(parents=True, exist_ok=True)
        cache, dataset = Cache(str(path), chunk_bytes="64MB"), MemmapDataset(workload.npy())
        for index in range(len(dataset)):
            cache[index] = dataset[index]
        cache.done()
        cache.merge()
    return path


def litdata_streaming(path, batch_size, workers):
    import litdata

    decode = "auto" if batch_size > 64 else 0  # Decoding large samples in windows is slower.
    dataset = litdata.StreamingDataset(
        str(path), shuffle=True, drop_last=False, batch_decode=decode
    )
    return litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=workers)


DEFAULT = "ShardLoader, defaults"
GATHER = "stock, hand-written gather"
STOCK = "stock, 2 workers"
RUN = "stock under `run`, 2 workers"
CONTENDERS = {
    DEFAULT: Contender(ours, Workload.shards, (None,)),
    "ShardLoader, HDF5": Contender(ours, lambda w: w.shards("hdf5"), (None,)),
    "ShardLoader, 1,000 shards": Contender(
        ours, lambda w: w.shards(count=1000), (None,), only=("images", "small")
    ),
    "ShardLoader, 10x the samples": Contender(
        ours, lambda w: w.scaled(10).shards(), (None,), only=("small",)
    ),
    "ShardLoader, unconverted, 2 workers": Contender(over(MemmapDataset, ours)),
    RUN: Contender(over(MemmapDataset, patched)),
    STOCK: Contender(over(MemmapDataset, stock)),
    GATHER: Contender(hand_written, workers=PROCESSES),
    "Grain": Contender(grain_threads, workers=THREADS, needs="grain"),
    "SPDL": Contender(spdl_threads, workers=THREADS, needs="spdl"),
    "LitData": Contender(litdata_streaming, litdata_chunks, PROCESSES, needs="litdata"),
}
