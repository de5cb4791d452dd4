"""`spacing=`: stored samples, seen at another spacing. A box is resampled as it is read.

So patches are placed, cut and augmented just as if the volumes had been stored at that spacing.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from shardloader.augmentation import taps
from shardloader.augmentation.kinds import WIDENED_TYPES, kind_of
from shardloader.augmentation.taps import Taps
from shardloader.datasets import grids
from shardloader.datasets.snapshot import Shards
from shardloader.roles.coordinates import moved
from shardloader.roles.grid import Grid
from shardloader.roles.spacing import grid_for_spacing
from shardloader.schema import Array, Field
from shardloader.shards.samples import ALL, Box, Samples, Shape, StoredBoxes, copy_array

Spacing: TypeAlias = tuple[float, ...]  # In millimetres, for each axis.


def checked(spacing: Any, rank: int, name: str, field: Field) -> Spacing:
    """The user's `spacing`, for patches with `rank` axes from the main field."""
    if rank not in (2, 3) or rank < field.rank:
        raise ValueError(
            f"spacing needs patches that span all of 2 or 3 spatial axes, but size has {rank}, and "
            f"field {name!r} has {field.rank}. Give a size for each axis, or leave spacing out."
        )
    values = np.asarray(spacing).tolist()
    values = values if isinstance(values, list) else [values] * rank
    are_lengths = (type(v) in (int, float) and 0 < v < math.inf for v in values)
    if len(values) != rank or not all(are_lengths):
        raise ValueError(
            f"spacing is {spacing!r}. Give millimetres above 0: one number, or one for each of the "
            f"{rank} axes."
        )
    return tuple(map(float, values))


def require_affine(grid: Grid) -> None:
    if not grid.has_affine:
        raise ValueError(
            f"spacing is in millimetres, but field {grid.main!r} has no affine to give its voxels "
            "a size. Convert samples that have a 4x4 'affine', keep that among the fields of a "
            "dataset with a transform, or leave spacing out."
        )


def resampled_fields(fields: Mapping[str, Field], grid: Grid) -> dict[str, Field]:
    """With the types that they come in. It compiles what resampling them needs."""
    require_affine(grid)
    taps.prepare(one.dtype for name, one in fields.items() if _is_blended(name, one, grid))
    return {name: replace(one, dtype=_type_of(name, one, grid)) for name, one in fields.items()}


def widens(name: str, field: Field, grid: Grid) -> bool:
    """Whether a field comes in another type than it has."""
    return _type_of(name, field, grid) != field.dtype


def extents_of_rows(shards: Shards, rows: Array, grid: Grid, spacing: Spacing) -> Array:
    """Like `grids.extents_of_rows`, at a spacing."""
    if not len(rows):
        return np.empty((0, grid.rank), np.int64)
    fields, parts = shards.reader.fields, grids.in_parts(shards, rows)
    return np.concatenate([Respaced(part, fields, grid, spacing).extents for part in parts])


def as_stored(samples: Samples, extents: Array) -> tuple[Samples, Array]:
    """To choose labelled voxels from, since conversion lists them on the stored grid."""
    if isinstance(samples, Respaced):
        return samples.stored, samples.stored_extents
    return samples, extents


def aimed_at(samples: Samples, row: int, voxel: list[int]) -> list[int]:
    """The voxel of `samples` that shows one which was chosen `as_stored`."""
    return samples.aim_at(row, voxel) if isinstance(samples, Respaced) else voxel


