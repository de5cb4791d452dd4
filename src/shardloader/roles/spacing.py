"""The grid that a volume has at another spacing, whether it gets it when converted or when read."""

from collections.abc import Sequence

import numpy as np

from shardloader.schema import Array


def grid_for_spacing(
    shape: Sequence[int], affine: Array, spacing: Sequence[float]
) -> tuple[tuple[int, ...], Array]:
    """The shape at `spacing`, and the 4x4 matrix from its voxel indices to the old ones.

    The two grids share their first corner, and so cover the same space to half a voxel.
    """
    rank = len(shape)
    steps = np.asarray(spacing) / np.linalg.norm(affine[:3, :rank], axis=0)
    steps[np.abs(steps - 1) < 1e-5] = 1  # Headers keep spacings in single precision.
    single = np.asarray(shape) == 1  # One slice stays one slice, in its own plane.
    sizes = np.where(single, 1, np.maximum(np.floor(np.asarray(shape) / steps + 0.5 + 1e-4), 1))
    to_old = np.eye(4)
    to_old[:rank, :rank] = np.diag(steps)
    to_old[:rank, 3] = np.where(single, 0, (steps - 1) / 2)
    return tuple(map(int, sizes)), to_old
