"""Whole samples without augmentation, against other loaders set up as their manuals advise."""

import itertools
import mmap
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from benchmarks.harness import isolated
from benchmarks.measuring import WORKERS, on_every_core, rate, read_through
from benchmarks.workloads import SMALL, WORKLOADS, MemmapDataset, Workload, ours, stock
from shardloader.bench import meter
from shardloader.machine import usable_cores

CORES = min(usable_cores(), 16)
PROCESSES = tuple(sorted({0, 2, CORES}))
THREADS = tuple(sorted({1, 2, CORES, 2 * CORES}))
BARE = "bare copy"
RING_BATCHES = 3  # For each core, as the default ring has.


def speed(bench):
    """How fast are samples without augmentation?

    Each loader first delivers an epoch at each number of workers, which is checked byte for byte,
    and is then timed at the fastest number. The bare copy is a loop in Python, so it says nothing
    about small samples.
    """
    contenders = [one for one in CONTENDERS if one.package is None or bench.has(one.package)]
    rows = {name: {"samples/s": name} for name in [*(one.name for one in contenders), BARE]}
    for full in WORKLOADS:
        workload, trials = full.sized(bench), {}
        npy = workload.npy(bench)
        for one in contenders:
            make = partial(open_loader, one.make, one.data(workload, bench), workload.batch_size)
            workers = isolated(partial(tune, make, one.workers, npy, bench.seconds / 3))
            trials[one.name] = partial(trial, make, workers, bench.seconds)
        if full is not SMALL:
            trials[BARE] = partial(bare_copy, npy, workload.batch_size, bench.seconds)
        for name, found in bench.compare(trials).items():
            rows[name][workload.name] = found["rate"]
    yield from rows.values()


def open_loader(make, path, batch_size, workers):
    read_through(path)
    return make(path, batch_size, workers)


def tune(make_loader, counts, npy, seconds):
    """Check the loader at each number of workers, and return the fastest."""

    def checked_rate(workers):
        loader = make_loader(workers)
        check_epoch(loader, MemmapDataset(npy).rows)
        return rate(meter.endless(loader), seconds) if len(counts) > 1 else 0

    return max(counts, key=checked_rate)


def check_epoch(loader, rows):
    """Every sample once, shuffled, and every byte right."""
    labels = []
    for batch in loader:
        labels.append(np.array(batch["label"]))
        if not np.array_equal(np.asarray(batch["image"]), rows[labels[-1]]):
            raise AssertionError(f"wrong data for the samples {labels[-1]}")
    order, expected = np.concatenate(labels), np.arange(len(rows))
    if np.array_equal(order, expected) or not np.array_equal(np.sort(order), expected):
        raise AssertionError("the epoch is not a shuffle of all samples")


def trial(make_loader, workers, seconds):
    return {"rate": rate(meter.endless(make_loader(workers)), seconds)}


def bare_copy(npy, batch_size, seconds):
    """Each core copies shuffled rows into its own buffers, and delivers nothing."""
    read_through(npy)
    return {"rate": on_every_core(partial(_copy_rows, npy, RING_BATCHES * batch_size, seconds))}


def _copy_rows(npy, room, seconds, seed):
    rows, rng = MemmapDataset(npy).rows, np.random.default_rng(seed)
    source, width = rows.reshape(-1).view(np.uint8).data, rows[0].nbytes
    ring = memoryview(mmap.mmap(-1, room * width))
    places = itertools.cycle(range(0, len(ring), width))

    def copy_epoch(_):
        for start in (rng.permutation(len(rows)) * width).tolist():
            place = next(places)
            ring[place : place + width] = source[start : start + width]
        return len(rows)

    return rate(itertools.count(), seconds, consume=copy_epoch)


def sample_by_sample(path, batch_size, workers):
    return stock(MemmapDataset(path), batch_size, workers)


class Gathering(MemmapDataset):
    def __getitems__(self, indices):
        indices = np.asarray(indices)
        return {"image": torch.from_numpy(self.rows[indices]), "label": torch.from_numpy(indices)}


def gathered(path, batch_size, workers):
    return stock(Gathering(path), batch_size, workers, collate_fn=lambda batch: batch)


class Epochs:
    def __init__(self, one_epoch):
        self.one_epoch, self.seeds = one_epoch, itertools.count(1)

    def __iter__(self):
        return iter(self.one_epoch(next(self.seeds)))


def with_grain(path, batch_size, threads):
    import grain

    source = grain.MapDataset.source(MemmapDataset(path))
    options = grain.ReadOptions(num_threads=threads, prefetch_buffer_size=2 * threads)
    return Epochs(lambda seed: source.shuffle(seed).batch(batch_size).to_iter_dataset(options))


def with_spdl(path, batch_size, threads):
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


def with_litdata(path, batch_size, workers):
    import litdata

    decode = "auto" if batch_size > 64 else 0  # Decoding large samples in windows is slower.
    data = litdata.StreamingDataset(str(path), shuffle=True, drop_last=False, batch_decode=decode)
    return litdata.StreamingDataLoader(data, batch_size=batch_size, num_workers=workers)


@dataclass(frozen=True)
class Contender:
    name: str
    make: Callable  # From a path, a batch size and a number of workers, an iterable over an epoch.
    workers: tuple
    data: Callable = Workload.npy
    package: str | None = None


CONTENDERS = [
    Contender("ShardLoader", ours, (None,), Workload.shards),
    Contender("DataLoader", sample_by_sample, (WORKERS,)),
    Contender("DataLoader, gathering", gathered, PROCESSES),
    Contender("Grain", with_grain, THREADS, package="grain"),
    Contender("SPDL", with_spdl, THREADS, package="spdl"),
    Contender("LitData", with_litdata, PROCESSES, Workload.litdata, "litdata"),
]
