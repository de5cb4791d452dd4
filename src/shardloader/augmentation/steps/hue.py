"""hue: turn the colour wheel. Each pixel keeps its largest and its smallest value.

Hues are counted in sixths of the wheel, on which red lies at 0, green at 2 and blue at 4. A colour
is at its largest within 1 of its place, and at its smallest from 2 away.
"""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.step import Channels, ColourStep, IntensityParams, Limits
from shardloader.augmentation.tensors import per_volume
from shardloader.kernels.compiling import inlined, kernel
from shardloader.schema import Array

_TINY = 1e-20  # The least that is divided by, so that grey stays grey.


class Hue(ColourStep):
    name = "hue"
    limits = Limits(0, -0.5, 0.5, "(-0.1, 0.1)")

    @classmethod
    def range_of(cls, number: float) -> tuple[float, float]:
        return -number, number

    def draw(self, streams: Streams, channels: Channels) -> Array:
        return 6 * streams.between(*self.values)

    def prepare(self) -> None:
        _turn.compiled()

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        red, green, blue = volumes.split(1, 1)
        high = volumes.amax(1, keepdim=True)
        chroma = high - volumes.amin(1, keepdim=True)
        per_chroma = 1 / chroma.clamp(min=_TINY)
        hue = torch.where(
            green == high, 2 + (blue - red) * per_chroma, 4 + (red - green) * per_chroma
        )
        hue = torch.where(red == high, (green - blue) * per_chroma, hue)
        hue += per_volume(params.values, volumes)
        away = torch.cat([hue, hue - 2, hue - 4], 1)
        away = (away - 6 * (away / 6).round()).abs()
        return high - chroma * (away - 1).clamp(0, 1)

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        _turn(volumes.reshape(len(volumes), 3, -1), params.places, params.values)


@inlined
def _fading(away: float32) -> float32:
    """From 0 for a colour at its largest to 1 at its smallest."""
    share = abs(away - float32(6) * np.rint(away * float32(1 / 6))) - float32(1)
    share = share if share > 0 else float32(0)
    return float32(share if share < 1 else 1)


@kernel("float32[3], int64[1], float64[1]")
def _turn(pictures: Array, places: Array, turns: Array) -> None:
    for n in range(len(places)):
        picture, turn = pictures[places[n]], float32(turns[n])
        for p in range(picture.shape[1]):
            red, green, blue = picture[0, p], picture[1, p], picture[2, p]
            high, low = (green, blue) if green >= blue else (blue, green)
            start, side = (float32(2), blue - red) if green >= blue else (float32(4), red - green)
            if red >= high:
                high, start, side = red, float32(0), green - blue
            chroma = high - (red if red < low else low)
            hue = start + side / (chroma if chroma > _TINY else float32(_TINY)) + turn
            picture[0, p] = high - chroma * _fading(hue)
            picture[1, p] = high - chroma * _fading(hue - float32(2))
            picture[2, p] = high - chroma * _fading(hue - float32(4))
