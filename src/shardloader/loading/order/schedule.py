"""The plan of a pass: which samples make each batch, and where the loader stands after it."""

from __future__ import annotations

import copy
import itertools
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import xxhash

from shardloader.datasets.snapshot import Snapshot
from shardloader.loading import trainers
from shardloader.loading.order.blocks import StoredBlocks
from shardloader.loading.order.plan import BatchRequest, PlannedBatch, as_yielded
from shardloader.loading.order.state import Position
from shardloader.loading.order.weights import Weights
from shardloader.sampling.order import draw, mix, permute
from shardloader.sampling.shares import Evenness, Shares
from shardloader.schema import Array

_POSITIONS_AT_ONCE = 16384  # Ordering costs far less per sample in blocks.
_SPARES = 16


class PassSpec(NamedTuple):
    """All that a pass depends on besides the loader's arguments. Equal specs give equal passes."""

    seed: int
    start: Position
    rank: int  # In the job. It seeds augmentation, even when the samples are not split.
    world_size: int
    needs_spares: bool
    snapshot: Snapshot | None  # It may know a shuffle that reads faster.
    # The schedule fills in the rest.
    split: bool = False  # Whether the loader deals the samples to ranks.
    samples: int = 0  # The dataset's length, where the order is the loader's own.
    sampler_share: Any = None  # Stands in for a user's sampler that a trainer would have split.

    @property
    def epoch_key(self) -> int:
        return mix(self.seed, self.start.epoch)

    @property
    def share(self) -> int:
        """Which share of the samples this rank reads. Unless they are split, there is only one."""
        return self.rank if self.split else 0

    def next_epoch(self) -> PassSpec:
        return self._replace(start=Position(self.start.epoch + 1))

    def from_the_start(self) -> PassSpec:
        return self._replace(start=Position(self.start.epoch))


@dataclass
class Schedule(ABC):
    """Turns the spec of a pass into its plan."""

    dataset: Any
    batch_size: int | None  # None if a batch sampler decides.
    drop_last: bool

    can_resume = True  # Whether a pass can begin in the middle of an epoch.
    can_run_ahead = False  # Whether later batches can be planned without the user noticing.
    promised_samples = math.inf  # What len() has said, where the dataset may yield more.

    @property
    def is_random(self) -> bool:
        """Whether the loader itself draws another order for each epoch."""
        return False

    @abstractmethod
    def describe(self, world_size: int) -> str:
        """For saved states, so it must not change between releases."""

    @abstractmethod
    def length(self, spec: PassSpec) -> int: ...

    @abstractmethod
    def plan(self, spec: PassSpec) -> Iterator[PlannedBatch]: ...

    def endless_plan(self, spec: PassSpec) -> Iterator[PlannedBatch]:
        """This pass and any that can be foreseen, so that prefetching never stalls between them."""
        return self.plan(spec)

    def end(self, spec: PassSpec, reached: Position) -> Position:
        """Where all ranks stand after the pass, also one that had no last batch."""
        return reached._replace(finished=True)

    def fill_in(self, spec: PassSpec, *, may_split: bool) -> PassSpec:
        """`spec`, with whatever else this order depends on."""
        return spec

    def shares(self, spec: PassSpec) -> Shares | None:
        """What each rank gets. None if the user's code decides that."""
        return None

    def blocks(self, spec: PassSpec) -> StoredBlocks | None:
        """The order of this pass under shuffle="blocks"."""
        return None

    def batches(self, spec: PassSpec) -> Iterator[list[int]] | None:
        """The indices of each batch. None if the user's code decides them."""
        return None

    def indices(self, spec: PassSpec) -> Iterator[Any]:
        """What a DataLoader's `sampler` yields where the user gave none."""
        return iter(range(len(self.dataset)))

    def largest_batch(self) -> int | None:
        """The most samples in a batch, where that is known."""
        return self.batch_size

    def users_order(self) -> Any:
        """Their sampler, batch sampler or IterableDataset. None for the loader's own order."""
        return None

    def set_epoch(self, epoch: int) -> None:  # noqa: B027
        """Tell whoever keeps an epoch of their own."""

    def default_seed(self, drawn_seed: int, world_size: int) -> int:
        return drawn_seed

    def worker_seed(self, spec: PassSpec) -> int:
        """The base of the seeds that get_worker_info() shows."""
        return mix(spec.epoch_key, spec.rank) >> 2


