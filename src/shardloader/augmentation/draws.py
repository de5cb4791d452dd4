"""A sample's parameters, computed from its draw: one 64-bit number.

A resumed run must see the same samples, so nothing here uses a library's generator. Each step has
a stream of numbers of its own, so adding or removing a step leaves the others' values alone.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardloader.augmentation.filters import Noise
from shardloader.augmentation.steps import INTENSITY, SPATIAL, AugmentStep, AugmentSteps
from shardloader.sampling.order import mix, uniform
from shardloader.schema import Array

ELASTIC_KNOTS = 7  # Along each axis, as in TorchIO.
BIAS_KNOTS = 4  # Along each axis, which makes the field a cubic polynomial.
# torchvision's RandomResizedCrop: shares of the area, ratios of width to height, and tries.
_CROP_AREAS, _CROP_RATIOS, _CROP_TRIES = (0.08, 1.0), (3 / 4, 4 / 3), 10

# The intensity steps that one channel gets, in order, each with its value.
Adjustments = dict[str, Any]


@dataclass(frozen=True)
class Movement:
    """The spatial steps that one sample gets. None means that a step is not taken."""

    flips: tuple[bool, ...]
    angles: tuple[float, ...] | None = None  # Radians: one in 2D, and one about each axis in 3D.
    zoom: float | None = None
    knots: Array | None = None  # Elastic shifts in millimetres: (rank, *[ELASTIC_KNOTS] * rank).
    crop: tuple[slice, ...] | None = None

    @property
    def warps(self) -> bool:
        """Whether it does more than to mirror and to resize a crop."""
        return not (self.angles is None and self.zoom is None and self.knots is None)


class _Stream:
    def __init__(self, draw: int, *names: str | int) -> None:
        numbers = (zlib.crc32(name.encode()) if isinstance(name, str) else name for name in names)
        self._key, self._count = mix(draw, *numbers), 0

    def bits(self) -> int:
        self._count += 1
        return mix(self._key + self._count & 2**64 - 1)

    def between(self, low: float, high: float) -> float:
        return low + (high - low) * (self.bits() >> 11) * 2.0**-53

    def happens(self, chance: float) -> bool:
        return self.between(0, 1) < chance

    def around_one(self, low: float, high: float) -> float:
        """As often below 1 as above it, as nnU-Net draws its factors."""
        if not low < 1 < high:
            return self.between(low, high)
        return self.between(low, 1) if self.happens(0.5) else self.between(1, high)

    def knots(self, shape: tuple[int, ...], limit: float) -> Array:
        shares = uniform(np.arange(math.prod(shape)), self.bits()).reshape(shape)
        return np.asarray((2 * shares - 1) * limit)


def fresh_draws(count: int) -> Array:
    """For where no loader hands out draws. Like any augmentation, they follow torch's generator."""
    draws: Array = torch.randint(2**62, (count,), device="cpu").numpy()
    return draws.astype(np.uint64)


def steps_taken(steps: AugmentSteps, draw: int) -> list[str]:
    return [step.name for step, _ in _taken(steps, draw, SPATIAL + INTENSITY)]


def _taken(
    steps: AugmentSteps, draw: int, names: Sequence[str]
) -> Iterator[tuple[AugmentStep, _Stream]]:
    for step in steps:
        if step.name in names and (stream := _Stream(draw, step.name)).happens(step.chance):
            yield step, stream


def draw_movement(steps: AugmentSteps, draw: int, extent: Sequence[int]) -> Movement:
    """`extent` is the spatial shape of what is to be moved."""
    rank = len(extent)
    drawn: dict[str, Any] = {"flips": (False,) * rank}
    if steps.has("resized_crop"):  # Even when the step is not taken, the size has to come out.
        drawn["crop"] = tuple(slice(0, length) for length in extent)
    for step, stream in _taken(steps, draw, SPATIAL):
        if step.name == "rotate":
            limits = step.values * 3 if rank == 3 and len(step.values) == 1 else step.values
            drawn["angles"] = tuple(math.radians(stream.between(-most, most)) for most in limits)
        elif step.name == "scale":  # The field of view is what is drawn evenly, as in nnU-Net.
            drawn["zoom"] = 1 / stream.between(1 / step.values[1], 1 / step.values[0])
        elif step.name == "elastic":
            shape = (rank, *[ELASTIC_KNOTS] * rank)
            drawn["knots"] = stream.knots(shape, stream.between(*step.values))
        elif step.name == "resized_crop":
            drawn["crop"] = _crop(stream, extent)
        else:
            axes = step.values or range(rank)
            drawn["flips"] = tuple(stream.happens(0.5) and axis in axes for axis in range(rank))
    return Movement(**drawn)


def _crop(stream: _Stream, extent: Sequence[int]) -> tuple[slice, ...]:
    if len(extent) == 3:  # A volume's crop keeps its proportions.
        side = stream.between(*_CROP_AREAS) ** (1 / 3)
        return _placed(stream, [max(round(length * side), 1) for length in extent], extent)
    height, width = extent
    for _ in range(_CROP_TRIES):
        area = height * width * stream.between(*_CROP_AREAS)
        ratio = math.exp(stream.between(*map(math.log, _CROP_RATIOS)))
        size = [round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))]
        if 0 < size[0] <= height and 0 < size[1] <= width:
            return _placed(stream, size, extent)
    size = [
        min(round(width / _CROP_RATIOS[0]), height),
        min(round(height * _CROP_RATIOS[1]), width),
    ]
    return tuple(slice((n - s) // 2, (n - s) // 2 + s) for n, s in zip(extent, size, strict=True))


def _placed(stream: _Stream, size: Sequence[int], extent: Sequence[int]) -> tuple[slice, ...]:
    starts = [int(stream.between(0, n - s + 1)) for n, s in zip(extent, size, strict=True)]
    return tuple(slice(start, start + s) for start, s in zip(starts, size, strict=True))


def draw_adjustments(
    steps: AugmentSteps, draw: int, field: str, channels: int, rank: int, is_picture: bool
) -> list[Adjustments]:
    """For each channel of an image. A step is chosen for the sample, and its value by channel."""
    drawn: list[Adjustments] = [{} for _ in range(channels)]
    for step, _ in _taken(steps, draw, INTENSITY):
        for channel, adjustments in enumerate(drawn):
            stream = _Stream(draw, step.name, field, channel)
            if stream.happens(step.channel_chance):
                adjustments[step.name] = _value(step, stream, draw, rank, is_picture)
    return drawn


def _value(step: AugmentStep, stream: _Stream, draw: int, rank: int, is_picture: bool) -> Any:
    """Values for each axis always have three. In 2D, those of the first axis change nothing."""
    flat = 3 - rank
    if step.name == "bias_field":
        knots = stream.knots((BIAS_KNOTS,) * rank, stream.between(*step.values))
        return np.broadcast_to(knots, (BIAS_KNOTS,) * 3)
    if step.name == "noise":
        deviation = _Stream(draw, step.name, "all channels").between(*step.values)
        deviation *= 255 if is_picture else 1
        return Noise(deviation, step=stream.bits() >> 32 | 1, start=stream.bits() >> 32)
    if step.name == "blur":
        return (0.0,) * flat + tuple(stream.between(*step.values) for _ in range(rank))
    if step.name == "low_resolution":
        return (1.0,) * flat + (stream.between(*step.values),) * rank
    return stream.around_one(*step.values)
