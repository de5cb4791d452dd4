"""Which voxels of a mask are labelled, and with which class: the one answer for all who ask.

A class is a whole number above 0 that is not the ignore label. Floats are rounded.
"""

from __future__ import annotations

import math
from itertools import pairwise

import numpy as np

from shardloader.schema import Array, Field

_VOXELS_A_CASE = 4096
_LEAST_VOXELS_A_CLASS = 16


def classes_in(mask: Array, field: Field) -> Array:
    """The class of each voxel of each channel, or 0: integers of the shape (channels, *extent).

    If several channels all hold the same one value, each is a class, counted from 1. One that is
    called background is none, and nor is a first one that covers just what the others leave.
    """
    values, is_class = _channels_of(mask, field)
    if is_class is None:
        return values
    numbers = (is_class.cumsum() * is_class).astype(np.min_scalar_type(len(values)))
    return _without_others((values != 0) * numbers.reshape(-1, *[1] * field.rank), field.ignore)


def unlabelled_voxel(mask: Array, field: Field) -> Array:
    """What each channel holds where there is no class: 0, but for a one-hot background."""
    values, is_class = _channels_of(mask, field)
    voxel = np.zeros(len(values)) if is_class is None else ~is_class * values.max(initial=0)
    return voxel.astype(mask.dtype).reshape(*mask.shape[: -field.rank], *[1] * field.rank)


def _channels_of(mask: Array, field: Field) -> tuple[Array, Array | None]:
    """The whole numbers, channels first. And if it is one-hot, whether each channel is a class."""
    if field.channel_axis == "last":
        mask = np.moveaxis(mask, -1, 0)
    channels, extent = mask.shape[: -field.rank], mask.shape[-field.rank :]
    stored = mask.real.reshape(math.prod(channels), *extent)
    values = _without_others(_whole_numbers(stored), field.ignore)
    if len(values) < 2 or ((values != 0) & (values != values.max(initial=0))).any():
        return values, None
    if len(field.channels) == len(values):
        return values, np.array([name.lower() != "background" for name in field.channels])
    is_set, is_class = values != 0, np.ones(len(values), bool)
    is_class[0] = (is_set[0] & is_set[1:].any(axis=0)).any() or not stored.any(axis=0).all()
    return values, is_class


def labelled(mask: Array, field: Field) -> Array:
    """True for each voxel of the grid that has a class."""
    return np.asarray(classes_in(mask, field).any(axis=0))


def foreground_index(mask: Array, field: Field) -> Array:
    """Sorted rows of (class, flat index in `classes_in`), with an even share for each class."""
    flat = classes_in(mask, field).reshape(-1)
    voxels = np.flatnonzero(flat)
    values = flat[voxels]
    order = np.argsort(values, kind="stable")
    values = values[order]
    bounds = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1), len(values)]
    share = max(_VOXELS_A_CASE // (len(bounds) - 1), _LEAST_VOXELS_A_CLASS)
    spans = pairwise(bounds)
    picks = np.concatenate([start + _spread(end - start, share) for start, end in spans])
    return np.stack([values[picks].astype(np.int64), voxels[order[picks]]], axis=1)


def _whole_numbers(values: Array) -> Array:
    if values.dtype.kind != "f":
        return values.view(np.uint8) if values.dtype == np.bool_ else values
    is_number = np.abs(values, dtype=float) < 2**31
    return np.asarray(np.rint(values, out=np.zeros_like(values), where=is_number), np.int64)


def _without_others(values: Array, ignore: int | None) -> Array:
    if values.dtype.kind == "i":
        values = np.maximum(values, 0)
    return values if ignore is None else values * (values != ignore)


def _spread(count: int, most: int) -> Array:
    """One position from each of `most` equal strata, jittered so that no stride meets a row's."""
    if count <= most:
        return np.arange(count, dtype=np.int64)
    strata = np.arange(most + 1, dtype=np.int64)
    edges = strata * count // most
    jittered: Array = edges[:-1] + (strata[:-1] * 2654435761 >> 8) % np.diff(edges)
    return jittered
