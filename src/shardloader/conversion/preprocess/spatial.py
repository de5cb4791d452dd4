"""A sample's arrays on one grid, turned, resampled, cropped and padded together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardloader.conversion.preprocess import resample
from shardloader.mask_names import is_mask
from shardloader.schema import Array


@dataclass
class Spatial:
    """Arrays whose last `rank` axes are one grid, and where that grid lies."""

    arrays: dict[str, Array]
    affine: Any  # None for pictures and plain arrays.
    rank: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(next(iter(self.arrays.values())).shape[-self.rank :])

    def reorient(self, code: str) -> None:
        order, flipped, to_old = reorientation(self.shape, self.affine, code)
        for name, array in self.arrays.items():
            mirrored = np.flip(array, tuple(axis - 3 for axis in flipped))
            self.arrays[name] = np.moveaxis(mirrored, [axis - 3 for axis in order], [-3, -2, -1])
        self.affine = self.affine @ to_old

    def respace(self, spacing: Sequence[float], cubic: bool) -> None:
        shape, to_old = resample.grid_for_spacing(self.shape, self.affine, spacing)
        for name, array in self.arrays.items():
            if is_mask(name):
                self.arrays[name] = resample.nearest(array, shape, np.diag(to_old)[:3].tolist())
            else:
                volume = array.reshape(-1, *array.shape[-3:])
                channels = resample.interpolate(volume, shape, to_old, cubic)
                self.arrays[name] = channels.reshape(*array.shape[:-3], *shape)
        self.affine = self.affine @ to_old

    def resize(self, size: Sequence[int], cubic: bool) -> None:
        steps = [have / want for have, want in zip(self.shape, size, strict=True)]
        for name, array in self.arrays.items():
            if is_mask(name):
                self.arrays[name] = resample.nearest(array, size, steps)
            else:
                self.arrays[name] = resample.resize_picture(array, size, cubic)

    def crop(self, box: Sequence[slice]) -> None:
        index: Any = (..., *box)
        self.arrays = {name: array[index] for name, array in self.arrays.items()}
        self._shift([side.start for side in box])

    def pad(self, size: Sequence[int]) -> None:
        missing = [want - have for have, want in zip(self.shape, size, strict=True)]
        if any(missing):
            sides = [(count // 2, count - count // 2) for count in missing]
            for name, array in self.arrays.items():
                self.arrays[name] = np.pad(array, [(0, 0)] * (array.ndim - self.rank) + sides)
            self._shift([-before for before, _ in sides])

    def _shift(self, first_voxel: Sequence[int]) -> None:
        if self.affine is not None:
            to_old = np.eye(4)
            to_old[:3, 3] = first_voxel
            self.affine = self.affine @ to_old


def reorientation(
    shape: Sequence[int], affine: Array, code: str
) -> tuple[list[int], list[int], Array]:
    """The old axis behind each new one, the old axes to mirror, and new indices to old."""
    from nibabel import orientations

    change = orientations.ornt_transform(
        orientations.io_orientation(affine), orientations.axcodes2ornt(tuple(code))
    )
    flipped = np.flatnonzero(change[:, 1] < 0).tolist()
    return np.argsort(change[:, 0]).tolist(), flipped, orientations.inv_ornt_aff(change, shape)


def foreground_box(grid: Spatial) -> list[slice]:
    """Around every voxel that is labelled or is not background. All of the grid if none is."""
    occupied = np.zeros(grid.shape, bool)
    for name, array in grid.arrays.items():
        for index in np.ndindex(array.shape[: -grid.rank]):
            channel = array[index]
            background = 0 if is_mask(name) else resample.background_of(channel)
            occupied |= (channel != background) & ~np.isnan(channel)
    box = []
    for axis, length in enumerate(grid.shape):
        hits = np.flatnonzero(occupied.any(axis=tuple(set(range(grid.rank)) - {axis})))
        box.append(slice(int(hits[0]), int(hits[-1]) + 1) if len(hits) else slice(0, length))
    return box
