"""Put the stages together for a dataset as it is now, and start and stop passes through them.

builder  ->  prefetcher (on demand, or workers)  ->  transfer  ->  finish
"""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from shardloader.datasets.augmented import for_batches_of
from shardloader.datasets.snapshot import Snapshot
from shardloader.datasets.view import snapshot_with_stated_roles
from shardloader.loading.batch.build import Builder
from shardloader.loading.batch.choose import Batching, casts_that_can_wait, choose_builder
from shardloader.loading.batch.repeats import RepeatWatch
from shardloader.loading.batch.seeded_worker import SeededFiller
from shardloader.loading.device.finish import Finish
from shardloader.loading.device.transfer_prefetcher import TransferPrefetcher
from shardloader.loading.order import lookahead
from shardloader.loading.order.plan import PlannedBatch
from shardloader.loading.order.schedule import PassSpec, Schedule
from shardloader.loading.prefetch import (
    HELD_BY_CONSUMER,
    OnDemandPrefetcher,
    Prefetcher,
    TinyBatchPrefetcher,
    WorkerPrefetcher,
)
from shardloader.loading.resources import Resources
from shardloader.loading.stats import Stats
from shardloader.workers.pool import WorkerOptions

PREFETCH_FACTOR = 2
_MAX_COPYING_WORKERS = 8  # Plain copies fill the memory bus well before this.
_MAX_WORKERS = 16


@dataclass(frozen=True)
class PipelineOptions:
    """The loader's arguments, as they are when a pass begins. None stands for a default."""

    batching: Batching
    largest_batch: int | None  # The most samples in a batch, where that is known.
    num_workers: int | None
    expects_workers: bool  # Whether an argument was given that only workers have a use for.
    cores: int
    prefetch_factor: int | None
    persistent_workers: bool | None
    in_order: bool
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    slot_size: int | None
    worker_memory: int | None
    device_transform: Callable[[Any], Any] | None


def choose_workers(dataset: Any, snapshot: Snapshot | None, options: PipelineOptions) -> int:
    if options.num_workers is not None:
        return options.num_workers
    if snapshot is None or multiprocessing.current_process().daemon:
        return 0
    builder = choose_builder(dataset, snapshot, options.batching, {})
    if builder.runs_user_code or snapshot.does_real_work:
        return min(options.cores, _MAX_WORKERS)
    is_tiny = options.largest_batch and builder.is_tiny(options.largest_batch)
    if is_tiny and not options.expects_workers:
        return 0
    if snapshot.shards.cache_bytes:  # Fetching and checking take a core for each few hundred MB/s.
        return min(options.cores, _MAX_WORKERS)
    return min(options.cores, _MAX_COPYING_WORKERS)


def keeps_workers(builder: Builder, options: PipelineOptions) -> bool:
    """The user may change their code's state between passes, and expects the next to see it."""
    if options.persistent_workers is None:
        return not builder.runs_user_code
    return bool(options.persistent_workers)


