"""A mask's storage type, and the index of labelled voxels that patch sampling draws from."""

from __future__ import annotations

from itertools import pairwise

import numpy as np
from numpy.typing import DTypeLike

from shardloader.schema import Array
from shardloader.sources.formats.item import Kind

Shape = tuple[int, ...]

_MASK_TYPES = (np.uint8, np.int16, np.int32)
# Masks saved as scaled integers come back a hair off their whole numbers.
_WHOLE_NUMBER_TOLERANCE = 1e-3
_VOXELS_A_CASE = 4096
_LEAST_VOXELS_A_CLASS = 16


def as_mask(array: Array) -> Array:
    """Cast to the first of uint8, int16 and int32 that holds it. Raises ValueError if none does."""
    if array.dtype.kind == "c":
        raise ValueError("it holds complex numbers")
    if array.dtype in (np.uint8, np.bool_) or not array.size:
        return array.astype(np.uint8, copy=False)
    whole = array
    if array.dtype.kind == "f":
        whole = np.rint(array)
        with np.errstate(invalid="ignore"):
            near = np.abs(array - whole) <= _WHOLE_NUMBER_TOLERANCE
        if not near.all():
            raise ValueError(f"it holds {array[~near][0]:g}, which is not a whole number")
    low, high = int(whole.min()), int(whole.max())
    for dtype in _MASK_TYPES:
        if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
            return whole.astype(dtype, copy=False)
    raise ValueError(f"its values run from {low} to {high}, beyond int32")


def as_grey(picture: Array) -> Array:
    """The first channel. Raises ValueError if the others show something that it does not."""
    grey, colours = picture[0], 3 if len(picture) >= 3 else 1
    if (picture[1:colours] != grey).any():
        raise ValueError("it is in colour")
    # Alpha that only hides the background is harmless, but some tools draw in alpha alone.
    behind = picture[colours:, grey == grey.min()]
    if (behind != behind[:, :1]).any():
        raise ValueError("it is drawn in its alpha or another extra channel")
    return picture[:1]


def is_indexable(dtype: DTypeLike, shape: Shape, image: Shape, kind: Kind | None) -> bool:
    """Whether a mask may lie on its image's grid, with or without a channel axis.

    All of a split's masks must agree on this, however many channels each has.
    """
    grids = (image, image[1:]) if kind == "array" else (image[1:],)
    flat = len(shape) == 2 and (shape[0] == 1 or shape in grids)
    return np.dtype(dtype).kind in "biuf" and (len(shape) > 2 or flat)


def foreground(mask: Array) -> Array:
    """Rows of (class, flat voxel index), sorted: an even share of voxels for each class above 0."""
    flat = mask.reshape(-1)
    if flat.dtype.kind == "f":  # Rounded rather than refused: all of a split's masks need an index.
        flat = np.rint(flat, out=np.zeros_like(flat), where=np.abs(flat, dtype=float) < 2**31)
    voxels = np.flatnonzero(flat > 0)
    values = flat[voxels]
    order = np.argsort(values, kind="stable")
    values = values[order]
    bounds = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1), len(values)]
    share = max(_VOXELS_A_CASE // (len(bounds) - 1), _LEAST_VOXELS_A_CLASS)
    spans = pairwise(bounds)
    picks = np.concatenate([start + _spread(end - start, share) for start, end in spans])
    return np.stack([values[picks].astype(np.int64), voxels[order[picks]]], axis=1)


def _spread(count: int, most: int) -> Array:
    """One position from each of `most` equal strata, jittered so that no stride meets a row's."""
    if count <= most:
        return np.arange(count, dtype=np.int64)
    strata = np.arange(most + 1, dtype=np.int64)
    edges = strata * count // most
    jittered: Array = edges[:-1] + (strata[:-1] * 2654435761 >> 8) % np.diff(edges)
    return jittered
