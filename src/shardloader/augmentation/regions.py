"""Which box of each stored sample a plan shows, and by which way that gets into the output."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from shardloader.augmentation.geometry import SpatialParams, VoxelMaps, in_3d
from shardloader.schema import Array

# A whole sample up to this size is not worth cutting a box from, so several are read at once.
_SMALL_VOXELS = 1 << 16


# The ways into the output. They are plain numbers, since NumPy is slow to take an enum.
COPY = 0  # Cut and mirrored, so that its values stay exact.
RESIZE = 1  # Also resized. That is for pictures, which are averaged as they shrink.
RESAMPLE = 2
_EDGES = np.array([[0], [1]])  # Makes a start and a stop of a length.


class Boxes(NamedTuple):
    """For each sample, its way, and the edges (N, 3) of the box that is read."""

    ways: Array
    starts: Array
    stops: Array


class Regions:
    """`anchors` holds voxels to keep in view, by row.

    What lies outside `surroundings`, a start and a stop for each row, is padding. Frames may reach
    past the stored arrays.
    """

    def __init__(
        self,
        params: SpatialParams,
        anchors: Mapping[int, Sequence[int]],
        surroundings: tuple[Array, Array] | None = None,
    ) -> None:
        self.params, self._surroundings, frames = params, surroundings, params.frames
        self.is_mirrored: Array = params.strides < 0
        self._resamples, windows = params.warps, params.windows()
        if windows is not None:  # Such an output may miss an anchor even if nothing is turned.
            self._resamples = params.warps | params.rescales
            self._resamples[list(anchors)] = True
        self._anchors = {row: voxel for row, voxel in anchors.items() if self._resamples[row]}
        if windows is None:
            windows = frames.extents[:, np.newaxis] * _EDGES
        elif self._anchors:
            windows += (self.maps.offsets - params.composed().offsets)[:, np.newaxis]
        # (N, 2, 3): the edges of what fills the output before any turn, in stored voxels.
        self.windows: Array = windows + frames.starts[:, np.newaxis]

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
        is_small = frames.stored.prod(1) <= _SMALL_VOXELS
        return np.asarray(is_whole & is_small & (self._surroundings is None))

    def boxes(self, is_picture: bool) -> Boxes:
        ways, frames = RESAMPLE * self._resamples, self.params.frames
        outwards = 2 * _EDGES - 1
        edges = outwards * np.ceil(outwards * self.windows).astype(np.int64)
        if is_picture and self.params.rescales:
            ways[~self.params.warps] = RESIZE
            if self.params.crops is None:  # The pixels around a window are averaged in too.
                margins = (edges[:, 1] - edges[:, 0]) // frames.sizes + 2
                edges += margins[:, np.newaxis] * outwards
        edges = np.minimum(np.maximum(edges, 0), frames.stored[:, np.newaxis])
        if RESAMPLE in ways.tolist():
            edges = np.where((ways == RESAMPLE)[:, np.newaxis, np.newaxis], self._touched, edges)
        return Boxes(ways, edges[:, 0], edges[:, 1])

    @cached_property
    def _touched(self) -> Array:
        stored, is_whole = self.params.frames.stored, self.is_small_and_whole
        edges: Array = stored[:, np.newaxis] * _EDGES
        if not all(is_whole.tolist()):
            starts, stops = self.maps.touched(stored)
            if self._surroundings is not None:
                starts = np.maximum(starts, in_3d(self._surroundings[0], 0))
                stops = np.maximum(np.minimum(stops, in_3d(self._surroundings[1], 1)), starts)
            np.copyto(edges[:, 0], starts, where=~is_whole[:, np.newaxis])
            np.copyto(edges[:, 1], stops, where=~is_whole[:, np.newaxis])
        return edges
