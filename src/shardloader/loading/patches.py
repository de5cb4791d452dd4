"""Datasets of patches. Only a patch's own bytes are copied from the shards."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from shardloader.loading.collation import plain_tensor
from shardloader.loading.dataset import Sample, ShardBacked, ShardDataset, Transform
from shardloader.loading.reading import Crop
from shardloader.loading.subsets import in_range, unwrap
from shardloader.ring.layout import Room, aligned
from shardloader.sampling import boxes
from shardloader.sampling.order import uniform
from shardloader.schema import FOREGROUND, Array, public
from shardloader.shards.reader import Selection

Extent = tuple[int, ...]
_ROWS_AT_ONCE = 4096
_SAMPLES_PROBED = 16


class Patches(ShardBacked):
    def __init__(
        self, dataset: Any, size: int | Sequence[int], transform: Transform | None
    ) -> None:
        shards, rows = unwrap(dataset)
        if not isinstance(shards, ShardDataset):
            raise TypeError(
                f"Patches are cut from a ShardDataset or a Subset of one, not from a "
                f"{type(shards).__name__}. Convert it with shardloader.convert first."
            )
        if type(shards).__getitem__ is not ShardDataset.__getitem__:
            raise TypeError(
                f"Patches are read from the shards, which would bypass "
                f"{type(shards).__name__}.__getitem__. Move its work into a transform."
            )
        self.dataset, self.transform, self._shards = dataset, transform, shards
        self._subset = None if rows is None else in_range(rows, len(shards))
        arrays = {
            name: field
            for name, field in public(shards._reader.fields).items()
            if name != "affine" and field.shape
        }
        if not arrays:
            raise ValueError(f"{shards.path} has no array field to cut patches from.")
        self._main = max(arrays, key=lambda n: (n == "image", n == "mask", arrays[n].max_nbytes))
        shape = arrays[self._main].max_shape
        self.size = _patch_size(size, self._main, shape, shards._has_channel_axis)
        self._crop = Crop(self._spatial_fields(arrays), self.size)

    def _volumes(self, indices: Array) -> Array:
        """For each patch, its volume's index in `dataset`."""
        raise NotImplementedError

    def _origin(self, index: int, draw: int | None, extent: Extent, voxels: Any) -> list[int]:
        """`voxels()` gives the volume's rows of (class, flat voxel index)."""
        raise NotImplementedError

    def _spatial_fields(self, names: Iterable[str]) -> frozenset[str]:
        """Judged by real samples, since the manifest's shapes span the other splits too."""
        count = min(len(self._shards), _SAMPLES_PROBED)
        selection = self._shards._reader.select(np.arange(count))

        def extents(name: str) -> list[Extent]:
            return [view.shape[-len(self.size) :] for view in selection.views(name)]

        grids = extents(self._main)
        return frozenset(
            name
            for name in names
            if name == "mask" or 2 * sum(map(operator.eq, extents(name), grids)) >= count
        )

    def _rows(self, indices: Array) -> Array:
        return self._stored(self._volumes(indices))

    def _stored(self, volumes: Array) -> Array:
        return volumes if self._subset is None else self._subset[volumes]

    def _batch(
        self, indices: Array, draws: Array | None, room: Room, casts: Mapping[str, torch.dtype]
    ) -> Sample:
        selection, crop = self._locate(indices, [None] if draws is None else draws.tolist())
        return _placed(self._shards._fields.batch(selection, room, casts, crop), crop.origins)

    def _untransformed(self, index: int, draw: int | None) -> Sample:
        if self._shards.transform:
            return self._cut_from_transformed(index, draw)
        selection, crop = self._locate(np.array([index], np.int64), [draw])
        return _placed(self._shards._fields.sample(selection, crop), crop.origins[0])

    def _max_batch_bytes(self, batch_size: int, casts: Mapping[str, torch.dtype]) -> int:
        origins = aligned(batch_size * len(self.size) * 8)
        return self._shards._fields.max_bytes(batch_size, casts, self._crop) + origins

    def _locate(self, indices: Array, draws: Sequence[int | None]) -> tuple[Selection, Crop]:
        selection = self._shards._reader.select(self._rows(indices))
        extents = self._extents(selection)
        indexes = cache(partial(selection.views, FOREGROUND))  # Looked up only if a patch asks.

        def voxels(row: int) -> Array:
            selection.expect(FOREGROUND, {row: ()})
            return indexes()[row]

        origins = [
            self._origin(index, draw, extent, partial(voxels, row))
            for row, (index, draw, extent) in enumerate(
                zip(indices.tolist(), draws, extents, strict=True)
            )
        ]
        return selection, replace(self._crop, origins=origins)

    def _extents(self, selection: Selection) -> list[Extent]:
        views = {name: selection.views(name) for name in self._crop.spatial}
        return [
            self._common_extent({name: views[name][row] for name in views})
            for row in range(len(selection))
        ]

    def _all_extents(self) -> Array:
        """One row for each volume of `dataset`."""
        rows = self._stored(np.arange(len(self.dataset)))
        field = self._shards._reader.fields[self._main]
        if not field.varies:
            extent = np.array(field.max_shape[-len(self.size) :])
            return np.broadcast_to(extent, (len(rows), len(extent)))
        extents = []
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            extents += self._extents(
                self._shards._reader.select(rows[first : first + _ROWS_AT_ONCE])
            )
        return np.array(extents, np.int64).reshape(-1, len(self.size))

    def _common_extent(self, arrays: Mapping[str, Any]) -> Extent:
        extents = {tuple(array.shape[-len(self.size) :]) for array in arrays.values()}
        if len(extents) != 1 or len(extent := extents.pop()) != len(self.size):
            shapes = {name: tuple(array.shape) for name, array in sorted(arrays.items())}
            raise ValueError(
                f"One box of size {self.size} cannot be cut from the shapes {shapes}. "
                "Bring these fields onto one grid when converting."
            )
        return extent

    def _cut_from_transformed(self, index: int, draw: int | None) -> Sample:
        """The volume's own transform needs all of it, so here the whole volume is read."""
        shards = self._shards
        assert shards.transform is not None
        row = int(self._rows(np.array([index]))[0])
        sample = dict(shards.transform(shards._untransformed(row, None)))
        if "affine" in sample:
            sample["affine"] = plain_tensor(sample["affine"]).clone()  # The transform may keep it.
        arrays = self._on_the_grid(sample)
        extent = self._common_extent(arrays)
        origin = self._origin(index, draw, extent, partial(_scanned_voxels, arrays))
        crop = replace(self._crop, origins=[origin])
        for name, array in arrays.items():
            sample[name] = array.new_empty(crop.shape(tuple(array.shape)))
            shards._padding.place(name, sample[name], array[crop.box(0)])
        return _placed(sample, origin)

    def _on_the_grid(self, sample: Sample) -> dict[str, torch.Tensor]:
        """The spatial fields, with any that a transform added or renamed."""
        rank = len(self.size)
        arrays = {
            name: plain_tensor(value)
            for name, value in sample.items()
            if name != "affine" and getattr(value, "ndim", 0) >= rank
        }
        main = max(arrays, key=lambda name: (name in self._crop.spatial, arrays[name].numel()))
        return {
            name: array
            for name, array in arrays.items()
            if name in self._crop.spatial or array.shape[-rank:] == arrays[main].shape[-rank:]
        }


