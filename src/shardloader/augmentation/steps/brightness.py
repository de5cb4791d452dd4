"""brightness: multiply the values."""

from torch import Tensor

from shardloader.augmentation.step import FactorStep, IntensityParams, Limits
from shardloader.augmentation.tensors import per_volume
from shardloader.kernels.values import lines_of, rescale
from shardloader.schema import Array


class Brightness(FactorStep):
    name = "brightness"
    limits = Limits(1, 0, 100, "(0.75, 1.25)")

    def prepare(self) -> None:
        rescale.compiled()

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        return volumes.mul_(per_volume(params.values, volumes))

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        rescale(volumes.reshape(len(volumes), -1), params.places, lines_of(params.values))
