"""The optional steps between reading a sample and storing it.

They run in one order: orient, spacing, crop to the foreground, crop or resize to `size`, normalise,
pad to `size`, cast. Every array on the image's grid moves with it, and the affine follows.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from shardloader.conversion.preprocess import intensity, resample
from shardloader.conversion.preprocess.spatial import (
    Spatial,
    foreground_box,
    reorientation,
)
from shardloader.mask_names import is_mask
from shardloader.schema import NUMBER_TYPES, Array, is_internal

Shaped = tuple[tuple[int, ...], np.dtype[Any]]


@dataclass(frozen=True)
class Preprocess:
    orient: str | None = None
    spacing: tuple[float, ...] | None = None
    crop_foreground: bool = False
    size: tuple[int, ...] | None = None
    normalize: str | None = None
    dtype: str | None = None

    def __post_init__(self) -> None:
        for name, kind in (("spacing", float), ("size", None)):  # A number or a list will do too.
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(np.array(given, kind).ravel().tolist()))
        if self.dtype is not None:
            with suppress(TypeError):  # Refused below.
                name = str(self.dtype).removeprefix("torch.")
                dtype = np.dtype(name if name in NUMBER_TYPES else self.dtype)
                object.__setattr__(self, "dtype", dtype.name)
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
            self.size and all(isinstance(n, int) and n > 0 for n in self.size)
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
    ) -> Shaped:
        """A spatial field's shape and type after `apply`; an upper bound under crop_foreground."""
        if not shape:
            return shape, np.dtype(dtype)
        self._check_geometry(affine, kind)
        rank = self._grid_rank(shape, kind)
        channels, grid = shape[: len(shape) - rank], shape[len(shape) - rank :]
        if affine is not None and self.orient:
            order, _, to_old = reorientation(grid, affine, self.orient)
            grid, affine = tuple(grid[axis] for axis in order), affine @ to_old
        if affine is not None and self.spacing:
            grid = resample.grid_for_spacing(grid, affine, _per_axis(self.spacing, 3))[0]
            dtype = dtype if is_mask else resample.interpolated_dtype(dtype)
        if self.size:
            grid = _per_axis(self.size, rank)
        if not is_mask:
            dtype = self.dtype or (np.float32 if self.normalize else dtype)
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
        if not (self.changes_grid or self.normalize or self.dtype):
            return sample
        self._check_geometry(sample.get("affine"), kind)
        grid = self._spatial_part(sample, kind)
        if self.orient:
            grid.reorient(self.orient)
        if self.spacing:
            grid.respace(_per_axis(self.spacing, 3))
        if self.crop_foreground:
            grid.crop(foreground_box(grid))
        size = _per_axis(self.size, grid.rank) if self.size else None
        if size and kind == "picture":
            grid.resize(size)
        elif size:
            starts = [max(have - want, 0) // 2 for have, want in zip(grid.shape, size, strict=True)]
            grid.crop([slice(start, start + n) for start, n in zip(starts, size, strict=True)])
        for name, array in grid.arrays.items():
            if not is_mask(name):
                grid.arrays[name] = self._values(array, kind)
        present = sample.get(intensity.MODALITY_PRESENT)
        if self.normalize and isinstance(present, np.ndarray):
            grid.arrays["image"][~present] = 0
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
            raise ValueError(f"{option} needs a volume with an affine, and {kind}s have none.")
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise ValueError(f"its affine is singular. Repair its header, or leave out {option}.")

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
        affine = sample.get("affine")
        if affine is not None and kind == "picture" and self.changes_grid:
            raise ValueError("it has an affine, but its image is not (C, X, Y, Z). Add the C axis.")
        return Spatial({name: sample[name] for name in names}, affine if rank == 3 else None, rank)


def _per_axis(values: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    return tuple(values) * rank if len(values) == 1 else tuple(values)
