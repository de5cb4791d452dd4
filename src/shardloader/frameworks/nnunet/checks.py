"""Refuse what would train otherwise than it does with nnU-Net's own loaders."""

from collections.abc import Iterable
from importlib import metadata
from typing import Any

from shardloader.errors import ShardLoaderError

CHECKED_VERSIONS = ("2.8.0", "2.8.1")
_INSTEAD = "Train it with nnUNetv2_train."


def require_checked_version() -> None:
    wanted = f'pip install "nnunetv2=={CHECKED_VERSIONS[-1]}"'
    try:
        version = metadata.version("nnunetv2")
    except metadata.PackageNotFoundError:
        raise ShardLoaderError(f"nnU-Net is not installed. Run: {wanted}") from None
    if version not in CHECKED_VERSIONS:
        raise ShardLoaderError(
            f"This is nnunetv2 {version}, but shardloader's batches have been checked only against "
            f"{' and '.join(CHECKED_VERSIONS)}. Upgrade shardloader, or run: {wanted}"
        )


def require_nnunets_own(trainer: Any, methods: Iterable[str]) -> None:
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    for name in methods:
        method = getattr(trainer, name)
        if getattr(method, "__func__", method) is not getattr(nnUNetTrainer, name):
            raise ShardLoaderError(
                f"{type(trainer).__name__} has its own {name}, which shardloader's loaders would "
                f"leave out. {_INSTEAD}"
            )


def require_plain_cases(trainer: Any, cases: Any) -> None:
    """A `load_case` of the user's may give something new each time, which shards cannot."""
    if not type(cases).load_case.__module__.startswith("nnunetv2.training.dataloading."):
        raise ShardLoaderError(
            f"{type(trainer).__name__} reads its cases through {type(cases).__name__}.load_case, "
            f"which shardloader would call only once for each. {_INSTEAD}"
        )


def largest_angle(trainer: Any, rotation: Any) -> float:
    """In radians, of a range from -angle to angle."""
    if not (isinstance(rotation, tuple | list) and len(rotation) == 2 and sum(rotation) == 0):
        raise ShardLoaderError(
            f"{type(trainer).__name__} turns by {rotation!r}, but shardloader turns only by a "
            f"range such as (-0.5, 0.5). {_INSTEAD}"
        )
    return float(abs(rotation[1]))
