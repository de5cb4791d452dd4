"""Build a batch from shards: in one copy, or sample by sample through the user's code."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from shardloader.datasets.cuts import Cut
from shardloader.datasets.fields import Casts, Sample
from shardloader.datasets.snapshot import Snapshot
from shardloader.datasets.view import in_range
from shardloader.errors import ShardLoaderError, StorageError
from shardloader.loading.batch.build import MAX_LISTED, Batch, Collate, IndexedBuilder, Places
from shardloader.loading.order.plan import BatchRequest
from shardloader.per_process import PerProcess
from shardloader.ring.allocator import HEAP, Allocator
from shardloader.sampling.order import hashed
from shardloader.schema import Array
from shardloader.shards.located import SMALL_ROW_BYTES
from shardloader.shards.samples import ALL
from shardloader.storage.cache import Prefetcher, seconds_waited, take_fetched_bytes

_TINY_BATCH_BYTES = 256 << 10  # Gathered sooner than a message makes its round trip.


class SnapshotBuilder(IndexedBuilder):
    """Reads the dataset through its `snapshot`. `casts` are those not left for the device."""

    def __init__(
        self,
        dataset: Any,
        snapshot: Snapshot,
        casts: Casts,
        collate_fn: Collate | None,
        batched: bool,
        skip: bool,
    ) -> None:
        super().__init__(dataset, collate_fn, batched, skip)
        self.snapshot, self.casts = snapshot, casts
        self.runs_user_code = snapshot.runs_user_code or collate_fn is not None
        self.wants_lookahead = snapshot.shards.cache_bytes > 0
        self._prefetcher: PerProcess[Prefetcher] = PerProcess()
        self._has_waited = False

    def build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        if not self.snapshot.shards.cache_bytes:
            return super().build(request, allocator)
        return self._through_cache(request, partial(super().build, request, allocator))

    def exact_bytes(self, batch_size: int) -> int | None:
        if self.runs_user_code or not self.snapshot.has_fixed_shapes:
            return None
        return self.snapshot.batch_bytes(batch_size, self.casts)

    def is_tiny(self, batch_size: int) -> bool:
        if self.runs_user_code:
            return False
        array_bytes = self.snapshot.batch_bytes(batch_size, self.casts)
        return array_bytes + self.snapshot.text_bytes * batch_size <= _TINY_BATCH_BYTES

    def _through_cache(self, request: BatchRequest, build: Callable[[], Batch]) -> Batch:
        """Start prefetching for later batches, and count what `build` has to wait for."""
        # After a wait, expect another: ask for all of this batch at once, and not row by row.
        own = [tuple(request)] if self._has_waited else []
        for wanted in (*own, *request.lookahead):
            self._prefetcher.get(Prefetcher).submit(partial(self._prefetch, wanted))
        before = seconds_waited()
        batch = build()
        waited, nbytes = seconds_waited() - before, take_fetched_bytes()
        self._has_waited = waited > 0
        if not (waited or nbytes):
            return batch
        return batch._replace(fetch_seconds=waited, fetched_bytes=nbytes)

    def _prefetch(self, wanted: Array | tuple[Any, ...]) -> None:
        if isinstance(wanted, tuple):
            self.snapshot.prefetch(*self._indices_and_draws(BatchRequest(*wanted)))
        else:
            self.snapshot.prefetch_whole(wanted)

    def _indices_and_draws(
        self, request: BatchRequest, places: Places | None = None
    ) -> tuple[Array, Array | None]:
        """A draw depends on neither rank nor batch size, so patches resume like any sample."""
        indices = request.indices
        if places is not None and len(places) < len(indices):
            indices = [indices[place] for place in places]
        if isinstance(indices, list):  # The loader's own order comes as an array, and is in range.
            indices = in_range(indices, len(self.snapshot))
        if not self.snapshot.is_random:
            return indices, None
        offsets = np.arange(len(indices)) if places is None else np.array(places)
        positions = hashed(offsets + request.position, request.epoch_key)
        draws = hashed(positions ^ indices.astype(np.uint64), request.epoch_key)
        if self.batched:
            return indices, self.snapshot.in_batch(draws, offsets, len(request.indices))
        return indices, self.snapshot.alone(draws)

    def _stack(self, samples: Any, allocator: Allocator) -> Any:
        return self.snapshot.collate(samples, allocator)

    def _name(self, indices: list[Any]) -> str:
        return super()._name(indices) + keys_note(self.snapshot, indices)


class ShardBatchBuilder(SnapshotBuilder):
    """No user code runs, so each field is copied once: from the shards into the batch."""

    def gains_from_preparing(self, batch_size: int) -> bool:
        """Small rows cost more to locate than to copy."""
        snapshot = self.snapshot
        if snapshot.is_random or snapshot.pads_samples or not snapshot.has_fixed_shapes:
            return False
        small_rows = all(field.max_nbytes < SMALL_ROW_BYTES for field in snapshot.fields.values())
        return small_rows and self.is_tiny(batch_size)

    def prepare(self, requests: Sequence[BatchRequest]) -> list[Callable[[], Batch]]:
        """Locates them all in one cut. Only for the loader's own order, and if nothing is drawn."""
        indices = [request.indices for request in requests]
        try:
            cut = self.snapshot.cut(np.concatenate(indices), None)
        except ShardLoaderError:  # A lost shard must fail only the batches that need it.
            return super().prepare(requests)
        ends = accumulate(map(len, indices), initial=0)
        return [
            partial(self._build_located, request, cut, slice(first, end))
            for request, (first, end) in zip(requests, pairwise(ends), strict=True)
        ]

    def _build_located(self, request: BatchRequest, cut: Cut, span: slice) -> Batch:
        try:
            if not self.snapshot.shards.cache_bytes:
                return self._read_located(cut, span)
            return self._through_cache(request, partial(self._read_located, cut, span))
        except StorageError:  # A second try would wait out the same outage.
            raise
        except ShardLoaderError:
            pass  # The fault may lie in another batch of the cut, or in a sample to leave out.
        return self.build(request, HEAP)

    def _read_located(self, cut: Cut, span: slice) -> Batch:
        return Batch(self.snapshot.read_batch(cut, HEAP, self.casts, span), span.stop - span.start)

    def _build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        try:
            return Batch(self._read(request, allocator, None), len(request.indices))
        except Exception as error:
            read, skipped = partial(self._read, request, allocator), list[str]()
            everything = range(len(request.indices))
            data, places = self._without_culprits(error, read, request, everything, skipped)
            return Batch(data, len(places), skipped)

    def _read(self, request: BatchRequest, allocator: Allocator, places: Places | None) -> Any:
        allocator.clear()
        cut = self.snapshot.cut(*self._indices_and_draws(request, places))
        return self.snapshot.read_batch(cut, allocator, self.casts, ALL)


