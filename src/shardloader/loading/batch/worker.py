"""What a worker process does with a request: look like a stock worker, build, and pack."""

from __future__ import annotations

import io
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from shardloader import torch_private
from shardloader.datasets.fields import Casts
from shardloader.datasets.view import snapshot_of
from shardloader.loading.batch.build import Builder
from shardloader.loading.batch.choose import Batching, choose_builder
from shardloader.loading.batch.exceptions import Failure
from shardloader.loading.batch.pack import pack
from shardloader.loading.batch.repeats import OwnedGenerators
from shardloader.loading.batch.seeds import Seeder
from shardloader.loading.order.schedule import BatchRequest
from shardloader.ring.allocator import SlotAllocator
from shardloader.sampling.order import mix
from shardloader.schema import Array


@dataclass(eq=False)
class BatchFiller:
    """The pool's `Filler`. `batching` and `late_casts` are what `builder` was chosen by."""

    builder: Builder
    batching: Batching
    late_casts: Casts
    worker_init_fn: Callable[[int], None] | None
    for_device: bool
    base_seed: int = 0

    def start(self, worker: int, workers: int) -> None:
        self._worker, self._start_failure = worker, None
        self._seeder: Seeder | None = None
        self._owned: OwnedGenerators | None = None
        try:
            self._become_worker(worker, workers)
        except Exception as error:
            self._start_failure = Failure.capture(error, worker)

    def fill(
        self, job: Any, slot: Array, enlarge: Callable[[int], Array]
    ) -> tuple[Any, ...] | Failure:
        """The fields of a Batch with its data packed, the time taken, and generators first used."""
        if self._start_failure:
            return self._start_failure
        start, request, allocator = time.perf_counter(), BatchRequest(*job), SlotAllocator(slot)
        try:
            if self._seeder:
                self._seeder.seed(request.key)
            data, *rest = self.builder.build(request, allocator)
            seconds = time.perf_counter() - start  # Packing may have to wait for room.
            packed = pack(data, allocator, enlarge, for_device=self.for_device)
        except Exception as error:
            return Failure.capture(error, self._worker)
        return (packed, *rest), seconds, self._owned.newly_used() if self._owned else []

    def describe(self, job: Any) -> str:
        return self.builder.describe(BatchRequest(*job))

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _ByValuePickler(file, pickle.HIGHEST_PROTOCOL).dump(vars(self))
        return _rebuild, (file.getvalue(),)

    def _become_worker(self, worker: int, workers: int) -> None:
        dataset, seed = self.builder.dataset, self.base_seed + worker
        user_code = dataset, self.builder.collate_fn
        torch.set_num_threads(1)
        torch_private.forbid_shared_segments()
        torch_private.set_worker_info(worker, workers, seed, dataset)
        if torch_private.is_datapipe(dataset):
            torch_private.shard_datapipe(dataset, worker, workers)
        if not (self.builder.runs_user_code or self.worker_init_fn):
            return
        seeder = Seeder(*user_code)
        seeder.seed(mix(seed))
        torch.default_generator.manual_seed(seed)  # torch.initial_seed() is the stock recipe.
        if self.worker_init_fn:
            self.worker_init_fn(worker)  # It may give the dataset another transform.
            snapshot = snapshot_of(dataset)
            self.builder = choose_builder(dataset, snapshot, self.batching, self.late_casts)
            seeder = Seeder(*user_code)
        # Seeding each batch would disturb an IterableDataset that seeds itself in __iter__.
        if self.builder.runs_user_code and self.builder.is_repeatable:
            self._seeder, self._owned = seeder, OwnedGenerators(user_code, seeder.generators)


class _ByValuePickler(ForkingPickler):
    """Sends a dataset to a spawned worker without moving its tensors to /dev/shm.

    Tensors that the user has shared already stay shared.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            by_value = not (value.layout is torch.strided and value.is_shared())
        else:
            by_value = torch_private.is_unshared_storage(value)
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if by_value else NotImplemented


def _rebuild(data: bytes) -> BatchFiller:
    return BatchFiller(**pickle.loads(data))
