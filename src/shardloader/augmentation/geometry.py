"""The spatial steps of one sample as one map, from the output's voxels to the source's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from shardloader.augmentation.draws import Movement
from shardloader.augmentation.filters import spline
from shardloader.schema import Array

# A slice is thick above three times both other spacings. The margin keeps rounding from deciding
# for the common 1 x 1 x 3 mm.
THICK = 3.01


@dataclass(frozen=True)
class VoxelMap:
    """Output voxel v shows the source position matrix @ v + offset, plus the spline of `knots`."""

    matrix: Array
    offset: Array
    size: tuple[int, ...]
    knots: Array | None = None  # Shifts in source voxels.

    def position(self, voxel: Array) -> Array:
        position: Array = self.matrix @ voxel + self.offset
        if self.knots is None:
            return position
        shift = self.knots
        for at, length in zip(voxel[::-1], self.size[::-1], strict=True):
            shift = shift @ spline(length, shift.shape[-1])[int(at)]
        return np.asarray(position + shift)

    def holding(self, source_voxel: Sequence[int]) -> VoxelMap:
        """Shifted as little as it takes for some output voxel to show exactly this one."""
        exact = np.linalg.solve(self.matrix, source_voxel - self.offset)
        voxel = np.clip(np.rint(exact), 0, np.array(self.size) - 1)
        return replace(self, offset=self.offset + source_voxel - self.position(voxel))

    def touched(self, extent: Sequence[int]) -> tuple[slice, ...]:
        """A box in the source, never empty, that holds every voxel which is read."""
        reach = self.matrix * (np.array(self.size) - 1)
        low = self.offset + np.minimum(reach, 0).sum(axis=1)
        high = self.offset + np.maximum(reach, 0).sum(axis=1)
        if self.knots is not None:  # A B-spline stays within the range of its knots.
            shifts = self.knots.reshape(len(low), -1)
            low, high = low + shifts.min(axis=1), high + shifts.max(axis=1)
        box = []
        for first, last, length in zip(low.tolist(), high.tolist(), extent, strict=True):
            start = min(max(math.floor(first), 0), length - 1)
            box.append(slice(start, min(max(math.ceil(last), start) + 1, length)))
        return tuple(box)

    def within(self, box: Sequence[slice]) -> VoxelMap:
        """The same map for a source that is only this box."""
        return replace(self, offset=self.offset - [side.start for side in box])

    def moved(self, affine: Array) -> Array:
        """The output's 4x4 affine, given the source's."""
        rank, step = len(self.size), np.eye(4)
        step[:rank, :rank], step[:rank, 3] = self.matrix, self.offset
        return np.asarray(affine @ step)

    def in_3d(self) -> VoxelMap:
        """A 2D map as one of volumes that are a single plane thick."""
        if len(self.size) == 3:
            return self
        matrix = np.eye(3)
        matrix[1:, 1:] = self.matrix
        knots = None if self.knots is None else knots_in_3d(self.knots)
        return VoxelMap(matrix, np.array([0, *self.offset]), (1, *self.size), knots)


def knots_in_3d(knots: Array) -> Array:
    if len(knots) == 3:
        return knots
    lifted = np.zeros((3, *[knots.shape[-1]] * 3))
    lifted[1:] = knots[:, np.newaxis]
    return lifted


def spacing_of(affine: Array | None, rank: int) -> Array:
    """Millimetres between voxels; 1 where the affine is missing or has no usable length."""
    if affine is None:
        return np.ones(rank)
    lengths = np.linalg.norm(np.asarray(affine[:3, :rank], np.float64), axis=0)
    return np.asarray(lengths if (np.isfinite(lengths) & (lengths > 0)).all() else np.ones(rank))


def thick_axis(spacing: Array) -> int | None:
    is_thick = len(spacing) == 3 and spacing.max() > THICK * sorted(spacing)[1]
    return int(spacing.argmax()) if is_thick else None


def turn(movement: Movement, thick: int | None) -> Array:
    """The rotation and zoom, in millimetres, from the output to the source."""
    rank = len(movement.flips)
    zooms = [1.0 if axis == thick else 1 / (movement.zoom or 1) for axis in range(rank)]
    matrix = np.diag(zooms)
    planes = [(0, 1)] if rank == 2 else [(1, 2), (2, 0), (0, 1)]
    for axis, angle in enumerate(movement.angles or ()):
        if thick in (None, axis):
            (a, b), rotation = planes[axis], np.eye(rank)
            rotation[a, a] = rotation[b, b] = math.cos(angle)
            rotation[a, b], rotation[b, a] = -math.sin(angle), math.sin(angle)
            matrix = rotation @ matrix
    return matrix


def framing(
    movement: Movement, extent: Sequence[int], size: Sequence[int]
) -> tuple[Array, Array, Array]:
    """The source's point to turn about, the output's point that shows it, and the steps.

    A step is the signed number of source voxels to one output voxel, before any turn or zoom.
    `extent` is what the source has, which may be less than `size`.
    """
    signs = np.where(movement.flips, -1.0, 1.0)
    if movement.crop is None:
        centre = (np.array(extent) - 1) / 2
        return centre, centre, signs
    start, stop = np.array([(side.start, side.stop) for side in movement.crop]).T
    return (start + stop - 1) / 2, (np.array(size) - 1) / 2, signs * (stop - start) / size


def compose(
    movement: Movement,
    window: Sequence[slice],
    size: tuple[int, ...],
    spacing: Array,
    thick: int | None,
) -> VoxelMap:
    """`window` is the part of the source that would be delivered without augmentation."""
    centre, pivot, steps = framing(movement, [side.stop - side.start for side in window], size)
    matrix = turn(movement, thick) * (spacing / spacing[:, np.newaxis]) * steps
    offset = centre + [side.start for side in window] - matrix @ pivot
    knots = movement.knots
    if knots is not None:
        voxels_per_millimetre = (np.arange(len(size)) != thick) / spacing
        knots = knots * voxels_per_millimetre.reshape(-1, *[1] * len(size))
    return VoxelMap(matrix, offset, size, knots)
