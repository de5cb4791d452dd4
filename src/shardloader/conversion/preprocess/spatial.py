"""A sample's arrays on one grid, turned, resampled, cropped and padded together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardloader.conversion.preprocess import resample
from shardloader.roles.coordinates import moved
from shardloader.roles.labelled import labelled, unlabelled_voxel
from shardloader.roles.spacing import grid_for_spacing
from shardloader.schema import Array, Field


@dataclass
class Spatial:
    """The `arrays` whose last `rank` axes are one grid, and the points and boxes that lie on it."""

    arrays: dict[str, Array]
    coordinates: dict[str, Array]
    fields: Mapping[str, Field]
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
        self._follow(to_old)

    def respace(self, spacing: Sequence[float], cubic: bool) -> None:
        shape, to_old = grid_for_spacing(self.shape, self.affine, spacing)
        for name, array in self.arrays.items():
            if self.fields[name].role == "mask":
                self.arrays[name] = resample.nearest(array, shape, np.diag(to_old)[:3].tolist())
            else:
                volume = array.reshape(-1, *array.shape[-3:])
                channels = resample.interpolate(volume, shape, to_old, cubic)
                self.arrays[name] = channels.reshape(*array.shape[:-3], *shape)
        self._follow(to_old)

    def resize(self, size: Sequence[int], flat_axis: int | None, cubic: bool) -> None:
        """A picture, or a volume that is one voxel thick along `flat_axis`."""
        steps = np.divide(self.shape, size)
        in_plane = [axis for axis in range(self.rank) if axis != flat_axis]
        plane, new_plane = [self.shape[a] for a in in_plane], [size[a] for a in in_plane]
        for name, array in self.arrays.items():
            if self.fields[name].role == "mask":
                self.arrays[name] = resample.nearest(array, size, steps.tolist())
            else:
                resized = resample.resize_picture(array.reshape(-1, *plane), new_plane, cubic)
                self.arrays[name] = resized.reshape(*array.shape[: -self.rank], *size)
        self._follow(_to_old(steps, (steps - 1) / 2))

    def crop(self, box: Sequence[slice]) -> None:
        index: Any = (..., *box)
        self.arrays = {name: array[index] for name, array in self.arrays.items()}
        self._follow(_to_old(np.ones(self.rank), [side.start for side in box]))

    def pad(self, size: Sequence[int], paddings: Mapping[str, Array]) -> None:
        """With zeros, but for the arrays that have a voxel in `paddings`."""
        missing = [want - have for have, want in zip(self.shape, size, strict=True)]
        if any(missing):
            sides = [(count // 2, count - count // 2) for count in missing]
            old_part: Any = (..., *(slice(a, n - b) for (a, b), n in zip(sides, size, strict=True)))
            for name, array in self.arrays.items():
                padded = np.zeros((*array.shape[: -self.rank], *size), array.dtype)
                if (field := self.fields[name]).role == "mask" and field.channel_axis != "last":
                    padded[...] = unlabelled_voxel(array, field)
                elif name in paddings:
                    padded[...] = paddings[name]
                padded[old_part] = array
                self.arrays[name] = padded
            self._follow(_to_old(np.ones(self.rank), [-before for before, _ in sides]))

    def _follow(self, to_old: Array) -> None:
        """The arrays have just moved. `to_old` takes their new voxel indices to the old ones."""
        if self.affine is not None:
            self.affine = self.affine @ to_old
        for name, values in self.coordinates.items():
            to_new = partial(resample.mapped, np.linalg.inv(to_old))
            new = moved(values, self.fields[name].role, to_new, self.shape)
            self.coordinates[name] = new.astype(values.dtype)


def _to_old(steps: Array, first_voxel: Array | Sequence[int]) -> Array:
    matrix = np.diag([*steps, 1.0])
    matrix[:-1, -1] = first_voxel
    return matrix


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
        if grid.fields[name].role == "mask":
            occupied |= labelled(array, grid.fields[name])
            continue
        for index in np.ndindex(array.shape[: -grid.rank]):
            channel = array[index]
            occupied |= (channel != resample.background_of(channel)) & ~np.isnan(channel)
    box = []
    for axis, length in enumerate(grid.shape):
        hits = np.flatnonzero(occupied.any(axis=tuple(set(range(grid.rank)) - {axis})))
        box.append(slice(int(hits[0]), int(hits[-1]) + 1) if len(hits) else slice(0, length))
    return box
