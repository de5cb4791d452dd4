"""Resampling along the axes, where each new voxel is a weighted sum of a few old ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardloader.kernels import compiling
from shardloader.schema import Array


class Taps(NamedTuple):
    """Along one axis, the old voxels and their weights: (taps, new voxels)."""

    indices: Array
    weights: Array

    @classmethod
    def nearest(cls, positions: Array, length: int) -> Taps:
        indices = np.floor(positions + 0.5 + 1e-6).clip(0, length - 1)  # As conversion picks.
        return cls(indices.astype(np.uint32)[np.newaxis], np.ones((1, len(positions)), np.float32))

    @classmethod
    def linear(cls, positions: Array, length: int, step: float) -> Taps:
        """Where voxels grow, the triangle widens with them, so that none is skipped."""
        radius, at = max(step, 1), positions.clip(0, length - 1)
        indices = np.floor(at - radius) + 1 + np.arange(math.ceil(2 * radius))[:, np.newaxis]
        weights = radius - np.abs(indices - at)
        is_used = (weights > 1e-6) & (indices >= 0) & (indices < length)
        # An idle tap reads a voxel that counts anyway, so that it cannot spread a NaN.
        indices, weights = np.where(is_used, indices, np.rint(at)), weights * is_used
        weights /= weights.sum(axis=0)
        needed = is_used.any(axis=1)
        return cls(indices[needed].astype(np.uint32), weights[needed].astype(np.float32))

    @property
    def reach(self) -> slice:
        """The old voxels that are read."""
        if not self.indices.size:
            return slice(0, 0)
        return slice(int(self.indices.min()), int(self.indices.max()) + 1)

    def within_reach(self) -> Taps:
        return Taps(self.indices - np.uint32(self.reach.start), self.weights)


def prepare(types: Iterable[str]) -> None:
    """Compile what `weighted` needs for these stored types."""
    if compiling.has_numba():
        from shardloader.augmentation import resampling

        resampling.prepare_taps(types)


def picked(source: Array, taps: Sequence[Taps]) -> Array:
    """The nearest voxels along the last axes, in any type."""
    for axis, (indices, _) in enumerate(taps, -len(taps)):
        source = source.take(indices[0], axis)
    return source


def weighted(source: Array, taps: Sequence[Taps], out: Array) -> None:
    """From the last two or three axes of any real type, into contiguous float32 `out`."""
    if compiling.has_numba():
        from shardloader.augmentation import resampling

        rank = len(taps)
        taps = [Taps.nearest(np.zeros(1), 1), *taps][-3:]
        source, out = (a.reshape(-1, *(1, *a.shape[-rank:])[-3:]) for a in (source, out))
        resampling.sample_taps(source, [part for one in taps for part in one], out)
        return
    for axis, (indices, weights) in enumerate(taps, -len(taps)):
        source = np.ascontiguousarray(source, np.float32)
        weights = weights.reshape(*weights.shape, *[1] * (-1 - axis))
        total = source.take(indices[0], axis) * weights[0]
        for index, weight in zip(indices[1:], weights[1:], strict=True):
            total += source.take(index, axis) * weight
        source = total
    out[...] = source