class RandomPatches(Patches):
    """`per_volume` random patches from each volume of a ShardDataset, new ones each epoch.

    Args:
        dataset: A ShardDataset, or a Subset of one.
        size: One int, or one for each spatial axis.
        per_volume: Patches from each volume in one epoch.
        foreground: The share of patches centred on a labelled voxel of `mask`.
        transform: Runs on each patch.
    """

    def __init__(
        self,
        dataset: Any,
        size: int | Sequence[int],
        per_volume: int = 1,
        foreground: float = 0.0,
        *,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(dataset, size, transform)
        if operator.index(per_volume) < 1:
            raise ValueError(f"per_volume is {per_volume}. Give 1 or more.")
        if not 0 <= foreground <= 1:
            raise ValueError(f"foreground is {foreground}. Give a share from 0 to 1.")
        if foreground and FOREGROUND not in self._shards._reader.fields:
            raise ValueError(
                f"foreground={foreground} needs a field 'mask' of class numbers, but "
                f"this part of {self._shards.path} has none. Convert with masks, or leave it at 0."
            )
        self.per_volume, self.foreground = per_volume, foreground

    def __len__(self) -> int:
        return len(self.dataset) * self.per_volume

    def _volumes(self, indices: Array) -> Array:
        return indices // self.per_volume

    def _origin(self, index: int, draw: int | None, extent: Extent, voxels: Any) -> list[int]:
        if draw is None:  # Outside ShardLoader, follow torch's generator like any augmentation.
            draw = int(torch.randint(2**62, ()))
        kind, *chances = uniform(np.arange(3 + len(extent)), draw).tolist()
        if kind < self.foreground and len(labelled := voxels()):
            flat = boxes.labelled_voxel(labelled, *chances[:2])
            voxel = np.unravel_index(flat % math.prod(extent), extent)  # Drops uncut leading axes.
            return boxes.around([int(at) for at in voxel], extent, self.size)
        return list(boxes.anywhere(np.array(extent), self.size, np.array(chances[2:])).tolist())


class GridPatches(Patches):
    """Patches that cover each volume of a ShardDataset, volume after volume.

    Args:
        dataset: A ShardDataset, or a Subset of one.
        size: One int, or one for each spatial axis.
        overlap: The share of a patch that its neighbour covers too, on each axis.
        transform: Runs on each patch.
    """

    def __init__(
        self,
        dataset: Any,
        size: int | Sequence[int],
        overlap: float = 0.25,
        *,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(dataset, size, transform)
        if not 0 <= overlap < 1:
            raise ValueError(f"overlap is {overlap}. Give a share from 0 up to, but not, 1.")
        self.overlap = overlap
        self._grid = boxes.Grid(self.size, [overlap])
        self._volume_extents = self._all_extents()
        counts = self._grid.counts(self._volume_extents).prod(axis=1)
        self._firsts = np.concatenate([[0], np.cumsum(counts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def _volumes(self, indices: Array) -> Array:
        return np.asarray(self._firsts.searchsorted(indices, "right") - 1)

    def _origin(self, index: int, draw: int | None, extent: Extent, voxels: Any) -> list[int]:
        volume = self._volumes(np.array([index]))[0]
        if extent != (stored := tuple(self._volume_extents[volume].tolist())):
            raise ValueError(
                f"The dataset's transform turned the extent {stored} into {extent}, so the grid "
                "no longer covers it. Change shapes when converting."
            )
        return self._grid.origin(self._volume_extents[volume], index - self._firsts[volume])


def _patch_size(size: int | Sequence[int], name: str, shape: Extent, has_channels: bool) -> Extent:
    axes = len(shape)
    if has_channels and axes >= 3:
        ranks = [axes - 1]
    else:  # A bare array may or may not have a channel axis.
        ranks = [axes, axes - 1] if axes <= 3 else [axes - 1, axes]
    sizes = tuple(map(operator.index, [size] * ranks[0] if np.ndim(size) == 0 else size))  # type: ignore[arg-type]
    if not sizes or len(sizes) not in ranks or min(sizes) < 1:
        raise ValueError(
            f"size is {size}, but field {name!r} has {ranks[0]} spatial axes in its shape {shape}. "
            f"Give one positive int, or {ranks[0]}."
        )
    return sizes


def _placed(patch: Sample, origin: Any) -> Sample:
    """Add `origin` to a patch or a batch of them, and move the affine there."""
    origin = np.array(origin, np.int64)
    if "affine" in patch and tuple(patch["affine"].shape[-2:]) == (4, 4) and origin.shape[-1] <= 3:
        affine = np.asarray(patch["affine"])
        affine[..., :3, 3] += (affine[..., :3, : origin.shape[-1]] @ origin[..., np.newaxis])[
            ..., 0
        ]
    patch["origin"] = torch.from_numpy(origin)
    return patch


def _scanned_voxels(arrays: Mapping[str, torch.Tensor]) -> Array:
    if "mask" not in arrays:
        raise ValueError(
            f"foreground needs 'mask', but the dataset's transform gives only {sorted(arrays)}. "
            "Keep the mask in fields= and in what the transform returns."
        )
    flat = arrays["mask"].numpy().reshape(-1)
    voxels = np.flatnonzero(flat > 0)
    voxels = voxels[flat[voxels].argsort(kind="stable")]
    return np.stack([flat[voxels].astype(np.int64), voxels], axis=1)
