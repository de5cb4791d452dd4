"""Keep one batch on its way to the device while the one before is in use."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardloader.loading.device.transfer import Transfer
from shardloader.loading.order.plan import PlannedBatch
from shardloader.loading.prefetch import Delivery, Prefetcher
from shardloader.loading.stats import Stats

_Underway = tuple[Delivery, Callable[[], Any] | None]  # With the call that gives the moved batch.


class TransferPrefetcher:
    """A prefetcher that moves the batches of `host`."""

    def __init__(self, host: Prefetcher, transfer: Transfer, stats: Stats) -> None:
        self._host, self._transfer, self._stats = host, transfer, stats
        self._ahead: _Underway | None = None

    def start(self, plan: Iterator[PlannedBatch], worker_seed: int) -> None:
        self._drop()
        self._host.start(plan, worker_seed)

    def take(self) -> Delivery | None:
        self._transfer.retire(wait=not self.ready())
        current, self._ahead = self._ahead or self._begin(), None
        if current is None:
            return None
        delivery, moved = current
        if moved:
            start = time.perf_counter()
            delivery = _with_data(delivery, moved())
            self._stats.transfer_seconds += time.perf_counter() - start
        self._transfer.retire(wait=False)
        if self._host.ready():
            self._ahead = self._begin()
        return delivery

    def ready(self) -> bool:
        return self._ahead is not None or self._host.ready()

    def stop(self) -> None:
        self._drop()
        self._host.stop()

    def _drop(self) -> None:
        self._ahead = None
        self._transfer.retire(wait=True)

    def _begin(self) -> _Underway | None:
        delivery = self._host.take()
        if delivery is None:
            return None
        if not delivery.batch.samples:
            return delivery, None
        start = time.perf_counter()
        with torch.inference_mode(False):  # This batch may be the first of a pass that trains.
            moved = self._transfer.begin(delivery.batch.data)
        self._stats.transfer_seconds += time.perf_counter() - start
        return _with_data(delivery, None), moved


def _with_data(delivery: Delivery, data: Any) -> Delivery:
    return delivery._replace(batch=delivery.batch._replace(data=data))