class Respaced(Samples):
    """`stored`, at a spacing. Fields that are not on the grid pass through."""

    def __init__(
        self, stored: Samples, fields: Mapping[str, Field], grid: Grid, spacing: Spacing
    ) -> None:
        require_affine(grid)
        self.stored, self.stored_extents = stored, grids.extents_of(stored, grid)
        self._fields, self._grid, self._affines = fields, grid, stored.gather("affine")
        self.extents = np.empty_like(self.stored_extents)
        self._to_stored = np.empty((len(stored), 4, 4))
        for row, affine in enumerate(self._affines):
            self._check_affine(row)
            extent = self.stored_extents[row].tolist()
            self.extents[row], self._to_stored[row] = grid_for_spacing(extent, affine, spacing)

    def __len__(self) -> int:
        return len(self.stored)

    def aim_at(self, row: int, voxel: list[int]) -> list[int]:
        """The new voxel that shows this stored one. Call it before anything is read.

        A coarser grid may pass over the stored voxel, and is then shifted to meet it.
        """
        steps, offsets = self._axes(row)
        new = np.rint((voxel - offsets) / steps).clip(0, self.extents[row] - 1)
        gaps = voxel - (new * steps + offsets)
        is_met = np.abs(gaps) < 0.499  # A margin, so that rounding cannot pick its neighbour.
        self._to_stored[row, : len(voxel), 3] += np.where(is_met, 0, gaps)
        return [int(at) for at in new]

    def shapes(self, name: str) -> list[Shape]:
        shapes, rank = self.stored.shapes(name), self._grid.rank
        if name not in self._grid.voxels:
            return shapes
        pairs = zip(shapes, self.extents.tolist(), strict=True)
        return [(*shape[:-rank], *extent) for shape, extent in pairs]

    def stored_boxes(self, name: str, boxes: dict[int, Box]) -> StoredBoxes:
        if name in self._grid.voxels:
            boxes = {
                row: self._taps(name, row, box)[0] if box else () for row, box in boxes.items()
            }
        return self.stored.stored_boxes(name, boxes)

    def read_box(self, name: str, row: int, box: Box) -> Array:
        if name == "affine":
            return np.asarray(self._affines[row] @ self._to_stored[row])[box]
        if name in self._grid.coordinates:
            (steps, offsets), extent = self._axes(row), self.extents[row].tolist()
            values, role = self.stored.read_box(name, row, box), self._grid.coordinates[name]
            return moved(values, role, lambda points: (points - offsets) / steps, extent)
        if name not in self._grid.voxels:
            return self.stored.read_box(name, row, box)
        dtype = _type_of(name, self._fields[name], self._grid)
        out = np.empty([side.stop - side.start for side in box], dtype)
        self._resample(name, row, box, out)
        return out

    def copy_box(self, name: str, row: int, box: Box, out: Array) -> None:
        is_ready = name in self._grid.voxels and out.flags.c_contiguous
        if is_ready and out.dtype == _type_of(name, self._fields[name], self._grid):
            self._resample(name, row, box, out)
        else:
            copy_array(out, self.read_box(name, row, box))

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        if name in self._grid or name == "affine":
            return super().gather(name, span, out)
        return self.stored.gather(name, span, out)

    def texts(self, name: str, span: slice = ALL) -> list[str] | list[bytes]:
        return self.stored.texts(name, span)

    def _resample(self, name: str, row: int, box: Box, out: Array) -> None:
        if not out.size:
            return
        reach, along = self._taps(name, row, box)
        source = self.stored.read_box(name, row, reach)
        if not _is_blended(name, self._fields[name], self._grid):
            out[...] = taps.picked(source, along)
        elif out.dtype == np.float32:
            taps.weighted(source, along, out)
        elif out.dtype == np.uint8:
            out[...] = np.rint(_weighted(source, along, out.shape))
        else:
            out.real = _weighted(source.real, along, out.shape)
            out.imag = _weighted(source.imag, along, out.shape)

    def _taps(self, name: str, row: int, box: Box) -> tuple[Box, list[Taps]]:
        """The stored box behind a new one, and how each axis of that is weighted."""
        rank, along = self._grid.rank, []
        axes = zip(box[-rank:], *self._axes(row), self.stored_extents[row].tolist(), strict=True)
        for side, step, offset, length in axes:
            positions = offset + step * np.arange(side.start, side.stop)
            if _is_blended(name, self._fields[name], self._grid):
                along.append(Taps.linear(positions, length, step))
            else:
                along.append(Taps.nearest(positions, length))
        return (*box[:-rank], *(one.reach for one in along)), [one.within_reach() for one in along]

    def _axes(self, row: int) -> tuple[Array, Array]:
        """In stored voxels, how far apart the new ones are, and where the first lies."""
        matrix, rank = self._to_stored[row], self._grid.rank
        return matrix.diagonal()[:rank], matrix[:rank, 3]

    def _check_affine(self, row: int) -> None:
        lengths = np.linalg.norm(self._affines[row, :3, : self._grid.rank], axis=0)
        if not (np.isfinite(lengths) & (lengths > 0)).all():
            has_key = "key" in self._fields and self._fields["key"].is_text
            subject = repr(self.stored.texts("key")[row]) if has_key else "a sample"
            raise ValueError(
                f"By its affine, the voxels of {subject} measure {lengths.tolist()} mm, so it has "
                "no other spacing. Repair the source's header, and convert again."
            )


def _is_blended(name: str, field: Field, grid: Grid) -> bool:
    return name in grid.voxels and kind_of(field, grid.rank) != "mask"


def _type_of(name: str, field: Field, grid: Grid) -> str:
    """What a field comes as: the same as under Augment."""
    if name == "affine" and field.dtype[0] in "iu":
        return "float64"
    if name not in grid.voxels:
        return field.dtype
    return WIDENED_TYPES.get(kind_of(field, grid.rank), field.dtype)


def _weighted(source: Array, along: list[Taps], shape: Shape) -> Array:
    out = np.empty(shape, np.float32)
    taps.weighted(source, along, out)
    return out
