"""gamma and inverted_gamma: a power curve that keeps the mean and the deviation."""

from typing import ClassVar

import numpy as np
import torch
from numpy import float32, int32, uint64
from torch import Tensor

from shardloader.augmentation.step import FactorStep, IntensityParams, Limits
from shardloader.augmentation.tensors import VOXELS, per_volume
from shardloader.kernels.compiling import kernel
from shardloader.kernels.values import lines_of, measure, measured, rescale
from shardloader.schema import Array

_TINY = 1e-7  # The least that is divided by, so that a constant image stays finite.
_LOWEST = float32(-60)  # Stands for the logarithm of 0.
_BURST = 2048  # Values that stay in the first-level cache.


class Gamma(FactorStep):
    name = "gamma"
    limits = Limits(1, 0.05, 20, "(0.7, 1.5)")
    is_inverted: ClassVar[bool] = False

    def prepare(self) -> None:
        measure.compiled()
        rescale.compiled()
        _power.compiled()

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        deviation, mean = torch.std_mean(volumes, VOXELS, correction=0, keepdim=True)
        low, high = volumes.amin(VOXELS, keepdim=True), volumes.amax(VOXELS, keepdim=True)
        zero, sign = (high, -1) if self.is_inverted else (low, 1)
        volumes.sub_(zero).div_(sign * (high - low).clamp_(min=_TINY))
        volumes.pow_(per_volume(params.values, volumes))
        new_deviation, new_mean = torch.std_mean(volumes, VOXELS, correction=0, keepdim=True)
        factor = sign * deviation / new_deviation.clamp_(min=_TINY)
        return volumes.sub_(new_mean).mul_(factor).add_(mean)

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        volumes, places = volumes.reshape(len(volumes), -1), params.places
        mean, deviation, low, high = measured(volumes, places)
        zero, sign = (high, -1) if self.is_inverted else (low, 1)
        curves = np.array([zero, sign / np.maximum(high - low, _TINY), params.values], float32)
        _power(volumes, places, curves)
        new_mean, new_deviation, _, _ = measured(volumes, places)
        factors = sign * deviation / np.maximum(new_deviation, _TINY)
        rescale(volumes, places, lines_of(factors, mean - new_mean * factors))


class InvertedGamma(Gamma):
    name = "inverted_gamma"
    is_inverted = True


@kernel("float32[2], int64[1], float32[2]")
def _power(volumes: Array, places: Array, curves: Array) -> None:
    """Replace x by ((x - zero) * factor) ** exponent, for bases from 0 to 1, to within 1e-6.

    `curves` has those three as its rows. The C library's powf takes one value at a time. This is
    2 ** (exponent * log2(base)) by two short series, on the exponent and mantissa bits. Each has a
    loop of its own, so that the processor can overlap more values.
    """
    length = volumes.shape[1]
    for n in range(len(places)):
        zero, factor, exponent, m = curves[0, n], curves[1, n], curves[2, n], uint64(places[n])
        for start in range(0, length, _BURST):
            end = start + _BURST if start + _BURST < length else length
            for p in range(uint64(start), uint64(end)):
                base = (volumes[m, p] - zero) * factor
                bits = float32(base).view(np.int32)
                twos = int32(int32(bits - 0x3F3504F3) >> 23)  # Leaves a mantissa from 0.71 to 1.41.
                mantissa = int32(bits - (twos << 23)).view(np.float32)
                s = (mantissa - float32(1)) / (mantissa + float32(1))
                t = s * s
                series = float32(0.9617967) + t * (float32(0.5770780) + t * float32(0.4121986))
                log = exponent * (float32(twos) + s * (float32(2.8853901) + t * series))
                volumes[m, p] = log if base > 0 else _LOWEST
            for p in range(uint64(start), uint64(end)):
                log = volumes[m, p] if volumes[m, p] > _LOWEST else _LOWEST
                whole = int32(log - float32(0.5))
                f = log - float32(whole)
                series = float32(0.001333356) + f * float32(0.000154035)
                series = float32(0.05550411) + f * (float32(0.009618129) + f * series)
                series = float32(0.6931472) + f * (float32(0.2402265) + f * series)
                power = int32((whole + 127) << 23).view(np.float32)
                volumes[m, p] = (float32(1) + f * series) * power
