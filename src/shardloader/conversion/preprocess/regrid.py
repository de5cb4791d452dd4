"""Read a volume at the voxels of any other grid, for --resample-to and --segments.

`to_old` takes the new grid's voxel indices to the volume's. Only the part that the volume reaches
is computed, which for one slice of a structure is very little.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from shardloader.conversion.preprocess.resample import interpolated_dtype, mapped
from shardloader.extras import require
from shardloader.schema import Array

# Headers round positions, and that must neither blend a voxel nor decide between two.
_DIGITS = 3
_SLACK = 0.1  # Of a voxel, around the box that a volume reaches.
_PROBES = 16


class Reached(NamedTuple):
    """The `values` in a `box` of the new grid. They count only `inside` the volume."""

    box: tuple[slice, ...]
    values: Array
    inside: Array


def regridded(channels: Array, to_old: Array, shape: Sequence[int], *, nearest: bool) -> Array:
    """Where it does not reach, a mask gets 0 and an image its lowest value, such as air."""
    dtype = channels.dtype if nearest else interpolated_dtype(channels.dtype)
    result = np.zeros((len(channels), *shape), dtype)
    for channel, output in zip(channels, result, strict=True):
        box, values, inside = reached(channel.astype(dtype, copy=False), to_old, shape, nearest)
        if not nearest and dtype.kind == "f" and (known := channel[np.isfinite(channel)]).size:
            output[...] = known.min()
        np.copyto(output[box], values, where=inside)
    return result


def reached(volume: Array, to_old: Array, shape: Sequence[int], nearest: bool) -> Reached:
    corners = np.array(list(itertools.product(*((-0.5, size - 0.5) for size in volume.shape))))
    landed = mapped(np.linalg.inv(to_old), corners)
    low = np.clip(np.ceil(landed.min(axis=0) - _SLACK), 0, shape).astype(int)
    high = np.clip(np.floor(landed.max(axis=0) + _SLACK) + 1, low, shape).astype(int)
    box, steps, first = tuple(map(slice, low, high)), to_old[:3, :3], mapped(to_old, low)
    axes = np.abs(steps).argmax(axis=0)  # The old axis that each new one runs along.
    drift = np.abs(steps) * (high - low - 1)
    drift[axes, range(3)] = 0
    if sorted(axes) == [0, 1, 2] and drift.max() < 10**-_DIGITS:
        places = [first[a] + steps[a, n] * np.arange(high[n] - low[n]) for n, a in enumerate(axes)]
        return Reached(box, *_axis_by_axis(volume.transpose(axes), places, nearest))
    return Reached(box, *_plane_by_plane(volume, first, steps, tuple(high - low), nearest))


def overlap(old_shape: Sequence[int], to_old: Array, shape: Sequence[int]) -> float:
    """About how much of either grid lies in the other: the larger of the two shares."""

    def share(own: Sequence[int], to_other: Array, other: Sequence[int]) -> float:
        lattice = np.indices([_PROBES] * 3).reshape(3, -1).T
        points = (lattice + 0.5) * np.array(own) / _PROBES - 0.5
        return float(_lie_within(points, to_other, other).mean())

    return max(share(shape, to_old, old_shape), share(old_shape, np.linalg.inv(to_old), shape))


def leaves(voxels: Array, to_grid: Array, shape: Sequence[int]) -> bool:
    """Whether any voxel that is not 0 lies outside the grid."""
    corners = np.array(list(itertools.product(*((0, size - 1) for size in voxels.shape))))
    if _lie_within(corners, to_grid, shape).all():
        return False
    return not _lie_within(np.argwhere(voxels), to_grid, shape).all()


def _lie_within(points: Array, to_grid: Array, shape: Sequence[int]) -> Array:
    return np.asarray(_is_within(mapped(to_grid, points), np.array(shape)).all(axis=1))


def _axis_by_axis(volume: Array, places: Sequence[Array], nearest: bool) -> tuple[Array, Array]:
    """For grids whose axes are parallel, as most are. It is many times faster."""
    x, y, z = np.meshgrid(*map(_is_within, places, volume.shape), indexing="ij", sparse=True)
    # The axis that shrinks most goes first, which leaves the least to do.
    for axis in np.argsort(
        [len(own) / size for own, size in zip(places, volume.shape, strict=True)]
    ):
        exact = places[axis].round(_DIGITS).clip(0, volume.shape[axis] - 1)
        if nearest:
            volume = volume.take(_nearest(exact), axis)
            continue
        below, above = (
            volume.take(side(exact).astype(np.intp), axis) for side in (np.floor, np.ceil)
        )
        weights = np.expand_dims(exact % 1, tuple({0, 1, 2} - {int(axis)})).astype(
            volume.real.dtype
        )
        above -= below
        above *= weights
        volume = np.add(below, above, out=below)
    return volume, x & y & z


def _plane_by_plane(
    volume: Array, first: Array, steps: Array, shape: tuple[int, ...], nearest: bool
) -> tuple[Array, Array]:
    values, inside = np.empty(shape, volume.dtype), np.empty(shape, bool)
    plane = np.tensordot(steps[:, 1:], np.indices(shape[1:]), 1)
    sizes = np.reshape(volume.shape, (3, 1, 1))
    for number in range(shape[0]):
        places = (plane + (first + number * steps[:, 0]).reshape(3, 1, 1)).round(_DIGITS)
        inside[number] = _is_within(places, sizes).all(axis=0)
        if nearest:
            values[number] = volume[tuple(_nearest(places.clip(0, sizes - 1)))]
        else:
            ndimage = require("scipy.ndimage", "resample")
            ndimage.map_coordinates(volume, places, values[number], order=1, mode="nearest")
    return values, inside


def _nearest(places: Array) -> Array:
    return np.asarray(np.floor(places + 0.5).astype(np.intp))


def _is_within(places: Array, size: Any) -> Array:
    rounded = places.round(_DIGITS)
    return np.asarray((rounded >= -0.5) & (rounded < size - 0.5))
