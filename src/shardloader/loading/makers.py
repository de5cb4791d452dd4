"""Turn a job into a batch. The same code runs in a worker and in the training process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.data

from shardloader.loading.collation import default_collate
from shardloader.loading.failures import with_note
from shardloader.loading.schedule import Job
from shardloader.ring.layout import Room

MAX_LISTED = 32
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

    def is_stale(self) -> bool:
        """Whether the user has since changed something that this maker took a note of."""
        return False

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
        samples: list[Any] = []
        try:
            if job.position != self._pass:
                self._pass, self._items = job.position, None
                self._items = iter(self.dataset)
            # Only next(): a second iter() would restart a dataset that is its own iterator.
            while self._items is not None and len(samples) < self._batch_size:
                samples.append(next(self._items))
        except StopIteration:
            self._items = None
            samples = [] if self._drop_last else samples
        except Exception as error:
            raise _noted(error, f"while loading {self.describe(job)}")  # noqa: B904
        return Made(self._collate(samples, job, room), len(samples)) if samples else Made()

    def describe(self, job: Job) -> str:
        return f"a batch of {type(self.dataset).__name__}"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pass": 0, "_items": None}


class MapMaker(Maker):
    def __init__(self, dataset: Any, collate_fn: Collate | None, batched: bool, skip: bool) -> None:
        super().__init__(dataset, collate_fn, batched)
        self.skips = skip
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
        more = f" and {len(indices) - MAX_LISTED} more" if len(indices) > MAX_LISTED else ""
        return f"samples {indices[:MAX_LISTED]}{more}"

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
        if not self.skips:
            raise _noted(error, f"while loading {self._name(indices)}")
        skipped += [f"{self._name([i])}: {type(error).__name__}: {error}" for i in indices]


def _noted(error: Exception, when: str) -> BaseException:
    noted = with_note(error, f"(raised {when})")
    if noted is not error:
        noted.__cause__ = error
    return noted


def _as_list(indices: Any) -> list[Any]:
    return indices if isinstance(indices, list) else list(indices.tolist())
