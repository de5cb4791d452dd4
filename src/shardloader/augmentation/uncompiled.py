"""What `compiled` offers for one sample, done by torch and NumPy, for installs without Numba."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from shardloader.augmentation import torch_ops
from shardloader.augmentation.draws import Adjustments
from shardloader.augmentation.geometry import VoxelMap
from shardloader.augmentation.steps import AugmentSteps
from shardloader.schema import Array

_ROWS_IN_CACHE = 4
_CPU = torch.device("cpu")


def prepare(steps: AugmentSteps, image_types: Iterable[str], mask_types: Iterable[str]) -> None:
    """There is nothing to compile."""


def sample_linear(source: Array, voxel_map: VoxelMap, fill: float, out: Array) -> None:
    out[...] = _sample(source.astype(np.float32), voxel_map, fill, nearest=False)


def sample_nearest(source: Array, voxel_map: VoxelMap, fill: float, out: Array) -> None:
    bits = f"i{out.itemsize}"  # torch cannot gather every type, but it can gather their bits.
    outside = np.full(1, fill, out.dtype).view(bits).item()
    out.view(bits)[...] = _sample(source.astype(out.dtype).view(bits), voxel_map, outside, True)


def prepare_slicing(types: Iterable[str]) -> None:
    """There is nothing to compile."""


def last_axis_first(source: Array, out: Array) -> None:
    for first in range(0, len(source), _ROWS_IN_CACHE):
        rows = slice(first, first + _ROWS_IN_CACHE)
        out[:, rows] = source[rows].transpose(2, 0, 1)


def adjust(volumes: Array, adjustments: Sequence[Adjustments]) -> None:
    torch_ops.adjust(torch.from_numpy(volumes), adjustments)


def _sample(source: Array, voxel_map: VoxelMap, fill: float, nearest: bool) -> Array:
    matrix, offset, extent = (
        torch_ops.upload([values], _CPU)
        for values in (voxel_map.matrix, voxel_map.offset, source.shape[1:])
    )
    knots = None if voxel_map.knots is None else torch_ops.upload([voxel_map.knots], _CPU)
    at = torch_ops.positions(matrix, offset, knots, voxel_map.size)
    return torch_ops.sample(torch.from_numpy(source)[None], at, extent, fill, nearest)[0].numpy()
