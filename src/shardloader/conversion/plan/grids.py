"""Whether two volumes cover the same voxels in world space, and how to line them up."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from shardloader.conversion.preprocess.regrid import leaves, overlap, regridded
from shardloader.schema import Array
from shardloader.sources.formats import Header

# Headers round positions to float32 or to a few decimals; a real misregistration is far larger.
_TOLERANCE_VOXELS = 0.05
# Scans of one session cover much the same place, or one lies within the other.
_LEAST_OVERLAP = 0.25


@dataclass(frozen=True)
class VoxelGrid:
    shape: tuple[int, ...]
    affine: Array | None
    plain_affine: Array | None = None  # As in a Header.

    @classmethod
    def of(cls, header: Header) -> VoxelGrid:
        shape = next(iter(header.arrays.values())).shape
        return cls(
            shape if header.kind == "array" else shape[1:], header.affine, header.plain_affine
        )

    def plain(self) -> VoxelGrid:
        return self if self.plain_affine is None else VoxelGrid(self.shape, self.plain_affine)


@dataclass(frozen=True)
class Turn:
    """A lossless change of axes: new axis i is old axis `axes[i]`, reversed if `flips[i]`."""

    axes: tuple[int, ...]
    flips: tuple[bool, ...]

    def apply(self, channels_first: Array) -> Array:
        turned = channels_first.transpose(0, *(axis + 1 for axis in self.axes))
        return np.flip(turned, tuple(axis + 1 for axis, flip in enumerate(self.flips) if flip))


@dataclass(frozen=True)
class Regrid:
    """A move through world coordinates. `to_old` is a 4x4 matrix from new voxel indices to old."""

    shape: tuple[int, ...]
    to_old: list[list[float]]
    nearest: bool

    @property
    def keeps_voxels(self) -> bool:
        """Whether each new voxel lies on an old one, as when a box is cut from a grid."""
        matrix = np.array(self.to_old)[:3]
        drift = np.abs(matrix - matrix.round()) @ [*self.shape, 1]
        is_turn = np.array_equal(np.abs(matrix[:, :3].round()).sum(axis=0), [1, 1, 1])
        return is_turn and bool(drift.max() <= _TOLERANCE_VOXELS)

    def cuts(self, channels_first: Array) -> bool:
        return leaves(channels_first.max(axis=0), np.linalg.inv(self.to_old), self.shape)

    def apply(self, channels_first: Array) -> Array:
        return regridded(channels_first, np.array(self.to_old), self.shape, nearest=self.nearest)


def on_one_grid(headers: Sequence[Header]) -> bool:
    if not all(header.arrays for header in headers):  # Contours have no grid.
        return False
    try:
        for header in headers[1:]:
            turn_onto(VoxelGrid.of(header), VoxelGrid.of(headers[0]))
    except ValueError:
        return False
    return True


def regrid_onto(grid: VoxelGrid, target: VoxelGrid, *, nearest: bool) -> Regrid:
    """For two grids with affines. Raises ValueError if they hardly overlap."""
    assert grid.affine is not None and target.affine is not None
    if min(np.linalg.matrix_rank(one) for one in (grid.affine, target.affine)) < 4:
        raise ValueError("an affine is singular")
    to_old = np.linalg.solve(grid.affine, target.affine)
    if (share := overlap(grid.shape, to_old, target.shape)) < _LEAST_OVERLAP:
        raise ValueError(f"their affines let them overlap by only {share:.0%}")
    return Regrid(target.shape, to_old.tolist(), nearest)


def turn_onto(grid: VoxelGrid, target: VoxelGrid) -> Turn | None:
    """What lays `grid` on `target`: None if it lies there. Raises ValueError if nothing does."""
    if grid.plain_affine is not None or target.plain_affine is not None:
        with suppress(ValueError):  # Often only the image states a voxel size, and its mask none.
            return turn_onto(grid.plain(), target.plain())
    sizes = f"shape {grid.shape} against {target.shape}"
    if grid.affine is None or target.affine is None or np.array_equal(grid.affine, target.affine):
        if grid.shape != target.shape:
            raise ValueError(sizes)
        return None
    try:
        to_grid = np.linalg.solve(grid.affine, target.affine)
    except np.linalg.LinAlgError:
        raise ValueError("its affine is singular") from None
    corners = np.array(list(itertools.product(*((0, size - 1) for size in target.shape), [1]))).T
    landed = (to_grid @ corners)[:3]
    if grid.shape == target.shape and np.abs(landed - corners[:3]).max() <= _TOLERANCE_VOXELS:
        return None
    axes = tuple(int(axis) for axis in np.abs(to_grid[:3, :3]).argmax(axis=0))
    flips = tuple(bool(to_grid[axis, index] < 0) for index, axis in enumerate(axes))
    if sorted(axes) != [0, 1, 2] or tuple(grid.shape[axis] for axis in axes) != target.shape:
        raise ValueError(sizes if grid.shape != target.shape else "their axes point different ways")
    last = np.array(target.shape)[:, None] - 1
    expected = np.where(np.array(flips)[:, None], last - corners[:3], corners[:3])
    if (offset := np.abs(landed[list(axes)] - expected).max()) > _TOLERANCE_VOXELS:
        raise ValueError(f"their affines put them up to {offset:.3g} voxels apart")
    return Turn(axes, flips)
