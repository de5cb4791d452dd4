"""Host batches for a plan: built on the spot, or ahead of time by workers."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol

from shardloader.loading.batch.build import Batch, Builder
from shardloader.loading.batch.exceptions import Failure
from shardloader.loading.batch.pack import is_worth_lending, unpack
from shardloader.loading.batch.repeats import RepeatWatch
from shardloader.loading.batch.seeds import Seeder
from shardloader.loading.batch.worker import BatchFiller
from shardloader.loading.order.plan import BatchRequest, PlannedBatch
from shardloader.loading.resources import Resources
from shardloader.ring.allocator import SMALL_BYTES, SlotAllocator
from shardloader.ring.pages import NO_PAGES
from shardloader.ring.slots import Slot
from shardloader.workers.pool import WorkerOptions

HELD_BY_CONSUMER = 2  # A for loop still holds one batch while it asks for the next.
_PREPARED_AT_ONCE = 32


class Delivery(NamedTuple):
    planned: PlannedBatch
    batch: Batch
    seconds: float = 0.0  # Spent building it.
    cpu_seconds: float = 0.0  # The part of that in which a processor worked on it.
    lent: bool = False  # Whether it is a view of a slot.
    error: BaseException | None = None


class Prefetcher(Protocol):
    def start(self, plan: Iterator[PlannedBatch], worker_seed: int) -> None:
        """Drop whatever was prefetched and go on with this plan."""

    def take(self) -> Delivery | None:
        """The next batch or its error, or None when there are no more."""

    def ready(self) -> bool:
        """Whether `take` would return without waiting for another process."""

    def stop(self) -> None:
        """End the workers, whatever state they are in. `start` makes new ones."""


class OnDemandPrefetcher:
    """Builds each batch when it is asked for, in a slot if one can be lent."""

    def __init__(self, builder: Builder, resources: Resources) -> None:
        self._builder, self._resources, self._arena = builder, resources, resources.arena
        self._plan: Iterator[PlannedBatch] = iter(())
        self._seeder: Seeder | None = None

    def start(self, plan: Iterator[PlannedBatch], worker_seed: int) -> None:
        self._plan = plan
        if self._builder.runs_user_code and self._builder.is_repeatable:
            self._seeder = Seeder(self._builder.dataset, self._builder.collate_fn)

    def take(self) -> Delivery | None:
        if (planned := next(self._plan, None)) is None:
            return None
        start, cpu_start, lease = time.perf_counter(), time.thread_time(), None
        if slot := self._arena.assign():
            lease = self._resources.lend(slot) if slot.nbytes else None
            if lease is None:
                self._arena.release(slot)
        smallest = 1 if self._resources.transfer else SMALL_BYTES
        allocator = SlotAllocator(lease, slot.pages if slot else NO_PAGES, smallest)
        try:
            with self._seeder.preserved() if self._seeder else nullcontext():
                if self._seeder:
                    self._seeder.seed(planned.request.key)
                batch = self._builder.build(planned.request, allocator)
        except Exception as error:
            return Delivery(planned, Batch(), error=error)
        if batch.exhausted:
            self._plan = iter(())
            return None
        self._resources.note_batch_size(allocator.needed)
        times = time.perf_counter() - start, time.thread_time() - cpu_start
        return Delivery(planned, batch, *times, lent=allocator.used > 0)

    def ready(self) -> bool:
        return True

    def stop(self) -> None:
        self._plan = iter(())
        self._arena.release_unlent()


class TinyBatchPrefetcher:
    """For batches that cost more to locate than to copy: prepares many, and needs no slots."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._prepared: Iterator[tuple[PlannedBatch, Callable[[], Batch]]] = iter(())

    def start(self, plan: Iterator[PlannedBatch], worker_seed: int) -> None:
        self._prepared = _prepare(self._builder, plan)

    def take(self) -> Delivery | None:
        start = time.perf_counter()
        if (prepared := next(self._prepared, None)) is None:
            return None
        planned, build = prepared
        try:
            batch = build()
        except Exception as error:
            return Delivery(planned, Batch(), error=error)
        return Delivery(planned, batch, time.perf_counter() - start)

    def ready(self) -> bool:
        return True

    def stop(self) -> None:
        self._prepared = iter(())


def _prepare(
    builder: Builder, plan: Iterator[PlannedBatch]
) -> Iterator[tuple[PlannedBatch, Callable[[], Batch]]]:
    while some := list(islice(plan, _PREPARED_AT_ONCE)):
        yield from zip(some, builder.prepare([planned.request for planned in some]), strict=True)


