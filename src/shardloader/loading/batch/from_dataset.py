"""Build a batch from anybody's dataset, as the stock loader does."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from shardloader import torch_private
from shardloader.datasets.collate import default_collate
from shardloader.datasets.snapshot import Snapshot
from shardloader.datasets.tensors import stacked_bytes
from shardloader.loading.batch.build import Batch, Builder, Collate, IndexedBuilder, Places, as_list
from shardloader.loading.batch.exceptions import noted
from shardloader.loading.batch.from_shards import keys_note
from shardloader.loading.order.plan import BatchRequest
from shardloader.ring.allocator import Allocator


class MapDatasetBuilder(IndexedBuilder):
    """A ShardView's subclass with its own __getitem__ has a `snapshot`, which pads its batches."""

    def __init__(
        self,
        dataset: Any,
        snapshot: Snapshot | None,
        collate_fn: Collate | None,
        batched: bool,
        skip: bool,
    ) -> None:
        super().__init__(dataset, collate_fn, batched, skip)
        self._snapshot = snapshot

    def _build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        skipped: list[str] = []
        in_bulk = self.batched and self._snapshot is None
        if in_bulk and getattr(self.dataset, "__getitems__", None):
            samples, count = self._get_in_bulk(request, skipped)
        else:
            samples = self._get_each(request, skipped)
            count = len(samples)
        return Batch(self._collate(samples, request, allocator) if count else None, count, skipped)

    def _get_each(self, request: BatchRequest, skipped: list[str]) -> list[Any]:
        samples = []
        for place, index in enumerate(as_list(request.indices)):
            try:
                samples.append(self.dataset[index])
            except Exception as error:
                self._fail(error, request, [place], skipped)
        return samples

    def _get_in_bulk(self, request: BatchRequest, skipped: list[str]) -> tuple[Any, int]:
        """What __getitems__ returns need not be a list, so the count comes with it."""
        indices = as_list(request.indices)

        def get(places: Places) -> Any:
            return self.dataset.__getitems__([indices[place] for place in places])

        places: Places = range(len(indices))
        try:
            samples = get(places)
        except Exception as error:
            samples, places = self._without_culprits(error, get, request, places, skipped)
        return samples, len(places)

    def _fail_together(
        self, error: Exception, request: BatchRequest, places: Places, skipped: list[str]
    ) -> None:
        self._fail(error, request, places, skipped)  # The user's code failed, which may be skipped.

    def _stack(self, samples: Any, allocator: Allocator) -> Any:
        if self._snapshot is None:
            allocator.expect(stacked_bytes(samples))
            return default_collate(samples, allocator)
        return self._snapshot.collate(samples, allocator)

    def _name(self, indices: list[Any]) -> str:
        name = super()._name(indices)
        return name if self._snapshot is None else name + keys_note(self._snapshot, indices)


class IterableDatasetBuilder(Builder):
    """A request's `position` is the number of the pass, and asks for one more batch of it."""

    is_repeatable = False

    def __init__(
        self, dataset: Any, collate_fn: Collate | None, batch_size: int | None, drop_last: bool
    ) -> None:
        super().__init__(dataset, collate_fn, batch_size is not None)
        self._batch_size, self._drop_last = batch_size or 1, drop_last
        self._pass = 0
        self._items: Iterator[Any] | None = None

    def build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        samples: list[Any] = []
        try:
            if request.position != self._pass:
                self._begin_pass(request)
            # Only next(): a second iter() would restart a dataset that is its own iterator.
            while self._items is not None and len(samples) < self._batch_size:
                samples.append(next(self._items))
        except StopIteration:
            self._items = None
            samples = [] if self._drop_last else samples
        except Exception as error:
            raise noted(error, f"while loading {self.describe(request)}")  # noqa: B904
        if not samples:
            return Batch(exhausted=True)
        return Batch(self._collate(samples, request, allocator), len(samples))

    def describe(self, request: BatchRequest) -> str:
        return f"a batch of {type(self.dataset).__name__}"

    def close(self) -> None:
        self._items = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": 0, "_items": None}

    def _begin_pass(self, request: BatchRequest) -> None:
        self._pass, self._items = request.position, None
        if torch_private.is_datapipe(self.dataset):  # Its shufflers must agree in all workers.
            torch_private.seed_datapipe(self.dataset, request.epoch_key >> 1)
        self._items = iter(self.dataset)

    def _stack(self, samples: Any, allocator: Allocator) -> Any:
        allocator.expect(stacked_bytes(samples))
        return default_collate(samples, allocator)
