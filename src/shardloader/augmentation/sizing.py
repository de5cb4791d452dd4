"""What the steps share whose argument is the size of the output, such as a crop."""

from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from shardloader.augmentation.geometry import Space
from shardloader.augmentation.step import SpatialStep


class SizeStep(SpatialStep):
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