@dataclass(eq=False)
class _Ticket:
    request: BatchRequest
    worker: int
    slot: Slot


class WorkerPrefetcher:
    """Workers take turns, as under the stock loader, so the next batch is always at a known one.

    Without `in_order`, a request goes to the least busy worker and the first batch done comes next.
    """

    def __init__(
        self,
        filler: BatchFiller,
        resources: Resources,
        options: WorkerOptions,
        repeats: RepeatWatch | None = None,
    ) -> None:
        self._filler, self._resources, self._arena = filler, resources, resources.arena
        self._options, self._repeats = options, repeats
        self._plan: Iterator[PlannedBatch] = iter(())
        self._sent: deque[PlannedBatch] = deque()
        self._tickets: deque[_Ticket] = deque()
        self._turns: deque[int] = deque()
        self._declined: deque[PlannedBatch] = deque()  # By workers whose stream had ended.

    def start(self, plan: Iterator[PlannedBatch], worker_seed: int) -> None:
        if self._resources.pool is None:
            self._filler.base_seed = worker_seed
            self._pool = self._resources.start_workers(self._filler, self._options)
        self._pool.cancel()
        while self._tickets:  # A slot is safe to reuse only after its worker has answered.
            ticket = self._tickets.popleft()
            self._pool.result(ticket.worker, None)
            self._arena.release(ticket.slot)
        self._plan, self._sent, self._turns = plan, deque(), deque(range(self._options.count))
        self._declined.clear()

    def take(self) -> Delivery | None:
        while True:
            self._submit(at_least_one=True)
            if not self._tickets:
                return None
            ticket = self._next_ticket()
            # Out of order, a batch still moves the position on as the oldest one would have.
            planned = self._sent.popleft()._replace(request=ticket.request)
            delivery = self._receive(ticket, planned)
            if not delivery.batch.exhausted:
                self._submit()
                return delivery
            if ticket.worker in self._turns:  # Its part of the IterableDataset has ended.
                self._turns.remove(ticket.worker)
            self._declined.append(planned)

    def ready(self) -> bool:
        self._submit()
        return bool(self._tickets) and self._pool.has_result(self._tickets[0].worker)

    def stop(self) -> None:
        self._plan, self._turns = iter(()), deque()
        self._tickets.clear()
        self._resources.stop_workers()

    def _submit(self, *, at_least_one: bool = False) -> None:
        while self._turns and len(self._tickets) < self._options.depth:
            slot = self._arena.assign()
            if slot is None and (self._tickets or not at_least_one):
                return
            slot = slot or self._arena.assign_empty()
            planned = self._declined.popleft() if self._declined else next(self._plan, None)
            if planned is None:
                self._arena.release(slot)
                return
            worker = self._next_worker()
            self._sent.append(planned)
            self._tickets.append(_Ticket(planned.request, worker, slot))
            self._pool.submit(worker, tuple(planned.request), slot)

    def _next_worker(self) -> int:
        worker = self._turns[0]
        if not self._options.in_order:
            busy = [ticket.worker for ticket in self._tickets]  # Once for each of its requests.
            worker = min(self._turns, key=busy.count)
        self._turns.rotate(-1)
        return worker

    def _next_ticket(self) -> _Ticket:
        if self._options.in_order:
            return self._tickets.popleft()
        worker = self._pool.first_to_answer(dict.fromkeys(t.worker for t in self._tickets))
        ticket = next(ticket for ticket in self._tickets if ticket.worker == worker)
        self._tickets.remove(ticket)
        return ticket

    def _receive(self, ticket: _Ticket, planned: PlannedBatch) -> Delivery:
        result: Any = self._pool.result(ticket.worker, partial(self._enlarge, ticket))
        if isinstance(result, Failure):
            self._arena.release(ticket.slot)
            return Delivery(planned, Batch(), error=result.rebuild())
        (packed, *rest), (seconds, cpu_seconds), streams = result
        lease = self._resources.lend(ticket.slot) if is_worth_lending(packed) else None
        batch = Batch(unpack(packed, ticket.slot.memory, lease), *rest)
        if lease is None:
            self._arena.release(ticket.slot)
        self._resources.note_batch_size(0)  # Even one that needs no room counts as the first.
        if streams and self._repeats:
            self._repeats.note(streams)
        return Delivery(planned, batch, seconds, cpu_seconds, lease is not None)

    def _enlarge(self, ticket: _Ticket, nbytes: int) -> Slot:
        self._resources.note_batch_size(nbytes)
        ticket.slot = self._arena.enlarge(ticket.slot, nbytes)
        return ticket.slot
