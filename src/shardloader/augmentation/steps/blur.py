"""blur: a Gaussian blur, with a sigma of its own along each axis."""

import numpy as np

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.filters import Filters, FilterStep
from shardloader.augmentation.geometry import in_3d
from shardloader.augmentation.step import Channels, Limits
from shardloader.schema import Array


class Blur(FilterStep):
    name = "blur"
    limits = Limits(0, 0, 50, "(0.5, 1)")

    def draw(self, streams: Streams, channels: Channels) -> Array:
        low, high = self.values
        return np.asarray(in_3d(streams.between(low, high, slice(channels.rank)), 0))

    def filters(self, length: int, values: Array) -> Filters:
        """Cut off at about three sigmas, and mirrored at the ends, as in nnU-Net."""
        sigmas = values[:, np.newaxis, np.newaxis]
        radii = (3 * sigmas + 0.25).astype(int)
        offsets = np.arange(-radii.max(), radii.max() + 1)[:, np.newaxis]
        weights = np.exp(-0.5 * (offsets / np.maximum(sigmas, 0.1)) ** 2) * (abs(offsets) <= radii)
        period = 2 * (length - 1)
        sources = (np.arange(length) + offsets) % period
        mirrored = np.minimum(sources, period - sources)
        return Filters(mirrored, weights / weights.sum(1, keepdims=True) * np.ones(length))
