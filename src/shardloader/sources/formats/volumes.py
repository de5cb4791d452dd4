"""What every volume format shares: axis order, scaling and the affine."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardloader.roles.doubts import VECTOR_CHANNELS
from shardloader.schema import Array
from shardloader.sources.formats.item import ArrayInfo, Header, Refusal

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
NO_GEOMETRY = "has no position or orientation, so its affine holds only the voxel size"

# Units of length that files name. The first two are the micro sign and the Greek letter.
MICROMETRES = ("\u00b5m", "\u03bcm", "um", "micron", "microns", "micrometer")
MILLIMETRES_IN = {"m": 1e3, "cm": 10.0, "mm": 1.0, "nm": 1e-6} | dict.fromkeys(MICROMETRES, 1e-3)


def check_has_voxels(shape: Sequence[int]) -> None:
    if not shape or min(shape) < 1:
        raise Refusal(f"has no voxels: its header gives the shape {tuple(map(int, shape))}")


def at_least_3d(shape: Sequence[int]) -> tuple[int, ...]:
    return (*map(int, shape), *[1] * (3 - len(shape)))


def _volume_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """(X, Y, Z, anything...) as (C, X, Y, Z)."""
    check_has_voxels(shape)
    x, y, z, *others = at_least_3d(shape)
    return math.prod(others), x, y, z


def channels_first(array: Array) -> Array:
    """The (C, X, Y, Z) view of (X, Y, Z, anything...); the 4th axis runs fastest within C."""
    channels, *spatial = _volume_shape(array.shape)
    return np.moveaxis(array.reshape((*spatial, channels), order="F"), -1, 0)


def native(array: Array) -> Array:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def scaled_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    stored = np.dtype(dtype).newbyteorder("=")
    return stored if stored.kind in "fc" else np.dtype(np.float32)


def scale(flat: Array, slope: float, intercept: float) -> Array:
    """Real-world values. Computed in double precision, in pieces that stay in the cache."""
    scaled = np.empty(flat.shape, scaled_dtype(flat.dtype))
    step = 1 << 15
    with np.errstate(over="raise", invalid="ignore"):
        for start in range(0, len(flat), step):
            piece = flat[start : start + step].astype(np.result_type(flat.dtype, np.float64))
            piece *= slope
            piece += intercept
            scaled[start : start + step] = piece
    return scaled


def spacing_affine(spacing: Iterable[float]) -> Array:
    sizes = [abs(size) if math.isfinite(size) and size else 1.0 for size in spacing]
    x, y, z, *_ = *sizes, 1.0, 1.0, 1.0  # An axis that is missing has steps of 1.
    return np.diag([x, y, z, 1.0])


def affine_from_axes(axes: Array, origin: Array) -> Array:
    """The affine for one world step per row of `axes`. A lone slice gets its normal, 1 mm long."""
    affine = np.eye(4)
    steps = axes[:3, :3]
    affine[: steps.shape[1], : len(steps)] = steps.T
    affine[: len(origin[:3]), 3] = origin[:3]
    normal = np.cross(affine[:3, 0], affine[:3, 1])
    if steps.shape == (2, 3) and normal.any():
        affine[:3, 2] = normal / np.linalg.norm(normal)
    return affine


def as_vectors(header: Header) -> Header:
    """For a file that says so. ITK says so of colours too, but those are integers."""
    image = header.arrays["image"]
    is_direction = image.shape[0] in (2, 3) and image.dtype.kind == "f"
    return replace(header, channels=VECTOR_CHANNELS[: image.shape[0]]) if is_direction else header


def volume_header(
    shape: Sequence[int], dtype: DTypeLike, affine: Array, warnings: Iterable[str] = ()
) -> Header:
    """The header for an array of (X, Y, Z, anything...)."""
    notes = list(warnings)
    if sum(size > 1 for size in shape[3:]) > 1:
        merged = " x ".join(map(str, shape[3:]))
        notes.append(f"has {merged} values a voxel, stored as channels with the first axis fastest")
    if not np.isfinite(affine).all():
        affine = spacing_affine(np.linalg.norm(affine[:3, :3], axis=0))
        notes.append("has an affine that is not finite, so only the voxel size is kept")
    elif np.linalg.det(affine[:3, :3]) == 0:
        notes.append("has a singular affine, so it cannot be reoriented or resampled")
    image = ArrayInfo.of(_volume_shape(shape), dtype)
    return Header("volume", {"image": image}, affine.astype(np.float64) + 0.0, tuple(notes))
