"""The one owner of a loader's resources: arena, workers and transfer, released in reverse."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from shardloader.loading import devices, ranks
from shardloader.loading.feeds import Feed, HostFeed, LocalFeed, Ring, WorkerFeed
from shardloader.loading.filler import BatchFiller
from shardloader.loading.makers import Maker
from shardloader.loading.runs import GatherFeed, SplittingFeed
from shardloader.loading.shard_maker import ShardMaker
from shardloader.loading.stats import Stats
from shardloader.loading.transfer import STAGING_BUFFERS, DeviceMover, MovingFeed, PinnedMover
from shardloader.ring.arena import Arena
from shardloader.workers.pool import WorkerPool

_TINY_BATCH_BYTES = 256 << 10  # Gathered sooner than a message makes its round trip.
_RUN_BATCHES = 16
_MAX_COPYING_WORKERS = 8  # Plain copies fill the memory bus well before this.
_MAX_WORKERS = 16
_HELD_BY_CONSUMER = 2  # A for loop still holds one batch while it asks for the next.

# Kept for good in a forked child. Even unmapping is unsafe there: a driver may have left the
# pinned range out of the fork, and something else may live at that address by now.
_inherited: list[Pipeline] = []


@dataclass(frozen=True)
class Settings:
    batch_size: int | None
    own_order: bool
    num_workers: int | None
    prefetch_factor: int | None
    timeout: float
    worker_init_fn: Callable[[int], None] | None
    multiprocessing_context: Any
    pin_memory: bool
    device: torch.device | None
    memory_limit: int | None
    slot_size: int | None


def choose_workers(maker: Maker, settings: Settings, world_size: int) -> int:
    if settings.num_workers is not None:
        return settings.num_workers
    if not isinstance(maker, ShardMaker) or multiprocessing.current_process().daemon:
        return 0
    cores = ranks.cores_per_rank(world_size)
    if maker.runs_user_code:
        return min(cores, _MAX_WORKERS)
    expects_workers = settings.timeout or settings.worker_init_fn or settings.prefetch_factor
    if _is_tiny(maker, settings) and not expects_workers:
        return 0
    return min(cores, _MAX_COPYING_WORKERS)


class Pipeline:
    def __init__(self, maker: Maker, settings: Settings, world_size: int, stats: Stats) -> None:
        self.pid = os.getpid()
        self.workers = stats.workers = choose_workers(maker, settings, world_size)
        stats.cores = ranks.cores_per_rank(world_size)
        depth = self.workers * (settings.prefetch_factor or 2)
        backend = settings.device and devices.open_backend(settings.device)
        pin_for = devices.pinning_device() if settings.pin_memory and not backend else None
        self.device = backend.device if backend else settings.device
        moves = bool(backend or pin_for)
        run_length = 1 if moves else _run_length(maker, settings, self.workers)
        with ExitStack() as stack:
            self.arena = Arena(
                wanted_slots=max(depth, moves) + _HELD_BY_CONSUMER,
                fillers=self.workers,
                limit=settings.memory_limit,
                local_ranks=ranks.local_ranks(world_size),
                staging_slots=STAGING_BUFFERS if backend and not backend.can_register else 0,
            )
            stack.callback(self.arena.close)
            if nbytes := settings.slot_size or _exact_batch_bytes(maker, settings):
                self.arena.reserve(nbytes * (run_length if self.workers else 1))
            splits = run_length > 1 and self.workers
            counts = Stats() if splits else stats  # The workers' feed would count runs.
            ring = Ring(self.arena, counts, settings.batch_size, _headroom(maker), moves)
            feed: HostFeed = LocalFeed(maker, ring)
            if self.workers:
                filler = BatchFiller(maker, settings.worker_init_fn, moves)
                restart = partial(_count_restart, stats) if maker.can_redo else None
                context = settings.multiprocessing_context or multiprocessing
                arguments = (filler, self.arena, self.workers, context, settings.timeout, restart)
                feed = WorkerFeed(
                    filler, ring, self.workers, depth, partial(WorkerPool, *arguments)
                )
            elif run_length > 1 and isinstance(maker, ShardMaker):
                feed = GatherFeed(maker, ring, run_length)
            self.feed: Feed = feed
            if splits:
                self.feed = SplittingFeed(feed, maker, run_length, counts, stats)
            mover = DeviceMover(backend, self.arena, stats) if backend else None
            if chosen := mover or (pin_for and PinnedMover(pin_for)):
                stack.callback(chosen.close)
                self.feed = MovingFeed(feed, chosen, stats)
            stack.callback(feed.stop)
            self._resources = stack.pop_all()

    def close(self) -> None:
        if os.getpid() == self.pid:
            self._resources.close()
        else:
            _inherited.append(self)


def _exact_batch_bytes(maker: Maker, settings: Settings) -> int | None:
    """Known in advance only where nothing but the shards decides what a batch holds."""
    if not isinstance(maker, ShardMaker) or maker.runs_user_code:
        return None
    batch_size = settings.batch_size if maker.batched else 1
    if batch_size is None:
        return None
    return maker.source._max_batch_bytes(batch_size, maker.casts)


def _is_tiny(maker: Maker, settings: Settings) -> bool:
    nbytes = _exact_batch_bytes(maker, settings)
    return nbytes is not None and nbytes <= _TINY_BATCH_BYTES


def _run_length(maker: Maker, settings: Settings, workers: int) -> int:
    """How many tiny batches to handle at once. A user's sampler is never run that far ahead."""
    tiny = settings.own_order and _is_tiny(maker, settings)
    if not (tiny and isinstance(maker, ShardMaker) and maker.can_make_runs):
        return 1
    # A run in a slot needs a larger one, and could not be split if samples were left out.
    if workers and (settings.memory_limit or settings.slot_size or maker.skips):
        return 1
    return _RUN_BATCHES


def _headroom(maker: Maker) -> float:
    """Room to spare beyond the first batch: more where shapes are known to vary."""
    varies = isinstance(maker, ShardMaker) and maker.source._shards._padding.varying
    return 2.0 if varies else 1.25


def _count_restart(stats: Stats) -> None:
    stats.restarts += 1
