"""One pass: take batches from the pipeline, and keep the loader's position and counts true."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from shardloader.errors import WorkerError
from shardloader.loading.guard import CallGuard
from shardloader.loading.order.schedule import PassSpec, Schedule
from shardloader.loading.order.state import Bookmark
from shardloader.loading.pipeline import Pipeline
from shardloader.loading.prefetch import Delivery
from shardloader.loading.stats import Stats

MAX_FAILED_BATCHES = 10
logger = logging.getLogger("shardloader")


class BatchIterator(Iterator[Any]):
    """Starts at its first next(), since Lightning makes iterators before it sets the epoch.

    `begin` and `length` are methods of the loader, so an iterator keeps its loader alive.
    """

    def __init__(
        self,
        begin: Callable[[], tuple[Pipeline, PassSpec]],
        length: Callable[[], int],
        schedule: Schedule,
        bookmark: Bookmark,
        stats: Stats,
        guard: CallGuard,
    ) -> None:
        self._begin, self._length, self._schedule = begin, length, schedule
        self._bookmark, self._stats, self._guard = bookmark, stats, guard
        self._pipeline: Pipeline | None = None
        self._token: object = None
        self._more_to_come, self._exhausted = True, False
        self._failed_in_a_row = self._samples = 0
        self._returned_at = 0.0

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        return self._guard.run(self._next, time.perf_counter())

    @property
    def ended(self) -> bool:
        """Whether the last batch has been taken. Of an IterableDataset, that is known too late."""
        return not self._more_to_come

    def __del__(self) -> None:
        # At exit the guard has been closed, and the modules that it needs may be gone.
        if self._pipeline and not self._guard.closed:
            self._guard.run_if_idle(self._abandon)

    def _next(self, called_at: float) -> Any:
        if self._exhausted:
            raise StopIteration
        self._guard.require_open()
        if self._pipeline is None:
            self._pipeline, self._spec = self._begin()
            self._token = self._pipeline.current
        pipeline = self._pipeline
        if self._token is not pipeline.current or pipeline.pid != os.getpid():
            raise RuntimeError(
                "This iterator's pass has ended: a newer pass started, the loader was inherited "
                "through a fork, or the pass was interrupted. Call iter(loader) again."
            )
        while self._more_to_come:
            delivery = self._take(pipeline)
            if delivery is None or not self._holds_a_batch(delivery, pipeline):
                continue
            data = delivery.batch.data
            if pipeline.finish:
                data = pipeline.finish(data, delivery.planned.request)
            self._count(delivery, called_at)
            self._check_length(delivery.batch.samples)
            self._bookmark.advance(delivery.planned.after)
            return data
        self._exhausted = True
        self._bookmark.advance(self._schedule.end(self._spec, self._bookmark.position))
        raise StopIteration

    def _take(self, pipeline: Pipeline) -> Delivery | None:
        try:
            delivery = pipeline.prefetcher.take()
            if delivery is None or delivery.planned.last:
                self._more_to_come = False
                self._bookmark.complete_pass()
                pipeline.complete(self._spec, had_batches=delivery is not None)
        except BaseException:  # Such as Ctrl-C between two lines: trust no worker's queue now.
            pipeline.abort()
            raise
        return delivery

    def _holds_a_batch(self, delivery: Delivery, pipeline: Pipeline) -> bool:
        """Raises the delivery's error, if it has one."""
        if delivery.error:
            raise delivery.error
        batch = delivery.batch
        for reason in batch.skipped:
            logger.warning("Skipped %s", reason)
            self._stats.skipped += 1
        if batch.samples and not batch.substituted:
            self._failed_in_a_row = 0
            return True
        self._failed_in_a_row += 1
        if self._failed_in_a_row >= MAX_FAILED_BATCHES:
            pipeline.abort()
            raise WorkerError(
                f"Every sample of {MAX_FAILED_BATCHES} batches in a row failed; the last was "
                f"{batch.skipped[-1]}. Use on_error='raise' to see the traceback."
            )
        return batch.substituted

    def _count(self, delivery: Delivery, called_at: float) -> None:
        stats, batch, now = self._stats, delivery.batch, time.perf_counter()
        if self._returned_at:  # Another thread may have called before the last batch went out.
            called_at = max(called_at, self._returned_at)
            stats.consumer_seconds += called_at - self._returned_at
        if stats.batches:
            stats.wait_seconds += now - called_at
        else:
            stats.startup_seconds = now - called_at
        self._returned_at = now
        stats.batches += 1
        stats.samples += batch.samples
        stats.lent += delivery.lent
        stats.copied += not delivery.lent
        stats.read_seconds += delivery.seconds - batch.transform_seconds - batch.fetch_seconds
        stats.cpu_seconds += delivery.cpu_seconds
        stats.fetch_seconds += batch.fetch_seconds
        stats.fetched_bytes += batch.fetched_bytes
        stats.transform_seconds += batch.transform_seconds

    def _check_length(self, samples: int) -> None:
        before, self._samples = self._samples, self._samples + samples
        if before <= (promised := self._schedule.promised_samples) < self._samples:
            warnings.warn(
                f"Length of IterableDataset {type(self._schedule.dataset).__name__} was reported "
                f"to be {promised}, but more samples have come. Each worker runs all of __iter__, "
                "so have that take only its own part, by torch.utils.data.get_worker_info().",
                stacklevel=5,
            )

    def _abandon(self) -> None:
        """Workers that were started for this pass alone end with its iterator."""
        pipeline = self._pipeline
        if pipeline and pipeline.current is self._token and not pipeline.persistent:
            pipeline.abort()
