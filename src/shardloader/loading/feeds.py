"""Host batches for a stream of steps, in order: from workers, or made on the spot."""

from __future__ import annotations

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from shardloader.loading.failures import Failure
from shardloader.loading.filler import BatchFiller
from shardloader.loading.makers import Made, Maker
from shardloader.loading.packing import unpack
from shardloader.loading.schedule import Step
from shardloader.loading.seeding import Seeder
from shardloader.loading.stats import Stats
from shardloader.ring.arena import Arena
from shardloader.ring.layout import SMALL_BYTES, Room
from shardloader.schema import Array
from shardloader.sizes import format_size
from shardloader.workers.pool import WorkerPool


class Delivery(NamedTuple):
    step: Step
    made: Made
    error: BaseException | None = None


class Feed(Protocol):
    def start(self, steps: Iterator[Step], worker_seed: int) -> None:
        """Drop whatever was prefetched and go on with these steps."""

    def take(self) -> Delivery | None:
        """The next step's outcome, or None when there are no more."""

    def stop(self) -> None:
        """End the workers, whatever state they are in. `start` makes new ones."""


class HostFeed(Feed, Protocol):
    def ready(self) -> bool:
        """Whether `take` would return without waiting for another process."""


@dataclass
class Ring:
    """The arena, and the rules for lending and sizing it that both feeds follow."""

    arena: Arena
    stats: Stats
    batch_size: int | None
    headroom: float
    for_device: bool  # Leases then last only until the copy is done, so they need no cap.

    def lease(self, slot: int) -> Array | None:
        return self.arena.lend(slot) if self.for_device or self.arena.can_lend() else None

    def note_size(self, needed: int, samples: int) -> None:
        """Size the arena by the first batch, and report later ones that outgrow it."""
        if needed <= self.arena.slot_bytes:
            return
        if not self.arena.slot_count:
            self.arena.reserve(needed * (self.batch_size or samples) // samples, self.headroom)
            return
        self.stats.oversized += 1
        self.stats.largest_batch_bytes = max(self.stats.largest_batch_bytes, needed)
        if self.stats.oversized == 1:
            warnings.warn(
                f"A batch of {format_size(needed)} outgrew its slot of "
                f"{format_size(self.arena.slot_bytes)}. It arrived whole, but by a slower way. "
                "Set slot_size to the size of the largest batch.",
                RuntimeWarning,
                stacklevel=2,
            )


class LocalFeed:
    def __init__(self, maker: Maker, ring: Ring) -> None:
        self._maker, self._ring = maker, ring
        self._steps: Iterator[Step] = iter(())
        self._seeder: Seeder | None = None

    def start(self, steps: Iterator[Step], worker_seed: int) -> None:
        self._steps = steps
        if self._maker.seeds_each_batch:
            self._seeder = Seeder(self._maker.dataset, self._maker.collate_fn)

    def take(self) -> Delivery | None:
        step = next(self._steps, None)
        return None if step is None else self._make(step)

    def _make(self, step: Step) -> Delivery | None:
        start, ring, arena = time.perf_counter(), self._ring, self._ring.arena
        lease = None
        if (slot := arena.assign()) is not None and (lease := ring.lease(slot)) is None:
            arena.release(slot)
        room = Room(lease, 1 if ring.for_device else SMALL_BYTES)
        try:
            with self._seeder.preserved() if self._seeder else nullcontext():
                if self._seeder:
                    self._seeder.seed(step.job.key)
                made = self._maker.make(step.job, room)
        except Exception as error:
            return Delivery(step, Made(), error)
        if step.job.indices is None and not made.samples:
            self._steps = iter(())
            return None
        ring.note_size(room.needed, made.samples)
        ring.stats.count_batch(made, time.perf_counter() - start, lent=room.used > 0)
        return Delivery(step, made)

    def ready(self) -> bool:
        return True

    def stop(self) -> None:
        self._steps = iter(())
        self._ring.arena.release_unlent()


class _Ticket(NamedTuple):
    step: Step
    worker: int
    slot: int | None


class WorkerFeed:
    """Workers take turns, as under the stock loader, so the next batch is always at a known one."""

    def __init__(
        self,
        filler: BatchFiller,
        ring: Ring,
        workers: int,
        depth: int,
        make_pool: Callable[[], WorkerPool],
    ) -> None:
        self._filler, self._ring, self._arena = filler, ring, ring.arena
        self._workers, self._depth, self._make_pool = workers, depth, make_pool
        self._pool: WorkerPool | None = None
        self._steps: Iterator[Step] = iter(())
        self._tickets: deque[_Ticket] = deque()
        self._turns: deque[int] = deque()

    def start(self, steps: Iterator[Step], worker_seed: int) -> None:
        if self._pool is None:
            self._filler.base_seed = worker_seed
            self._pool = self._make_pool()
            self._pool.start()
        self._pool.cancel()
        while self._tickets:  # A slot is safe to reuse only after its worker has answered.
            _, worker, slot = self._tickets.popleft()
            self._pool.result(worker)
            self._release(slot)
        self._steps, self._turns = steps, deque(range(self._workers))

    def take(self) -> Delivery | None:
        while True:
            self._submit(at_least_one=True)
            if not self._tickets or self._pool is None:
                return None
            ticket = self._tickets.popleft()
            delivery = self._open(ticket, self._pool.result(ticket.worker))
            if delivery.error or delivery.made.samples or ticket.step.job.indices is not None:
                self._submit()
                return delivery
            if ticket.worker in self._turns:  # Its part of the IterableDataset has ended.
                self._turns.remove(ticket.worker)

    def ready(self) -> bool:
        self._submit()
        return bool(self._tickets and self._pool and self._pool.has_result(self._tickets[0].worker))

    def stop(self) -> None:
        pool, self._pool, self._steps = self._pool, None, iter(())
        self._tickets.clear()
        if pool:
            pool.close()
        self._arena.release_unlent()

    def _submit(self, *, at_least_one: bool = False) -> None:
        while self._pool and self._turns and len(self._tickets) < self._depth:
            slot = self._arena.assign()
            # The job that sizes the arena goes without a slot, alone.
            if slot is None and self._needs_slots and (self._tickets or not at_least_one):
                return
            step = next(self._steps, None)
            if step is None:
                self._release(slot)
                return
            worker = self._turns[0]
            self._turns.rotate(-1)
            self._tickets.append(_Ticket(step, worker, slot))
            self._pool.submit(worker, tuple(step.job), slot)

    @property
    def _needs_slots(self) -> bool:
        """False once batches turn out to hold no arrays at all."""
        return bool(self._arena.slot_count) or not self._ring.stats.copied

    def _open(self, ticket: _Ticket, result: Any) -> Delivery:
        step, _, slot = ticket
        if isinstance(result, Failure):
            self._release(slot)
            return Delivery(step, Made(), result.rebuild())
        (packed, *rest), needed, seconds = result
        lease = _Lease(self._ring, slot)
        memory = None if slot is None else self._arena.view(slot)
        made = Made(unpack(packed, memory, lease, for_device=self._ring.for_device), *rest)
        if lease.memory is None:
            self._release(slot)
        self._ring.note_size(needed, made.samples)
        self._ring.stats.count_batch(made, seconds, lent=lease.memory is not None)
        return Delivery(step, made)

    def _release(self, slot: int | None) -> None:
        if slot is not None:
            self._arena.release(slot)


class _Lease:
    """Taken only when a field is worth lending, and then once for the whole batch."""

    def __init__(self, ring: Ring, slot: int | None) -> None:
        self._ring, self._slot = ring, slot
        self.memory: Array | None = None

    def __call__(self) -> Array | None:
        if self._slot is not None:
            self.memory, self._slot = self._ring.lease(self._slot), None
        return self.memory
