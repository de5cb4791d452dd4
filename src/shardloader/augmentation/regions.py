"""Which box of each stored sample a plan shows, and by which way that gets into the output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardloader.augmentation.geometry import SpatialParams, VoxelMaps, in_3d
from shardloader.schema import Array

# A whole sample up to this size is not worth cutting a box from, so several are read at once.
SMALL_VOXELS = 1 << 16


class Way(IntEnum):
    COPY = 0  # Cut and mirrored, so that its values stay exact.
    RESIZE = 1  # Also resized. That is for pictures, which are averaged as they shrink.
    RESAMPLE = 2


class Boxes(NamedTuple):
    """For each sample, its way, and the edges (N, 3) of the box that is read."""

    ways: Array
    starts: Array
    stops: Array


class Regions:
    """`anchors` holds voxels to keep in view, by row.

    What lies outside `surroundings`, a start and a stop for each row, is padding. If the cut
    `overhangs`, frames may reach past the stored arrays.
    """

    def __init__(
        self,
        params: SpatialParams,
        anchors: Mapping[int, Sequence[int]],
        surroundings: tuple[Array, Array] | None = None,
        *,
        overhangs: bool = False,
    ) -> None:
        self.params, self._surroundings, frames = params, surroundings, params.frames
        # (N, 2, 3): the edges of what fills the output before any turn, in stored voxels.
        windows = params.windows()
        is_anchored = np.zeros(len(params.warps), bool)
        if windows is None:
            windows = frames.extents[:, np.newaxis] * [[0], [1]]
        else:  # Such an output may miss the voxel even if nothing is turned.
            is_anchored[list(anchors)] = True
        self.windows: Array = windows + frames.starts[:, np.newaxis]
        self._resamples = params.warps | params.rescales | is_anchored
        self._is_upright = ~(params.warps | is_anchored) & (params.rescales and not overhangs)
        self._anchors = {row: voxel for row, voxel in anchors.items() if self._resamples[row]}
        self.is_mirrored: Array = params.strides < 0

    @cached_property
    def maps(self) -> VoxelMaps:
        maps, frames = self.params.composed(), self.params.frames
        if self._surroundings is not None:  # A sample turns about their middle.
            middles = in_3d(self._surroundings[0] + self._surroundings[1], 1)
            shifts = (middles - frames.extents) / 2 - frames.starts
            maps = replace(maps, offsets=maps.offsets + shifts * self._resamples[:, np.newaxis])
        if not self._anchors:
            return maps
        return maps.holding(list(self._anchors), in_3d(np.array(list(self._anchors.values())), 0))

    @cached_property
    def is_small_and_whole(self) -> Array:
        frames = self.params.frames
        is_whole = ((frames.extents == frames.stored) & (frames.starts == 0)).all(1)
        is_small = frames.stored.prod(1) <= SMALL_VOXELS
        return np.asarray(is_whole & is_small & (self._surroundings is None))

    def boxes(self, is_picture: bool) -> Boxes:
        ways = np.where(self._resamples, Way.RESAMPLE, Way.COPY)
        edges = np.rint(self.windows).astype(np.int64)
        if is_picture and self._is_upright.any():
            ways[self._is_upright] = Way.RESIZE
            if self.params.crops is None:  # The pixels around a window are averaged in too.
                sizes = self.params.frames.sizes
                margins = ((edges[:, 1] - edges[:, 0]) // sizes + 2)[:, np.newaxis]
                edges += margins * [[-1], [1]]
        edges = np.minimum(np.maximum(edges, 0), self.params.frames.stored[:, np.newaxis])
        if (is_resampled := ways == Way.RESAMPLE).any():
            edges[is_resampled] = self._touched[is_resampled]
        return Boxes(ways, edges[:, 0], edges[:, 1])

    @cached_property
    def _touched(self) -> Array:
        stored = self.params.frames.stored
        edges = stored[:, np.newaxis] * np.array([[0], [1]])
        if (is_cut := ~self.is_small_and_whole).any():
            starts, stops = self.maps.touched(stored)
            if self._surroundings is not None:
                starts = np.maximum(starts, in_3d(self._surroundings[0], 0))
                stops = np.maximum(np.minimum(stops, in_3d(self._surroundings[1], 1)), starts)
            edges[is_cut, 0], edges[is_cut, 1] = starts[is_cut], stops[is_cut]
        return np.asarray(edges)
