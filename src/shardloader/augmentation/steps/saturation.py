"""saturation: multiply each pixel's distance from its own grey."""

from numpy import float32
from torch import Tensor

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.step import Channels, ColourStep, IntensityParams, Limits
from shardloader.augmentation.tensors import per_volume
from shardloader.kernels.compiling import kernel
from shardloader.schema import Array

_RED, _GREEN, _BLUE = 0.299, 0.587, 0.114  # Their shares of grey, as in Pillow.


class Saturation(ColourStep):
    name = "saturation"
    limits = Limits(1, 0, 100, "(0.6, 1.4)")

    def draw(self, streams: Streams, channels: Channels) -> Array:
        return streams.around_one(*self.values)

    def prepare(self) -> None:
        _saturate.compiled()

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        red, green, blue = volumes.split(1, 1)
        grey = _RED * red + _GREEN * green + _BLUE * blue
        return volumes.sub_(grey).mul_(per_volume(params.values, volumes)).add_(grey)

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        _saturate(volumes.reshape(len(volumes), 3, -1), params.places, params.values)


@kernel("float32[3], int64[1], float64[1]")
def _saturate(pictures: Array, places: Array, factors: Array) -> None:
    for n in range(len(places)):
        picture, factor = pictures[places[n]], float32(factors[n])
        for p in range(picture.shape[1]):
            red, green, blue = picture[0, p], picture[1, p], picture[2, p]
            grey = float32(_RED) * red + float32(_GREEN) * green + float32(_BLUE) * blue
            picture[0, p] = grey + factor * (red - grey)
            picture[1, p] = grey + factor * (green - grey)
            picture[2, p] = grey + factor * (blue - grey)
