"""Slices: every 2D slice of a dataset's volumes."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any

import numpy as np

from shardloader.augmentation.augment import Augment
from shardloader.datasets import grids
from shardloader.datasets.augmented import Augmenter
from shardloader.datasets.cuts import Cut
from shardloader.datasets.fields import delivered_type
from shardloader.datasets.patches import VolumeView
from shardloader.datasets.sliced_samples import SlicedCoordinates, SlicedSamples, slice_shape
from shardloader.datasets.snapshot import Snapshot, Transform, VolumeParts
from shardloader.kernels import transposing
from shardloader.roles import doubts
from shardloader.roles.coordinates import width_of
from shardloader.sampling.groups import GroupedOrder
from shardloader.schema import Array, Field
from shardloader.shards.samples import Overlay

_PER_READ_ON_LAST_AXIS = 16
_MOST_PER_READ = 32
_MOST_CONTEXT = 64
# A shuffled pass works through this much at a time, so that a page cache can hold it.
_MIXED_AT_ONCE_BYTES = 2 << 30
_FEWEST_MIXED = 16


class Slices(VolumeView):
    """Every 2D slice of each volume of a ShardDataset, volume after volume.

    A sample keeps its volume's `key`, and gains `slice`, its number along the axis.

    Args:
        dataset: A ShardDataset of 3D volumes, or a Subset of one.
        axis: The spatial axis to cut across: 0, 1 or 2. After conversion to RAS, 2 is axial.
        context: This many neighbours on each side become further channels of each image. Past the
            volume's ends, the last slice is repeated. All else is the middle slice's.
        per_read: How many neighbouring slices a shuffled ShardLoader keeps together, up to 32.
            Default: 16 for axis 2, where one slice costs as much to fetch as several, and else 1.
        augment: Random changes to each slice, made before `transform`.
        transform: Runs on each slice.
    """

    def __init__(
        self,
        dataset: Any,
        axis: int = 2,
        context: int = 0,
        *,
        per_read: int | None = None,
        augment: Augment | None = None,
        transform: Transform | None = None,
    ) -> None:
        super().__init__(dataset, transform)
        self.axis, self.context, self.per_read, self.augment = axis, context, per_read, augment
        self.snapshot()  # Refuses wrong arguments now.

    def _settings(self) -> tuple[Any, ...]:
        return self._volumes(), self.axis, self.context, self.per_read, self.augment, self.transform

    def _freeze(self) -> Snapshot:
        volumes = self._volumes()
        name = grids.grid_of(volumes.shards, volumes.fields).main
        field = volumes.shards.reader.fields[name]
        if 3 not in field.possible_ranks or field.channel_axis == "last":
            raise ValueError(
                f"Slices are cut from 3D volumes, but field {name!r} is {field}, with "
                f"{field.rank} spatial axes. Use the ShardDataset as it is."
            )
        if volumes.transform is not None:
            raise ValueError(
                "The ShardDataset has a transform, which would run on the whole volume for every "
                "slice. Give it to Slices, or to shardloader.convert."
            )
        axis = _whole_number("axis", self.axis, 0, 2)
        context = _whole_number("context", self.context, 0, _MOST_CONTEXT)
        per_read = _PER_READ_ON_LAST_AXIS if axis == 2 else 1
        if self.per_read is not None:
            per_read = _whole_number("per_read", self.per_read, 1, _MOST_PER_READ)
        return SliceSnapshot(volumes, axis, context, per_read, self.augment, self.transform)


class SliceSnapshot(VolumeParts):
    kind = "slices of shards"

    def __init__(
        self,
        volumes: Snapshot,
        axis: int,
        context: int,
        per_read: int,
        augment: Augment | None,
        transform: Transform | None,
    ) -> None:
        self.volumes, self.axis, self._context, self._per_read = volumes, axis, context, per_read
        shards = volumes.shards
        stored, grid = grids.with_rank(shards, volumes.fields, 3)
        self._grid = grid
        # The volume's axes as a slice's affine has them: those of the plane, then the one across.
        self._axes = [*(other for other in range(3) if other != axis), axis]
        self._contexts = {
            name: context if _has_neighbours(stored[name]) else 0 for name in grid.voxels
        }
        self.extents = grids.extents_of_rows(shards, volumes.rows(np.arange(len(volumes))), grid)
        self._firsts = np.concatenate([[0], np.cumsum(self.extents[:, axis])])
        if "slice" in volumes.fields:
            raise ValueError("Slices adds the key 'slice', so leave that field out of fields=.")
        grids.warn(doubts.when_moved({name: stored[name] for name in volumes.fields}, grid))
        self._sliced = {name: self._as_sliced(name, stored[name]) for name in volumes.fields}
        fields = {**self._sliced, "slice": Field("int64")}
        self._augmenter = None
        if augment is not None:
            plane = replace(grid, rank=2)
            self._augmenter = Augmenter(augment, fields, plane, stored, alike=2 * context + 1)
            self._augmenter.warn(shards, self._axes)
            fields = self._augmenter.fields
            self.is_random = self.is_augmented = self.pads_samples = True
        if axis == 2:
            transposing.prepare(stored[name].dtype for name in grid.voxels if name in fields)
        self.does_real_work = augment is not None or axis == 2
        volume_bytes = max(sum(stored[name].max_nbytes for name in grid.voxels), 1)
        at_once = max(_MIXED_AT_ONCE_BYTES // volume_bytes, _FEWEST_MIXED)
        self._order = GroupedOrder(self.extents[:, axis], per_read, at_once)
        super().__init__(shards, volumes.presentation.of(fields), fields, transform)

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def volume_indices(self, indices: Array) -> Array:
        return np.asarray(self._firsts.searchsorted(indices, "right") - 1)

    def shuffled(self, positions: Array, key: int) -> Array:
        if self._per_read == 1:
            return super().shuffled(positions, key)
        return self._order.indices(positions, key)

    def cut(self, indices: Array, draws: Array | None) -> Cut:
        volumes = self.volume_indices(indices)
        numbers = indices - self._firsts[volumes]
        located = self.shards.reader.select(self.volumes.rows(volumes))
        grids.extents_of(located, self._grid)  # Refuses fields on different grids.
        slices = SlicedSamples(located, volumes, numbers, self.axis, self._contexts)
        samples = Overlay(located, slices, self._contexts)
        if coordinates := self._grid.coordinates:
            in_slices = SlicedCoordinates(located, numbers, self.axis, self._sliced)
            samples = Overlay(samples, in_slices, coordinates)
        cut = Cut(samples, self.presentation.padding)
        cut.computed["slice"] = numbers
        affines = grids.affines_of(located, self._grid)
        if affines is not None:
            affines = affines[..., [*self._axes, 3]]
            affines[..., 3] += affines[..., 2] * numbers[:, np.newaxis]
            cut.computed["affine"] = affines
        return self._augmenter.cut(cut, draws, affines) if self._augmenter else cut

    @property
    def options(self) -> str:
        return f"axis {self.axis}, context {self._context}, per_read {self._per_read}"

    def _as_sliced(self, name: str, field: Field) -> Field:
        if name in self._grid.coordinates:
            width = width_of(field.role, 2)
            rows = replace(
                field, shape=(field.shape[0], width), max_shape=(field.max_shape[0], width)
            )
            return replace(rows, dtype=delivered_type(field).name, rank=2)
        if name not in self._grid:
            return field
        context = self._contexts[name]
        most = slice_shape(field.max_shape, self.axis - 3, context)
        # While it is sliced, 0 stands for a size that varies.
        fixed = slice_shape(tuple(size or 0 for size in field.shape), self.axis - 3, context)
        shape = tuple(size or None for size in fixed)
        channels = () if context else field.channels
        return replace(field, shape=shape, max_shape=most, rank=2, channels=channels)


def _has_neighbours(field: Field) -> bool:
    return field.role == "image" and field.dtype != "bool"


def _whole_number(name: str, value: Any, lowest: int, highest: int) -> int:
    message = f"{name} is {value!r}. Give a whole number from {lowest} to {highest}."
    if not hasattr(value, "__index__"):
        raise TypeError(message)
    if not lowest <= value <= highest:
        raise ValueError(message)
    return operator.index(value)
