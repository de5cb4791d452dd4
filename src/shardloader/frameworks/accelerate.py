"""What Accelerate does for a DataLoader that it has prepared, done for a ShardLoader."""

from __future__ import annotations

import itertools
import logging
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
from accelerate.data_loader import DataLoaderStateMixin, skip_first_batches
from accelerate.utils import broadcast_object_list
from torch.utils.data import IterableDataset

from shardloader.frameworks.accelerate_split import AccelerateSplit
from shardloader.loading import trainers
from shardloader.loading.loader import ShardLoader

logger = logging.getLogger("shardloader")
_DEEPSPEED_BATCH_SIZE = "train_micro_batch_size_per_gpu"
# For each accelerator, the numbers that tell its loaders apart in a checkpoint.
_numbers: weakref.WeakKeyDictionary[Any, Iterator[int]] = weakref.WeakKeyDictionary()


class AcceleratedLoader:
    """Not a DataLoader, since `accelerator.prepare` would replace one with its own."""

    def __init__(
        self, accelerator: Any, loader: ShardLoader, schedule_from_len: bool | None
    ) -> None:
        if not isinstance(loader, ShardLoader):
            raise TypeError(
                f"for_accelerate takes an accelerator and a ShardLoader, not a "
                f"{type(loader).__name__}. Give a DataLoader to accelerator.prepare, and start "
                "the script with `shardloader run`."
            )
        self._accelerator = accelerator
        self._split = AccelerateSplit(accelerator, loader)
        self.loader, self.dataset = loader.__replace__(**self._split.changes), loader.dataset
        trainers.prepared_for_accelerate.add(self.loader)
        if self._split.must_share_seed:
            self.loader.load_state_dict(broadcast_object_list([self.loader.state_dict()])[0])
        self.batch_size, self.total_batch_size = loader.batch_size, self._split.total_batch_size
        self._explain_schedule = schedule_from_len is None
        if schedule_from_len is None:
            schedule_from_len = loader in trainers.measured_while_split
        self._schedule_from_len = schedule_from_len
        if self._schedule_from_len and accelerator.split_batches:
            logger.warning(
                "With split_batches, len(loader) before for_accelerate is too small. Size the "
                "schedule from the length of what for_accelerate returns."
            )
        deepspeed = accelerator.deepspeed_plugin
        # `prepare` would take it from a real DataLoader.
        if deepspeed and deepspeed.is_auto(_DEEPSPEED_BATCH_SIZE):
            deepspeed.deepspeed_config[_DEEPSPEED_BATCH_SIZE] = self._split.batch_size
        self._join_checkpoints()
        accelerator.skip_first_batches = _skip_first_batches

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return self.batches_from(None)

    def set_epoch(self, epoch: int) -> None:
        self.loader.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state)

    def skip_first_batches(self, count: int) -> RestOfEpoch:
        """The coming epoch without its first `count` batches, also after `load_state`."""
        return RestOfEpoch(self, count)

    @property
    def batch_sampler(self) -> NoReturn:
        # Accelerate's function would build a stock DataLoader from this.
        raise AttributeError(
            "accelerate.skip_first_batches cannot rebuild this loader. Call "
            "loader.skip_first_batches(n); in a Trainer, return that from get_resumed_dataloader. "
            "Or use a DataLoader under `shardloader run`."
        )

    sampler = batch_sampler

    def batches_from(self, first: int | None) -> Iterator[Any]:
        """One pass, from batch number `first`, or else from wherever the loader stands."""
        self._split.begin_epoch(self.loader.epoch)
        unwanted = 0 if first is None else first - self._jump_towards(first)
        status = _PassStatus(self._accelerator.gradient_state, self._split.remainder)
        status.begin()
        try:
            with self._scheduler_pace():
                for batch, is_last in itertools.islice(self._marking_last(), unwanted, None):
                    status.end_of_dataloader = is_last
                    yield batch
        finally:
            status.end()

    def _marking_last(self) -> Iterator[tuple[Any, bool]]:
        batches: Any = iter(self.loader)
        if not isinstance(self.dataset, IterableDataset):
            yield from ((batch, batches.ended) for batch in batches)
            return
        held = list(itertools.islice(batches, 1))  # Only the next batch tells if this is the last.
        for batch in batches:
            yield held.pop(), False
            held.append(batch)
        yield from ((batch, True) for batch in held)

    def _jump_towards(self, batch: int) -> int:
        """Move the loader to that batch or a little before it, reading nothing. Returns which."""
        if isinstance(self.dataset, IterableDataset):
            return 0
        # Without even_batches, the last two batches may be short.
        whole = len(self) if self._accelerator.even_batches else max(len(self) - 2, 0)
        batch = min(batch, whole)
        position = {
            "epoch": self.loader.epoch,
            "delivered": batch * self._split.delivered_per_batch,
            "finished": False,
            "sampler_state": None,
        }
        self.loader.load_state_dict({**self.loader.state_dict(), **position})
        return batch

    @contextmanager
    def _scheduler_pace(self) -> Iterator[None]:
        """A prepared scheduler advances once for each process, unless its split_batches is set."""
        too_fast = []
        if self._schedule_from_len and self._accelerator.num_processes > 1:
            too_fast = [
                scheduler
                for scheduler in self._accelerator._schedulers  # There is no public list.
                if not getattr(scheduler, "split_batches", True) and scheduler.step_with_optimizer
            ]
        if too_fast and self._explain_schedule:
            self._explain_schedule = False
            logger.warning(
                "len(loader) was called before for_accelerate, where it counts one process's "
                "batches. So over this loader the scheduler advances once a step, not %d times. "
                "Pass schedule_from_len=False if it was not sized from that, or True to agree.",
                self._accelerator.num_processes,
            )
        for scheduler in too_fast:
            scheduler.split_batches = True
        try:
            yield
        finally:
            for scheduler in too_fast:
                scheduler.split_batches = False

    def _join_checkpoints(self) -> None:
        """Not by register_for_checkpointing, which would keep this loader's workers for ever."""
        accelerator, reference = self._accelerator, weakref.ref(self)
        name = f"shardloader_{next(_numbers.setdefault(accelerator, itertools.count()))}.bin"

        def save(_models: object, _weights: object, folder: str) -> None:
            if (loader := reference()) is not None:
                accelerator.save(loader.state_dict(), Path(folder, name))

        def load(_models: object, folder: str) -> None:
            if (loader := reference()) is None:
                return
            if not (path := Path(folder, name)).exists():
                logger.warning("%s is missing, so that loader's position is not restored.", path)
                return
            loader.load_state_dict(torch.load(path, weights_only=True))

        for hook in (
            accelerator.register_save_state_pre_hook(save),
            accelerator.register_load_state_pre_hook(load),
        ):
            weakref.finalize(self, hook.remove)


class RestOfEpoch:
    """What `skip_first_batches` returns."""

    def __init__(self, whole: AcceleratedLoader, skipped: int) -> None:
        if skipped < 0:
            raise ValueError(f"{skipped} batches cannot be skipped. Give 0 or more.")
        self._whole, self._skipped = whole, skipped
        self.dataset, self.set_epoch = whole.dataset, whole.set_epoch

    def __len__(self) -> int:
        return max(len(self._whole) - self._skipped, 0)

    def __iter__(self) -> Iterator[Any]:
        return self._whole.batches_from(self._skipped)


def _skip_first_batches(dataloader: Any, num_batches: int = 0) -> Any:
    if isinstance(dataloader, AcceleratedLoader):
        return dataloader.skip_first_batches(num_batches)
    return skip_first_batches(dataloader, num_batches)


class _PassStatus(DataLoaderStateMixin):  # type: ignore[misc]
    """Tells `accumulate` and `gather_for_metrics` when the last batch comes, and what is real."""

    def __init__(self, gradient_state: Any, remainder: int) -> None:
        self.gradient_state, self._remainder = gradient_state, remainder

    def begin(self) -> None:
        super().begin()
        self.remainder = self._remainder
