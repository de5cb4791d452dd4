"""Drive a pipeline through passes, keeping the loader's position and counts true."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from shardloader.errors import WorkerError
from shardloader.loading.feeds import Delivery
from shardloader.loading.pipeline import Pipeline
from shardloader.loading.progress import Progress
from shardloader.loading.schedule import ComputedSchedule, Job, Plan, Schedule
from shardloader.loading.stats import Stats
from shardloader.sampling.order import mix

MAX_FAILED_BATCHES = 10
logger = logging.getLogger("shardloader")


class Runner:
    """At most one pass runs at a time. `current` is its token."""

    def __init__(
        self,
        pipeline: Pipeline,
        schedule: Schedule,
        progress: Progress,
        stats: Stats,
        *,
        persistent: bool,
        prefetch_epochs: bool,
        finish: Callable[[Any, Job], Any] | None,
    ) -> None:
        self.pipeline, self._feed, self._schedule = pipeline, pipeline.feed, schedule
        self._progress, self._stats, self._finish = progress, stats, finish
        self._persistent, self._prefetch_epochs = persistent, prefetch_epochs
        self.current: object | None = None
        self.running = False
        self._plan: Plan | None = None
        self._prefetched: Plan | None = None
        self._failed_in_a_row = 0
        self._returned_at = 0.0

    def begin(self, plan: Plan) -> object:
        self.current, self.running, self._plan = object(), True, plan
        self._returned_at = 0.0
        prefetched, self._prefetched = self._prefetched, None
        if plan != prefetched:
            if self._prefetch_epochs and isinstance(self._schedule, ComputedSchedule):
                steps = self._schedule.endless_steps(plan)
            else:
                steps = self._schedule.steps(plan)
            try:
                if not self._persistent:
                    self._feed.stop()
                self._feed.start(steps, mix(plan.epoch_key, plan.rank) >> 2)
            except BaseException:
                self._abort()
                raise
        return self.current

    def next_batch(self, called_at: float) -> Any:
        stats = self._stats
        if self._returned_at:
            stats.consumer_seconds += called_at - self._returned_at
        while self.running:
            try:
                delivery = self._feed.take()
                if delivery is None or delivery.step.last:
                    self._complete(prefetching=delivery is not None)
            except BaseException:  # Such as Ctrl-C between two lines: trust no worker's queue now.
                self._abort()
                raise
            if delivery is None or not self._accept(delivery):
                continue
            batch = delivery.made.batch
            batch = self._finish(batch, delivery.step.job) if self._finish else batch
            self._progress.advance(delivery.step.after)
            self._returned_at = time.perf_counter()
            if stats.batches:
                stats.wait_seconds += self._returned_at - called_at
            else:
                stats.startup_seconds = self._returned_at - called_at
            stats.batches += 1
            stats.samples += delivery.made.samples
            return batch
        end = self._progress.position._replace(finished=True)
        if (
            self._plan
            and not self._plan.start.finished
            and isinstance(self._schedule, ComputedSchedule)
        ):
            end = self._schedule.end(self._plan)
        self._progress.advance(end)
        raise StopIteration

    def abandon(self, token: object) -> None:
        """The pass's iterator is gone."""
        ours = token is self.current and os.getpid() == self.pipeline.pid
        if ours and self.running and not self._persistent:
            self._abort()

    def _accept(self, delivery: Delivery) -> bool:
        """Raise the delivery's error, or say whether it holds a batch."""
        if delivery.error:
            raise delivery.error
        made = delivery.made
        for reason in made.skipped:
            logger.warning("Skipped %s", reason)
        self._stats.skipped += len(made.skipped)
        if made.samples and not made.substituted:
            self._failed_in_a_row = 0
            return True
        self._failed_in_a_row += 1
        if self._failed_in_a_row >= MAX_FAILED_BATCHES:
            self._abort()
            self._failed_in_a_row = 0
            raise WorkerError(
                f"Every sample of {MAX_FAILED_BATCHES} batches in a row failed; the last was "
                f"{made.skipped[-1]}. Use on_error='raise' to see the traceback."
            )
        return made.substituted

    def _complete(self, *, prefetching: bool) -> None:
        self.running = False
        self._progress.complete_pass()
        if not self._persistent:
            self._feed.stop()
        elif prefetching and self._prefetch_epochs and self._plan:
            self._prefetched = self._plan.next_epoch()

    def _abort(self) -> None:
        self.current, self.running, self._prefetched = None, False, None
        self._feed.stop()


class Pass(Iterator[Any]):
    """Starts at its first next(), since Lightning makes iterators before it sets the epoch."""

    def __init__(
        self, begin: Callable[[], tuple[Runner, object]], length: Callable[[], int]
    ) -> None:
        self._begin, self._length = begin, length  # Bound to the loader: they keep it alive.
        self._runner: Runner | None = None
        self._token: object = None
        self._exhausted = False

    def __len__(self) -> int:
        return self._length()

    def __next__(self) -> Any:
        called_at = time.perf_counter()
        if self._exhausted:
            raise StopIteration
        if self._runner is None:
            self._runner, self._token = self._begin()
        if self._token is not self._runner.current or self._runner.pipeline.pid != os.getpid():
            raise RuntimeError(
                "This iterator's pass has ended: a newer pass started, the loader was closed or "
                "inherited through a fork, or the pass was interrupted. Call iter(loader) again."
            )
        try:
            return self._runner.next_batch(called_at)
        except StopIteration:
            self._exhausted = True
            raise

    def __del__(self) -> None:
        if self._runner:
            self._runner.abandon(self._token)
