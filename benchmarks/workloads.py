"""Generated data, written once in each form that some loader needs. A label is its row's index."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import shardloader

DATA = Path(os.environ.get("BENCHMARK_DATA", Path(__file__).parents[1] / "build" / "benchmarks"))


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

    @property
    def folder(self):
        return DATA / f"{self.name}-{self.length}"

    def scaled(self, factor):
        return replace(self, length=max(int(self.length * factor), 3 * self.batch_size))

    def npy(self):
        path = self.folder / "data.npy"
        if not path.exists():
            self.folder.mkdir(parents=True, exist_ok=True)
            rng, step = np.random.default_rng(0), max((64 << 20) // self.sample_bytes, 1)
            header = {"descr": np.dtype(self.dtype).str, "fortran_order": False}
            with path.with_suffix(".partial").open("wb") as file:
                shape = (self.length, *self.shape)
                np.lib.format.write_array_header_1_0(file, {**header, "shape": shape})
                for first in range(0, self.length, step):
                    rows = (min(step, self.length - first), *self.shape)
                    file.write(rng.integers(0, 256, rows, np.uint8).astype(self.dtype).data)
                os.fsync(file.fileno())
            path.with_suffix(".partial").rename(path)
        return path

    def shards(self, to="arrow", count=10):
        path = self.folder / f"{to}-{count}.shards"
        if not (path / "manifest.json").exists():
            size = -(-self.length // count) * (self.sample_bytes + 8)
            shardloader.convert(MemmapDataset(self.npy()), path, to=to, shard_size=size)
        return path


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("volumes", (1, 128, 128, 128), "float32", 4, 130),
        Workload("images", (3, 224, 224), "uint8", 64, 7000),
        Workload("small", (128,), "float32", 256, 200_000),
    )
}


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


def files_under(path):
    return [path] if path.is_file() else sorted(f for f in path.rglob("*") if f.is_file())


def warm(path):
    """Read everything, since an idle page cache gets evicted."""
    buffer = bytearray(8 << 20)
    for name in files_under(path):
        with name.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def evict(path):
    for name in files_under(path):
        with name.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
