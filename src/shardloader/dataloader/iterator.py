"""A DataLoader's iterator over our workers and ring.

torch's base class draws the seeds and runs the sampler. What makes the run the same is *when*
things happen. The sampler is asked at the moments at which torch asks, since it may share a random
generator with the training loop. And each worker makes the very batches that torch's would.
"""

from __future__ import annotations

import threading
import weakref
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from shardloader import torch_private
from shardloader.dataloader import rings
from shardloader.dataloader.worker import FIRST_PASS, StockBuilder, StockFiller
from shardloader.loading.device.transfer import PinnedTransfer
from shardloader.loading.device.transfer_prefetcher import TransferPrefetcher
from shardloader.loading.order.plan import BatchRequest, PlannedBatch, as_yielded
from shardloader.loading.order.state import Position
from shardloader.loading.prefetch import HELD_BY_CONSUMER, Prefetcher, WorkerPrefetcher
from shardloader.workers.pool import WorkerOptions, require_descriptors, require_start_method

_GRACE_SECONDS = 5.0  # torch waits so long for each worker to end.


class _Requested(Iterator[PlannedBatch]):
    """The batches that the sampler has named and no worker has been given. More may come later."""

    def __init__(self) -> None:
        self.waiting: deque[PlannedBatch] = deque()

    def __next__(self) -> PlannedBatch:
        if not self.waiting:
            raise StopIteration
        return self.waiting.popleft()


class RingIterator(torch_private.StockIterator):
    _ring: rings.Ring | None = None

    def __init__(self, loader: Any) -> None:
        """Starts the workers, or raises WorkerError. No index has been drawn yet."""
        # Before the sampler notices anything.
        require_start_method(loader.multiprocessing_context)
        require_descriptors(loader.num_workers)
        super().__init__(loader)
        self._loader, self._persistent = weakref.ref(loader), loader.persistent_workers
        self._options = WorkerOptions(
            count=loader.num_workers,
            depth=loader.num_workers * loader.prefetch_factor,
            in_order=loader.in_order,
            timeout=loader.timeout,
            context=loader.multiprocessing_context,
            grace_seconds=_GRACE_SECONDS * loader.num_workers,
        )
        builder = StockBuilder(self.worker_setup)
        self._filler = StockFiller(builder=builder, worker_init_fn=loader.worker_init_fn)
        self._pass, self._failed = FIRST_PASS - 1, False
        self._open(loader)

    def begin_pass(self, loader: Any) -> None:
        self._pass, self._failed = self._pass + 1, False
        self._outstanding = 0  # Batches that the sampler has named, and the loop has not had.
        if not (self._ring and self._ring.is_usable):
            self._open(loader)
        self._guarded(self._finish_last_pass)
        for _ in range(self._options.depth):
            self._request()
        self._guarded(self._prefetcher.ready)  # Hands the requests to the workers.

    def next_batch(self) -> Any:
        if self._ring is None and not self._failed:
            raise StopIteration
        if not (self._ring and self._ring.is_usable):
            self._leave_quietly_at_exit()
            raise RuntimeError(
                "This iterator's pass has ended: it was interrupted, its workers failed, or it "
                "was inherited through a fork. Call iter(loader) again."
            )
        if self._outstanding:
            self._request()
            self._outstanding -= 1
        delivery = self._guarded(self._prefetcher.take)
        if delivery is None:
            if not self._persistent:
                self.stop_workers()
            raise StopIteration
        if delivery.error:
            raise delivery.error
        return delivery.batch.data

    def stop_workers(self) -> None:
        ring, self._ring = self._ring, None
        if ring and ring.is_usable:
            ring.guard.run_if_idle(partial(self._give_back, ring))

    def worker_processes(self) -> list[Any]:
        pool = self._ring and self._ring.resources.pool
        return pool.processes if pool else []

    def _open(self, loader: Any) -> None:
        ring = rings.borrow(loader, self.world_size)
        ring.resources.arena.serve(self._options.depth + HELD_BY_CONSUMER, self._options.count)
        self._prefetcher: Prefetcher = WorkerPrefetcher(self._filler, ring.resources, self._options)
        self._pinning = None
        if pin := self.pin_function:
            accelerator = torch.accelerator
            select = partial(accelerator.set_device_index, accelerator.current_device_index())
            self._pinning = PinnedTransfer(select, pin)
            self._prefetcher = TransferPrefetcher(self._prefetcher, self._pinning, ring.stats)
        self._ring, self._requested = ring, _Requested()
        self._guarded(self._prefetcher.start, self._requested, self.base_seed)

    def _finish_last_pass(self) -> None:
        """After a `break`, torch's workers still make what was asked for. That draws numbers."""
        while self._prefetcher.take() is not None:
            pass
        self._requested = _Requested()
        self._prefetcher.start(self._requested, self.base_seed)

    def _request(self) -> None:
        try:
            indices = as_yielded(self.next_indices())
        except StopIteration:
            return
        request = BatchRequest(indices, self.datapipe_seed, self._pass, rank=0)
        self._requested.waiting.append(PlannedBatch(request, Position(), last=False))
        self._outstanding += 1

    def _guarded(self, action: Any, *arguments: Any) -> Any:
        assert self._ring is not None
        try:
            return self._ring.guard.run(action, *arguments)
        except BaseException:  # Such as Ctrl-C between two lines: trust no worker's queue now.
            self._failed = True
            self._leave_quietly_at_exit()
            self.stop_workers()
            raise

    def _leave_quietly_at_exit(self) -> None:
        """A daemon thread may still be taking batches when the exit handlers close the ring."""
        if self._ring and self._ring.guard.closed and threading.current_thread().daemon:
            raise SystemExit

    def _give_back(self, ring: rings.Ring) -> None:
        self._prefetcher.stop()
        if self._pinning:
            self._pinning.close()
        if (loader := self._loader()) is not None:
            rings.give_back(loader, ring)
