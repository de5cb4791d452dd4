"""scale: zoom in or out, alike on all axes."""

import numpy as np

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.geometry import Frames, SpatialParams, beside, library
from shardloader.augmentation.step import Limits, SpatialStep
from shardloader.schema import Array


class Scale(SpatialStep):
    name = "scale"
    limits = Limits(1, 0.01, 100, "(0.9, 1.1)")

    def draw(self, streams: Streams, frames: Frames) -> Array:
        """The width of the view, 1 / zoom, which is what nnU-Net draws evenly."""
        low, high = self.values
        return streams.between(1 / high, 1 / low)

    def apply(self, params: SpatialParams, values: Array, taken: Array) -> None:
        thick = params.frames.thick
        widths = beside(thick, np.where(taken, values, 1)[:, np.newaxis])
        params.stretch(library(thick).where(thick, 1.0, widths))
        params.warps |= taken
