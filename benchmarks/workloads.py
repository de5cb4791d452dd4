"""Samples of one shape, generated in each form that some loader needs. A label is a row's index."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from torch.utils.data import DataLoader

from benchmarks.harness import isolated
from shardloader import ShardLoader, convert


@dataclass(frozen=True)
class Workload:
    name: str
    shape: tuple[int, ...]
    dtype: str
    batch_size: int
    length: int

    @property
    def sample_bytes(self):
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize

    def sized(self, bench, times=1):
        """At the run's scale, with `times` as many samples."""
        shape = (self.shape[0], *map(bench.side, self.shape[1:]))
        length = bench.count(self.length * times, least=4 * self.batch_size)
        return replace(self, shape=shape, length=length)

    def npy(self, bench):
        return bench.generated(f"{self.name}-{self.length}.npy", self._write_npy)

    def shards(self, bench, count=10):
        size = -(-self.length // count) * (self.sample_bytes + 8)
        write = partial(convert, MemmapDataset(self.npy(bench)), shard_size=size)
        return bench.generated(f"{self.name}-{self.length}-{count}.shards", write)

    def litdata(self, bench):
        def write(path):
            isolated(partial(_write_litdata, self.npy(bench), path))

        return bench.generated(f"{self.name}-{self.length}.litdata", write)

    def _write_npy(self, path):
        shape = (self.length, *self.shape)
        np.save(path, np.random.default_rng(0).integers(0, 256, shape, np.uint8).astype(self.dtype))


VOLUMES = Workload("volumes", (1, 128, 128, 128), "float32", 4, 65)
IMAGES = Workload("images", (3, 224, 224), "uint8", 64, 3500)
SMALL = Workload("small", (128,), "float32", 256, 100_000)
WORKLOADS = (VOLUMES, IMAGES, SMALL)


class MemmapDataset:
    """The usual fast dataset: rows of one open memory map, viewed and not copied."""

    def __init__(self, path):
        self.path = path
        # Copy-on-write, as torch objects to read-only arrays; a plain array, as np.memmap is slow.
        self.rows = np.asarray(np.load(path, mmap_mode="c"))

    def __reduce__(self):
        return type(self), (self.path,)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"image": self.rows[index], "label": index}


def _write_litdata(npy, path):
    from litdata.streaming import Cache

    path.mkdir()
    cache, dataset = Cache(str(path), chunk_bytes="64MB"), MemmapDataset(npy)
    for index in range(len(dataset)):
        cache[index] = dataset[index]
    cache.done()
    cache.merge()


def ours(source, batch_size, workers, **options):
    """A shuffling ShardLoader."""
    return ShardLoader(source, batch_size, shuffle=True, num_workers=workers, **options)


def stock(dataset, batch_size, workers, **options):
    """A shuffling DataLoader, which keeps its workers between epochs unless it is told not to."""
    options.setdefault("persistent_workers", workers > 0)
    return DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, **options)
