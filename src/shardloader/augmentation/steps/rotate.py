"""rotate: turn about each axis in turn, in millimetre space."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from shardloader.augmentation.draws import Streams
from shardloader.augmentation.geometry import Frames, Space, SpatialParams, beside, library
from shardloader.augmentation.step import Evidence, SpatialStep
from shardloader.roles import doubts
from shardloader.schema import Array

# Rodrigues' formula, about each of three axes: _ALONG + cos * _ACROSS + sin * _AROUND.
_ALONG = np.eye(3)[:, np.newaxis] * np.eye(3)
_ACROSS = np.eye(3) - _ALONG
_AROUND = np.cross(np.eye(3), np.eye(3)[:, np.newaxis])
_TERMS = np.array([_ALONG, _ACROSS, _AROUND])


class Rotate(SpatialStep):
    name = "rotate"

    @classmethod
    def parse(cls, value: Any) -> tuple[float, ...]:
        wanted = (
            "the largest angle in degrees, from 0 to 180. rotate=15 turns by -15 to 15 about every "
            "axis, and rotate=(0, 0, 15) about the last of three"
        )
        angles = cls.numbers_in(value, wanted)
        if len(angles) not in (1, 3) or min(angles) < 0 or max(angles) > 180:
            raise ValueError(f"rotate is {value}. Give {wanted}.")
        return angles

    def check(self, space: Space) -> None:
        self.refuse_waveforms(space)
        if len(self.values) > space.rank:
            raise self.wrong_rank(space, f"Give one number, as in rotate={self.values[-1]}")

    def doubts(self, evidence: Evidence) -> Iterator[str]:
        return doubts.when_turned(evidence.fields, evidence.grid)

    def draw(self, streams: Streams, frames: Frames) -> Array:
        """Radians about each axis. In 2D, only the first counts."""
        return np.asarray(streams.between(-1, 1, slice(3)) * np.radians(self.values))

    def apply(self, params: SpatialParams, values: Array, taken: Array) -> None:
        thick, rank = params.frames.thick, params.frames.space.rank
        angles = beside(thick, values * taken[:, np.newaxis])
        if rank == 3:
            angles = angles * (thick.sum(1)[:, None] == thick)  # Only if no other axis is thick.
        angles, xp, terms = angles[:, :, None, None], library(angles), beside(angles, _TERMS)
        turns = terms[0] + xp.cos(angles) * terms[1] + xp.sin(angles) * terms[2]
        rotations = turns[:, 0]
        if rank == 3:
            for axis in (1, 2):
                rotations = (turns[:, axis, :, :, None] * rotations[:, None]).sum(2)
        params.rotations = rotations
        params.warps |= taken
