"""resized_crop: a random part, resized. In a plane it is torchvision's RandomResizedCrop."""

import math
from numbers import Integral
from typing import Any

import numpy as np

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.geometry import Frames, Space, SpatialParams
from shardloader.augmentation.step import SpatialStep
from shardloader.schema import Array

_AREAS = (0.08, 1.0)  # As shares of the whole.
_RATIOS = (3 / 4, 4 / 3)  # Of width to height.
_TRIES = 10


class ResizedCrop(SpatialStep):
    name = "resized_crop"
    numbers = 2 * _TRIES + 2

    @classmethod
    def parse(cls, value: Any) -> tuple[int, ...]:
        wanted = "one positive int, or one for each spatial axis, such as resized_crop=224"
        sizes = cls.numbers_in(value, wanted, Integral)
        if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
            raise ValueError(f"resized_crop is {value}. Give {wanted}.")
        return sizes

    def check(self, space: Space) -> None:
        if len(self.values) != 2:
            self.refuse_waveforms(space)
        if len(self.values) not in (1, len(self._axes(space))):
            raise self.wrong_rank(space, f"Give one number, as in resized_crop={self.values[-1]}")

    def size(self, space: Space) -> tuple[int, ...]:
        size = np.ones(3, int)
        size[self._axes(space)] = self.values
        return tuple(size[-space.rank :].tolist())

    def draw(self, streams: Streams, frames: Frames) -> Array:
        """The start and the stop along each axis that is cropped."""
        lengths = frames.lengths.take(self._axes(frames.space), 1).astype(float)
        starts, sizes = (_in_volume if lengths.shape[1] == 3 else _in_plane)(streams, lengths)
        return np.array([starts, starts + sizes]).swapaxes(0, 1)

    def apply(self, params: SpatialParams, values: Array, taken: Array) -> None:
        assert params.crops is not None
        for place, axis in enumerate(self._axes(params.frames.space)):
            np.copyto(params.crops[..., axis], values[..., place], "unsafe", taken[:, np.newaxis])

    def _axes(self, space: Space) -> list[int]:
        """Those of three that are cropped. A flat volume is a plane, unless given three sizes."""
        if space.rank == 2:
            return [1, 2]
        return [axis for axis in range(3) if axis != space.flat_axis or len(self.values) == 3]


def _in_volume(streams: Streams, lengths: Array) -> tuple[Array, Array]:
    """A volume's crop keeps its proportions."""
    sides = streams.between(*_AREAS, slice(1)) ** (1 / 3)
    sizes = np.maximum(np.rint(lengths * sides), 1)
    return np.floor(streams.shares[:, 1:4] * (lengths - sizes + 1)), sizes


def _in_plane(streams: Streams, lengths: Array) -> tuple[Array, Array]:
    """The first try that fits, placed by the two numbers after it. Else the middle."""
    areas = lengths[:, :1] * lengths[:, 1:] * streams.between(*_AREAS, slice(0, 2 * _TRIES, 2))
    low, high = map(math.log, _RATIOS)
    ratios = np.exp(streams.between(low, high, slice(1, 2 * _TRIES, 2)))
    tries = np.rint(np.sqrt([areas / ratios, areas * ratios])).transpose(1, 2, 0)
    fits: Any = ((tries > 0) & (tries <= lengths[:, np.newaxis])).all(2)
    rows, first = np.arange(len(lengths)), fits.argmax(1)
    pairs = streams.shares[:, : 2 * _TRIES + 2].reshape(len(rows), -1, 2)
    sizes = tries[rows, first]
    starts = np.floor(pairs[rows, first + 1] * (lengths - sizes + 1))
    for row in (~fits[rows, first]).nonzero()[0]:
        height, width = lengths[row]
        sizes[row] = min(round(width / _RATIOS[0]), height), min(round(height * _RATIOS[1]), width)
        starts[row] = (lengths[row] - sizes[row]) // 2
    return starts, sizes
