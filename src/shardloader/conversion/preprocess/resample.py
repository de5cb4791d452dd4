"""Move arrays to another grid. The grid's axes are an array's last ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardloader.conversion.preprocess.cubic import resample_channel
from shardloader.extras import require
from shardloader.schema import Array
from shardloader.sources.formats.quiet import quiet_decoders

# Under short:N, a picture of one pixel by a million would grow to gigabytes.
_MOST_ELONGATED = 1000


def interpolated_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    stored = np.dtype(dtype)
    return np.result_type(stored, np.float32) if stored.kind in "fc" else np.dtype(np.float32)


def mapped(matrix: Array, points: Array) -> Array:
    """Points, whose coordinates are the last axis, through an affine of any rank."""
    return np.asarray(points @ matrix[:-1, :-1].T + matrix[:-1, -1])


def background_of(channel: Array) -> Any:
    """0, unless the lowest value fills every corner, as air or padding does in CT."""
    corners = channel[np.ix_(*[[0, -1]] * channel.ndim)]
    lowest = channel.min()
    return lowest if (corners == lowest).all() else 0


def interpolate(volume: Array, shape: tuple[int, ...], to_old: Array, cubic: bool) -> Array:
    """The values of (C, X, Y, Z) on a grid from `grid_for_spacing`."""
    dtype = interpolated_dtype(volume.dtype)
    steps, starts = np.diag(to_old)[:3], to_old[:3, 3]
    if shape == volume.shape[1:] and (steps == 1).all():
        return volume.astype(dtype, copy=False)
    ndimage = require("scipy.ndimage", "resample")
    result = np.empty((len(volume), *shape), dtype)
    for channel, output in zip(volume, result, strict=True):
        source = np.ascontiguousarray(channel, dtype)
        if cubic:
            output[...] = resample_channel(source, shape, steps, starts, background_of(source))
            continue
        with quiet_decoders():  # Older SciPy warns of the diagonal form, which is the fast one.
            ndimage.affine_transform(source, steps, starts, shape, output, order=1, mode="nearest")
    return result


def nearest(array: Array, shape: Sequence[int], steps: Sequence[float]) -> Array:
    """Pick, never blend, so that any type and any label survives exactly."""
    for axis, size, step in zip(range(-len(shape), 0), shape, steps, strict=True):
        picks = ((np.arange(size) + 0.5) * step + 1e-6).astype(np.intp)
        array = array.take(picks, axis, mode="clip")
    return array


def with_short_side(shape: Sequence[int], length: int) -> tuple[int, ...]:
    """The long side is rounded down, as torchvision's Resize does."""
    if max(shape) > _MOST_ELONGATED * min(shape):
        raise ValueError(
            f"its shape {tuple(shape)} is over {_MOST_ELONGATED} times as long as it is wide. "
            "Give --size a height and a width."
        )
    return tuple(length * side // min(shape) for side in shape)


def resize_picture(picture: Array, shape: Sequence[int], cubic: bool) -> Array:
    """Bilinear or bicubic, and antialiased, keeping the type of (C, H, W)."""
    from PIL import Image

    if picture.shape[1:] == tuple(shape):
        return picture
    if picture.dtype.kind == "c":
        raise ValueError("complex values cannot be resized. Take their magnitude first.")
    working = np.uint8 if picture.dtype == np.uint8 else np.float32
    planes = [Image.fromarray(np.ascontiguousarray(plane, working)) for plane in picture]
    size = (shape[1], shape[0])
    kernel = Image.Resampling.BICUBIC if cubic else Image.Resampling.BILINEAR
    resized = np.stack([np.asarray(plane.resize(size, kernel)) for plane in planes])
    if cubic and working is np.float32:  # An overshoot could wrap around in the cast below.
        resized = resized.clip(np.nanmin(picture), np.nanmax(picture))
    if picture.dtype.kind != "f" and working is np.float32:
        resized = np.rint(resized)
    return resized.astype(picture.dtype, copy=False)
