"""Notice that a training library is driving the loader. None of them is imported here."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

_LIGHTNING = ("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning")

# Loaders whose len() has been called while it counted one rank's share: a schedule may rest on it.
measured_while_split: weakref.WeakSet[Any] = weakref.WeakSet()
# Loaders that for_accelerate made.
prepared_for_accelerate: weakref.WeakSet[Any] = weakref.WeakSet()


def warn_if_unprepared(loader: object) -> None:
    """For a loader that splits its samples over ranks."""
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    processes = getattr(state, "_shared_state", {}).get("num_processes", 1)
    if processes > 1 and loader not in prepared_for_accelerate:
        warnings.warn(
            "This ShardLoader is split over ranks, and Accelerate does not know that. A prepared "
            "scheduler sized from len(loader) lowers the learning rate too fast, and "
            "gather_for_metrics can fail on the last batches. Use "
            "loader = shardloader.for_accelerate(accelerator, loader).",
            stacklevel=7,
        )


def lightning_share(dataset: Any, order: Any, *, yields_batches: bool) -> Any:
    """This rank's part of a user's sampler, if Lightning is calling and would split it. Else None.

    Lightning does that for a DataLoader by building a new one, and leaves other loaders alone.
    """
    trainer = _calling_trainer()
    if trainer is None or trainer.distributed_sampler_kwargs is None:
        return None
    sampler = getattr(order, "sampler", order) if yields_batches else order
    splits_itself = any(
        isinstance(part, DistributedSampler) or hasattr(part, "rank") for part in (order, sampler)
    )
    if splits_itself or not trainer._accelerator_connector.use_distributed_sampler:
        return None
    if (yields_batches and type(order) is not BatchSampler) or not hasattr(sampler, "__len__"):
        warnings.warn(
            f"A {type(order).__name__} cannot be split over Lightning's ranks, so all may train "
            "on the same batches. Split it by rank yourself, and pass distributed=False.",
            stacklevel=1,
        )
        return None
    share = _EpochShare(trainer, DataLoader(dataset, sampler=sampler))
    return BatchSampler(share, order.batch_size, order.drop_last) if yields_batches else share


@dataclass(eq=False)
class _EpochShare:
    """The sampler that Lightning would give `stock` in its current stage and epoch."""

    trainer: Any
    stock: DataLoader[Any]

    def __len__(self) -> int:
        return len(self._sampler())

    def __iter__(self) -> Iterator[Any]:
        sampler = self._sampler()
        sampler.set_epoch(self.trainer.current_epoch)
        yield from sampler

    def _sampler(self) -> Any:
        shuffle = self.trainer.training or isinstance(self.stock.sampler, RandomSampler)
        connector = self.trainer._data_connector  # Lightning has no public way to ask.
        return connector._resolve_sampler(self.stock, shuffle, self.trainer.state.stage)


def _calling_trainer() -> Any:
    """The Trainer whose own code called the loader. A call from one of its hooks does not count."""
    frame: FrameType | None = sys._getframe()
    while frame and _package(frame) == "shardloader":
        frame = frame.f_back
    while frame and _package(frame) in _LIGHTNING:
        local = frame.f_locals
        trainer = local.get("trainer") or getattr(local.get("self"), "trainer", None)
        if hasattr(trainer, "distributed_sampler_kwargs"):
            return trainer
        frame = frame.f_back
    return None


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
