"""Notice that a training library is driving the loader. None of them is imported here."""

from __future__ import annotations

import sys
import traceback
import warnings
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import takewhile
from types import FrameType
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler

_LIGHTNING = ("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning")
_USE_RUN = "use a DataLoader under `shardloader run`"
_REBUILDERS = {  # By package: its name, and the way out.
    "accelerate": ("Accelerate", "Use shardloader.for_accelerate"),
    "ray": ("Ray", "Pass add_dist_sampler=False to prepare_data_loader"),
}

# Loaders whose len() has been called while it counted one rank's share: a schedule may rest on it.
measured_while_split: weakref.WeakSet[Any] = weakref.WeakSet()
# Loaders that for_accelerate made.
prepared_for_accelerate: weakref.WeakSet[Any] = weakref.WeakSet()


def warn_if_unprepared(loader: object) -> None:
    """For a loader that splits its samples over ranks."""
    if _is_unprepared(loader):
        warnings.warn(
            "This ShardLoader is split over ranks, and Accelerate does not know that. A prepared "
            "scheduler sized from len(loader) lowers the learning rate too fast, and "
            "gather_for_metrics can fail on the last batches. Use "
            "loader = shardloader.for_accelerate(accelerator, loader).",
            stacklevel=7,
        )


def warn_if_not_dealt(loader: object, order: Any) -> None:
    """For a loader that follows a user's sampler or IterableDataset, and so splits nothing."""
    if _is_unprepared(loader) and not _splits_itself(order):
        warnings.warn(
            f"Accelerate's prepare does not split a ShardLoader, so unless this "
            f"{type(order).__name__} does, every process reads the same samples. Use loader = "
            f"shardloader.for_accelerate(accelerator, loader), or {_USE_RUN}. If it is split "
            "already, pass distributed=False.",
            stacklevel=7,
        )


def _is_unprepared(loader: object) -> bool:
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    processes = getattr(state, "_shared_state", {}).get("num_processes", 1)
    return processes > 1 and loader not in prepared_for_accelerate


def _splits_itself(order: Any) -> bool:
    return _has_rank(order) or _has_rank(getattr(order, "sampler", None))


def _has_rank(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) or hasattr(sampler, "rank")


def warn_if_rebuilt() -> None:
    """For `loader.generator`. These libraries read it only to copy it into a stock DataLoader."""
    frame = _caller()
    if frame and _package(frame) in _REBUILDERS:
        library, way_out = _REBUILDERS[_package(frame)]
        warnings.warn(
            f"{library} is building a stock DataLoader from this ShardLoader, without its ring, "
            f"its device or its position. {way_out}, or {_USE_RUN}.",
            stacklevel=3,
        )


def warn_if_overfitting() -> None:
    """For `loader.sampler`, which Lightning reads just before it refuses the loader."""
    if getattr(_calling_trainer(), "overfit_batches", 0):
        warnings.warn(
            "Lightning's overfit_batches needs a real DataLoader. Use shuffle=False with "
            f"limit_train_batches, or {_USE_RUN}.",
            stacklevel=3,
        )


def warn_if_writing_predictions() -> None:
    trainer = _calling_trainer()
    if trainer is None or not trainer.predicting:
        return
    if any(_descends_from(callback, "BasePredictionWriter") for callback in trainer.callbacks):
        warnings.warn(
            "Lightning gives a BasePredictionWriter the batch indices of a real DataLoader only, "
            f"so they will be empty. Go by a key in the batch, or {_USE_RUN}.",
            stacklevel=6,
        )


def reshuffle_for_monai(sampler: Any, last_epoch: int | None) -> int | None:
    """MONAI's engines set a DistributedSampler's epoch, but only that of a real DataLoader.

    Do it for them, unless somebody has since the last pass. Returns the next `last_epoch`.
    """
    if not isinstance(sampler, DistributedSampler):
        return None
    callers = (local.get("self") for local in _callers_locals(("ignite", "monai")))
    engine: Any = next((one for one in callers if _descends_from(one, "Workflow")), None)
    # In the engine's first epoch, a sampler's 0 may be the user's choice.
    if engine and sampler.epoch == (last_epoch or 0) and engine.state.epoch > 1:
        sampler.set_epoch(engine.state.epoch)
    return sampler.epoch


def lightning_ranks() -> tuple[int, int] | None:
    """The data-parallel rank and size, if Lightning is calling and has several processes."""
    trainer = _calling_trainer()
    given = trainer and trainer.distributed_sampler_kwargs
    return (given["rank"], given["num_replicas"]) if given else None


def lightning_share(dataset: Any, order: Any, *, yields_batches: bool) -> Any:
    """This rank's part of a user's sampler, if Lightning is calling and would split it. Else None.

    Lightning does that for a DataLoader by building a new one, and leaves other loaders alone.
    """
    trainer = _calling_trainer()
    if trainer is None or trainer.distributed_sampler_kwargs is None:
        return None
    sampler = getattr(order, "sampler", order) if yields_batches else order
    splits_itself = _splits_itself(order) if yields_batches else _has_rank(order)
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
    for local in _callers_locals(_LIGHTNING):
        trainer = local.get("trainer") or getattr(local.get("self"), "trainer", None)
        if hasattr(trainer, "distributed_sampler_kwargs"):
            return trainer
    return None


def _callers_locals(packages: tuple[str, ...]) -> Iterator[Mapping[str, Any]]:
    """Those of the calls that led here, for as long as they belong to `packages`."""
    frame = _caller()
    while frame and _package(frame) in packages:
        yield frame.f_locals
        frame = frame.f_back


def users_stacklevel() -> int:
    """For warnings.warn: that of the first call from outside this package."""
    frames = traceback.walk_stack(sys._getframe(1))
    return 1 + sum(1 for _ in takewhile(lambda one: _package(one[0]) == "shardloader", frames))


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and _package(frame) == "shardloader":
        frame = frame.f_back
    return frame


def _descends_from(value: object, name: str) -> bool:
    return any(kind.__name__ == name for kind in type(value).__mro__)


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
