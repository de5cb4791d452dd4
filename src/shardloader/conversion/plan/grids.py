"""Whether two volumes cover the same voxels in world space, and how to line them up."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from shardloader.schema import Array

# Headers round positions to float32 or to a few decimals; a real misregistration is far larger.
_TOLERANCE_VOXELS = 0.05


@dataclass(frozen=True)
class VoxelGrid:
    shape: tuple[int, ...]
    affine: Array | None


@dataclass(frozen=True)
class Turn:
    """A lossless change of axes: new axis i is old axis `axes[i]`, reversed if `flips[i]`."""

    axes: tuple[int, ...]
    flips: tuple[bool, ...]

    def apply(self, channels_first: Array) -> Array:
        turned = channels_first.transpose(0, *(axis + 1 for axis in self.axes))
        return np.flip(turned, tuple(axis + 1 for axis, flip in enumerate(self.flips) if flip))


def turn_onto(grid: VoxelGrid, target: VoxelGrid) -> Turn | None:
    """What lays `grid` on `target`: None if it lies there. Raises ValueError if nothing does."""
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
