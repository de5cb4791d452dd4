"""low_resolution: keep the nearest voxels of a coarser grid, and interpolate back."""

import numpy as np

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.filters import Filters, FilterStep
from shardloader.augmentation.step import Channels, Limits
from shardloader.schema import Array


class LowResolution(FilterStep):
    name = "low_resolution"
    limits = Limits(1, 0.01, 1, "(0.5, 1)")
    spares_thick_axis = True

    @classmethod
    def range_of(cls, number: float) -> tuple[float, float]:
        return number, max(number, 1)

    def draw(self, streams: Streams, channels: Channels) -> Array:
        """The share of voxels that each axis keeps."""
        shares = np.ones((len(streams.shares), 3))
        shares[:, -channels.rank :] = streams.between(*self.values)[:, np.newaxis]
        return shares

    def filters(self, length: int, values: Array) -> Filters:
        kept = np.maximum(np.rint(length * values), 1).astype(np.int64)[:, np.newaxis, np.newaxis]
        at = np.clip((np.arange(length) + 0.5) * kept / length - 0.5, 0, kept - 1)
        before = at.astype(np.int64)
        coarse = np.concatenate([before, np.minimum(before + 1, kept - 1)], 1)
        weights = np.concatenate([1 - (at - before), at - before], 1)
        return Filters((2 * coarse + 1) * length // (2 * kept), weights)
