"""Refuse what would train otherwise than it does with nnU-Net's own loaders."""

import inspect
from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

import xxhash

from shardloader.errors import ShardLoaderError
from shardloader.extras import pip_install

CHECKED_VERSIONS = ("2.8.0", "2.8.1")
# Of the code that our loaders stand in for, without its white space.
_CHECKED_SOURCES = {
    "get_dataloaders": "30a95fda9fb158ec",
    "get_training_transforms": "176ea3407da32a15",
    "get_validation_transforms": "ac6932f26ad7e78f",
    "nnUNetDataLoader": "8cf1ac4c6eed311d",
}
_INSTEAD = "Train it with nnUNetv2_train."


def require_checked_version() -> None:
    wanted = pip_install(f"nnunetv2=={CHECKED_VERSIONS[-1]}")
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


def require_unedited() -> None:
    """Labs edit their copy of nnU-Net, whose version number then says nothing."""
    from nnunetv2.training.dataloading.data_loader import nnUNetDataLoader
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

    for name, checksum in _CHECKED_SOURCES.items():
        code = getattr(nnUNetTrainer, name, nnUNetDataLoader)
        if xxhash.xxh3_64_hexdigest("".join(inspect.getsource(code).split()).encode()) != checksum:
            raise ShardLoaderError(
                f"{name} has been edited in {inspect.getfile(code)}, and shardloader's loaders "
                "would leave that change out. Undo it, or train with nnUNetv2_train."
            )


def require_plain_cases(trainer: Any, datasets: Sequence[Any]) -> None:
    """A `load_case` of the user's may give something new each time, which shards cannot."""
    for dataset in datasets:
        if not type(dataset).load_case.__module__.startswith("nnunetv2.training.dataloading."):
            raise ShardLoaderError(
                f"{type(trainer).__name__} reads its cases through {type(dataset).__name__}."
                f"load_case, which shardloader would call only once for each. {_INSTEAD}"
            )
    if len({(one.source_folder, one.folder_with_segs_from_previous_stage) for one in datasets}) > 1:
        raise ShardLoaderError(
            f"{type(trainer).__name__} validates on another folder than it trains on. {_INSTEAD}"
        )


def largest_angle(trainer: Any, rotation: Any) -> float:
    """In radians, of a range from -angle to angle."""
    if not (isinstance(rotation, tuple | list) and len(rotation) == 2 and sum(rotation) == 0):
        raise ShardLoaderError(
            f"{type(trainer).__name__} turns by {rotation!r}, but shardloader turns only by a "
            f"range such as (-0.5, 0.5). {_INSTEAD}"
        )
    return float(abs(rotation[1]))