@dataclass
class ComputedSchedule(Schedule):
    """The loader's own order: a function of seed, epoch and position."""

    batch_size: int
    shuffle: bool | Literal["blocks"]
    weights: Weights | None
    even_batches: Evenness
    _blocks: tuple[Snapshot, StoredBlocks] | None = field(default=None, init=False, repr=False)

    can_run_ahead = True

    @property
    def is_random(self) -> bool:
        return bool(self.shuffle) or self.weights is not None

    def describe(self, world_size: int) -> str:
        if self.weights is not None:
            return f"weighted {xxhash.xxh3_64_hexdigest(self.weights.cumulative().data)}"
        if self.shuffle == "blocks":
            return "shuffled in blocks"
        return "shuffled" if self.shuffle else "sequential"

    def fill_in(self, spec: PassSpec, *, may_split: bool) -> PassSpec:
        return spec._replace(split=may_split, samples=len(self.dataset))

    def largest_batch(self) -> int:
        return min(self.batch_size, len(self.dataset) or 1)

    def default_seed(self, drawn_seed: int, world_size: int) -> int:
        # Ranks must agree on the order, and cannot be asked without communicating.
        return 0 if world_size > 1 else drawn_seed

    def blocks(self, spec: PassSpec) -> StoredBlocks | None:
        if self.shuffle != "blocks" or spec.snapshot is None or not spec.samples:
            return None
        if self._blocks is None or self._blocks[0] is not spec.snapshot:
            self._blocks = spec.snapshot, StoredBlocks(spec.snapshot)
        return self._blocks[1]

    def shares(self, spec: PassSpec) -> Shares:
        total = spec.samples
        start = total if spec.start.finished else min(spec.start.delivered, total)
        world_size = spec.world_size if spec.split else 1
        return Shares(total, start, self.batch_size, world_size, self.drop_last, self.even_batches)

    def length(self, spec: PassSpec) -> int:
        return self.shares(spec).batches(spec.share)

    def plan(self, spec: PassSpec) -> Iterator[PlannedBatch]:
        return self._plan(spec, self._weights(spec))

    def batches(self, spec: PassSpec) -> Iterator[list[int]]:
        return (planned.request.indices.tolist() for planned in self.plan(spec))

    def indices(self, spec: PassSpec) -> Iterator[int]:
        return itertools.chain.from_iterable(self.batches(spec))

    def _weights(self, spec: PassSpec) -> Array | None:
        return self.weights.cumulative() if self.weights and self.length(spec) else None

    def _plan(self, spec: PassSpec, weights: Array | None) -> Iterator[PlannedBatch]:
        shares, count = self.shares(spec), self.length(spec)
        key, epoch, last_number = spec.epoch_key, spec.start.epoch, shares.steps - 1
        order = partial(self._indices, spec, key, weights)
        for number, (position, indices, end) in enumerate(self._batches(spec, shares, order)):
            spares: Any = ()
            if spec.needs_spares:
                # Spread over the epoch, since neighbours often share a damaged file.
                following = position + np.arange(1, _SPARES) * max(shares.total // _SPARES, 1)
                spares = order(following).tolist()
            after = Position(epoch, end, number == last_number)
            request = BatchRequest(indices, key, position, spec.rank, spares)
            yield PlannedBatch(request, after, number == count - 1)

    def end(self, spec: PassSpec, reached: Position) -> Position:
        if spec.start.finished:
            return super().end(spec, reached)
        shares = self.shares(spec)
        return Position(spec.start.epoch, shares.end(shares.steps - 1), True)

    def endless_plan(self, spec: PassSpec) -> Iterator[PlannedBatch]:
        weights = self._weights(spec)  # Once: a change to the dataset must not reach this pass.
        while self.length(spec):
            yield from self._plan(spec, weights)
            spec = spec.next_epoch()

    def _batches(
        self, spec: PassSpec, shares: Shares, order: Callable[[Array], Array]
    ) -> Iterator[tuple[int, Array, int]]:
        rank, size, stride = spec.share, self.batch_size, shares.global_batch
        per_block = max(_POSITIONS_AT_ONCE // size, 1)
        for first in range(0, shares.full_steps, per_block):
            numbers = np.arange(first, min(first + per_block, shares.full_steps), dtype=np.int64)
            starts = shares.start + numbers * stride + rank * size
            positions = np.add.outer(starts, np.arange(size)).reshape(-1)
            rows = order(positions).reshape(-1, size)
            ends = starts + (stride - rank * size)
            yield from zip(starts.tolist(), rows, ends.tolist(), strict=True)
        for number in range(shares.full_steps, shares.batches(rank)):
            span = shares.positions(number, rank)
            positions = np.arange(span.start, span.stop, dtype=np.int64)
            yield span.start, order(positions), shares.end(number)

    def _indices(self, spec: PassSpec, key: int, weights: Array | None, positions: Array) -> Array:
        if weights is not None:
            return draw(positions, weights, key)
        if positions[-1] >= spec.samples:
            positions = positions % spec.samples
        if not self.shuffle:
            return positions
        if spec.snapshot is not None and len(spec.snapshot) == spec.samples:
            return (self.blocks(spec) or spec.snapshot).shuffled(positions, key)
        return permute(positions, spec.samples, key)


@dataclass
class SamplerSchedule(Schedule):
    """A user's order. `sampler` yields indices, or whole batches if `batch_size` is None."""

    sampler: Any

    @property
    def is_stateful(self) -> bool:
        return hasattr(self.sampler, "state_dict") and hasattr(self.sampler, "load_state_dict")

    def describe(self, world_size: int) -> str:
        size: object = self.batch_size or getattr(self.sampler, "batch_size", None)
        return f"a sampler, batch size {size}, world size {world_size}"

    def length(self, spec: PassSpec) -> int:
        sampler = self.sampler if spec.sampler_share is None else spec.sampler_share
        return _batch_count(len(sampler), self.batch_size, self.drop_last)

    def fill_in(self, spec: PassSpec, *, may_split: bool) -> PassSpec:
        if not may_split:
            return spec
        yields_batches = self.batch_size is None
        share = trainers.lightning_share(self.dataset, self.sampler, yields_batches=yields_batches)
        return spec._replace(sampler_share=share)

    def plan(self, spec: PassSpec) -> Iterator[PlannedBatch]:
        if spec.sampler_share is not None:
            share = replace(self, sampler=spec.sampler_share)
            yield from share.plan(spec._replace(sampler_share=None))
            return
        start = spec.start
        if start.finished:
            return
        restored = self.is_stateful and start.sampler_state is not None
        if restored:
            self.sampler.load_state_dict(copy.deepcopy(start.sampler_state))
        batches = itertools.islice(self._batches(), 0 if restored else start.delivered, None)
        recent: deque[Any] = deque(maxlen=_SPARES)
        indices, number = next(batches, None), start.delivered
        while indices is not None:
            # Prefetching runs the sampler ahead, so each batch carries the state as of itself.
            state, following = self._state(), next(batches, None)
            last = following is None
            after = Position(start.epoch, number + 1, last, self._state() if last else state)
            spares = [*recent, *(following or ())] if spec.needs_spares else ()
            position = (number * spec.world_size + spec.rank) << 24  # Room for any batch's samples.
            request = BatchRequest(indices, spec.epoch_key, position, spec.rank, spares)
            yield PlannedBatch(request, after, last)
            recent.extend(indices[:1])
            indices, number = following, number + 1

    def users_order(self) -> Any:
        return self.sampler

    def set_epoch(self, epoch: int) -> None:
        """Pass it on to the sampler, or to the one inside a batch sampler."""
        for sampler in (self.sampler, getattr(self.sampler, "sampler", None)):
            if tell := getattr(sampler, "set_epoch", None):
                tell(epoch)
                return

    def _batches(self) -> Iterator[list[Any]]:
        if self.batch_size is None:
            return (list(map(as_yielded, batch)) for batch in self.sampler)
        return _in_batches(map(as_yielded, self.sampler), self.batch_size, self.drop_last)

    def _state(self) -> Any:
        return copy.deepcopy(self.sampler.state_dict()) if self.is_stateful else None


@dataclass
class StreamSchedule(Schedule):
    """An IterableDataset orders itself: every request asks for one more batch of the same pass."""

    passes: int = 0

    can_resume = False

    def describe(self, world_size: int) -> str:
        return "an IterableDataset"

    def length(self, spec: PassSpec) -> int:
        self.promised_samples = samples = len(self.dataset)
        return _batch_count(samples, self.batch_size, self.drop_last)

    def indices(self, spec: PassSpec) -> Iterator[None]:
        return itertools.repeat(None)

    def plan(self, spec: PassSpec) -> Iterator[PlannedBatch]:
        self.passes += 1
        request = BatchRequest(None, spec.epoch_key, self.passes, spec.rank)
        return itertools.repeat(PlannedBatch(request, spec.start, False))

    def users_order(self) -> Any:
        return self.dataset

    def worker_seed(self, spec: PassSpec) -> int:
        """The same on all ranks: streams shuffle their files by it, and then deal them out."""
        return super().worker_seed(spec._replace(rank=0))


def _in_batches(items: Iterable[Any], size: int, drop_last: bool) -> Iterator[list[Any]]:
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        if len(batch) == size or not drop_last:
            yield batch
        if len(batch) < size:
            return


def _batch_count(length: int, size: int | None, drop_last: bool) -> int:
    return length // (size or 1) if drop_last else -(-length // (size or 1))
