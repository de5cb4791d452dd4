"""Check, in the user's own environment, that batches reach a device intact, and how fast."""

from __future__ import annotations

import itertools
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from shardloader.bench import meter
from shardloader.conversion import convert
from shardloader.datasets.shard_dataset import ShardDataset
from shardloader.loading.device import backend
from shardloader.loading.loader import ShardLoader
from shardloader.machine import usable_cores

BARE, OURS, STOCK = "bare pinned copy", "ShardLoader(device=)", "DataLoader(pin_memory=True)"
_SAMPLES = 32
_TIMED_BATCH_SIZE = 4
_MAX_WORKERS = 8
_DELAY_SECONDS = 0.02  # Far longer than a worker needs to refill a slot.
_PATIENCE_SECONDS = 20


class Check(NamedTuple):
    name: str
    fault: str | None


@dataclass
class Selftest:
    """Every byte of sample i is a fixed random byte plus i, so no two samples share one."""

    device: torch.device
    sample_bytes: int = 4 << 20
    seconds: float = 2.0

    def __enter__(self) -> Selftest:
        self._folder = tempfile.TemporaryDirectory(prefix="shardloader-selftest-")
        self._pattern = np.random.default_rng(0).integers(256, size=self.sample_bytes, dtype="u1")
        self._shards = Path(self._folder.name, "shards")
        self.route = "unknown, since no batch arrived"
        samples = ({"key": str(i), "image": self._expected(i)} for i in range(_SAMPLES))
        try:
            convert(samples, self._shards, jobs=1)
        except BaseException:
            self._folder.cleanup()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.cleanup()

    def checks(self) -> Iterator[Check]:
        """Runs each in turn. `route` is known after the first."""
        for name, check in (
            ("every byte arrives while copies are delayed", self._delayed_copies),
            ("a worker killed after pinning is replaced", self._killed_worker),
            ("pin_memory=True is safe with your own copies", self._pinned_batches),
            ("random device_transforms resume exactly", self._resumed_transform),
        ):
            try:
                yield Check(name, check())
            except Exception as error:  # Whatever a driver raises is a result.
                yield Check(name, f"{type(error).__name__}: {error}")

    def speeds(self) -> Iterator[tuple[str, float | str]]:
        """GB/s of each way to the device, or why it could not be measured."""
        settle = partial(backend.synchronize, self.device)
        for name, start in ((BARE, self._bare), (OURS, self._ours), (STOCK, self._stock)):
            try:
                images = start()
                meter.measure_speed(images, len, self.seconds / 4, settle)
                rate = meter.measure_speed(images, len, self.seconds, settle).rate
                del images  # Its workers must not run beside the next one's.
                yield name, rate * self.sample_bytes / 1e9
            except (MemoryError, OSError, RuntimeError) as error:  # Such as a small /dev/shm.
                yield name, meter.last_line(error)

    def _delayed_copies(self) -> str | None:
        with backend.delayed_copies(self._delay()), self._loader(device=self.device) as loader:
            kept = _keep(loader)
            self.route = self._describe_route(loader)
            return self._compare(kept)

    def _killed_worker(self) -> str | None:
        others = set(multiprocessing.active_children())
        with self._loader(device=self.device) as loader, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*It was replaced")
            batches = iter(loader)
            kept = _keep(itertools.islice(batches, 8))
            (set(multiprocessing.active_children()) - others).pop().kill()
            kept += _keep(batches)
            if (restarts := loader.stats().restarts) != 1:
                return f"{restarts} workers were replaced, not 1"
            return self._compare(kept)

    def _pinned_batches(self) -> str | None:
        delay, kept = self._delay(), []
        with self._loader(pin_memory=True) as loader:
            for batch in loader:
                delay()
                kept.append((batch["key"], batch["image"].to(self.device, non_blocking=True)))
            return self._compare(kept)

    def _resumed_transform(self) -> str | None:
        start = partial(self._loader, num_workers=0, device=self.device, device_transform=_draw)
        with start() as whole, start() as resumed:
            batches = iter(whole)
            next(batches)
            resumed.load_state_dict(whole.state_dict())
            draws = [float(draw) for draw in batches]
            if len(set(draws)) < len(draws) // 2:
                return "batches share their random numbers"
            return None if [float(draw) for draw in resumed] == draws else "the numbers differ"

    def _loader(self, batch_size: int = 1, num_workers: int = 2, **options: Any) -> ShardLoader:
        return ShardLoader(
            self._shards,
            batch_size,
            shuffle=True,
            num_workers=num_workers,
            timeout=_PATIENCE_SECONDS if num_workers else 0,
            seed=0,
            rank=0,
            world_size=1,
            **options,
        )

    def _expected(self, number: int) -> Any:
        return self._pattern + np.uint8(number)

    def _compare(self, kept: list[tuple[list[str], torch.Tensor]]) -> str | None:
        if sorted(int(key) for (key,), _ in kept) != list(range(_SAMPLES)):
            return "some samples are missing or repeated"
        wrong = [
            np.count_nonzero(image.cpu().numpy()[0] != self._expected(int(key)))
            for (key,), image in kept
        ]
        if not any(wrong):
            return None
        return (
            f"{sum(wrong):,} bytes are wrong, in {np.count_nonzero(wrong)} of {len(kept)} batches"
        )

    def _delay(self) -> Callable[[], None]:
        """A function that keeps the current stream busy for a while, and returns at once."""
        if not backend.has_streams(self.device):
            return lambda: None
        matrix = torch.ones(4096, 4096, device=self.device)

        def multiply(times: int) -> None:
            for _ in range(times):
                torch.mm(matrix, matrix)

        for _ in range(2):  # The first round loads the kernel.
            start = time.perf_counter()
            multiply(2)
            backend.synchronize(self.device)
            seconds_each = (time.perf_counter() - start) / 2
        return partial(multiply, max(round(_DELAY_SECONDS / seconds_each), 1))

    def _describe_route(self, loader: ShardLoader) -> str:
        stats = loader.stats()
        if stats.pinned:
            return "copied straight from the loader's memory, which is pinned in place"
        if stats.staging_bytes:
            return "staged through pinned buffers, which costs one more copy"
        if backend.has_streams(self.device):
            return "copied from unpinned memory"
        return "no copy" if self.device.type == "cpu" else "a blocking copy"

    def _bare(self) -> Iterator[torch.Tensor]:
        shape = (_TIMED_BATCH_SIZE, self.sample_bytes)
        image = torch.ones(shape, dtype=torch.uint8, pin_memory=backend.has_streams(self.device))
        while True:
            yield image.to(self.device, non_blocking=True, copy=True)

    def _ours(self) -> Iterator[torch.Tensor]:
        with self._loader(_TIMED_BATCH_SIZE, _timed_workers(), device=self.device) as loader:
            yield from (batch["image"] for batch in meter.endless(loader))

    def _stock(self) -> Iterator[torch.Tensor]:
        loader = DataLoader(
            ShardDataset(self._shards),
            _TIMED_BATCH_SIZE,
            sampler=np.tile(np.arange(_SAMPLES), 10_000).tolist(),  # It stalls between epochs.
            num_workers=_timed_workers(),
            pin_memory=backend.has_streams(self.device),
            timeout=_PATIENCE_SECONDS,
        )
        for batch in meter.endless(loader):
            yield batch["image"].to(self.device, non_blocking=True)


def _keep(batches: Iterable[Any]) -> list[tuple[list[str], torch.Tensor]]:
    """Read each batch on the device as a model would: at once, and without making the host wait."""
    return [(batch["key"], batch["image"].clone()) for batch in batches]


def _draw(batch: Any) -> torch.Tensor:
    return torch.rand((), device=batch["image"].device)


def _timed_workers() -> int:
    return min(usable_cores(), _MAX_WORKERS)
