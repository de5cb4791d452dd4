"""What a step of augmentation is. Each file in `steps/` subclasses one of these."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.geometry import Frames, Numbers, Space, SpatialParams
from shardloader.augmentation.tensors import upload
from shardloader.roles import doubts
from shardloader.roles.grid import Grid
from shardloader.schema import Array, Field


class Limits(NamedTuple):
    neutral: float  # The value that changes nothing. A single number is a distance from it.
    lowest: float
    highest: float
    example: str


class Evidence(NamedTuple):
    """What a step may raise doubts about. `affines` reads those of the first samples, if any."""

    fields: Mapping[str, Field]
    grid: Grid
    affines: Callable[[], Array] | None


@dataclass(frozen=True)
class Step(ABC):
    """One keyword of Augment. `values` is its argument, as `parse` gives it."""

    name: ClassVar[str]
    limits: ClassVar[Limits]  # If its argument is a range.
    numbers: ClassVar[int] = 3  # The most random numbers that one draw takes.
    blends: ClassVar[bool] = True  # Whether an image gains values that it did not have.
    is_pointwise: ClassVar[bool] = False  # Whether it does not matter which axis is which.
    is_random: ClassVar[bool] = True  # If not, every sample gets it, whatever `p` says.

    values: tuple[Any, ...]
    chance: float = 1.0
    channel_chance: float = 1.0

    @classmethod
    def parse(cls, value: Any) -> tuple[Any, ...] | None:
        """None if that leaves nothing to do. Raises TypeError or ValueError with what to type."""
        name, (_, lowest, highest, example) = cls.name, cls.limits
        wanted = f"a range (low, high) within {lowest:g} to {highest:g}, such as {name}={example}"
        numbers = cls.numbers_in(value, wanted)
        if isinstance(value, Real) and numbers[0] >= 0:
            numbers = cls.range_of(numbers[0])
            value = f"{value}, which stands for ({numbers[0]:g}, {numbers[1]:g})"
        if len(numbers) != 2 or min(numbers) < lowest or max(numbers) > highest:
            raise ValueError(f"{name} is {value}. Give {wanted}.")
        if numbers[0] > numbers[1]:
            raise ValueError(f"{name} is {value}, a reversed range. Give {name}={numbers[::-1]}.")
        return numbers

    @classmethod
    def range_of(cls, number: float) -> tuple[float, float]:
        return (1 - number, 1 + number) if cls.limits.neutral else (0, number)

    @classmethod
    def numbers_in(cls, value: Any, wanted: str, kind: type = Real) -> tuple[Any, ...]:
        items = items_of(value)
        if not all(isinstance(item, kind) and not isinstance(item, bool) for item in items):
            raise TypeError(f"{cls.name} is {value!r}. Give {wanted}.")
        if not all(map(math.isfinite, items)):
            raise ValueError(f"{cls.name} is {value!r}. Give {wanted}.")
        return tuple(int(item) if isinstance(item, Integral) else float(item) for item in items)

    @property
    def argument(self) -> Any:
        """What `parse` makes `values` of."""
        return self.values[0] if len(self.values) == 1 else self.values

    def keywords(self) -> dict[str, Any]:
        """Those of Augment that make it, apart from the chances."""
        return {self.name: self.argument}

    def check(self, space: Space) -> None:
        """Raise ValueError unless it suits these axes."""
        return None

    def check_image(self, name: str, field: Field, rank: int) -> None:
        """Raise ValueError unless it can change the values of this image."""
        return None

    def doubts(self, evidence: Evidence) -> Iterator[str]:
        """Warnings about fields that it may treat wrongly."""
        return iter(())

    def prepare(self) -> None:
        """Compile its kernels."""
        return None


class SpatialStep(Step):
    """Changes where the output looks. All such steps are composed, and sampled once."""

    def size(self, space: Space) -> tuple[int, ...] | None:
        """The size of every output, if this step sets it."""
        return None

    def draw(self, streams: Streams, frames: Frames) -> Array:
        """A row of values for each sample."""
        return np.empty((len(frames.sizes), 0))

    @abstractmethod
    def apply(self, params: SpatialParams, values: Array, taken: Array) -> None:
        """Enter the values of the samples for which the step is `taken`."""

    def refuse_waveforms(self, space: Space) -> None:
        if space.is_waveform:
            raise ValueError(
                f"{space.subject} looks like a waveform, (channels, time), and {self.name}="
                f"{self.argument} would mix its channels. Leave {self.name} out; scale stretches "
                "time alone. If it is a picture, store it as picture[None]."
            )

    def wrong_rank(self, space: Space, way_out: str) -> ValueError:
        return ValueError(
            f"{self.name} is {self.values}, but {space.subject} has {space.rank} spatial axes. "
            f"{way_out}."
        )


class SizeStep(SpatialStep):
    """Its argument is the size of the output, as for a crop."""

    example: ClassVar[int] = 224

    @classmethod
    def parse(cls, value: Any) -> tuple[int, ...]:
        wanted = f"one positive int, or one for each spatial axis, such as {cls.name}={cls.example}"
        sizes = cls.numbers_in(value, wanted, Integral)
        if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
            raise ValueError(f"{cls.name} is {value}. Give {wanted}.")
        return sizes

    def check(self, space: Space) -> None:
        if len(self.values) != 2:
            self.refuse_waveforms(space)
        if len(self.values) not in (1, len(self.axes(space))):
            raise self.wrong_rank(space, f"Give one number, as in {self.name}={self.values[-1]}")

    def size(self, space: Space) -> tuple[int, ...]:
        size = np.ones(3, int)
        size[self.axes(space)] = self.values
        return tuple(size[-space.rank :].tolist())

    def axes(self, space: Space) -> list[int]:
        """Those of three that get a size. A flat volume is a plane, unless given three sizes."""
        if space.rank == 2:
            return [1, 2]
        return [axis for axis in range(3) if axis != space.flat_axis or len(self.values) == 3]


class Channels(NamedTuple):
    """What an intensity step draws for. `full_scale` is 255 for a uint8 picture, and else 1."""

    rank: int
    full_scale: float


class IntensityParams(NamedTuple):
    """One step's values for the volumes that it changes: a row of each array for each volume.

    `places` says where those lie among all the volumes, and `rows` whose they are in `frames`.
    """

    values: Array
    places: Array
    rows: Array
    frames: Frames

    def thick(self) -> Numbers:
        """For each volume, a flag on the axis of its thick slices, which only 3D has."""
        if self.frames.space.rank == 2:
            return np.zeros((len(self.rows), 3), bool)
        thick = self.frames.thick
        if isinstance(thick, Tensor):
            return thick[upload(self.rows, thick.device, torch.int64)]
        return thick[self.rows]


class IntensityStep(Step):
    """Changes the values of images, after the spatial steps.

    It sees float32 volumes (M, D, H, W): each is a channel, or all channels that change alike.
    """

    @abstractmethod
    def draw(self, streams: Streams, channels: Channels) -> Array:
        """A row of values for each volume."""

    @abstractmethod
    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        """Change all of these volumes, in place or not, without making the host wait."""

    @abstractmethod
    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        """Change those at `params.places`, in place. `volumes` is contiguous."""

    def doubts(self, evidence: Evidence) -> Iterator[str]:
        return doubts.when_rescaled(evidence.fields, evidence.grid)


class FactorStep(IntensityStep):
    """A pointwise step with one value, for which 1 changes nothing."""

    is_pointwise = True

    def draw(self, streams: Streams, channels: Channels) -> Array:
        return streams.around_one(*self.values)


class ColourStep(IntensityStep):
    """Mixes red, green and blue. It sees whole pictures, (M, 3, H, W), and spares grey ones."""

    def check(self, space: Space) -> None:
        if space.is_waveform:
            raise ValueError(f"{space.subject} looks like a waveform. Leave {self.name} out.")

    def check_image(self, name: str, field: Field, rank: int) -> None:
        if rank != 2 or field.shape[:-2] not in ((), (1,), (3,)):
            raise ValueError(
                f"{self.name} needs the channels red, green and blue, as in (3, H, W), but "
                f"{name!r} is {field}. Leave {self.name} out, or spare that field with "
                f'roles={{"{name}": "target"}}.'
            )


def items_of(value: Any) -> Sequence[Any]:
    return value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
