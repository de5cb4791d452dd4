"""ShardLoader's workers: they look like stock ones, but seed each batch by its position."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from importlib.util import find_spec
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import torch

from shardloader import torch_private
from shardloader.datasets.fields import Casts
from shardloader.datasets.view import snapshot_of
from shardloader.loading.batch.build import Batch
from shardloader.loading.batch.choose import Batching, choose_builder
from shardloader.loading.batch.repeats import OwnedGenerators, Stream
from shardloader.loading.batch.seeds import Seeder
from shardloader.loading.batch.worker import BatchFiller
from shardloader.loading.order.plan import BatchRequest
from shardloader.ring.allocator import Allocator
from shardloader.sampling.order import mix


@dataclass(eq=False, kw_only=True)
class SeededFiller(BatchFiller):
    """`batching` and `late_casts` are what `builder` was chosen by."""

    batching: Batching
    late_casts: Casts

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        _ByValuePickler(file, self.builder.dataset).dump(vars(self))
        return _rebuild, (file.getvalue(),)

    def _become_worker(self, worker: int, workers: int) -> None:
        self._seeder: Seeder | None = None
        self._owned: OwnedGenerators | None = None
        # With the old seed, a generator that worker_init_fn seeds would repeat its draws.
        dataset, seed = self.builder.dataset, self.base_seed + worker + workers * self._renewals
        user_code = dataset, self.builder.collate_fn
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

    def _build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        if self._seeder:
            self._seeder.seed(request.key)
        return super()._build(request, allocator)

    def _newly_used_generators(self) -> list[Stream]:
        return self._owned.newly_used() if self._owned else []


class _ByValuePickler(ForkingPickler):
    """Sends a dataset to a spawned worker without moving its tensors to /dev/shm.

    Tensors that the user has shared already stay shared. A DataPipe's lambdas go by dill where that
    is installed, as under the stock loader.
    """

    def __init__(self, file: io.BytesIO, dataset: Any) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._uses_dill = torch_private.is_any_datapipe(dataset) and find_spec("dill") is not None

    def reducer_override(self, value: Any) -> Any:
        if self._uses_dill and _has_no_name(value):
            import dill

            return dill.loads, (dill.dumps(value),)
        if isinstance(value, torch.Tensor):
            by_value = not (value.layout is torch.strided and value.is_shared())
        else:
            by_value = torch_private.is_unshared_storage(value)
        return value.__reduce_ex__(pickle.HIGHEST_PROTOCOL) if by_value else NotImplemented


def _has_no_name(value: Any) -> bool:
    """Whether it is a lambda, or a function or class that was defined inside a function."""
    return isinstance(value, FunctionType | type) and "<" in value.__qualname__


def _rebuild(data: bytes) -> SeededFiller:
    return SeededFiller(**pickle.loads(data))
