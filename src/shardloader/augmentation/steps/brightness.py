"""brightness: multiply the values."""

import numpy as np
from torch import Tensor

from shardloader.augmentation.step import FactorStep, IntensityParams, Limits
from shardloader.augmentation.tensors import per_volume
from shardloader.schema import Array


class Brightness(FactorStep):
    name = "brightness"
    limits = Limits(1, 0, 100, "(0.75, 1.25)")

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        return volumes.mul_(per_volume(params.values, volumes))

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        for volume, factor in params.each(volumes):
            volume *= np.float32(factor)
