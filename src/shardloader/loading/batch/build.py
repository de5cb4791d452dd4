"""What all ways of building a batch share. The same code runs in workers and without them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch.utils.data

from shardloader.errors import DamagedSample, ShardLoaderError, StorageError
from shardloader.loading.batch.exceptions import noted
from shardloader.loading.order.plan import BatchRequest
from shardloader.ring.allocator import HEAP, Allocator

MAX_LISTED = 32
Collate: TypeAlias = Callable[[Any], Any]
Places: TypeAlias = Sequence[int]  # Positions within a request's indices.
_Loaded = TypeVar("_Loaded")


class Batch(NamedTuple):
    data: Any = None
    samples: int = 0  # 0 means no batch: all were skipped, or the builder is exhausted.
    skipped: Sequence[str] = ()
    substituted: bool = False
    transform_seconds: float = 0.0
    fetch_seconds: float = 0.0
    fetched_bytes: int = 0
    exhausted: bool = False  # Whether the builder has no more batches in this pass.


class Builder(ABC):
    """Turns a request into a batch. `batched` is False where one sample is the whole batch."""

    runs_user_code = True
    # Whether the request alone decides a batch, so that it can be seeded by its position, and
    # redone by another worker.
    is_repeatable = True
    wants_lookahead = False  # Whether it fetches what a request names for later batches.

    def __init__(self, dataset: Any, collate_fn: Collate | None, batched: bool) -> None:
        self.dataset, self.collate_fn, self.batched = dataset, collate_fn, batched

    @abstractmethod
    def build(self, request: BatchRequest, allocator: Allocator) -> Batch: ...

    @abstractmethod
    def describe(self, request: BatchRequest) -> str:
        """For errors: which samples the request is for."""

    def close(self) -> None:  # noqa: B027
        """Let go of a stream that has been begun, so that its `finally` blocks run."""

    def exact_bytes(self, batch_size: int) -> int | None:
        """The size of a batch's arrays, if that is known in advance."""
        return None

    def is_tiny(self, batch_size: int) -> bool:
        """Whether a batch is sure to be built sooner than a worker could be asked for it."""
        return False

    def gains_from_preparing(self, batch_size: int) -> bool:
        """Whether `prepare` is quicker than one `build` for each request."""
        return False

    def prepare(self, requests: Sequence[BatchRequest]) -> list[Callable[[], Batch]]:
        """Do the work that these share. For each, give a call that builds its batch on the heap."""
        return [partial(self.build, request, HEAP) for request in requests]

    @abstractmethod
    def _stack(self, samples: Any, allocator: Allocator) -> Any:
        """Collate, where the user gave no function for that."""

    def _collate(self, samples: Any, request: BatchRequest, allocator: Allocator) -> Any:
        try:
            if not self.batched:
                return (self.collate_fn or torch.utils.data.default_convert)(samples[0])
            if self.collate_fn:  # It gets no slot memory, since it might keep some for later.
                return self.collate_fn(samples)
            return self._stack(samples, allocator)
        except Exception as error:
            raise noted(error, f"while collating {self.describe(request)}")  # noqa: B904


class IndexedBuilder(Builder):
    """For map-style datasets: names the sample behind an error, and leaves it out if asked to."""

    def __init__(self, dataset: Any, collate_fn: Collate | None, batched: bool, skip: bool) -> None:
        super().__init__(dataset, collate_fn, batched)
        self._skip = skip

    def build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        if not len(request.indices):
            raise ValueError("The batch sampler gave an empty batch. Have it leave that out.")
        batch = self._build(request, allocator)
        if batch.samples or not request.spares:
            return batch
        for spare in request.spares:
            stand_in = self._build(request._replace(indices=[spare]), allocator)
            if stand_in.samples:
                return stand_in._replace(skipped=batch.skipped, substituted=True)
        reasons = "\n".join(batch.skipped)
        raise ValueError(f"This batch has no samples, and none can stand in.\n{reasons}")

    def describe(self, request: BatchRequest) -> str:
        return self._name(_picked(request, range(len(request.indices))))

    @abstractmethod
    def _build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        """A batch of those samples that are not skipped."""

    def _name(self, indices: list[Any]) -> str:
        if len(indices) == 1:
            return f"sample {indices[0]!r}"
        more = f" and {len(indices) - MAX_LISTED} more" if len(indices) > MAX_LISTED else ""
        return f"samples {indices[:MAX_LISTED]}{more}"

    def _without_culprits(
        self,
        error: Exception,
        load: Callable[[Places], _Loaded],
        request: BatchRequest,
        places: Places,
        skipped: list[str],
    ) -> tuple[_Loaded | None, Places]:
        """After `load(places)` raised `error`: blame each sample that fails alone, load the rest.

        The same `load` does all of that, so no slower twin can hide that it is broken.
        """
        if len(places) == 1 or _is_never_skipped(error):
            self._fail(error, request, places, skipped)
            return None, ()
        sound = []
        for place in places:
            try:
                load([place])
                sound.append(place)
            except Exception as own_error:
                self._fail(own_error, request, [place], skipped)
        if len(sound) == len(places):
            self._fail_together(error, request, places, skipped)
            return None, ()
        try:
            return (load(sound) if sound else None), sound
        except Exception as later_error:
            self._fail_together(later_error, request, sound, skipped)
            return None, ()

    def _fail_together(
        self, error: Exception, request: BatchRequest, places: Places, skipped: list[str]
    ) -> None:
        """No sample is to blame, as when their shapes do not go together: that is not skipped."""
        raise noted(error, f"while loading {self._name(_picked(request, places))}")

    def _fail(
        self, error: Exception, request: BatchRequest, places: Places, skipped: list[str]
    ) -> None:
        if isinstance(error, StorageError):  # Looking up the samples' keys would wait for it again.
            raise error
        indices = _picked(request, places)
        if not self._skip or _is_never_skipped(error):
            raise noted(error, f"while loading {self._name(indices)}")
        skipped += [f"{self._name([index])}: {type(error).__name__}: {error}" for index in indices]


def as_list(indices: Any) -> list[Any]:
    return indices if isinstance(indices, list) else list(indices.tolist())


def _picked(request: BatchRequest, places: Places) -> list[Any]:
    indices = as_list(request.indices)
    return [indices[place] for place in places]


def _is_never_skipped(error: Exception) -> bool:
    """A missing or changed shard would silently take a whole part of the data with it."""
    return isinstance(error, ShardLoaderError) and not isinstance(error, DamagedSample)
