"""What a worker process does with a job: look like a stock worker, make the batch, pack it."""

from __future__ import annotations

import io
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import IterDataPipe, graph_settings
from torch.utils.data._utils import worker as torch_worker

from shardloader.loading.failures import Failure
from shardloader.loading.makers import Maker
from shardloader.loading.packing import pack
from shardloader.loading.schedule import Job
from shardloader.loading.seeding import Seeder
from shardloader.ring.layout import Room
from shardloader.sampling.order import mix
from shardloader.schema import Array


@dataclass
class BatchFiller:
    maker: Maker
    worker_init_fn: Callable[[int], None] | None
    for_device: bool
    base_seed: int = 0

    def start(self, worker: int, workers: int) -> None:
        self._worker, self._start_failure = worker, None
        try:
            self._become_worker(worker, workers)
        except Exception as error:
            self._start_failure = Failure.capture(error, worker)

    def fill(self, job: Any, slot: Array | None) -> tuple[Any, ...] | Failure:
        """The fields of a Made with its batch packed, the bytes it needed, and the time taken."""
        if self._start_failure:
            return self._start_failure
        start, job, room = time.perf_counter(), Job(*job), Room(slot)
        try:
            if self.maker.seeds_each_batch:
                self._seeder.seed(job.key)
            batch, *rest = self.maker.make(job, room)
            packed = pack(batch, room, for_device=self.for_device)
        except Exception as error:
            return Failure.capture(error, self._worker)
        return (packed, *rest), room.needed, time.perf_counter() - start

    def describe(self, job: Any) -> str:
        return self.maker.describe(Job(*job))

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        arguments = (self.maker, self.worker_init_fn, self.for_device, self.base_seed)
        _ByValuePickler(file, pickle.HIGHEST_PROTOCOL).dump(arguments)
        return _rebuild, (file.getvalue(),)

    def _become_worker(self, worker: int, workers: int) -> None:
        torch.set_num_threads(1)
        # default_collate, and libraries that imitate it, ask for a shared segment per batch.
        torch.UntypedStorage._new_shared = classmethod(_new_private)  # type: ignore[method-assign, assignment]
        dataset, seed = self.maker.dataset, self.base_seed + worker
        torch_worker._worker_info = torch_worker.WorkerInfo(
            id=worker, num_workers=workers, seed=seed, dataset=dataset
        )
        if isinstance(dataset, IterDataPipe):
            graph_settings.apply_random_seed(dataset, torch.Generator().manual_seed(self.base_seed))
            graph_settings.apply_sharding(dataset, workers, worker)
        if self.maker.runs_user_code or self.worker_init_fn:
            self._seeder = Seeder(dataset, self.maker.collate_fn)
            self._seeder.seed(mix(seed))
            torch.default_generator.manual_seed(seed)  # torch.initial_seed() is the stock recipe.
        if self.worker_init_fn:
            self.worker_init_fn(worker)
            self._seeder = Seeder(dataset, self.maker.collate_fn)  # It may have added transforms.


def _new_private(cls: Any, size: int, *, device: Any = "cpu") -> Any:
    return cls(size, device=device)


class _ByValuePickler(ForkingPickler):
    """Sends a dataset to a spawned worker without moving its tensors to /dev/shm.

    Tensors that the user has shared already stay shared.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            shared = value.layout is torch.strided and value.is_shared()
        elif isinstance(value, torch.TypedStorage):
            shared = value._is_shared()
        else:
            return NotImplemented
        return NotImplemented if shared else value.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


def _rebuild(data: bytes) -> BatchFiller:
    return BatchFiller(*pickle.loads(data))
