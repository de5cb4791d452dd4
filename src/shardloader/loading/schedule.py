"""The steps of a pass: which samples make each batch, and where the loader stands after it."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from shardloader.loading.progress import Position
from shardloader.sampling.order import draw, mix, permute
from shardloader.sampling.shares import Shares
from shardloader.schema import Array

_POSITIONS_AT_ONCE = 16384  # Ordering costs far less per sample in blocks.
_SPARES = 16


class Job(NamedTuple):
    """What a worker needs to make one batch."""

    indices: Any  # An int64 array, a sampler's list, or None for an IterableDataset.
    epoch_key: int
    position: int
    rank: int
    spares: Any = ()  # Stand-ins, should every sample fail while ranks must stay in step.

    @property
    def key(self) -> int:
        """Seeds the user code that runs for this batch."""
        return mix(self.epoch_key, self.position, self.rank)


class Step(NamedTuple):
    job: Job
    after: Position
    last: bool  # Of this rank's pass.


class Plan(NamedTuple):
    """All that a pass depends on besides the loader's arguments. Equal plans give equal passes."""

    seed: int
    start: Position
    rank: int  # In the job. It seeds augmentation, even when the samples are not split.
    world_size: int
    split: bool  # Whether the loader deals the samples to ranks.
    needs_spares: bool

    @property
    def epoch_key(self) -> int:
        return mix(self.seed, self.start.epoch)

    def next_epoch(self) -> Plan:
        return self._replace(start=Position(self.start.epoch + 1))


