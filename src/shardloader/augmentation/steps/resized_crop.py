"""resized_crop: a random part, resized. In a plane it is torchvision's RandomResizedCrop."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.geometry import Frames, SpatialParams
from shardloader.augmentation.step import Limits, SizeStep, Step
from shardloader.schema import Array

_AREAS = (0.08, 1.0)  # As shares of the whole.
_RATIOS = (3 / 4, 4 / 3)  # Of width to height.
_TRIES = 10


class CropArea(Step):
    """No step of its own, but the keyword that sets ResizedCrop's `areas`."""

    name = "crop_area"
    limits = Limits(1, 1e-4, 1, "(0.2, 1)")

    @classmethod
    def range_of(cls, number: float) -> tuple[float, float]:
        return number, max(number, 1)


@dataclass(frozen=True)
class ResizedCrop(SizeStep):
    name = "resized_crop"
    numbers = 2 * _TRIES + 2

    areas: tuple[float, ...] = _AREAS

    def keywords(self) -> dict[str, Any]:
        return super().keywords() | ({} if self.areas == _AREAS else {CropArea.name: self.areas})

    def draw(self, streams: Streams, frames: Frames) -> Array:
        """The start and the stop along each axis that is cropped."""
        lengths = frames.lengths.take(self.axes(frames.space), 1).astype(float)
        place = _in_volume if lengths.shape[1] == 3 else _in_plane
        starts, sizes = place(streams, lengths, *self.areas)
        return np.array([starts, starts + sizes]).swapaxes(0, 1)

    def apply(self, params: SpatialParams, values: Array, taken: Array) -> None:
        assert params.crops is not None
        for place, axis in enumerate(self.axes(params.frames.space)):
            np.copyto(params.crops[..., axis], values[..., place], "unsafe", taken[:, np.newaxis])


def _in_volume(streams: Streams, lengths: Array, least: float, most: float) -> tuple[Array, Array]:
    """A volume's crop keeps its proportions."""
    sides = streams.between(least, most, slice(1)) ** (1 / 3)
    sizes = np.maximum(np.rint(lengths * sides), 1)
    return np.floor(streams.shares[:, 1:4] * (lengths - sizes + 1)), sizes


def _in_plane(streams: Streams, lengths: Array, least: float, most: float) -> tuple[Array, Array]:
    """The first try that fits, placed by the two numbers after it. Else the middle."""
    shares = streams.between(least, most, slice(0, 2 * _TRIES, 2))
    areas = lengths[:, :1] * lengths[:, 1:] * shares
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
