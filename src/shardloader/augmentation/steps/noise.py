"""noise: Gaussian noise, the same on every device.

Voxel n gets deviation * table[hash(n * step + start)], in 32-bit arithmetic.
"""

import math
from functools import cache
from statistics import NormalDist

import numpy as np
import torch
from numpy import float32, uint32
from torch import Tensor

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.step import Channels, IntensityParams, IntensityStep, Limits
from shardloader.augmentation.tensors import per_volume, upload
from shardloader.kernels.compiling import kernel
from shardloader.schema import Array

_LEVELS = 2**14


class Noise(IntensityStep):
    name = "noise"
    limits = Limits(0, 0, 1e30, "(0, 0.05)")
    is_pointwise = True

    def draw(self, streams: Streams, channels: Channels) -> Array:
        """The deviation, the step and the start."""
        deviations = streams.shared("all channels").between(*self.values)
        steps, starts = (streams.bits[:, :2] >> 32).T
        return np.array([deviations * channels.full_scale, steps | 1, starts]).T

    def prepare(self) -> None:
        _add_noise.compiled()
        _normal_table()

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        """int32 wraps around like uint32, and a mask after each shift clears the sign's copies."""
        keys = params.values[:, 1:].astype(np.uint32).view(np.int32)
        step, start = (per_volume(column, volumes, torch.int32) for column in keys.T)
        shape = volumes.shape[1:]
        numbers = torch.arange(math.prod(shape), dtype=torch.int32, device=volumes.device)
        bits = numbers.reshape(shape) * step + start
        bits = (bits ^ (bits >> 16 & 0xFFFF)) * 0x21F0AAAD
        bits = (bits ^ (bits >> 15 & 0x1FFFF)) * 0x735A2D97
        normal = upload(_normal_table(), volumes.device)[bits >> 18 & 0x3FFF]
        return volumes.addcmul_(normal, per_volume(params.values[:, 0], volumes))

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        _add_noise(volumes.reshape(len(volumes), -1), params.places, params.values, _normal_table())


@cache
def _normal_table() -> Array:
    """Evenly spaced quantiles of the standard normal distribution, which reach 4."""
    quantile = NormalDist().inv_cdf
    return np.array([quantile((n + 0.5) / _LEVELS) for n in range(_LEVELS)], np.float32)


@kernel("float32[2], int64[1], float64[2], float32[1]")
def _add_noise(volumes: Array, places: Array, drawn: Array, table: Array) -> None:
    for n in range(len(places)):
        values, deviation = volumes[places[n]], float32(drawn[n, 0])
        step, start = uint32(drawn[n, 1]), uint32(drawn[n, 2])
        for p in range(len(values)):
            bits = uint32(uint32(p) * step + start)
            bits = uint32((bits ^ (bits >> uint32(16))) * uint32(0x21F0AAAD))
            bits = uint32((bits ^ (bits >> uint32(15))) * uint32(0x735A2D97))
            values[p] += deviation * table[bits >> uint32(18)]
