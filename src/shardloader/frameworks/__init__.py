"""A ShardLoader inside other training libraries. Each of those is imported only when it is used."""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib import metadata
from typing import TYPE_CHECKING, Any, Literal

from shardloader.errors import ShardLoaderError
from shardloader.extras import PACKAGES, explaining_numpy_1, how_to_install

if TYPE_CHECKING:
    from shardloader.frameworks.accelerate import AcceleratedLoader
    from shardloader.loading.loader import ShardLoader


def for_accelerate(
    accelerator: Any, loader: ShardLoader, *, schedule_from_len: bool | None = None
) -> AcceleratedLoader:
    """Stands in for `accelerator.prepare(loader)`. From then on, use only what it returns.

    The result gives each process the samples that a prepared DataLoader would, on the
    accelerator's device. `gather_for_metrics`, `accumulate`, `save_state`, `load_state` and
    `accelerator.skip_first_batches` all work with it.

    Args:
        accelerator: An `accelerate.Accelerator`, such as a Hugging Face Trainer's.
        loader: The loader whose arguments to use.
        schedule_from_len: Whether a prepared scheduler was sized from `len(loader)`. That counts
            one process's batches, so the scheduler must then advance once a step, and not once
            for each process. Default: yes if `len(loader)` was called before this function.

    Returns:
        An iterable of batches with `len`, `set_epoch`, `state_dict`, `load_state_dict` and
        `skip_first_batches`. Its `loader` is the ShardLoader that does the work.
    """
    _require_recent_accelerate()
    from shardloader.frameworks.accelerate import AcceleratedLoader

    if isinstance(loader, AcceleratedLoader):
        return loader
    return AcceleratedLoader(accelerator, loader, schedule_from_len)


def for_nnunet(
    trainer: Any,
    *,
    shards: str | os.PathLike[str] | None = None,
    compress: bool = False,
    codec: Literal["zstd", "lz4"] | None = None,
) -> tuple[Iterator[dict[str, Any]], Iterator[dict[str, Any]]]:
    """What `get_dataloaders` returns, for an nnU-Net trainer of your own.

    It first makes shards of nnU-Net's preprocessed data, unless it has them already.

    Args:
        trainer: An `nnUNetTrainer` that has been initialised, as it is in `get_dataloaders`.
        shards: The folder to keep the shards in. Default: `shardloader`, in the preprocessed
            dataset's folder.
        compress: Make the shards smaller, and loading slower.
        codec: Compress with this codec. lz4 loads faster but is larger.

    Returns:
        Endless iterators of the training and the validation batches. They are closed when the
        training ends.

    Raises:
        ShardLoaderError: The trainer has transforms of its own, or this nnU-Net is a version that
            has not been checked.
    """
    with explaining_numpy_1():
        from shardloader.frameworks.nnunet.loaders import loaders_for
        from shardloader.frameworks.nnunet.shards import Storage

    return loaders_for(trainer, Storage(shards, compress, codec))


def _require_recent_accelerate() -> None:
    oldest, found = PACKAGES["accelerate"][0].partition(">=")[2], metadata.version("accelerate")
    if _major_and_minor(found) < _major_and_minor(oldest):
        raise ShardLoaderError(
            f"for_accelerate needs Accelerate {oldest} or later, but this is {found}. "
            + how_to_install("accelerate")
        )


def _major_and_minor(version: str) -> list[int]:
    return [int(part) for part in version.split(".")[:2]]
