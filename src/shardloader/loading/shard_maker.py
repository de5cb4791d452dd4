"""Make batches from shard-backed sources: straight into the slot, unless user code runs."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.utils.data

from shardloader.errors import FormatError
from shardloader.loading.dataset import ShardBacked, ShardDataset
from shardloader.loading.makers import MAX_LISTED, Collate, Made, MapMaker
from shardloader.loading.schedule import Job
from shardloader.loading.subsets import in_range, unwrap
from shardloader.ring.layout import Room
from shardloader.sampling.order import hashed
from shardloader.schema import Array


class ShardMaker(MapMaker):
    """`source` is the dataset under the user's Subsets, whose indices are `subset`."""

    def __init__(
        self,
        dataset: Any,
        source: ShardBacked,
        subset: Array | None,
        collate_fn: Collate | None,
        batched: bool,
        skip: bool,
        casts: Mapping[str, torch.dtype],
    ) -> None:
        built_in = (ShardBacked.collate, torch.utils.data.default_collate)
        owner = getattr(collate_fn, "__self__", source)
        if (
            getattr(collate_fn, "__func__", collate_fn) in built_in
            and getattr(owner, "_shards", None) is source._shards
        ):
            collate_fn = None
        super().__init__(dataset, collate_fn, batched, skip)
        self._transforms = source.transform, source._shards.transform
        self.source, self._subset, self.casts = source, subset, casts
        self._overridden = type(source).__getitem__ is not ShardBacked.__getitem__
        self.runs_user_code = bool(self._overridden or self.collate_fn or source._runs_user_code)
        self._direct = batched and not self.runs_user_code
        self.seeds_each_batch = self.runs_user_code

    def is_stale(self) -> bool:
        source, subset = unwrap(self.dataset)
        if source is not self.source:
            return True
        same_subset = subset is None or np.array_equal(in_range(subset, len(source)), self._subset)  # type: ignore[arg-type]
        return not same_subset or self._transforms != (source.transform, source._shards.transform)

    @property
    def gives_named_fields(self) -> bool:
        """Whether a batch still shows which field is which, so that casts can wait."""
        return not (self._overridden or self.collate_fn)

    def make(self, job: Job, room: Room) -> Made:
        if self._direct and len(job.indices):
            # A bad sample or index is rare. The slow way finds out which it is.
            with suppress(FormatError, IndexError, TypeError, ValueError):
                indices = job.indices
                if isinstance(indices, list):
                    indices = in_range(indices, len(self.dataset))
                inner, draws = self._inner(indices), self._draws(indices, job)
                batch = self.source._batch(inner, draws, room, self.casts)
                return Made(self.source._arrange(batch), len(indices))
            room.clear()
        return super().make(job, room)

    @property
    def can_make_runs(self) -> bool:
        plain = self._direct and isinstance(self.source, ShardDataset)
        return plain and self.source._shards._fields.all_small

    def make_run(self, jobs: Sequence[Job]) -> Iterator[Any]:
        """The batches of several jobs with computed indices, each in memory of its own."""
        shards = self.source._shards
        selection = shards._reader.select(self._inner(np.concatenate([j.indices for j in jobs])))
        sizes = [len(job.indices) for job in jobs]
        batches = shards._fields.small_batches(selection, sizes, self.casts)
        return map(shards._arrange, batches) if shards.as_tuple else batches

    def _inner(self, indices: Array) -> Array:
        return indices if self._subset is None else self._subset[indices]

    def _draws(self, indices: Array, job: Job) -> Array | None:
        """Independent of rank and batch size, so that patches resume like any sample."""
        if isinstance(self.source, ShardDataset):
            return None
        positions = hashed(np.arange(len(indices)) + job.position, job.epoch_key)
        return hashed(positions ^ indices.astype(np.uint64), job.epoch_key)

    def _loads_many(self) -> bool:
        return False

    def _getters(self, indices: list[Any], job: Job) -> Sequence[Callable[[Any], Any]]:
        if self._overridden:
            return super()._getters(indices, job)
        jobs = (job._replace(position=job.position + row) for row in range(len(indices)))
        return [partial(self._sample, job=one) for one in jobs]

    def _sample(self, index: Any, job: Job) -> Any:
        indices = in_range([index], len(self.dataset))
        draws = self._draws(indices, job)
        inner = int(self._inner(indices)[0])
        sample = self.source._untransformed(inner, None if draws is None else int(draws[0]))
        if self.source.transform:
            start = time.perf_counter()
            sample = self.source.transform(sample)
            self._transform_seconds += time.perf_counter() - start
        return self.source._finish(sample, self.casts)

    def _default_collate(self, samples: Any, room: Room) -> Any:
        return self.source._collate(samples, room)

    def _name(self, indices: list[Any]) -> str:
        keys = None
        with suppress(FormatError, IndexError, TypeError):
            inner = self._inner(in_range(indices[:MAX_LISTED], len(self.dataset)))
            keys = self.source._shards._keys(self.source._rows(inner))
        name = super()._name(indices)
        return f"{name} (key {', '.join(map(repr, keys))})" if keys else name