class ShardSampleBuilder(SnapshotBuilder):
    """Samples are read together, go through `transform` one by one, and are then collated."""

    def _build(self, request: BatchRequest, allocator: Allocator) -> Batch:
        read, transform = partial(self._read, request), self.snapshot.transform
        finish, casts = self.snapshot.finish, self.casts
        finished: list[Any] = []
        skipped: list[str] = []
        seconds, count, at_once = 0.0, len(request.indices), self.snapshot.samples_at_once
        for first in range(0, count, at_once):
            places: Places = range(first, min(first + at_once, count))
            try:
                samples: list[Sample] | None = read(places)
            except Exception as error:
                samples, places = self._without_culprits(error, read, request, places, skipped)
            start = time.perf_counter()
            for place, sample in zip(places, samples or (), strict=True):
                try:
                    finished.append(finish(transform(sample) if transform else sample, casts))
                except Exception as error:
                    self._fail(error, request, [place], skipped)
            seconds += time.perf_counter() - start if transform else 0.0
        data = self._collate(finished, request, allocator) if finished else None
        return Batch(data, len(finished), skipped, transform_seconds=seconds)

    def _read(self, request: BatchRequest, places: Places) -> list[Sample]:
        return self.snapshot.read_samples(*self._indices_and_draws(request, places))


def keys_note(snapshot: Snapshot, indices: list[Any]) -> str:
    """For errors: the keys of these samples, unless the error is that they cannot be read."""
    with suppress(ShardLoaderError, IndexError, TypeError):
        rows = snapshot.rows(in_range(indices[:MAX_LISTED], len(snapshot)))
        if keys := snapshot.shards.keys(rows):
            return f" (key {', '.join(map(repr, keys))})"
    return ""
