"""Tiny batches cost more to find or to announce than to copy, so they are handled in runs."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch

from shardloader.errors import FormatError
from shardloader.loading.feeds import Delivery, Feed, LocalFeed, Ring
from shardloader.loading.makers import Made, Maker
from shardloader.loading.schedule import Step
from shardloader.loading.shard_maker import ShardMaker
from shardloader.loading.stats import Stats
from shardloader.loading.tensors import TORCH_TYPES, as_tensor, carrier_type
from shardloader.ring.layout import Room


class GatherFeed(LocalFeed):
    """Without workers: locates a run's samples at once, and gathers each batch on demand."""

    def __init__(self, maker: ShardMaker, ring: Ring, run_length: int) -> None:
        super().__init__(maker, ring)
        self._make_run, self._run_length = maker.make_run, run_length
        self._run: Iterator[tuple[Step, Any]] = iter(())

    def start(self, steps: Iterator[Step], worker_seed: int) -> None:
        self._steps, self._run = steps, iter(())

    def take(self) -> Delivery | None:
        start, stats = time.perf_counter(), self._ring.stats
        if (found := next(self._run, None)) is None:
            steps = list(islice(self._steps, self._run_length))
            if not steps:
                return None
            try:
                self._run = zip(steps, self._make_run([step.job for step in steps]), strict=True)
            except FormatError:  # Go one batch at a time, which finds the damaged sample.
                self._run = ((step, None) for step in steps)
            found = next(self._run)
        step, batch = found
        if batch is None:
            return self._make(step)
        stats.copied += 1
        stats.read_seconds += time.perf_counter() - start
        return Delivery(step, Made(batch, len(step.job.indices)))


class SplittingFeed:
    """With workers: asks for a run as one batch, and copies its parts out."""

    def __init__(
        self, feed: Feed, maker: Maker, run_length: int, feed_stats: Stats, stats: Stats
    ) -> None:
        self._feed, self._maker, self._run_length = feed, maker, run_length
        self._feed_stats, self._stats = feed_stats, stats
        self._requested: deque[list[Step]] = deque()
        self._parts: Iterator[Delivery] = iter(())

    def start(self, steps: Iterator[Step], worker_seed: int) -> None:
        self._requested, self._parts = deque(), iter(())
        self._feed.start(_joined(steps, self._run_length, self._requested), worker_seed)

    def take(self) -> Delivery | None:
        if (part := next(self._parts, None)) is None:
            if (whole := self._feed.take()) is None:
                return None
            self._stats.read_seconds += self._feed_stats.read_seconds
            self._feed_stats.read_seconds = 0.0
            run = self._requested.popleft()
            damaged = isinstance(whole.error, FormatError)
            self._parts = map(self._make_alone, run) if damaged else _split(whole, run)
            part = next(self._parts)
        self._stats.copied += part.error is None
        return part

    def stop(self) -> None:
        self._parts = iter(())
        self._feed.stop()

    def _make_alone(self, step: Step) -> Delivery:
        """So that a damaged sample fails its own batch, and not the whole run."""
        try:
            return Delivery(step, self._maker.make(step.job, Room()))
        except FormatError as error:
            return Delivery(step, Made(), error)


def _joined(steps: Iterator[Step], length: int, requested: deque[list[Step]]) -> Iterator[Step]:
    while run := list(islice(steps, length)):
        requested.append(run)
        indices = np.concatenate([step.job.indices for step in run])
        yield run[-1]._replace(job=run[0].job._replace(indices=indices))


def _split(whole: Delivery, run: list[Step]) -> Iterator[Delivery]:
    if whole.error:
        yield from (whole._replace(step=step) for step in run)
        return
    batch = whole.made.batch
    named = isinstance(batch, dict)
    cutters = [_cutter(value) for value in (batch.values() if named else batch)]
    sizes = [len(step.job.indices) for step in run]
    for step, size, end in zip(run, sizes, accumulate(sizes), strict=True):
        values = [cut(slice(end - size, end)) for cut in cutters]
        part = dict(zip(batch, values, strict=True)) if named else tuple(values)
        yield Delivery(step, Made(part, size))


def _cutter(value: torch.Tensor | list[Any]) -> Callable[[slice], Any]:
    if isinstance(value, list):
        return value.__getitem__
    # Copied by NumPy, because torch would wake its threads for so little.
    array, dtype = value.view(TORCH_TYPES[carrier_type(value.dtype)]).numpy(), value.dtype
    return lambda span: as_tensor(array[span].copy(), dtype)
