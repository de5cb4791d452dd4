"""Cubic, anti-aliased resampling. It is separable, so it runs as one sparse matrix an axis."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from shardloader.extras import require
from shardloader.schema import Array

# A spline's weights never reach zero. Below this, float32 cannot tell.
_NEGLIGIBLE = 1e-8


def resample_channel(
    source: Array,
    shape: Sequence[int],
    steps: Array,
    starts: Array,
    background: Any,
) -> Array:
    """Output voxel i of each axis lies at `start + i * step` in `source`.

    A spline rings far from any edge. That would leave nothing for --crop-foreground or
    zscore:nonzero to find, and spread one NaN everywhere. So a voxel that covers only background
    stays background, and one that covers a value that is not finite becomes NaN.
    """
    if source.dtype.kind == "c":
        raise ValueError("complex values cannot be resampled cubically. Use linear interpolation.")
    axes = list(zip(source.shape, shape, steps, starts, strict=True))
    reach = [_reach(*axis) for axis in axes]
    unknown = ~np.isfinite(source)
    if unknown.any():
        source = np.where(unknown, source.dtype.type(background), source)
    result = _along_axes(source, [_spline_weights(*axis) for axis in axes])
    np.clip(result, source.min(), source.max(), out=result)
    if not (occupied := source != background).all():
        result[_along_axes(occupied.astype(np.float32), reach) == 0] = background
    if unknown.any():
        result[_along_axes(unknown.astype(np.float32), reach) > 0] = np.nan
    return result


@lru_cache(maxsize=16)
def _spline_weights(old: int, new: int, step: float, start: float) -> Array:
    """What SciPy makes of each single voxel: blurred as scikit-image does, then interpolated."""
    ndimage = require("scipy.ndimage", "resample")
    impulses = np.eye(old)
    if step > 1.001:
        impulses = ndimage.gaussian_filter1d(impulses, (step - 1) / 2, axis=1, mode="nearest")
    places = [start + step * np.arange(new)]
    responses = [ndimage.map_coordinates(row, places, order=3, mode="nearest") for row in impulses]
    weights = np.stack(responses, axis=1)
    return np.where(np.abs(weights) < _NEGLIGIBLE, 0, weights)


def _reach(old: int, new: int, step: float, start: float) -> Array:
    """Which old voxels each new one overlaps, or lies between."""
    places = np.clip(start + step * np.arange(new), 0, old - 1)
    near: Array = np.abs(places[:, None] - np.arange(old)) < max(1, (step + 1) / 2) - 1e-6
    return near


def _along_axes(values: Array, matrices: Sequence[Array]) -> Array:
    sparse = require("scipy.sparse", "resample")
    # The axis that shrinks most goes first, which leaves the least to do.
    for axis in np.argsort([len(matrix) / matrix.shape[1] for matrix in matrices], kind="stable"):
        lines = np.moveaxis(values, axis, 0)
        weights = sparse.csr_array(matrices[axis].astype(values.dtype))
        mixed = weights @ lines.reshape(len(lines), -1)
        values = np.moveaxis(mixed.reshape(-1, *lines.shape[1:]), 0, axis)
    return values
