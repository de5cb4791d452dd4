"""flip: mirror some axes, each half of the time. They are given by number or by anatomy."""

from collections.abc import Iterator
from itertools import permutations
from numbers import Integral
from typing import Any

import numpy as np

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.geometry import Frames, Numbers, Space, SpatialParams, beside, in_3d
from shardloader.augmentation.step import Evidence, SpatialStep, items_of
from shardloader.roles import doubts, names
from shardloader.schema import Array

_DIRECTIONS = ("LR", "AP", "SI")  # The world's axes, in an affine's order.
_SPELLINGS = {spelling: one for one in _DIRECTIONS for spelling in (one, one[::-1])}
# Each way to give the three directions an axis of their own: [way, direction, axis].
_PAIRINGS = np.eye(3)[list(permutations(range(3)))]


class Flip(SpatialStep):
    """`values` holds axes and then directions. With neither, it stands for all axes."""

    name = "flip"
    blends = False

    @classmethod
    def parse(cls, value: Any) -> tuple[int | str, ...] | None:
        if value is True:
            return ()
        wanted = (
            'spatial axes from 0 to 2 or directions from "LR", "AP" and "SI", each once, such as '
            'flip=(0,) or flip=("AP", "SI"). flip=True means all'
        )
        items = items_of(value)
        named = {_SPELLINGS.get(item.upper()) for item in items if isinstance(item, str)}
        numbers = [item for item in items if not isinstance(item, str)]
        axes = cls.numbers_in(numbers if named else value, wanted, Integral)
        known = [one for one in (0, 1, 2, *_DIRECTIONS) if one in axes or one in named]
        if len(known) < len(items):
            raise ValueError(f"flip is {value!r}. Give {wanted}.")
        return tuple(known) or None

    @property
    def argument(self) -> Any:
        return self.values or True

    def check(self, space: Space) -> None:
        if space.rank == 2 and 2 in self.values:
            raise self.wrong_rank(space, "Give flip=(0,), flip=(1,) or both axes")
        if self._named() and not space.has_affine:
            raise ValueError(
                f"flip is {self.values}, but {space.subject} has no affine to find a direction by. "
                'Give axes by number, as in flip=(1,). For a device_transform, keep "affine" in '
                "the batch."
            )

    def doubts(self, evidence: Evidence) -> Iterator[str]:
        fields, grid = evidence.fields, evidence.grid
        yield from doubts.when_turned(fields, grid)
        on_grid = [field for name, field in fields.items() if name in grid]
        classes = [title for field in on_grid for title in field.classes.values()]
        sided = [title for title in classes if names.SIDE.search(title)]
        if sided and evidence.affines and "LR" not in self.values:
            affines = evidence.affines()
            left_to_right = in_3d(_axes_along(["LR"], affines)[:, : grid.rank], 0)
            if (left_to_right * self._chosen(grid.rank, affines)).any():
                yield (
                    f"flip={self.argument} mirrors left and right, but classes such as "
                    f"{sided[0]!r} tell them apart, and would land on the wrong side. Give "
                    'flip=("AP", "SI"). To mirror them all the same, add "LR" to that.'
                )

    def draw(self, streams: Streams, frames: Frames) -> Array:
        """Whether each of three axes is mirrored, if it is among the chosen."""
        return streams.shares.take(range(frames.space.rank - 3, frames.space.rank), 1) < 0.5

    def apply(self, params: SpatialParams, values: Array, taken: Array) -> None:
        chosen = self._chosen(params.frames.space.rank, params.frames.affines)
        params.stretch(1 - 2 * chosen * beside(chosen, values & taken[:, np.newaxis]))

    def _chosen(self, rank: int, affines: Numbers) -> Numbers:
        """1 for each of three axes that may be mirrored: for all samples, or for each."""
        axes = self.values or range(rank)
        numbered = np.array([axis in axes for axis in range(rank - 3, rank)], float)
        if not (named := self._named()):
            return numbered
        along = in_3d(_axes_along(named, affines)[:, :rank], 0)
        return (along + beside(along, numbered)).clip(max=1)

    def _named(self) -> list[str]:
        return [one for one in self.values if isinstance(one, str)]


def _axes_along(directions: list[str], affines: Numbers) -> Numbers:
    """(N, 3): 1 for the axes that run most nearly along these directions, and 0 for the others."""
    axes = affines[:, :3, :3]
    cosines = abs(axes) / ((axes**2).sum(1)[:, None] ** 0.5).clip(min=1e-20)
    best = (cosines[:, None] * beside(axes, _PAIRINGS)).sum((2, 3)).argmax(1)
    rows = [_DIRECTIONS.index(one) for one in directions]
    return beside(axes, _PAIRINGS[:, rows].sum(1))[best]
