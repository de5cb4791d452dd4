"""ShardLoader: the public face. It holds the arguments and the position, and begins each pass."""

from __future__ import annotations

import dataclasses
import multiprocessing
import operator
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import GenericAlias
from typing import Any, Literal

import torch

from shardloader import torch_private
from shardloader.datasets.snapshot import Snapshot
from shardloader.datasets.view import snapshot_of
from shardloader.loading import arguments, trainers
from shardloader.loading.batch.choose import Batching, choose_builder, default_collate_fn
from shardloader.loading.batch.repeats import RepeatWatch
from shardloader.loading.device import backend as devices
from shardloader.loading.guard import CallGuard
from shardloader.loading.iterator import BatchIterator
from shardloader.loading.order import ranks
from shardloader.loading.order.distribution import Distribution
from shardloader.loading.order.resuming import describe_dataset, why_inexact
from shardloader.loading.order.schedule import PassSpec
from shardloader.loading.order.stand_ins import OwnBatchSampler, OwnSampler
from shardloader.loading.order.state import Bookmark, Position, from_state, to_state
from shardloader.loading.pipeline import (
    PREFETCH_FACTOR,
    Pipeline,
    PipelineOptions,
    choose_workers,
    keeps_workers,
)
from shardloader.loading.resources import Resources
from shardloader.loading.stats import Stats
from shardloader.sizes import parse_size

# Order and position are built on these. The stock loader refuses to change them too.
_FIXED = ("dataset", "batch_size", "batch_sampler", "drop_last")


