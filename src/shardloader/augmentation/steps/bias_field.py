"""bias_field: a smooth shading, as an MRI coil gives."""

import numpy as np
from torch import Tensor

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.geometry import spline, spread
from shardloader.augmentation.scratch import scratch
from shardloader.augmentation.step import Channels, IntensityParams, IntensityStep, Limits
from shardloader.augmentation.tensors import upload
from shardloader.schema import Array

_KNOTS = 4  # Along each axis, which makes the field a cubic polynomial.


class BiasField(IntensityStep):
    name = "bias_field"
    limits = Limits(0, 0, 10, "(0, 0.3)")

    def draw(self, streams: Streams, channels: Channels) -> Array:
        """The logarithm of the factor at each knot."""
        return streams.knots((1,) * (3 - channels.rank) + (_KNOTS,) * channels.rank, *self.values)

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        return volumes * spread(upload(params.values, volumes.device), volumes.shape[1:]).exp_()

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        by_plane, by_row, by_column = map(spline, volumes.shape[1:], params.values.shape[1:])
        factors = scratch("plane", volumes.shape[2:])
        for place, knots in zip(params.places, params.values, strict=True):
            for plane, weights in zip(volumes[place], by_plane, strict=True):
                np.matmul(by_row, np.float32(knots.T @ weights).T @ by_column.T, out=factors)
                plane *= np.exp(factors, out=factors)
