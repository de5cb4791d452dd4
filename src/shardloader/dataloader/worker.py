"""A DataLoader's worker. Its seeds, its way of fetching and its errors are the stock worker's."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch.utils.data

from shardloader import torch_private
from shardloader.datasets.tensors import stacked_bytes
from shardloader.loading.batch.build import MAX_LISTED, Batch, Builder
from shardloader.loading.batch.exceptions import Failure, subclass_saying
from shardloader.loading.batch.worker import BatchFiller
from shardloader.loading.order.plan import BatchRequest
from shardloader.ring.allocator import HEAP, Allocator

FIRST_PASS = 1


class StockBuilder(Builder):
    """As for any stream, a request's `position` counts passes and `epoch_key` seeds DataPipes."""

    def __init__(self, setup: torch_private.StockWorkerSetup) -> None:
        super().__init__(setup.dataset, setup.collate_fn, setup.batched)
        self.setup, self.is_repeatable = setup, not setup.is_iterable
        self._allocator = HEAP

    def begin_pass(self, number: int) -> None:
        is_default = self.collate_fn is torch.utils.data.default_collate
        # Any other function gets no slot memory, since it might keep some for later.
        collate = self._stack_into_slot if is_default else self.setup.collate_fn
        self._pass, self._fetch = number, self.setup.fetcher(collate)

    def build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        if request.position != self._pass:
            self.setup.seed_datapipe(request.epoch_key)
            self.begin_pass(request.position)
        self._allocator = allocator
        try:
            return Batch(self._fetch(request.indices), samples=1)
        except StopIteration:
            if self.setup.is_iterable:
                return Batch(exhausted=True)
            raise

    def close(self) -> None:
        vars(self).pop("_fetch", None)

    def describe(self, request: BatchRequest) -> str:
        if self.setup.is_iterable:
            return f"a batch of {type(self.dataset).__name__}"
        indices = request.indices
        if not (self.batched and isinstance(indices, list)):
            return f"sample {indices!r}"
        more = " and more" if len(indices) > MAX_LISTED else ""
        return f"samples {indices[:MAX_LISTED]}{more}"

    def _stack_into_slot(self, samples: Any) -> Any:
        return self._stack(samples, self._allocator)

    def _stack(self, samples: Any, allocator: Allocator) -> Any:
        allocator.expect(stacked_bytes(samples))
        with torch_private.segments_from(lambda size: allocator.array((size,), np.dtype("u1"))):
            return torch.utils.data.default_collate(samples)


@dataclass(eq=False, kw_only=True)
class StockFiller(BatchFiller):
    builder: StockBuilder

    def _become_worker(self, worker: int, workers: int) -> None:
        self.builder.setup.become_worker(worker, workers, self.base_seed)
        if self.worker_init_fn:
            self.worker_init_fn(worker)
        self.builder.begin_pass(FIRST_PASS)

    def _capture(self, error: Exception) -> Failure:
        return _StockFailure.capture(error, self._worker)


class _StockFailure(Failure):
    def rebuild(self) -> BaseException:
        original = self.original()
        stock = torch_private.as_reraised(original, self.trace, self.worker)
        if type(stock) is type(original):
            return stock
        # torch makes a RuntimeError of a type that it cannot construct. Be both.
        with suppress(Exception):  # Some types forbid that.
            return _also_runtime_error(original, str(stock))
        return stock


def _also_runtime_error(error: BaseException, text: str) -> BaseException:
    both = subclass_saying(text, type(error), RuntimeError)
    twin: BaseException = both.__new__(both, text)
    vars(twin).update(vars(error))
    return twin
