"""RandomPatches and GridPatches: the user's classes, which hold and check the arguments."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, Literal

import numpy as np

from shardloader.augmentation.augment import Augment
from shardloader.datasets import grids, respacing
from shardloader.datasets.augmented import augment_of, require_augment
from shardloader.datasets.nnunet_patches import NnUnetPatchSnapshot
from shardloader.datasets.patch_snapshots import GridPatchSnapshot, RandomPatchSnapshot
from shardloader.datasets.respacing import Spacing
from shardloader.datasets.shard_dataset import ShardDataset
from shardloader.datasets.snapshot import Snapshot, Transform
from shardloader.datasets.view import ShardView, snapshot_of, unwrap
from shardloader.roles import doubts
from shardloader.shards.samples import Shape

_SAMPLINGS = {"inside": RandomPatchSnapshot, "nnunet": NnUnetPatchSnapshot}


class VolumeView(ShardView):
    """A dataset whose samples are parts of the volumes of `dataset`.

    The first of its `_settings` is `_volumes()`.
    """

    _spacing: Spacing | None = None

    def __init__(self, dataset: Any, transform: Transform | None) -> None:
        inner, _ = unwrap(dataset)
        name = type(self).__name__
        if not isinstance(inner, ShardDataset):
            raise TypeError(
                f"{name} are cut from a ShardDataset or a Subset of one, not from a "
                f"{type(inner).__name__}. Convert it with shardloader.convert first."
            )
        if type(inner).__getitem__ is not ShardDataset.__getitem__:
            raise TypeError(
                f"{name} are read from the shards, which would bypass "
                f"{type(inner).__name__}.__getitem__. Move its work into a transform."
            )
        self.dataset, self.transform = dataset, transform

    def _volumes(self) -> Snapshot:
        volumes = snapshot_of(self.dataset, self._frozen.settings[0] if self._frozen else None)
        if volumes is None:
            raise TypeError(f"dataset is now a {type(self.dataset).__name__}. Give a ShardDataset.")
        if volumes.is_augmented:
            raise ValueError(
                f"{type(self).__name__} read the stored volumes, which would bypass the "
                "ShardDataset's augment=. Give it instead to RandomPatches or Slices."
            )
        return volumes


class RandomPatches(VolumeView):
    """`per_volume` random patches from each volume of a ShardDataset, new ones each epoch.

    Args:
        dataset: A ShardDataset, or a Subset of one.
        size: One int, or one for each spatial axis. None takes the whole of that axis.
        per_volume: Patches from each volume in one epoch.
        foreground: The share of patches centred on a labelled voxel. Or a share for each class,
            by its number or name, as in `{1: 0.1, 3: 0.4}`. The other patches lie anywhere.
        around: The mask that has those voxels, or a field of points to centre on. Default:
            `mask`, or else the only mask.
        sampling: "inside" keeps a patch within its volume where it fits. "nnunet" places patches
            as nnU-Net does: each batch has its share of foreground ones, and they may overhang.
        spacing: Millimetres between a patch's voxels: one number, or one for each axis. Volumes
            are resampled as they are read, and `size` counts the new voxels.
        augment: Random changes to each patch, made while it is read and before `transform`.
        transform: Runs on each patch.
    """

    augment: Augment | None = None

    def __init__(
        self,
        dataset: Any,
        size: int | Sequence[int | None],
        per_volume: int = 1,
        foreground: float | Mapping[int | str, float] = 0.0,
        *,
        around: str | None = None,
        sampling: Literal["inside", "nnunet"] = "inside",
        spacing: float | Sequence[float] | None = None,
        augment: Augment | None = None,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(dataset, transform)
        self.size, self._spacing = _size_and_spacing(size, spacing, self._volumes())
        self._around = around
        self.per_volume, self.foreground = per_volume, foreground
        if sampling not in _SAMPLINGS:
            raise ValueError(f"sampling is {sampling!r}. Give 'inside' or 'nnunet'.")
        self._sampling = sampling
        if augment is not None:
            self.augment = require_augment(augment)
        self.snapshot()  # Refuses wrong arguments now.

    def _settings(self) -> tuple[Any, ...]:
        augment = augment_of(self, RandomPatches)
        options = self.size, self.per_volume, self.foreground, augment, self.transform
        # A dict may be changed in place. None ends the items, should there be more or fewer.
        shares = self.foreground.items() if isinstance(self.foreground, Mapping) else ()
        return self._volumes(), *options, *chain.from_iterable(shares), None

    def _freeze(self) -> Snapshot:
        volumes = self._volumes()
        if operator.index(self.per_volume) < 1:
            raise ValueError(f"per_volume is {self.per_volume}. Give 1 or more.")
        size, spacing = _size_and_spacing(self.size, self._spacing, volumes)
        places = self.per_volume, self.foreground, self._around
        augment = augment_of(self, RandomPatches)
        return _SAMPLINGS[self._sampling](volumes, size, self.transform, *places, augment, spacing)


class GridPatches(VolumeView):
    """Patches that cover each volume of a ShardDataset, volume after volume.

    Args:
        dataset: A ShardDataset, or a Subset of one.
        size: One int, or one for each spatial axis. None takes the whole of that axis.
        overlap: The share of a patch that its neighbour covers too: one, or one for each axis.
        spacing: Millimetres between a patch's voxels: one number, or one for each axis. Volumes
            are resampled as they are read, and `size` counts the new voxels.
        transform: Runs on each patch.
    """

    def __init__(
        self,
        dataset: Any,
        size: int | Sequence[int | None],
        overlap: float | Sequence[float] = 0.25,
        *,
        spacing: float | Sequence[float] | None = None,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(dataset, transform)
        self.size, self._spacing = _size_and_spacing(size, spacing, self._volumes())
        self.overlap = overlap
        self.snapshot()  # Refuses wrong arguments now.

    def _settings(self) -> tuple[Any, ...]:
        return self._volumes(), self.size, self.overlap, self.transform

    def _freeze(self) -> Snapshot:
        volumes = self._volumes()
        size, spacing = _size_and_spacing(self.size, self._spacing, volumes)
        shares = _per_axis(self.overlap, len(size))
        are_shares = (hasattr(share, "__float__") and 0 <= share < 1 for share in shares)
        if len(shares) != len(size) or not all(are_shares):
            raise ValueError(
                f"overlap is {self.overlap!r}. Give a share from 0 up to, but not, 1; or one such "
                f"share for each of the {len(size)} axes."
            )
        return GridPatchSnapshot(volumes, size, self.transform, list(map(float, shares)), spacing)


def _size_and_spacing(
    size: int | Sequence[int | None], spacing: Any, volumes: Snapshot
) -> tuple[Shape, Spacing | None]:
    shards, grid = volumes.shards, grids.grid_of(volumes.shards, volumes.fields)
    field = shards.reader.fields[grid.main]
    sizes = _checked_sizes(size, grid.main, volumes)
    longest = field.max_shape[-len(sizes) :]
    if spacing is not None:
        respacing.require_affine(grid)
        spacing = respacing.checked(spacing, len(sizes), grid.main, field)
        if None in sizes:
            _, grid = grids.with_rank(shards, volumes.fields, len(sizes))
            rows = np.arange(len(shards.reader))
            extents = respacing.extents_of_rows(shards, rows, grid, spacing)
            longest = extents.max(axis=0, initial=1).tolist()
    axes = zip(sizes, longest, strict=True)
    return tuple(most if one is None else operator.index(one) for one, most in axes), spacing


def _checked_sizes(size: int | Sequence[int | None], name: str, volumes: Snapshot) -> list[Any]:
    field = volumes.shards.reader.fields[name]
    shape, ranks, sizes = field.max_shape, field.possible_ranks, _per_axis(size, field.rank)
    if field.channel_axis == "last" and len(sizes) == field.rank:
        if volumes.transform is None:  # Which may well move them.
            raise ValueError(doubts.about_channels_last(name, field))
        ranks = (field.rank,)
    positive = (s is None or (hasattr(s, "__index__") and s >= 1) for s in sizes)
    if not sizes or len(sizes) not in ranks or not all(positive):
        raise ValueError(
            f"size is {size}, but field {name!r} has {field.rank} spatial axes in its shape "
            f"{shape}. Give one positive int, or {field.rank} of them with None for a whole axis."
        )
    is_square = hasattr(size, "__index__") and len(shape) == len(sizes) == 2
    if is_square and 2 * shape[0] < sizes[0] < shape[1]:
        raise ValueError(
            f"size is {size}, but field {name!r} is {field}, so a square patch would be mostly "
            f"padding. If its first axis is channels, give size=({size},). If not, give both."
        )
    return sizes


def _per_axis(value: Any, rank: int) -> list[Any]:
    return [value] * rank if np.ndim(value) == 0 else list(value)
