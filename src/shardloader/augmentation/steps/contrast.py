"""contrast: multiply the distance from the mean, within the old range of values."""

import numpy as np
from torch import Tensor

from shardloader.augmentation.step import FactorStep, IntensityParams, Limits
from shardloader.augmentation.tensors import VOXELS, per_volume
from shardloader.kernels.moments import moments
from shardloader.schema import Array


class Contrast(FactorStep):
    name = "contrast"
    limits = Limits(1, 0, 100, "(0.75, 1.25)")

    def prepare(self) -> None:
        moments.compiled()

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        low, high = volumes.amin(VOXELS, keepdim=True), volumes.amax(VOXELS, keepdim=True)
        mean, factors = volumes.mean(VOXELS, keepdim=True), per_volume(params.values, volumes)
        return volumes.sub_(mean).mul_(factors).add_(mean).clamp_(low, high)

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        for volume, factor in params.each(volumes):
            mean, _ = moments(volume.reshape(-1))
            limits = (volume.min(), volume.max()) if factor > 1 else None  # Less stays inside.
            volume *= np.float32(factor)
            volume += np.float32(mean * (1 - factor))
            if limits:
                volume.clip(*limits, out=volume)