class ShardLoader:
    """Batches from a shard folder or any dataset, through one fixed arena of shared memory.

    DataLoader's arguments keep their positions and meanings. When `source` is a path,
    ShardDataset's keywords are accepted too. Any method may be called from any thread; a signal
    handler may call `state_dict`, `stats`, `len` and `close`.

    Args:
        source: A shard folder or its URL, any map-style dataset, or an IterableDataset.
        batch_size: Samples in a batch on each rank. None turns batching off.
        shuffle: A new order in each epoch, computed from seed and epoch. "blocks" mixes less, and
            keeps neighbours close in time: it is for small samples that outgrow the cache.
        sampler: Yields indices, in place of the loader's own order.
        batch_sampler: Yields the indices of whole batches.
        num_workers: Default: chosen from the cores for shards, and 0 for other datasets.
        collate_fn: Turns a list of samples into a batch.
        pin_memory: Deliver pinned copies, for those who move batches themselves. See `device`.
        drop_last: Leave out a last batch that is short.
        timeout: Seconds to wait for a worker before raising. 0 waits for ever, with warnings.
        worker_init_fn: Runs in each worker as it starts, and gets its number.
        multiprocessing_context: How workers start: "fork", "spawn", "forkserver" or a context.
        generator: The default `seed` is drawn from it.
        prefetch_factor: Batches that each worker prepares ahead. Default: 2.
        persistent_workers: Keep workers between passes. Default: if they run no code of yours.
        pin_memory_device: Ignored, as in current torch.
        in_order: False delivers whichever batch is done first. Resuming mid-epoch is then inexact.
        dataset: Another name for `source`.
        seed: Fixes order and augmentation. Default: drawn once; but 0 for the loader's own order
            on several ranks, so that they agree.
        device: Batches arrive there, copied straight from the pinned arena.
        device_transform: Runs on each batch after it has arrived.
        memory_limit: Ceiling on the batches in flight, in bytes or as "2GB". Default: a quarter of
            the available memory, shared between the ranks of a node.
        slot_size: Room for one batch from the start. Without it, slots grow to fit the batches.
        distributed: Whether to split the samples over ranks. Default: shard-backed datasets do.
        rank: Default: from torch.distributed, else the RANK variable.
        world_size: Default: from torch.distributed, else the WORLD_SIZE variable.
        even_batches: Repeat the fewest samples needed to give all ranks equally many batches.
        weights: Draw with replacement: by one weight per sample, "balanced" by label, or
            "balanced:COLUMN" by a column of the dataset's table.
        on_error: "raise", or "skip" to log a failing sample and leave it out.
        worker_memory: Replace a worker, between two batches, once its private memory has grown by
            more than this, in bytes or as "2GB". For datasets that leak.
        **dataset_options: ShardDataset's keywords, such as `split`, when `source` is a path.
    """

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(
        self,
        source: Any = None,
        batch_size: int | None = 1,
        shuffle: bool | Literal["blocks"] | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Sequence[Any]] | None = None,
        num_workers: int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool | None = None,
        pin_memory_device: str = "",
        in_order: bool = True,
        dataset: Any = None,
        seed: int | None = None,
        device: str | int | torch.device | None = None,
        device_transform: Callable[[Any], Any] | None = None,
        memory_limit: int | str | None = None,
        slot_size: int | str | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        even_batches: bool = True,
        weights: Any = None,
        on_error: Literal["raise", "skip"] = "raise",
        worker_memory: int | str | None = None,
        **dataset_options: Any,
    ) -> None:
        self._given = arguments.as_given(locals())
        if (source is None) == (dataset is None):
            raise TypeError("Give one source: first, or as dataset= like for DataLoader.")
        dataset = arguments.open_source(dataset if source is None else source, dataset_options)
        if shuffle is not None and torch_private.is_datapipe(dataset):
            dataset, shuffle = torch_private.shuffle_datapipe(dataset, bool(shuffle)), None
        if isinstance(batch_sampler, OwnBatchSampler) and batch_size == batch_sampler.batch_size:
            batch_sampler = self._given["batch_sampler"] = None  # Copied from another loader.
        arguments.require_count("prefetch_factor", prefetch_factor, 1)
        self._schedule = arguments.make_schedule(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            weights=weights,
            drop_last=drop_last,
            even_batches=even_batches,
            distributed=distributed,
        )

        # DataLoader's attributes. Those not in _FIXED may be changed, and count from the next pass.
        # Only pin_memory is settled by the first.
        self.dataset, self.drop_last, self._batch_sampler = dataset, drop_last, batch_sampler
        self.batch_size = batch_size if batch_sampler is None else None
        self.num_workers = num_workers
        self.collate_fn, self.worker_init_fn, self.timeout = collate_fn, worker_init_fn, timeout
        self.prefetch_factor, self.persistent_workers = prefetch_factor, persistent_workers
        self.multiprocessing_context, self.in_order = multiprocessing_context, in_order
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        if generator is not None:  # A subclass may have a use of its own for that name.
            self.generator = generator
        if pin_memory and pin_memory_device:
            warnings.warn(
                "pin_memory_device is deprecated, and ignored. See device=.", stacklevel=2
            )

        self._sampler, self._skip = sampler, arguments.skips_errors(on_error, dataset)
        self._expects_workers = bool(timeout or worker_init_fn or prefetch_factor)
        self._device = None if device is None else devices.require_device(device)
        self._device_transform = device_transform
        self._memory_limit = None if memory_limit is None else parse_size(memory_limit)
        self._slot_size = None if slot_size is None else parse_size(slot_size)
        self._worker_memory = arguments.parse_worker_memory(worker_memory, dataset)
        self._sampler_epoch: int | None = None  # In the last pass.
        wants_spares = self._skip and even_batches
        self._distribution = Distribution(
            self._schedule, rank, world_size, distributed, wants_spares
        )
        drawn_seed = 0 if seed is not None else _draw_seed(generator)
        self._bookmark = Bookmark(None if seed is None else operator.index(seed), drawn_seed)
        self._stats, self._repeats = Stats(), RepeatWatch()
        self._last_snapshot: Snapshot | None = None
        self._resources: Resources | None = None
        self._pipeline: Pipeline | None = None
        self._stats.shard_backed = self._snapshot() is not None
        if timeout < 0 or (
            timeout and not choose_workers(dataset, self._snapshot(), self._options(job_size=1))
        ):
            raise ValueError(f"timeout is {timeout}. Give 0, or a positive time and num_workers>0.")
        self._guard = CallGuard()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_guard" in vars(self):
            old = self._as_set(name)
            is_same = value is old or (isinstance(old, int) and value == old)
            if not (is_same or (old is None and isinstance(value, OwnBatchSampler))):
                raise ValueError(f"{name} cannot be changed on a ShardLoader. Make a new one.")
            return
        if name == "multiprocessing_context" and isinstance(value, str):
            value = multiprocessing.get_context(value)
        super().__setattr__(name, value)

    def __len__(self) -> int:
        """The batches of a full epoch on this rank."""
        spec = self._spec(Position())
        if spec.split:
            trainers.measured_while_split.add(self)
        return self._schedule.length(spec)

    def __iter__(self) -> Iterator[Any]:
        """A pass, which starts at its first `next()`. Each pass is a new epoch."""
        return BatchIterator(
            self._begin_pass, self.__len__, self._schedule, self._bookmark, self._stats, self._guard
        )

    @property
    def num_workers(self) -> int:
        """As given, or as chosen."""
        return choose_workers(self.dataset, self._snapshot(), self._options())

    @num_workers.setter
    def num_workers(self, count: int | None) -> None:
        arguments.require_count("num_workers", count, 0)
        arguments.warn_of_many_workers(count)
        self._num_workers = count

    @property
    def prefetch_factor(self) -> int | None:
        """As given, or else 2 where there are workers."""
        return self._as_set("prefetch_factor") or (PREFETCH_FACTOR if self.num_workers else None)

    @prefetch_factor.setter
    def prefetch_factor(self, factor: int | None) -> None:
        vars(self)["prefetch_factor"] = factor

    @property
    def persistent_workers(self) -> bool:
        """As given, or as chosen."""
        if self._as_set("persistent_workers") is None and not self.num_workers:
            return False
        options = self._options()
        builder = choose_builder(self.dataset, self._snapshot(), options.batching, {})
        return keeps_workers(builder, options)

    @persistent_workers.setter
    def persistent_workers(self, persistent: bool | None) -> None:
        vars(self)["persistent_workers"] = persistent

    @property
    def collate_fn(self) -> Callable[[Any], Any]:
        """The user's, or else one that gives the same batches as the loader does without."""
        given: Callable[[Any], Any] | None = self._as_set("collate_fn")
        if given is not None:
            return given
        return default_collate_fn(self.dataset, batched=self._batching().batch_size is not None)

    @collate_fn.setter
    def collate_fn(self, function: Callable[[Any], Any] | None) -> None:
        vars(self)["collate_fn"] = function

    @property
    def generator(self) -> torch.Generator | None:
        """As given. Only the default `seed` is drawn from it, when the loader is made."""
        trainers.warn_if_rebuilt()
        return vars(self).get("generator")

    @generator.setter
    def generator(self, generator: torch.Generator | None) -> None:
        vars(self)["generator"] = generator

    @property
    def sampler(self) -> Any:
        """The user's, or else this rank's indices in the next pass, with `set_epoch`."""
        trainers.warn_if_overfitting()
        if self._sampler is None:
            return OwnSampler(self._schedule, self._next_spec, self.set_epoch)
        return self._sampler

    @property
    def batch_sampler(self) -> Any:
        """The user's, or else the indices of each batch. None where batching is off."""
        if self.batch_size is None:
            return self._batch_sampler
        return OwnBatchSampler(self.sampler, self._schedule, self._next_spec)

    @property
    def epoch(self) -> int:
        """The epoch of the next pass. After load_state_dict, the one to carry on with."""
        return self._bookmark.upcoming.epoch

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of `epoch`, or at a just-loaded position in it.

        Args:
            epoch: Counted from 0. Without this call, each pass is the next epoch.
        """
        self._guard.run(self._bookmark.set_epoch, operator.index(epoch))
        self._schedule.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Seed, epoch and samples delivered, as a small dict that any rank can load."""
        position, seed = self._bookmark.position, self._distribution.seed(self._bookmark)
        state = to_state(position, seed, self._dataset_and_order())
        pipeline, snapshot = self._pipeline, self._snapshot()
        exact = pipeline is None or pipeline.in_order or position.finished or not position.delivered
        state["resumable"] = exact and self._schedule.can_resume
        if snapshot is not None and snapshot.options:
            state["options"] = snapshot.options
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`, under any worker count, batch or world size.

        Args:
            state: What `state_dict` returned, on any rank.
        """
        position, seed = from_state(state, self._dataset_and_order())
        if not self._schedule.can_resume:
            warnings.warn("An IterableDataset cannot resume: it starts again.", stacklevel=2)
            position = Position(position.epoch)
        elif position.delivered and not position.finished:
            order = self._schedule.users_order()
            if reason := why_inexact(state, order, self._snapshot()):
                warnings.warn(reason, stacklevel=2)
        self._guard.run(self._bookmark.load, position, seed)

    def stats(self) -> Stats:
        """A copy of the current times, counts and memory. Print it for advice."""
        stats = dataclasses.replace(self._stats)
        if self._resources:
            arena = self._resources.arena
            stats.arena_bytes, stats.slot_bytes = arena.nbytes, arena.slot_bytes
            stats.slots = arena.capacity if arena.slot_bytes else 0
            stats.slots_wanted = arena.wanted_slots
        return stats

    def close(self) -> None:
        """Stop the workers and free the arena now. Batches already delivered stay valid."""
        self._guard.close()
        if self._pipeline:  # It may have a batch on the device already.
            self._guard.run_if_idle(self._pipeline.abort)

    def __enter__(self) -> ShardLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        made_anew = dict.fromkeys(("_resources", "_pipeline", "_last_snapshot"))
        return {**vars(self), **made_anew, "_guard": CallGuard(self._guard.closed)}

    def __replace__(self, **changes: Any) -> ShardLoader:
        """A loader with some other arguments, which shares this one's seed, position and counts."""
        current = {name: self._as_set(name) for name in self._given}
        current.update(source=self.dataset, seed=0)
        if self._batch_sampler is not None:
            current["batch_size"] = 1
        other = ShardLoader(**{**current, **changes})
        other._bookmark, other._stats = self._bookmark, self._stats
        return other

    def _as_set(self, name: str) -> Any:
        """An argument as the user has given or changed it, without any default filled in.

        The properties keep that under their own names, where it also is if a subclass hides them.
        """
        if name == "num_workers":
            return self._num_workers
        return vars(self).get(name, self._given.get(name))

    def _begin_pass(self) -> tuple[Pipeline, PassSpec]:
        trainers.warn_if_writing_predictions()
        self._sampler_epoch = trainers.reshuffle_for_monai(self._sampler, self._sampler_epoch)
        spec = self._next_spec()
        snapshot = spec.snapshot
        self._distribution.announce(self, spec, self._bookmark)
        resources, options = self._open_resources(), self._options()
        pipeline = self._pipeline
        if pipeline and not pipeline.can_serve(snapshot, options):
            pipeline.abort()
            pipeline = self._pipeline = None
        if pipeline is None:
            pipeline = self._pipeline = Pipeline(
                self.dataset,
                snapshot,
                self._schedule,
                options,
                resources,
                self._repeats,
                self._stats,
            )
        self._bookmark.begin_pass()
        pipeline.begin(spec)
        return pipeline, spec

    def _open_resources(self) -> Resources:
        if self._resources is None or self._resources.pid != os.getpid():
            if self._resources:  # They came through a fork, and stay the parent's.
                self._resources.close()
            self._pipeline = None
            self._resources = Resources(
                self._device,
                self.pin_memory,
                self._memory_limit,
                ranks.local_ranks(self._distribution.job_size()),
                self._stats,
                self._guard.require_open,
            )
            self._guard.on_close = self._resources.close
            # Through the guard, since at exit a daemon thread may still be taking batches.
            weakref.finalize(self, self._guard.close)
        return self._resources

    def _snapshot(self) -> Snapshot | None:
        """The dataset as it is now, if it is shard-backed."""
        snapshot = self._last_snapshot = snapshot_of(self.dataset, self._last_snapshot)
        return snapshot

    def _batching(self) -> Batching:
        batch_size = 1 if self._batch_sampler is not None else self.batch_size
        return Batching(batch_size, self.drop_last, self._as_set("collate_fn"), self._skip)

    def _options(self, job_size: int | None = None) -> PipelineOptions:
        return PipelineOptions(
            batching=self._batching(),
            largest_batch=self._schedule.largest_batch(),
            num_workers=self._num_workers,
            expects_workers=self._expects_workers,
            cores=ranks.cores_per_rank(job_size or self._distribution.job_size()),
            prefetch_factor=self._as_set("prefetch_factor"),
            persistent_workers=self._as_set("persistent_workers"),
            in_order=self.in_order,
            timeout=self.timeout,
            worker_init_fn=self.worker_init_fn,
            multiprocessing_context=self.multiprocessing_context,
            slot_size=self._slot_size,
            worker_memory=self._worker_memory,
            device_transform=self._device_transform,
        )

    def _spec(self, start: Position) -> PassSpec:
        return self._distribution.spec(start, self._bookmark, self._snapshot())

    def _next_spec(self) -> PassSpec:
        return self._spec(self._bookmark.upcoming)

    def _dataset_and_order(self) -> dict[str, str]:
        """In words. A saved state fits only a loader that gives the same."""
        order = self._schedule.describe(self._distribution.job_size())
        return {"dataset": describe_dataset(self.dataset, self._snapshot()), "order": order}


def _draw_seed(generator: torch.Generator | None) -> int:
    """Below 2**53, so that it survives any JSON reader."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**53, (), generator=generator, device=device))
