"""Where the voxels of a sample's source file lie in a prediction for it."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from shardloader.datasets.snapshot import Shards, Snapshot
from shardloader.roles.spacing import grid_for_spacing
from shardloader.schema import SOURCE_AFFINE, SOURCE_SHAPE, Array, Field
from shardloader.shards.samples import Shape, whole

NOISE = 1e-6  # In voxels: far above the rounding of the affines' arithmetic.


class VoxelGrid(NamedTuple):
    affine: Array
    extent: Shape


class Placing:
    """The grids of one sample: that of its `source` file, and the one that is `predicted` on."""

    def __init__(self, snapshot: Snapshot, key: str) -> None:
        self._stored, self.source = _grids(snapshot.shards, key)
        for affine, _ in (self._stored, self.source):
            if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine) < 4:
                raise ValueError(
                    f"The affine of {key!r} is singular, so it places nothing: {affine.tolist()}. "
                    "Repair the source's header, and convert again."
                )
        self.predicted = self._stored
        if spacing := snapshot.spacing:
            if len(spacing) != 3:
                raise ValueError(f"Only volumes can be saved, but the spacing is {spacing}.")
            affine, stored_extent = self._stored
            extent, to_stored = grid_for_spacing(stored_extent, affine, spacing)
            self.predicted = VoxelGrid(affine @ to_stored, extent)
        self.to_predicted = _between(self.source, self.predicted)
        self.interpolates = np.abs(self.to_predicted - self.to_predicted.round()).max() > NOISE

    def source_box(self, start: Sequence[int], shape: Shape) -> tuple[slice, ...]:
        """A box of the source with every voxel that takes its value from this predicted block."""
        # The outermost voxels also serve what rounding the lengths has left out.
        rim = 1 + 2 * np.abs(_between(self._stored, self.predicted)[:3, :3]).sum(axis=1)
        first, stop = np.array(start), np.add(start, shape)
        low = first - rim * (first == 0)
        high = stop - 1 + rim * (stop == self.predicted.extent)
        corners = np.array(list(product(*zip(low, high, strict=True), [1])))
        in_source = np.linalg.solve(self.to_predicted, corners.T)[:3]
        starts = np.floor(in_source.min(axis=1)).clip(0, self.source.extent).astype(int)
        stops = np.ceil(in_source.max(axis=1) + 1).clip(0, self.source.extent).astype(int)
        return tuple(map(slice, starts.tolist(), stops.tolist()))

    def without_cropped(self, values: Array) -> Array:
        """Set to 0, in place, the voxels of the source that the conversion cropped away."""
        to_stored = _between(self.source, self._stored)
        for axis, at in enumerate(positions(to_stored, whole(self.source.extent))):
            length, voxel = self._stored.extent[axis], nearest(at)
            # Respacing rounds the length, which may leave out up to half a voxel. That is no crop.
            uncropped = at.max() + np.abs(to_stored[axis, :3]).sum() / 2 < length - 1e-4
            np.copyto(values, 0, where=(voxel < 0) | ((voxel >= length) & ~uncropped))
        return values


def positions(matrix: Array, box: tuple[slice, ...]) -> list[Array]:
    """For each axis, where the matrix takes the voxels of a box, in shapes that broadcast."""
    indices = np.ix_(*(np.arange(side.start, side.stop) for side in box))
    # Leaving out the zero steps keeps these one-dimensional, unless the grid was rotated.
    return [
        start + sum(step * index for step, index in zip(steps, indices, strict=True) if step)
        for *steps, start in matrix[:3]
    ]


def nearest(at: Array) -> Array:
    return np.asarray(np.floor(at + 0.5 + NOISE), np.intp)


def _between(grid: VoxelGrid, other: VoxelGrid) -> Array:
    """The matrix that takes a voxel index of `grid` to one of `other`."""
    matrix = np.linalg.solve(other.affine, grid.affine)
    return np.where(np.abs(matrix) < 1e-9, 0, matrix)


def _grids(shards: Shards, key: str) -> tuple[VoxelGrid, VoxelGrid]:
    """As stored, and as in the source file."""
    reader = shards.reader
    volumes = [name for name, field in reader.fields.items() if _is_placed_volume(field)]
    if not volumes:
        raise ValueError(f"{shards.path} has no volumes with an affine, so no grid to save on.")
    if key not in shards.rows_by_key:
        raise KeyError(f"This part of {shards.path} has no sample with the key {key!r}.")
    if len(shards.rows_by_key) < len(reader):
        raise ValueError(f"{shards.path} repeats some keys. Make them unique, or open one split.")

    home, row = reader.home(shards.rows_by_key[key])  # Of several folders, one may lack a grid.

    def value(name: str) -> Array:
        return np.asarray(home.value(name, row))

    stored = VoxelGrid(value("affine"), value(volumes[0]).shape[-3:])
    if SOURCE_AFFINE not in home.fields:
        return stored, stored
    return stored, VoxelGrid(value(SOURCE_AFFINE), tuple(value(SOURCE_SHAPE).tolist()))


def _is_placed_volume(field: Field) -> bool:
    return field.has_affine and len(field.shape) >= 3
