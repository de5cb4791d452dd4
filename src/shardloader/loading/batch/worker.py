"""What a worker process does with a request: build the batch, and pack it into the slot."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardloader import torch_private
from shardloader.loading.batch.build import Batch, Builder
from shardloader.loading.batch.exceptions import Failure
from shardloader.loading.batch.pack import pack
from shardloader.loading.batch.repeats import Stream
from shardloader.loading.order.plan import BatchRequest
from shardloader.ring.allocator import Allocator, WorkerAllocator


@dataclass(eq=False, kw_only=True)
class BatchFiller(ABC):
    """The pool's `Filler`. ShardLoader's workers and a DataLoader's differ in their seeds."""

    builder: Builder
    worker_init_fn: Callable[[int], None] | None
    for_device: bool = False
    base_seed: int = 0  # Of the seeds that get_worker_info() shows.

    def start(self, worker: int, workers: int, renewals: int) -> None:
        self._worker, self._renewals, self._start_failure = worker, renewals, None
        torch.set_num_threads(1)
        torch_private.forbid_shared_segments()
        try:
            self._become_worker(worker, workers)
        except Exception as error:
            self._start_failure = self._capture(error)

    def fill(self, job: Any, slot: WorkerAllocator) -> tuple[Any, ...] | Failure:
        """The fields of a Batch with its data packed, the times, and generators first used."""
        if self._start_failure:
            return self._start_failure
        start, cpu_start = time.perf_counter(), time.process_time()
        try:
            data, *rest = self._build(BatchRequest(*job), slot)
            times = time.perf_counter() - start - slot.waited, time.process_time() - cpu_start
            packed = pack(data, slot, for_device=self.for_device)
        except Exception as error:
            return self._capture(error)
        return (packed, *rest), times, self._newly_used_generators()

    def stop(self) -> None:
        self.builder.close()

    def describe(self, job: Any) -> str:
        return self.builder.describe(BatchRequest(*job))

    @abstractmethod
    def _become_worker(self, worker: int, workers: int) -> None:
        """Seed the generators, make get_worker_info() answer, and run `worker_init_fn`."""

    def _build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        return self.builder.build(request, allocator)

    def _capture(self, error: Exception) -> Failure:
        return Failure.capture(error, self._worker)

    def _newly_used_generators(self) -> list[Stream]:
        return []