class Pipeline:
    """At most one pass runs through it at a time. `current` is that pass's token."""

    def __init__(
        self,
        dataset: Any,
        snapshot: Snapshot | None,
        schedule: Schedule,
        options: PipelineOptions,
        resources: Resources,
        repeats: RepeatWatch,
        stats: Stats,
    ) -> None:
        self._snapshot, self._options, self.pid = snapshot, options, resources.pid
        self.current: object | None = None
        self._schedule = schedule
        self._prefetched: PassSpec | None = None
        device = resources.device if resources.device and resources.device.type != "cpu" else None
        late_casts = casts_that_can_wait(dataset, snapshot, options.batching) if device else {}
        builder = choose_builder(dataset, snapshot, options.batching, late_casts)
        self.workers = choose_workers(dataset, snapshot, options)
        depth = self.workers * (options.prefetch_factor or PREFETCH_FACTOR)
        self._cache, self._in_flight = lookahead.watch_node_cache(stats), max(depth, 1)
        self._looks_ahead = schedule.can_run_ahead and builder.wants_lookahead

        self.persistent = keeps_workers(builder, options)
        self.in_order = options.in_order or self.workers < 2
        is_foreseeable = schedule.can_run_ahead and not builder.runs_user_code
        self._runs_into_next_pass = is_foreseeable and self.persistent and self.in_order

        stats.workers, stats.cores = self.workers, options.cores
        stats.augments = snapshot is not None and snapshot.is_augmented
        stats.decodes = snapshot is not None and snapshot.decodes
        stats.could_renew = builder.is_repeatable and options.worker_memory is None

        transfers = resources.transfer is not None
        ahead = max(depth, 1) if transfers else depth  # A transfer keeps one batch on its way.
        resources.arena.serve(ahead + HELD_BY_CONSUMER, self.workers)
        size = options.largest_batch
        if nbytes := options.slot_size or (size and builder.exact_bytes(size)):
            resources.arena.fit(nbytes, headroom=1)

        can_prepare = schedule.can_run_ahead and not transfers  # A transfer needs slots.
        self.prefetcher: Prefetcher
        if self.workers:
            filler = SeededFiller(
                builder=builder,
                batching=options.batching,
                late_casts=late_casts,
                worker_init_fn=options.worker_init_fn,
                for_device=transfers,
            )
            worker_options = WorkerOptions(
                count=self.workers,
                depth=depth,
                in_order=self.in_order,
                timeout=options.timeout,
                context=options.multiprocessing_context,
                growth_limit=options.worker_memory,
            )
            self.prefetcher = WorkerPrefetcher(filler, resources, worker_options, repeats)
        elif can_prepare and size and builder.gains_from_preparing(size):
            self.prefetcher = TinyBatchPrefetcher(builder)
        else:
            self.prefetcher = OnDemandPrefetcher(builder, resources)
        if resources.transfer:
            self.prefetcher = TransferPrefetcher(self.prefetcher, resources.transfer, stats)

        self.finish: Finish | None = None
        if device or options.device_transform:
            casts = snapshot.presentation.by_key(late_casts) if snapshot else {}
            known = snapshot
            if known is None and options.device_transform:
                known = snapshot_with_stated_roles(dataset)
            self.finish = Finish(device, casts, for_batches_of(known, options.device_transform))

    def can_serve(self, snapshot: Snapshot | None, options: PipelineOptions) -> bool:
        """Whether the next pass can use these same stages and workers."""
        return self.persistent and snapshot is self._snapshot and options == self._options

    def begin(self, spec: PassSpec) -> None:
        """Start a pass, unless it is the very one that has been prefetched."""
        self.current = object()
        prefetched, self._prefetched = self._prefetched, None
        if spec == prefetched:
            return
        if self._runs_into_next_pass:
            plan = self._schedule.endless_plan(spec)
        else:
            plan = self._schedule.plan(spec)
        try:
            plan = self._with_lookahead(plan, spec)
            self.prefetcher.start(plan, self._schedule.worker_seed(spec))
        except BaseException:
            self.abort()
            raise

    def complete(self, spec: PassSpec, *, had_batches: bool) -> None:
        if not self.persistent:
            self.prefetcher.stop()
        elif self._runs_into_next_pass and had_batches:
            self._prefetched = spec.next_epoch()

    def abort(self) -> None:
        """End the pass and its workers, unless they are the parent's of a fork."""
        self.current = self._prefetched = None
        if self.pid == os.getpid():
            self.prefetcher.stop()

    def _with_lookahead(
        self, plan: Iterator[PlannedBatch], spec: PassSpec
    ) -> Iterator[PlannedBatch]:
        """Behind a cache, name what to fetch for later batches."""
        if not self._looks_ahead or spec.snapshot is None:
            return plan
        shards, size = spec.snapshot.shards, self._schedule.batch_size or 1
        if blocks := self._schedule.blocks(spec):
            return lookahead.by_blocks(plan, shards, blocks, self._cache)
        return lookahead.by_batches(plan, shards, size, self._in_flight, self._cache)
