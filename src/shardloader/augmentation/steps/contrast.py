"""contrast: multiply the distance from the mean, within the old range of values."""

from torch import Tensor

from shardloader.augmentation.step import FactorStep, IntensityParams, Limits
from shardloader.augmentation.tensors import VOXELS, per_volume
from shardloader.kernels.values import lines_of, measure, measured, rescale
from shardloader.schema import Array


class Contrast(FactorStep):
    name = "contrast"
    limits = Limits(1, 0, 100, "(0.75, 1.25)")

    def prepare(self) -> None:
        measure.compiled()
        rescale.compiled()

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        low, high = volumes.amin(VOXELS, keepdim=True), volumes.amax(VOXELS, keepdim=True)
        mean, factors = volumes.mean(VOXELS, keepdim=True), per_volume(params.values, volumes)
        return volumes.sub_(mean).mul_(factors).add_(mean).clamp_(low, high)

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        volumes, factors = volumes.reshape(len(volumes), -1), params.values
        figures = measured(volumes, params.places)
        rescale(volumes, params.places, lines_of(factors, figures[0] * (1 - factors), figures[2:]))
