"""elastic: a smooth deformation, as a cubic B-spline through randomly shifted knots."""

import numpy as np

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.geometry import Frames, Space, SpatialParams, beside
from shardloader.augmentation.step import Limits, SpatialStep
from shardloader.schema import Array

_KNOTS = 7  # Along each axis, as in TorchIO.


class Elastic(SpatialStep):
    name = "elastic"
    limits = Limits(0, 0, 1e4, "(0, 5)")

    def check(self, space: Space) -> None:
        self.refuse_waveforms(space)

    def draw(self, streams: Streams, frames: Frames) -> Array:
        """Each knot's shift along three axes, in millimetres."""
        if frames.space.rank == 3:
            return streams.knots((3, _KNOTS, _KNOTS, _KNOTS), *self.values)
        in_plane = streams.knots((2, 1, _KNOTS, _KNOTS), *self.values)
        return np.concatenate([np.zeros_like(in_plane[:, :1]), in_plane], 1)

    def apply(self, params: SpatialParams, values: Array, taken: Array) -> None:
        thick, spacing = params.frames.thick, params.frames.spacing
        moves = beside(spacing, beside(thick, taken[:, np.newaxis]) * ~thick)
        params.knots = beside(spacing, values) * (moves / spacing)[:, :, None, None, None]
        params.warps |= taken
        params.bends |= taken
