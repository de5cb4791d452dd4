"""A fixed-memory PyTorch data loader over memory-mapped Arrow and HDF5 shards."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shardloader.errors import FormatError, ShardLoaderError, SourceError, StorageError, WorkerError

if TYPE_CHECKING:
    from shardloader.augmentation.augment import Augment
    from shardloader.conversion import convert, remove
    from shardloader.dataloader.patch import patch_dataloader
    from shardloader.datasets.patches import GridPatches, RandomPatches
    from shardloader.datasets.shard_dataset import ShardDataset
    from shardloader.datasets.slices import Slices
    from shardloader.frameworks import for_accelerate, for_nnunet
    from shardloader.inference.nifti import save_nifti
    from shardloader.inference.stitcher import Stitcher
    from shardloader.loading.loader import ShardLoader

__version__ = "0.3.0"
__all__ = [
    "Augment",
    "FormatError",
    "GridPatches",
    "RandomPatches",
    "ShardDataset",
    "ShardLoader",
    "ShardLoaderError",
    "Slices",
    "SourceError",
    "Stitcher",
    "StorageError",
    "WorkerError",
    "convert",
    "for_accelerate",
    "for_nnunet",
    "patch_dataloader",
    "remove",
    "save_nifti",
]

# Imported on first use, so that conversion never pays for torch, nor training for the decoders.
_HOMES = {
    "Augment": "augmentation.augment",
    "Slices": "datasets.slices",
    "convert": "conversion",
    "for_accelerate": "frameworks",
    "for_nnunet": "frameworks",
    "patch_dataloader": "dataloader.patch",
    "remove": "conversion",
    "save_nifti": "inference.nifti",
    "Stitcher": "inference.stitcher",
    "ShardDataset": "datasets.shard_dataset",
    "ShardLoader": "loading.loader",
    "GridPatches": "datasets.patches",
    "RandomPatches": "datasets.patches",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from shardloader.extras import explaining_numpy_1

    with explaining_numpy_1():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
