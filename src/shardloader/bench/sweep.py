"""Run both loaders over a user's shards at several worker counts, on every rank at once."""

from __future__ import annotations

import gc
import os
import socket
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

from shardloader.bench import meter
from shardloader.datasets.shard_dataset import ShardDataset
from shardloader.loading.device import backend as devices
from shardloader.loading.loader import ShardLoader
from shardloader.loading.order import ranks

OURS, STOCK = "ShardLoader", "DataLoader"
_AS_GOOD = 0.9  # Fewer workers win if they come this close to the best.
_STOCK_TIMEOUT_SECONDS = 120  # It waits for ever if a worker fails to send a batch.


@dataclass(frozen=True)
class Request:
    shards: Path | str
    split: str | None
    batch_size: int
    workers: Sequence[int]
    seconds: float
    device: str | None
    cache: str | None = None
    cache_size: str | None = None


def sweep(request: Request) -> dict[str, Any] | None:
    """The report as JSON-able data; None on every rank but the first."""
    with _process_group():
        rank, world_size = ranks.find_rank(None, None)
        device = _own_device(request.device)
        counts = request.workers or _default_counts(ranks.cores_per_rank(world_size))
        rows = [
            _combine(name, workers, _gather(_trial(name, workers, request, device)))
            for workers in counts
            for name in (OURS, STOCK)
        ]
    ours = [row for row in rows if row["loader"] == OURS and "error" not in row]
    best = max((row["samples_per_second"] for row in ours), default=0)
    good = [row["workers"] for row in ours if row["samples_per_second"] >= _AS_GOOD * best]
    report = {
        "shards": str(request.shards),
        "batch_size": request.batch_size,
        "world_size": world_size,
        "device": request.device,
        "results": rows,
        "recommended_workers": min(good, default=None),
    }
    return None if rank else report


def _trial(
    name: str, workers: int, request: Request, device: torch.device | None
) -> dict[str, Any]:
    gc.collect()
    dataset = ShardDataset(
        request.shards, split=request.split, cache=request.cache, cache_size=request.cache_size
    )
    consumer = _Consumer(device if name == STOCK else None)
    settle = partial(devices.synchronize, device) if device else None
    _gather(None)  # Every rank has ended its last trial.
    idle_shm = meter.shm_in_use()
    batches = meter.endless(_loader(name, dataset, workers, request.batch_size, device))

    def warm_up() -> None:
        meter.measure_speed(batches, consumer, request.seconds / 2)

    def measure() -> dict[str, Any]:
        consumer.samples = consumer.nbytes = 0
        speed = meter.measure_speed(batches, consumer, request.seconds, settle)
        rate = speed.rate * consumer.nbytes / consumer.samples
        memory = meter.measure_memory(batches, consumer, request.seconds / 4, idle_shm)
        return {"speed": speed, "byte_rate": rate, "memory": memory, "node": socket.gethostname()}

    outcome: dict[str, Any] = {}
    for stage in (warm_up, measure):
        try:
            if "error" not in outcome:
                outcome = stage() or {}
        except (MemoryError, OSError, RuntimeError) as error:  # Such as a full /dev/shm: a result.
            outcome = {"error": meter.last_line(error)}
        _gather(None)  # All ranks time the same stretch.
    return outcome


def _loader(
    name: str, dataset: ShardDataset, workers: int, batch_size: int, device: torch.device | None
) -> Any:
    if name == OURS:
        return ShardLoader(dataset, batch_size, shuffle=True, num_workers=workers, device=device)
    sampler: Any = DistributedSampler(dataset) if dist.is_initialized() else None
    return DataLoader(
        dataset,
        batch_size,
        shuffle=sampler is None,
        sampler=sampler,
        num_workers=workers,
        # torch's own collation stacks straight into shared memory, but cannot pad.
        collate_fn=partial(_pad, dataset) if not dataset.snapshot().has_fixed_shapes else None,
        timeout=_STOCK_TIMEOUT_SECONDS if workers else 0,
        persistent_workers=workers > 0,
        pin_memory=device is not None and devices.has_streams(device),
    )


def _pad(dataset: ShardDataset, samples: list[Any]) -> Any:
    batch = dataset.collate(samples)
    if get_worker_info():  # Left to the queue's thread, a full /dev/shm would hang the loader.
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                value.share_memory_()
    return batch


class _Consumer:
    """Counts what arrives, and moves it to the device for a loader that does not."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self.samples = self.nbytes = 0

    def __call__(self, batch: dict[str, Any]) -> int:
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                self.nbytes += value.nbytes
                if self._device:
                    value.to(self._device, non_blocking=True)
        count = len(next(iter(batch.values())))
        self.samples += count
        return count


def _combine(name: str, workers: int, outcomes: list[dict[str, Any]]) -> dict[str, Any]:
    row = {"loader": name, "workers": workers}
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        return {**row, "error": errors[0]}
    nodes: dict[str, list[meter.Memory]] = {}
    for outcome in outcomes:
        nodes.setdefault(outcome["node"], []).append(outcome["memory"])
    rates = [outcome["speed"].rate for outcome in outcomes]
    return {
        **row,
        "samples_per_second": sum(rates),
        "samples_per_second_by_rank": rates,
        "gigabytes_per_second": sum(outcome["byte_rate"] for outcome in outcomes) / 1e9,
        "seconds": outcomes[0]["speed"].seconds,
        "cpu_seconds": sum(outcome["speed"].cpu_seconds for outcome in outcomes),
        # Of the fullest node. Every rank there sees the same /dev/shm.
        "peak_pss_bytes": max(sum(one.pss for one in node) for node in nodes.values()),
        "peak_dev_shm_bytes": max(outcome["memory"].dev_shm for outcome in outcomes),
    }


def _default_counts(cores: int) -> list[int]:
    return sorted({0, min(cores, 32), *(n for n in (1, 2, 4, 8, 16) if n < cores)})


def _own_device(name: str | None) -> torch.device | None:
    if name is None:
        return None
    device = devices.require_device(name)
    if not devices.has_streams(device):
        return device
    if device.index is None:
        device = devices.require_device(f"{device.type}:{os.environ.get('LOCAL_RANK', 0)}")
    devices.select(device)
    return device


def _gather(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextmanager
def _process_group() -> Iterator[None]:
    distributed = ranks.find_rank(None, None)[1] > 1
    if distributed:
        dist.init_process_group("gloo")  # Only results travel between ranks.
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This DataLoader will create")
            yield
        if distributed:  # torch 2.6 deadlocks if the group ends while it frees a gather's tensors.
            dist.barrier()
    finally:
        if distributed:
            dist.destroy_process_group()
