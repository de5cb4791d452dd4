"""Turn a job into a batch. The same code runs in a worker and in the training process."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.utils.data

from shardloader.errors import FormatError
from shardloader.loading.collation import default_collate
from shardloader.loading.dataset import ShardBacked, ShardDataset
from shardloader.loading.failures import with_note
from shardloader.loading.schedule import Job, in_batches
from shardloader.loading.subsets import in_range
from shardloader.ring.layout import Room
from shardloader.sampling.order import hashed
from shardloader.schema import Array

_MAX_LISTED = 32
Collate = Callable[[Any], Any]


class Made(NamedTuple):
    batch: Any = None
    samples: int = 0  # 0 means no batch: all were skipped, or an IterableDataset has ended.
    skipped: Sequence[str] = ()
    substituted: bool = False
    transform_seconds: float = 0.0


class Maker:
    """`batched` is False for batch_size=None, where a job's one sample is the batch."""

    runs_user_code = True
    seeds_each_batch = True
    can_redo = True

    def __init__(self, dataset: Any, collate_fn: Collate | None, batched: bool) -> None:
        self.dataset, self.collate_fn, self.batched = dataset, collate_fn, batched

    def make(self, job: Job, room: Room) -> Made:
        raise NotImplementedError

    def describe(self, job: Job) -> str:
        raise NotImplementedError

    def _collate(self, samples: Any, job: Job, room: Room) -> Any:
        try:
            if not self.batched:
                return (self.collate_fn or torch.utils.data.default_convert)(samples[0])
            # A user's function gets no slot memory, since it might keep some for a later batch.
            if self.collate_fn and self.collate_fn is not torch.utils.data.default_collate:
                return self.collate_fn(samples)
            return self._default_collate(samples, room)
        except Exception as error:
            raise _noted(error, f"while collating {self.describe(job)}")  # noqa: B904

    def _default_collate(self, samples: Any, room: Room) -> Any:
        return default_collate(samples, room)


class StreamMaker(Maker):
    seeds_each_batch = False  # That would disturb a dataset which seeds itself in __iter__.
    can_redo = False

    def __init__(
        self, dataset: Any, collate_fn: Collate | None, batch_size: int | None, drop_last: bool
    ) -> None:
        super().__init__(dataset, collate_fn, batch_size is not None)
        self._batch_size, self._drop_last = batch_size or 1, drop_last
        self._pass = 0
        self._items: Iterator[Any] | None = None

    def make(self, job: Job, room: Room) -> Made:
        try:
            if job.position != self._pass:
                self._pass, self._items = job.position, None
                self._items = iter(self.dataset)
            batches = in_batches(self._items or (), self._batch_size, self._drop_last)
            samples = next(batches, [])
        except Exception as error:
            raise _noted(error, f"while loading {self.describe(job)}")  # noqa: B904
        if len(samples) < self._batch_size:
            self._items = None
        return Made(self._collate(samples, job, room), len(samples)) if samples else Made()

    def describe(self, job: Job) -> str:
        return f"a batch of {type(self.dataset).__name__}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": 0, "_items": None}


class MapMaker(Maker):
    def __init__(self, dataset: Any, collate_fn: Collate | None, batched: bool, skip: bool) -> None:
        super().__init__(dataset, collate_fn, batched)
        self._skip = skip
        self._transform_seconds = 0.0

    def make(self, job: Job, room: Room) -> Made:
        self._transform_seconds = 0.0
        indices = _as_list(job.indices)
        skipped: list[str] = []
        samples, count = self._load(indices, job, skipped)
        substituted = not count and bool(job.spares)
        for spare in job.spares if substituted else ():
            samples, count = self._load([spare], job, [])
            if count:
                break
        if not count:
            if substituted or not skipped:
                reason = "\n".join(skipped) or "The batch sampler gave an empty batch."
                raise ValueError(f"This batch has no samples, and none can stand in.\n{reason}")
            return Made(skipped=skipped)
        batch = self._collate(samples, job, room)
        return Made(batch, count, skipped, substituted, self._transform_seconds)

    def describe(self, job: Job) -> str:
        return self._name(_as_list(job.indices))

    def _name(self, indices: list[Any]) -> str:
        if len(indices) == 1:
            return f"sample {indices[0]!r}"
        more = f" and {len(indices) - _MAX_LISTED} more" if len(indices) > _MAX_LISTED else ""
        return f"samples {indices[:_MAX_LISTED]}{more}"

    def _load(self, indices: list[Any], job: Job, skipped: list[str]) -> tuple[Any, int]:
        many = getattr(self.dataset, "__getitems__", None) if self.batched else None
        if many and self._loads_many():
            return self._load_many(many, indices, skipped)
        samples = []
        for index, get in zip(indices, self._getters(indices, job), strict=False):
            try:
                samples.append(get(index))
            except Exception as error:
                self._fail(error, [index], skipped)
        return samples, len(samples)

    def _loads_many(self) -> bool:
        return True

    def _getters(self, indices: list[Any], job: Job) -> Sequence[Callable[[Any], Any]]:
        return [self.dataset.__getitem__] * len(indices)

    def _load_many(self, many: Any, indices: list[Any], skipped: list[str]) -> tuple[Any, int]:
        try:
            return many(indices), len(indices)
        except Exception as error:
            batch_error = error
        good = []  # Try them one by one, to name the culprit.
        for index in indices:
            try:
                many([index])
                good.append(index)
            except Exception as error:
                self._fail(error, [index], skipped)
        if len(good) == len(indices):
            self._fail(batch_error, indices, skipped)
            return [], 0
        return (many(good) if good else []), len(good)

    def _fail(self, error: Exception, indices: list[Any], skipped: list[str]) -> None:
        if not self._skip:
            raise _noted(error, f"while loading {self._name(indices)}")
        skipped += [f"{self._name([i])}: {type(error).__name__}: {error}" for i in indices]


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
        own = (source.collate, source._shards.collate, torch.utils.data.default_collate)
        super().__init__(dataset, None if collate_fn in own else collate_fn, batched, skip)
        self.source, self._subset, self.casts = source, subset, casts
        self._overridden = type(source).__getitem__ is not ShardBacked.__getitem__
        self.runs_user_code = bool(self._overridden or self.collate_fn or source._runs_user_code)
        self._direct = batched and not self.runs_user_code
        self.seeds_each_batch = self.runs_user_code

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
            inner = self._inner(in_range(indices[:_MAX_LISTED], len(self.dataset)))
            keys = self.source._shards._keys(self.source._rows(inner))
        name = super()._name(indices)
        return f"{name} (key {', '.join(map(repr, keys))})" if keys else name


def _noted(error: Exception, when: str) -> BaseException:
    noted = with_note(error, f"(raised {when})")
    if noted is not error:
        noted.__cause__ = error
    return noted


def _as_list(indices: Any) -> list[Any]:
    return indices if isinstance(indices, list) else list(indices.tolist())
