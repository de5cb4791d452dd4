"""ShardLoader: the public face. It holds arguments and position; a Pipeline holds the resources."""

from __future__ import annotations

import dataclasses
import multiprocessing
import operator
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from shardloader.loading import arguments, devices, ranks
from shardloader.loading.arrival import Arrival
from shardloader.loading.passes import Pass, Runner, logger
from shardloader.loading.pipeline import Pipeline, Settings, choose_workers
from shardloader.loading.progress import Position, Progress, from_state, to_state
from shardloader.loading.schedule import ComputedSchedule, Plan, SamplerSchedule, StreamSchedule
from shardloader.loading.shard_maker import ShardMaker
from shardloader.loading.stats import Stats
from shardloader.sizes import parse_size


class ShardLoader:
    """Batches from a shard folder or any dataset, through one fixed arena of shared memory.

    DataLoader's arguments keep their positions and meanings; docs/migrating.md lists the few
    differences. When `source` is a path, ShardDataset's keywords are accepted too.

    Args:
        seed: Fixes order and augmentation. Default: drawn once; 0 when there are several ranks.
        device: Batches arrive there, copied straight from the pinned arena.
        device_transform: Runs on each batch after it has arrived.
        memory_limit: Ceiling on the arena and staging buffers, in bytes or as "2GB".
        slot_size: Room for one batch, where the first batch is a poor guide.
        distributed: Whether to split the samples over ranks. Default: shard-backed sources do.
        rank: Default: from torch.distributed, else the RANK variable.
        world_size: Default: from torch.distributed, else the WORLD_SIZE variable.
        even_batches: Repeat the fewest samples needed to give all ranks equally many batches.
        weights: One weight per sample, or "balanced", to draw with replacement.
        on_error: "raise", or "skip" to log a failing sample and leave it out.
    """

    def __init__(
        self,
        source: Any = None,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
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
        **dataset_options: Any,
    ) -> None:
        if (source is None) == (dataset is None):
            raise TypeError("Give one source: first, or as dataset= like for DataLoader.")
        self.dataset = arguments.open_source(dataset if source is None else source, dataset_options)
        self.batch_size = batch_size if batch_sampler is None else None
        self.drop_last, self.batch_sampler = drop_last, batch_sampler
        self._progress, self._stats = Progress(), Stats()
        self._sampler = sampler
        self._schedule = arguments.make_schedule(
            self.dataset,
            batch_size=batch_size,
            shuffle=bool(shuffle),
            sampler=sampler,
            batch_sampler=batch_sampler,
            weights=weights,
            drop_last=drop_last,
            even_batches=even_batches,
        )
        self._new_maker = partial(
            arguments.make_maker, self.dataset, collate_fn, batch_size, drop_last, on_error
        )
        self._maker = self._new_maker()
        self._shard_backed = self._stats.shard_backed = isinstance(self._maker, ShardMaker)
        arguments.require_count("num_workers", num_workers, 0)
        arguments.require_count("prefetch_factor", prefetch_factor, 1)
        if isinstance(multiprocessing_context, str):
            multiprocessing_context = multiprocessing.get_context(multiprocessing_context)
        own_order = isinstance(self._schedule, ComputedSchedule)
        self._settings = Settings(
            min(batch_size or 1, len(self.dataset) or 1) if own_order else self.batch_size,
            own_order,
            num_workers,
            prefetch_factor,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            pin_memory,
            None if device is None else devices.require_device(device),
            None if memory_limit is None else parse_size(memory_limit),
            None if slot_size is None else parse_size(slot_size),
        )
        if timeout < 0 or (timeout and not choose_workers(self._maker, self._settings, 1)):
            raise ValueError(f"timeout is {timeout}. Give 0, or a positive time and num_workers>0.")
        if distributed and isinstance(self._schedule, StreamSchedule):
            raise ValueError("An IterableDataset is never split by rank. Split it in __iter__.")
        self._device_transform = device_transform
        self._persistent = self._shard_backed if persistent_workers is None else persistent_workers
        self._rank, self._world_size = rank, world_size
        self._distributed = True if distributed is None and rank is not None else distributed
        self._keeps_step = on_error == "skip" and even_batches and distributed is not False
        self._seed = None if seed is None else operator.index(seed)
        self._drawn_seed = 0 if seed is not None else _draw_seed(generator)
        self._runner: Runner | None = None
        self._finalizer: Callable[[], object] | None = None
        self._closed = self._announced = False

    def __len__(self) -> int:
        """The batches of a full epoch on this rank."""
        return self._schedule.length(self._plan(Position()))

    def __iter__(self) -> Iterator[Any]:
        return Pass(self._begin_pass, self.__len__)

    @property
    def num_workers(self) -> int:
        """As given, or as chosen."""
        if self._runner:
            return self._runner.pipeline.workers
        return choose_workers(self._maker, self._settings, self._ranks()[1])

    @property
    def sampler(self) -> Any:
        """The user's, or else a stand-in with `set_epoch` and `len`."""
        return _OwnSampler(self) if self._sampler is None else self._sampler

    @property
    def epoch(self) -> int:
        """The epoch of the next pass. After load_state_dict, the one to carry on with."""
        return self._progress.upcoming.epoch

    def set_epoch(self, epoch: int) -> None:
        """Start the next pass at the beginning of `epoch`, or at a just-loaded position in it."""
        self._progress.set_epoch(operator.index(epoch))
        if isinstance(self._schedule, SamplerSchedule):
            outer = self._schedule.sampler
            for sampler in (outer, getattr(outer, "sampler", None)):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)  # type: ignore[union-attr]
                    break

    def state_dict(self) -> dict[str, Any]:
        """Seed, epoch and samples delivered, as a small dict that is the same on every rank."""
        state = to_state(self._progress.position, self._current_seed(), self._identity())
        return {**state, "resumable": not isinstance(self._schedule, StreamSchedule)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Have the next pass go on from `state`, under any worker count, batch or world size."""
        position, self._seed = from_state(state, self._identity())
        if isinstance(self._schedule, StreamSchedule):
            warnings.warn("An IterableDataset cannot resume: it starts again.", stacklevel=2)
            position = Position(position.epoch)
        elif position.delivered and not position.finished and self._sampler_forgets():
            warnings.warn(
                "This sampler draws a new order in every pass, so the resumed epoch may repeat "
                "and miss samples. Use shuffle=True or weights= instead.",
                stacklevel=2,
            )
        self._progress.load(position)

    def stats(self) -> Stats:
        """A snapshot of times, counts and memory. Print it for advice."""
        if self._runner:
            arena, stats = self._runner.pipeline.arena, self._stats
            stats.arena_bytes, stats.slot_bytes = arena.nbytes, arena.slot_bytes
            stats.slots, stats.slots_wanted = arena.slot_count, arena.wanted_slots
        return dataclasses.replace(self._stats)

    def close(self) -> None:
        """Stop the workers and free the arena now. Batches already delivered stay valid."""
        self._closed = True
        self._release()

    def __enter__(self) -> ShardLoader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_runner": None, "_finalizer": None}

    def _begin_pass(self) -> tuple[Runner, object]:
        if self._closed:
            raise RuntimeError("This ShardLoader is closed. Make a new one.")
        plan = self._plan(self._progress.upcoming)
        self._announce(plan)
        if (
            self._runner is None
            or self._runner.pipeline.pid != os.getpid()
            or self._maker.is_stale()
        ):
            self._release()
            self._runner = self._open(plan)
        self._progress.begin_pass()
        return self._runner, self._runner.begin(plan)

    def _release(self) -> None:
        self.stats()  # Keeps the arena's figures.
        runner, self._runner = self._runner, None
        if runner:
            runner.current = None
        if self._finalizer:
            self._finalizer()

    def _open(self, plan: Plan) -> Runner:
        self._maker = self._new_maker()
        on_accelerator = self._settings.device and self._settings.device.type != "cpu"
        late_casts = arguments.defer_casts(self._maker) if on_accelerator else {}
        pipeline = Pipeline(self._maker, self._settings, plan.world_size, self._stats)
        self._finalizer = weakref.finalize(self, pipeline.close)
        device = pipeline.device if on_accelerator else None
        finish = Arrival(device, late_casts, self._device_transform)
        return Runner(
            pipeline,
            self._schedule,
            self._progress,
            self._stats,
            persistent=self._persistent,
            # Users change their own datasets between epochs, and expect the next one to see it.
            prefetch_epochs=self._shard_backed and self._settings.own_order,
            finish=finish if device or self._device_transform else None,
        )

    def _ranks(self) -> tuple[int, int]:
        return ranks.find_rank(self._rank, self._world_size)

    def _current_seed(self) -> int:
        if self._seed is not None:
            return self._seed
        return self._drawn_seed if self._ranks()[1] == 1 else 0

    def _plan(self, start: Position) -> Plan:
        rank, world_size = self._ranks()
        split = world_size > 1 and isinstance(self._schedule, ComputedSchedule)
        if split and self._distributed is None and not self._shard_backed:
            raise ValueError(
                f"There are {world_size} ranks, and this {type(self.dataset).__name__} may be "
                "split among them already. Pass distributed=True to have it split, or "
                "distributed=False to read all of it on each rank."
            )
        split = split and self._distributed is not False
        spares = self._keeps_step and world_size > 1
        return Plan(self._current_seed(), start, rank, world_size, split, spares)

    def _announce(self, plan: Plan) -> None:
        if not (plan.split and isinstance(self._schedule, ComputedSchedule)):
            return
        if not self._announced:
            self._announced = True
            logger.info("Rank %d reads its share, one of %d.", plan.rank, plan.world_size)
        if self._progress.would_skip_unasked:
            warnings.warn(
                f"The last pass was left unfinished, and this one is epoch {plan.start.epoch}. "
                "Unless all ranks did the same, they now disagree. Call set_epoch on every rank.",
                stacklevel=4,
            )
        if repeats := self._schedule.shares(plan).repeats:
            warnings.warn(
                f"{repeats} samples are repeated so that all {plan.world_size} ranks get a last "
                "batch. For exact metrics, pass even_batches=False.",
                stacklevel=4,
            )

    def _identity(self) -> dict[str, str]:
        order = self._schedule.describe(self._ranks()[1])
        return {"dataset": arguments.describe_dataset(self.dataset), "order": order}

    def _sampler_forgets(self) -> bool:
        sampler = getattr(self.batch_sampler, "sampler", self.sampler)
        return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)


class _OwnSampler:
    """Lightning, like many a script, sets the epoch only through `loader.sampler.set_epoch`."""

    def __init__(self, loader: ShardLoader) -> None:
        self._loader, self.set_epoch = loader, loader.set_epoch

    def __len__(self) -> int:
        """The samples of a full epoch on this rank."""
        schedule, plan = self._loader._schedule, self._loader._plan(Position())
        if not isinstance(schedule, ComputedSchedule):
            return len(self._loader.dataset)
        return schedule.shares(plan).samples(plan.rank if plan.split else 0)


def _draw_seed(generator: torch.Generator | None) -> int:
    """Below 2**53, so that it survives any JSON reader."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**53, (), generator=generator, device=device))
