"""The optional steps between reading a sample and storing it.

They run in one order: orient, spacing, crop to the foreground, crop or resize to `size`, clip,
normalise, pad to `size`, cast. Every array on the image's grid moves with it, and the affine
follows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardloader.conversion.preprocess import intensity, options, resample
from shardloader.conversion.preprocess.figures import Figures, Foreground
from shardloader.conversion.preprocess.spatial import (
    Spatial,
    foreground_box,
    reorientation,
)
from shardloader.mask_names import MASK, is_mask
from shardloader.schema import Array, is_internal

Shaped = tuple[tuple[int, ...], np.dtype[Any]]


@dataclass(frozen=True)
class Preprocess:
    """The options of `convert`, under their keywords, and the `figures` that some of them need."""

    orient: str | None = None
    spacing: tuple[float, ...] | str | None = None
    crop_foreground: bool = False
    size: tuple[int, ...] | str | None = None
    normalize: str | None = None
    dtype: str | None = None
    clip: tuple[float, ...] | None = None
    interpolation: str | None = None
    figures: Figures | None = None

    def __post_init__(self) -> None:
        for name, check in options.CHECKS.items():
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(given))
        if self.interpolation and not (self.spacing or self.size):
            raise ValueError("Nothing is resampled. Give --interpolation with --spacing or --size.")
        if self.normalize and self.dtype:
            fitting = () if self.normalize in options.STANDARDISING else ("uint8", "uint16")
            if np.dtype(self.dtype).kind != "f" and self.dtype not in fitting:
                raise ValueError(
                    f"{self.normalize} gives fractions, which {self.dtype} would round away. "
                    f"Choose {' or '.join(('float16', 'float32', *fitting))}."
                )

    def keywords(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "figures"}

    @property
    def needs_figures(self) -> bool:
        return self.figures is None and (self.spacing == options.MEDIAN or self.normalize == "ct")

    @property
    def shapes_depend_on_voxels(self) -> bool:
        """Whether `predict` can only estimate."""
        return self.crop_foreground and not isinstance(self.size, tuple)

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
    ) -> Shaped:
        """A spatial field's shape and type after `apply`; as if crop_foreground cut nothing."""
        if not shape:
            return shape, np.dtype(dtype)
        self._check_geometry(affine, kind)
        rank = self._grid_rank(shape, kind)
        channels, grid = shape[: len(shape) - rank], shape[len(shape) - rank :]
        if affine is not None and self.orient:
            order, _, to_old = reorientation(grid, affine, self.orient)
            grid, affine = tuple(grid[axis] for axis in order), affine @ to_old
        if affine is not None and self.spacing:
            # A plan predicts once more when it has measured the median.
            is_unmeasured = self.spacing == options.MEDIAN and self.figures is None
            if not is_unmeasured:
                grid = resample.grid_for_spacing(grid, affine, self._millimetres())[0]
            dtype = dtype if is_mask else resample.interpolated_dtype(dtype)
        if self.size:
            grid = self._target_size(grid, kind)
        if not is_mask:
            dtype = self.dtype or (np.float32 if self.normalize or self.clip else dtype)
        return (*channels, *grid), np.dtype(dtype)

    def predict_fields(
        self, fields: Mapping[str, Shaped], affine: Array | None, kind: str
    ) -> dict[str, Shaped]:
        """`predict` for all of a sample's arrays, telling masks and bystanders as `apply` does."""
        names, _ = self._on_the_grid({name: shape for name, (shape, _) in fields.items()}, kind)
        predicted = {n: self.predict(*fields[n], affine, kind, is_mask(n)) for n in names}
        return {**fields, **predicted}

    def apply(self, sample: dict[str, Any], kind: str) -> dict[str, Any]:
        """A new sample. Raises ValueError with the cause; the caller knows the sample's name."""
        if not (self.changes_grid or self.normalize or self.clip or self.dtype):
            return sample
        self._check_geometry(sample.get("affine"), kind)
        grid, cubic = self._spatial_part(sample, kind), self.interpolation == "cubic"
        if self.orient:
            grid.reorient(self.orient)
        if self.spacing:
            grid.respace(self._millimetres(), cubic)
        if self.crop_foreground:
            grid.crop(foreground_box(grid))
        size = self._target_size(grid.shape, kind) if self.size else None
        if size and kind == "picture":
            grid.resize(size, cubic)
        elif size:
            starts = [max(have - want, 0) // 2 for have, want in zip(grid.shape, size, strict=True)]
            grid.crop([slice(start, start + n) for start, n in zip(starts, size, strict=True)])
        for name, array in grid.arrays.items():
            if not is_mask(name):
                grid.arrays[name] = self._values(name, array, _channels(sample, name, kind))
        if size:
            grid.pad(size)  # Last, so that padding is 0 and has no say in the statistics.
        result = sample | grid.arrays
        if grid.affine is not None:
            result["affine"] = grid.affine
        return result

    def voxel_size(self, affine: Array | None, kind: str) -> Array:
        """Millimetres along each axis, after `orient`. Raises ValueError if there are none."""
        self._check_geometry(affine, kind)
        assert affine is not None
        order = reorientation((1, 1, 1), affine, self.orient)[0] if self.orient else [0, 1, 2]
        sizes: Array = np.linalg.norm(affine[:3, :3], axis=0)[order]
        return sizes

    def labelled_values(self, sample: dict[str, Any], kind: str) -> dict[str, list[Array]]:
        """For each image field, the values under the mask: an array for each of its `_channels`."""
        grid = self._spatial_part(sample, kind)
        masks = [MASK] if MASK in grid.arrays else list(filter(is_mask, grid.arrays))
        labelled = np.zeros(grid.shape, bool)
        for name in masks:
            labelled |= (grid.arrays[name] > 0).reshape(-1, *grid.shape).any(axis=0)
        return {
            name: [image[at][..., labelled] for at in _channels(sample, name, kind)]
            for name, image in grid.arrays.items()
            if not is_mask(name)
        }

    def _millimetres(self) -> tuple[float, ...]:
        if isinstance(self.spacing, tuple):
            return _per_axis(self.spacing, 3)
        if not (self.figures and self.figures.spacing):
            raise ValueError("no median spacing is recorded. Convert the training data again.")
        return self.figures.spacing

    def _target_size(self, shape: tuple[int, ...], kind: str) -> tuple[int, ...]:
        if not isinstance(self.size, str):
            return _per_axis(self.size or shape, len(shape))
        if kind != "picture":
            raise ValueError(f"--size {self.size} is for pictures. Give {kind}s a plain --size.")
        return resample.with_short_side(shape, int(self.size.partition(":")[2]))

    def _values(self, name: str, image: Array, channels: Sequence[Any]) -> Array:
        if self.normalize or self.clip:
            result = np.zeros_like(image, np.float32)
            foregrounds = self._foregrounds(name, len(channels))
            for at, foreground in zip(channels, foregrounds, strict=True):
                result[at] = intensity.rescale(image[at], self.normalize, self.clip, foreground)
            image = result
        if self.normalize and self.dtype and np.dtype(self.dtype).kind == "u":
            image *= np.iinfo(self.dtype).max
        return intensity.cast(image, self.dtype) if self.dtype else image

    def _foregrounds(self, name: str, count: int) -> Sequence[Foreground | None]:
        if self.normalize != "ct":
            return [None] * count
        recorded = self.figures.foreground.get(name, []) if self.figures else []
        if len(recorded) != count:
            raise ValueError(
                f"its {name!r} has {count} channels, but --normalize ct has figures for "
                f"{len(recorded)}. Give every scan the fields and channels of the training data."
            )
        return recorded

    def _check_geometry(self, affine: Array | None, kind: str) -> None:
        if not (self.orient or self.spacing):
            return
        option = "--orient" if self.orient else "--spacing"
        if affine is None or kind != "volume":
            raise ValueError(f"{option} needs a volume with an affine, and {kind}s have none.")
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise ValueError(f"its affine is singular. Repair its header, or leave out {option}.")

    def _grid_rank(self, shape: tuple[int, ...], kind: str) -> int:
        """How many of the last axes are spatial."""
        given = len(self.size) if isinstance(self.size, tuple) else 0
        if kind != "array":
            rank = len(shape) - 1
        elif given > 1:
            rank = min(given, len(shape))
        else:
            rank = min(3, len(shape))
            if given and rank == 3 and min(shape[-3], shape[-1]) <= 4:
                raise ValueError(
                    f"its shape {shape} may include channels. Give --size one number per axis."
                )
        if given not in (0, 1, rank):
            raise ValueError(
                f"--size has {given} numbers, but this {kind} has {rank} spatial axes."
            )
        return rank

    def _on_the_grid(
        self, shapes: Mapping[str, tuple[int, ...]], kind: str
    ) -> tuple[list[str], int]:
        """The arrays that share the image's grid, and that grid's rank."""
        main = shapes.get("image") or max(shapes.values(), key=math.prod, default=())
        if not main:
            raise ValueError("it has no image to preprocess.")
        rank = self._grid_rank(main, kind)
        names = [name for name, shape in shapes.items() if shape[-rank:] == main[-rank:]]
        for name, shape in shapes.items():
            # Left as it is, it would no longer fit the image or the affine.
            stranded = name not in names and len(shape) >= max(rank, 2)
            if stranded and self.changes_grid and (kind == "volume" or is_mask(name)):
                raise ValueError(
                    f"its {name!r} is {shape}, but its image is {main}. Put them on one grid first."
                )
        return names, rank

    def _spatial_part(self, sample: dict[str, Any], kind: str) -> Spatial:
        shapes = {
            name: value.shape
            for name, value in sample.items()
            if isinstance(value, np.ndarray) and name != "affine" and not is_internal(name)
        }
        names, rank = self._on_the_grid(shapes, kind)
        affine = sample.get("affine") if rank == 3 else None
        return Spatial({name: sample[name] for name in names}, affine, rank)


def _channels(sample: Mapping[str, Any], name: str, kind: str) -> list[Any]:
    """An index for each part of an image that is normalised by itself.

    A volume's channels are modalities, with a scale each. A picture's colours share one. A missing
    modality is in no part, and so stays zeros.
    """
    present = sample.get(intensity.MODALITY_PRESENT) if name == "image" else None
    if not isinstance(present, np.ndarray) or present.shape != sample[name].shape[:1]:
        return list(range(len(sample[name]))) if kind == "volume" else [...]
    if kind == "volume":
        return [index if real else slice(0) for index, real in enumerate(present)]
    return [present.astype(bool)]


def _per_axis(values: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    return tuple(values) * rank if len(values) == 1 else tuple(values)
