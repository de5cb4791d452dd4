"""Move arrays to another grid. The grid's axes are an array's last ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardloader.extras import require
from shardloader.schema import Array
from shardloader.sources.formats.quiet import quiet_decoders


def interpolated_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    stored = np.dtype(dtype)
    return np.result_type(stored, np.float32) if stored.kind in "fc" else np.dtype(np.float32)


def grid_for_spacing(
    shape: Sequence[int], affine: Array, spacing: Sequence[float]
) -> tuple[tuple[int, ...], Array]:
    """The shape at `spacing`, and the matrix from its voxel indices to the old ones.

    The two grids share their first corner, and so cover the same space to half a voxel.
    """
    steps = np.asarray(spacing) / np.linalg.norm(affine[:3, :3], axis=0)
    steps[np.abs(steps - 1) < 1e-5] = 1  # Headers keep spacings in single precision.
    single = np.asarray(shape) == 1  # One slice stays one slice, in its own plane.
    sizes = np.where(single, 1, np.maximum(np.floor(np.asarray(shape) / steps + 0.5 + 1e-4), 1))
    to_old = np.diag([*steps, 1.0])
    to_old[:3, 3] = np.where(single, 0, (steps - 1) / 2)
    return tuple(map(int, sizes)), to_old


def interpolate(volume: Array, shape: tuple[int, ...], to_old: Array) -> Array:
    """Trilinear values of (C, X, Y, Z) on a grid from `grid_for_spacing`."""
    dtype = interpolated_dtype(volume.dtype)
    steps, starts = np.diag(to_old)[:3], to_old[:3, 3]
    if shape == volume.shape[1:] and (steps == 1).all():
        return volume.astype(dtype, copy=False)
    ndimage = require("scipy.ndimage", "resample")
    result = np.empty((len(volume), *shape), dtype)
    for channel, output in zip(volume, result, strict=True):
        source = np.ascontiguousarray(channel, dtype)
        with quiet_decoders():  # Older SciPy warns of the diagonal form, which is the fast one.
            ndimage.affine_transform(source, steps, starts, shape, output, order=1, mode="nearest")
    return result


def nearest(array: Array, shape: Sequence[int], steps: Sequence[float]) -> Array:
    """Pick, never blend, so that any type and any label survives exactly."""
    for axis, size, step in zip(range(-len(shape), 0), shape, steps, strict=True):
        picks = ((np.arange(size) + 0.5) * step + 1e-6).astype(np.intp)
        array = array.take(picks, axis, mode="clip")
    return array


def resize_picture(picture: Array, shape: Sequence[int]) -> Array:
    """Bilinear and antialiased, keeping the type of (C, H, W)."""
    from PIL import Image

    if picture.shape[1:] == tuple(shape):
        return picture
    working = np.uint8 if picture.dtype == np.uint8 else np.float32
    planes = [Image.fromarray(np.ascontiguousarray(plane, working)) for plane in picture]
    size = (shape[1], shape[0])
    resized = np.stack([np.asarray(p.resize(size, Image.Resampling.BILINEAR)) for p in planes])
    if picture.dtype.kind != "f" and working is np.float32:
        resized = np.rint(resized)
    return resized.astype(picture.dtype, copy=False)