@dataclass
class ComputedSchedule:
    """The loader's own order: a function of seed, epoch and position."""

    dataset: Any
    batch_size: int
    shuffle: bool
    cumulative_weights: Array | None
    drop_last: bool
    even_batches: bool

    def describe(self, world_size: int) -> str:
        if self.cumulative_weights is not None:
            return f"weighted {xxhash.xxh3_64_hexdigest(self.cumulative_weights.data)}"
        return "shuffled" if self.shuffle else "sequential"

    def shares(self, plan: Plan) -> Shares:
        total = len(self.dataset)
        start = total if plan.start.finished else min(plan.start.delivered, total)
        world_size = plan.world_size if plan.split else 1
        return Shares(total, start, self.batch_size, world_size, self.drop_last, self.even_batches)

    def length(self, plan: Plan) -> int:
        return self.shares(plan).batches(plan.rank if plan.split else 0)

    def steps(self, plan: Plan) -> Iterator[Step]:
        shares, count = self.shares(plan), self.length(plan)
        key, epoch = plan.epoch_key, plan.start.epoch
        for step, (position, indices, end) in enumerate(self._batches(plan, shares, count)):
            spares: Any = ()
            if plan.needs_spares:
                # Spread over the epoch, since neighbours often share a damaged file.
                following = position + np.arange(1, _SPARES) * max(shares.total // _SPARES, 1)
                spares = self._indices(following, shares.total, key).tolist()
            after = Position(epoch, end, step == shares.steps - 1)
            yield Step(Job(indices, key, position, plan.rank, spares), after, step == count - 1)

    def end(self, plan: Plan) -> Position:
        """Where all ranks stand after the pass, also one that had no last batch."""
        shares = self.shares(plan)
        return Position(plan.start.epoch, shares.end(shares.steps - 1), True)

    def endless_steps(self, plan: Plan) -> Iterator[Step]:
        """This pass and those expected after it, so that prefetching never stalls between them."""
        while self.length(plan):
            yield from self.steps(plan)
            plan = plan.next_epoch()

    def _batches(self, plan: Plan, shares: Shares, count: int) -> Iterator[tuple[int, Array, int]]:
        rank, size, stride = plan.rank if plan.split else 0, self.batch_size, shares.global_batch
        per_block = max(_POSITIONS_AT_ONCE // size, 1)
        for first in range(0, shares.full_steps, per_block):
            steps = np.arange(first, min(first + per_block, shares.full_steps), dtype=np.int64)
            starts = shares.start + steps * stride + rank * size
            positions = np.add.outer(starts, np.arange(size)).reshape(-1)
            rows = self._indices(positions, shares.total, plan.epoch_key).reshape(-1, size)
            ends = starts + (stride - rank * size)
            yield from zip(starts.tolist(), rows, ends.tolist(), strict=True)
        for step in range(shares.full_steps, count):
            span = shares.positions(step, rank)
            positions = np.arange(span.start, span.stop, dtype=np.int64)
            yield (
                span.start,
                self._indices(positions, shares.total, plan.epoch_key),
                shares.end(step),
            )

    def _indices(self, positions: Array, total: int, key: int) -> Array:
        if self.cumulative_weights is not None:
            return draw(positions, self.cumulative_weights, key)
        if positions[-1] >= total:
            positions = positions % total
        return permute(positions, total, key) if self.shuffle else positions


@dataclass
class SamplerSchedule:
    """A user's order. `sampler` yields indices, or whole batches if `batch_size` is None."""

    sampler: Any
    batch_size: int | None
    drop_last: bool

    @property
    def is_stateful(self) -> bool:
        return hasattr(self.sampler, "state_dict") and hasattr(self.sampler, "load_state_dict")

    def describe(self, world_size: int) -> str:
        size: object = self.batch_size or getattr(self.sampler, "batch_size", None)
        return f"a sampler, batch size {size}, world size {world_size}"

    def length(self, plan: Plan) -> int:
        return batch_count(len(self.sampler), self.batch_size, self.drop_last)

    def steps(self, plan: Plan) -> Iterator[Step]:
        start = plan.start
        if start.finished:
            return
        restored = self.is_stateful and start.sampler_state is not None
        if restored:
            self.sampler.load_state_dict(copy.deepcopy(start.sampler_state))
        batches = itertools.islice(self._batches(), 0 if restored else start.delivered, None)
        recent: deque[Any] = deque(maxlen=_SPARES)
        indices, number = next(batches, None), start.delivered
        while indices is not None:
            # Prefetching runs the sampler ahead, so each step carries the state as of itself.
            state, following = self._state(), next(batches, None)
            last = following is None
            after = Position(start.epoch, number + 1, last, self._state() if last else state)
            spares = [*recent, *(following or ())] if plan.needs_spares else ()
            position = (number * plan.world_size + plan.rank) << 24  # Room for any batch's samples.
            yield Step(Job(indices, plan.epoch_key, position, plan.rank, spares), after, last)
            recent.extend(indices[:1])
            indices, number = following, number + 1

    def _batches(self) -> Iterator[list[Any]]:
        if self.batch_size is None:
            return map(list, self.sampler)
        return _in_batches(self.sampler, self.batch_size, self.drop_last)

    def _state(self) -> Any:
        return copy.deepcopy(self.sampler.state_dict()) if self.is_stateful else None


@dataclass
class StreamSchedule:
    """An IterableDataset orders itself: every step asks for one more batch of the same pass."""

    dataset: Any
    batch_size: int
    drop_last: bool
    passes: int = 0

    def describe(self, world_size: int) -> str:
        return "an IterableDataset"

    def length(self, plan: Plan) -> int:
        return batch_count(len(self.dataset), self.batch_size, self.drop_last)

    def steps(self, plan: Plan) -> Iterator[Step]:
        self.passes += 1
        job = Job(None, plan.epoch_key, self.passes, plan.rank)
        return itertools.repeat(Step(job, plan.start, False))


Schedule = ComputedSchedule | SamplerSchedule | StreamSchedule


def _in_batches(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        if len(batch) == size or not drop_last:
            yield batch
        if len(batch) < size:
            return


def batch_count(length: int, size: int | None, drop_last: bool) -> int:
    return length // (size or 1) if drop_last else -(-length // (size or 1))
