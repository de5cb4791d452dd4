"""The optional steps between reading a sample and storing it.

They run in one order: orient, spacing, crop to the foreground, crop or resize to `size`, normalise,
pad to `size`, cast. Every array on the image's grid moves with it, and the affine follows.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardloader.conversion import intensity, resample
from shardloader.schema import NUMBER_TYPES, Array, is_internal

_MASK_NAME = re.compile(r"mask|label|(?<![a-z])(seg|gt\b|roi\b)", re.IGNORECASE)


def is_mask(name: str) -> bool:
    """Whether a spatial field holds classes, which are never blended, normalised or cast."""
    return bool(_MASK_NAME.search(name))


@dataclass(frozen=True)
class Preprocess:
    orient: str | None = None
    spacing: tuple[float, ...] | None = None
    crop_foreground: bool = False
    size: tuple[int, ...] | None = None
    normalize: str | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        if self.orient is not None:
            letters = self.orient.upper()
            if sorted(letters.translate(str.maketrans("LPI", "RAS"))) != sorted("RAS"):
                raise ValueError(
                    f"orient is {self.orient!r}. Give one letter of each of R/L, A/P and S/I, "
                    "as in RAS."
                )
            object.__setattr__(self, "orient", letters)
        if self.spacing is not None and (
            len(self.spacing) not in (1, 3) or not all(0 < mm < math.inf for mm in self.spacing)
        ):
            raise ValueError(f"spacing is {self.spacing}. Give one or three positive millimetres.")
        if self.size is not None and not (
            self.size and all(isinstance(n, int | np.integer) and n > 0 for n in self.size)
        ):
            raise ValueError(f"size is {self.size}. Give positive integers: one, or one per axis.")
        if self.normalize is not None:
            intensity.parse_window(self.normalize)
        if self.dtype is not None and self.dtype not in NUMBER_TYPES:
            raise ValueError(f"dtype is {self.dtype!r}. Choose among {', '.join(NUMBER_TYPES)}.")
        if self.normalize and self.dtype:
            fitting = ("uint8", "uint16") if self.normalize != "zscore" else ()
            if np.dtype(self.dtype).kind != "f" and self.dtype not in fitting:
                raise ValueError(
                    f"{self.normalize} gives fractions, which {self.dtype} would round away. "
                    f"Choose {' or '.join(('float16', 'float32', *fitting))}."
                )

    @property
    def changes_grid(self) -> bool:
        return bool(self.orient or self.spacing or self.crop_foreground or self.size)

    def predict(
        self,
        shape: tuple[int, ...],
        dtype: DTypeLike,
        affine: Array | None,
        kind: str,
        is_mask: bool,
    ) -> tuple[tuple[int, ...], np.dtype[Any]]:
        """A spatial field's shape and type after `apply`; an upper bound under crop_foreground."""
        if not shape:
            return shape, np.dtype(dtype)
        self._check_geometry(affine, kind)
        rank = self._grid_rank(shape, kind)
        channels, grid = shape[: len(shape) - rank], shape[len(shape) - rank :]
        if affine is not None and self.orient:
            order, _, to_old = _reorientation(grid, affine, self.orient)
            grid, affine = tuple(grid[axis] for axis in order), affine @ to_old
        if affine is not None and self.spacing:
            grid = resample.grid_for_spacing(grid, affine, _per_axis(self.spacing, 3))[0]
            dtype = dtype if is_mask else resample.interpolated_dtype(dtype)
        if self.size:
            grid = _per_axis(self.size, rank)
        if not is_mask:
            dtype = self.dtype or (np.float32 if self.normalize else dtype)
        return (*channels, *grid), np.dtype(dtype)

    def apply(self, sample: dict[str, Any], kind: str) -> dict[str, Any]:
        """A new sample. Raises ValueError with the cause; the caller knows the sample's name."""
        if not (self.changes_grid or self.normalize or self.dtype):
            return sample
        self._check_geometry(sample.get("affine"), kind)
        grid = self._grid_of(sample, kind)
        if self.orient:
            grid.reorient(self.orient)
        if self.spacing:
            grid.respace(_per_axis(self.spacing, 3))
        if self.crop_foreground:
            grid.crop(_foreground_box(grid))
        size = _per_axis(self.size, grid.rank) if self.size else None
        if size and kind == "picture":
            grid.resize(size)
        elif size:
            starts = [max(have - want, 0) // 2 for have, want in zip(grid.shape, size, strict=True)]
            grid.crop([slice(start, start + n) for start, n in zip(starts, size, strict=True)])
        for name, array in grid.arrays.items():
            if not is_mask(name):
                grid.arrays[name] = self._values(array, kind)
        if size:
            grid.pad(size)  # Last, so that padding is 0 and has no say in the statistics.
        return {**sample, **grid.arrays, **({} if grid.affine is None else {"affine": grid.affine})}

    def _values(self, image: Array, kind: str) -> Array:
        if self.normalize:
            image = intensity.normalize(image, self.normalize, per_channel=kind == "volume")
            if self.dtype and np.dtype(self.dtype).kind == "u":
                image *= np.iinfo(self.dtype).max
        return intensity.cast(image, self.dtype) if self.dtype else image

    def _check_geometry(self, affine: Array | None, kind: str) -> None:
        if not (self.orient or self.spacing):
            return
        option = "--orient" if self.orient else "--spacing"
        if affine is None or kind != "volume":
            raise ValueError(f"{option} needs a volume with an affine, and {kind}s have none")
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise ValueError(f"its affine is singular. Repair its header, or leave out {option}")

    def _grid_rank(self, shape: tuple[int, ...], kind: str) -> int:
        """How many of the last axes are spatial."""
        given = len(self.size or ())
        if kind != "array":
            rank = len(shape) - 1
        elif given > 1:
            rank = min(given, len(shape))
        else:
            rank = min(3, len(shape))
            if given and rank == 3 and min(shape[-3], shape[-1]) <= 4:
                raise ValueError(
                    f"its shape {shape} may include channels. Give --size one number per axis"
                )
        if given not in (0, 1, rank):
            raise ValueError(f"--size has {given} numbers, but this {kind} has {rank} spatial axes")
        return rank

    def _grid_of(self, sample: dict[str, Any], kind: str) -> _Grid:
        arrays = {
            name: value
            for name, value in sample.items()
            if isinstance(value, np.ndarray) and value.ndim
            if name != "affine" and not is_internal(name)
        }
        if not arrays:
            raise ValueError("it has no image to preprocess")
        main = arrays["image"] if "image" in arrays else max(arrays.values(), key=np.size)
        rank = self._grid_rank(main.shape, kind)
        spatial = {n: a for n, a in arrays.items() if a.shape[-rank:] == main.shape[-rank:]}
        if self.changes_grid and "mask" in arrays and "mask" not in spatial:
            raise ValueError(f"its mask is {arrays['mask'].shape}, but its image is {main.shape}")
        return _Grid(spatial, sample.get("affine") if rank == 3 else None, rank)


@dataclass
class _Grid:
    """Arrays whose last `rank` axes are one grid, and where that grid lies."""

    arrays: dict[str, Array]
    affine: Any  # None for pictures and plain arrays.
    rank: int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(next(iter(self.arrays.values())).shape[-self.rank :])

    def reorient(self, code: str) -> None:
        order, flipped, to_old = _reorientation(self.shape, self.affine, code)
        for name, array in self.arrays.items():
            mirrored = np.flip(array, tuple(axis - 3 for axis in flipped))
            self.arrays[name] = np.moveaxis(mirrored, [axis - 3 for axis in order], [-3, -2, -1])
        self.affine = self.affine @ to_old

    def respace(self, spacing: Sequence[float]) -> None:
        shape, to_old = resample.grid_for_spacing(self.shape, self.affine, spacing)
        for name, array in self.arrays.items():
            if is_mask(name):
                self.arrays[name] = resample.nearest(array, shape, np.diag(to_old)[:3].tolist())
            else:
                channels = resample.interpolate(array.reshape(-1, *array.shape[-3:]), shape, to_old)
                self.arrays[name] = channels.reshape(*array.shape[:-3], *shape)
        self.affine = self.affine @ to_old

    def resize(self, size: Sequence[int]) -> None:
        steps = [have / want for have, want in zip(self.shape, size, strict=True)]
        for name, array in self.arrays.items():
            if is_mask(name):
                self.arrays[name] = resample.nearest(array, size, steps)
            else:
                self.arrays[name] = resample.resize_picture(array, size)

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


def _per_axis(values: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    return tuple(values) * rank if len(values) == 1 else tuple(values)


def _reorientation(
    shape: Sequence[int], affine: Array, code: str
) -> tuple[list[int], list[int], Array]:
    """The old axis behind each new one, the old axes to mirror, and new indices to old."""
    from nibabel import orientations

    change = orientations.ornt_transform(
        orientations.io_orientation(affine), orientations.axcodes2ornt(tuple(code))
    )
    flipped = np.flatnonzero(change[:, 1] < 0).tolist()
    return np.argsort(change[:, 0]).tolist(), flipped, orientations.inv_ornt_aff(change, shape)


def _foreground_box(grid: _Grid) -> list[slice]:
    """Around every voxel that is labelled or is not background. All of the grid if none is."""
    occupied = np.zeros(grid.shape, bool)
    for name, array in grid.arrays.items():
        for index in np.ndindex(array.shape[: -grid.rank]):
            channel = array[index]
            background = 0 if is_mask(name) else _background(channel)
            occupied |= (channel != background) & ~np.isnan(channel)
    box = []
    for axis, length in enumerate(grid.shape):
        hits = np.flatnonzero(occupied.any(axis=tuple(set(range(grid.rank)) - {axis})))
        box.append(slice(int(hits[0]), int(hits[-1]) + 1) if len(hits) else slice(0, length))
    return box


def _background(channel: Array) -> Any:
    """0, unless the lowest value fills every corner, as air or padding does in CT."""
    corners = channel[np.ix_(*[[0, -1]] * channel.ndim)]
    lowest = channel.min()
    return lowest if (corners == lowest).all() else 0
