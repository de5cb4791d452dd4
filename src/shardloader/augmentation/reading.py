"""Augment stored samples on their way into given memory, reading only what the output shows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from shardloader.augmentation import tensors
from shardloader.augmentation.geometry import Frames, VoxelMap, VoxelMaps, in_3d
from shardloader.augmentation.layout import Layout, Voxels
from shardloader.augmentation.plan import AugmentPlan, change_in_torch
from shardloader.augmentation.scratch import scratch
from shardloader.kernels import compiling
from shardloader.roles import coordinates
from shardloader.schema import Array, Role, exact_cast
from shardloader.shards.samples import ALL, Box, Samples, Shape, whole, within

_VOXELS_AT_ONCE = 1 << 16  # Small samples are changed together, as many as stay in the cache.
_BACKWARDS = slice(None, None, -1)


def prepare(layout: Layout) -> None:
    """Compile what this layout needs, and nothing else."""
    if not compiling.has_numba():
        return
    for step in layout.recipe.steps:
        step.prepare()
    if any(step.blends for step in layout.recipe.spatial):
        from shardloader.augmentation import resampling

        types = {name: layout.fields[name].dtype for name in layout.voxels}
        masks = [types.pop(name) for name, one in layout.voxels.items() if one.kind == "mask"]
        resampling.prepare(types.values(), masks)


def frames_of(
    layout: Layout,
    windows: Sequence[Box],
    sizes: Sequence[Shape],
    stored: Sequence[Shape],
    affines: Array | None,
) -> Frames:
    """From each sample's box without augmentation, its padded shape, and its stored shape."""
    rank = layout.space.rank
    one, zero = (1,) * (3 - rank), (0,) * (3 - rank)
    rows = [
        (
            zero + tuple(side.start for side in window[-rank:]),
            one + _shape_of(window[-rank:]),
            one + (layout.size or size[-rank:]),
            one + shape[-rank:],
        )
        for window, size, shape in zip(windows, sizes, stored, strict=True)
    ]
    starts, extents, outputs, volumes = np.array(rows).swapaxes(0, 1)
    affines = None if affines is None else np.asarray(affines, np.float64)
    return Frames(layout.space, extents, outputs, starts, extents, volumes, affines)


class AugmentedReader:
    """Reads a batch's samples as a plan says.

    `anchors` holds voxels to keep in view, by row. What lies outside `surroundings`, a start and a
    stop for each row, is padding. If the cut `overhangs`, frames may reach past the stored arrays.
    """

    def __init__(
        self,
        samples: Samples,
        plan: AugmentPlan,
        anchors: Mapping[int, Sequence[int]],
        surroundings: tuple[Array, Array] | None = None,
        *,
        overhangs: bool = False,
    ) -> None:
        self._surroundings, self._overhangs = surroundings, overhangs
        self._samples, self._plan, self._params = samples, plan, plan.spatial
        warps, crops = plan.spatial.warps.tolist(), plan.spatial.crops
        self._resamples = warps if crops is None else [True] * len(warps)
        self._anchors = {row: voxel for row, voxel in anchors.items() if self._resamples[row]}
        self._strides = plan.spatial.strides.tolist()
        # By row, the starts and stops of crops that are only resized and mirrored.
        self._upright: dict[int, list[list[int]]] = {}
        if crops is not None and not overhangs:
            boxes = (crops + plan.spatial.frames.starts[:, np.newaxis]).tolist()
            rows = (row for row in range(len(warps)) if not (warps[row] or row in anchors))
            self._upright = {row: boxes[row] for row in rows}

    @cached_property
    def maps(self) -> VoxelMaps:
        maps, frames = self._params.composed(), self._params.frames
        if self._surroundings is not None:  # A sample turns about their middle.
            middles = in_3d(self._surroundings[0] + self._surroundings[1], 1)
            shifts = (middles - frames.extents) / 2 - frames.starts
            maps = replace(maps, offsets=maps.offsets + shifts * np.c_[self._resamples])
        if not self._anchors:
            return maps
        return maps.holding(list(self._anchors), in_3d(np.array(list(self._anchors.values())), 0))

    @cached_property
    def _touched(self) -> list[tuple[list[int], list[int]]]:
        starts, stops = self.maps.touched(self._params.frames.stored)
        if self._surroundings is not None:
            starts = np.maximum(starts, in_3d(self._surroundings[0], 0))
            stops = np.maximum(np.minimum(stops, in_3d(self._surroundings[1], 1)), starts)
        return list(zip(starts.tolist(), stops.tolist(), strict=True))

    def box(self, voxels: Voxels, row: int, window: Box) -> Box:
        """The part of the array that `write` reads, given the part without augmentation."""
        if not self._resamples[row]:
            return window
        starts, stops = self._upright[row] if self._resizes(voxels, row) else self._touched[row]
        return window[: -voxels.rank] + tuple(map(slice, starts, stops))[-voxels.rank :]

    def moved(self, values: Array, role: Role, row: int, rank: int) -> Array:
        """A sample's points or boxes, which have `rank` axes."""
        maps = self.maps[row : row + 1]
        if not self._params.bends[row]:
            maps = replace(maps, knots=None)
        size = maps.sizes[0, -rank:].tolist()
        return coordinates.moved(values, role, lambda p: maps.found(p[None])[0], size, maps.probes)

    def write(self, voxels: Voxels, first: int, boxes: list[Box], fill: float, out: Array) -> None:
        """Fill `out`, of any type and strides, with the rows from `first` on.

        Each is read from its `box`, and outside the stored array is `fill`.
        """
        if voxels.kind in ("image", "picture"):
            # In torch, a sample's rounding would depend on which others are changed with it.
            at_once = _VOXELS_AT_ONCE if compiling.has_numba() else 0
            count = max(at_once // max(out[0].size, 1), 1)
            for start in range(0, len(out), count):
                some = slice(start, start + count)
                self._write_images(voxels, first + start, boxes[some], fill, out[some])
            return
        write_one = self._write_mask if voxels.kind == "mask" else self._write_complex
        for place, box in enumerate(boxes):
            write_one(voxels, first + place, box, fill, out[place])

    def _write_mask(self, voxels: Voxels, row: int, box: Box, fill: float, out: Array) -> None:
        if not self._interpolates(row, box):
            self._copy(voxels, row, box, fill, out)
            return
        source = self._samples.read_box(voxels.name, row, box)
        with _working(out, source.dtype if _holds(source.dtype, fill) else out.dtype) as work:
            self._resample(voxels, row, box, source, fill, work)

    def _write_complex(self, voxels: Voxels, row: int, box: Box, fill: float, out: Array) -> None:
        values = np.empty(out.shape, np.complex64)
        if self._interpolates(row, box):
            source = self._samples.read_box(voxels.name, row, box)
            for part in (np.real, np.imag):
                with _working(part(values), np.float32) as work:
                    self._resample(voxels, row, box, part(source), part(fill), work)
        else:
            self._copy(voxels, row, box, fill, values)
        out[...] = values

    def _write_images(
        self, voxels: Voxels, first: int, boxes: list[Box], fill: float, out: Array
    ) -> None:
        rows, is_picture = range(first, first + len(out)), voxels.kind == "picture"
        groups = voxels.groups(math.prod(out.shape[1 : -voxels.rank]))
        changes = self._plan.changes(voxels, groups, slice(first, rows.stop)) if out.size else []
        is_blended = any(self._resamples[row] and row not in self._upright for row in rows)
        is_exact = is_picture and not (changes or is_blended)
        with _working(out, out.dtype if is_exact else np.float32) as work:
            for row, box, target in zip(rows, boxes, work, strict=True):
                if not self._interpolates(row, box):
                    self._copy(voxels, row, box, fill, target)
                elif self._resizes(voxels, row):
                    self._resize(voxels, row, box, target)
                else:
                    source = self._samples.read_box(voxels.name, row, box)
                    self._resample(voxels, row, box, source, fill, target)
            if changes:
                plane = (1, *work.shape[-voxels.rank :])[-2:]
                volumes = work.reshape(len(work) * groups, -1, *plane)
                if compiling.has_numba():
                    for step, params in changes:
                        step.with_kernels(volumes, params)
                else:
                    change_in_torch(torch.from_numpy(volumes), changes)
            if is_picture and not is_exact:
                # In this order, min and max pass over a fill that is NaN.
                np.rint(work, out=work).clip(min(0, fill), max(255, fill), out=work)

    def _interpolates(self, row: int, box: Box) -> bool:
        return self._resamples[row] and 0 not in _shape_of(box)

    def _resizes(self, voxels: Voxels, row: int) -> bool:
        return voxels.kind == "picture" and row in self._upright

    def _mirrored(self, array: Array, row: int, rank: int) -> Array:
        ways: list[Any] = [_BACKWARDS if one < 0 else ALL for one in self._strides[row][-rank:]]
        return array[(..., *ways)]

    def _copy(self, voxels: Voxels, row: int, box: Box, fill: float, out: Array) -> None:
        shape = _shape_of(box)
        if shape != out.shape:
            out[...] = fill
        if 0 in shape:
            return
        if self._overhangs:  # The padding is mirrored too.
            origin = self._params.frames.starts[row, -voxels.rank :].tolist()
            inside: Any = within(tuple(slice(at, None) for at in origin), box[-voxels.rank :])
            out = self._mirrored(out, row, voxels.rank)[(..., *inside)]
        else:
            out = self._mirrored(out[whole(shape)], row, voxels.rank)
        self._samples.copy_box(voxels.name, row, box, out)

    def _resize(self, voxels: Voxels, row: int, box: Box, out: Array) -> None:
        height, width = out.shape[-2:]
        source = self._samples.read_reduced(voxels.name, row, box, (height, width))
        picture = torch.from_numpy(source.reshape(-1, *source.shape[-2:]).copy("K"))
        resized = tensors.resize_picture(picture, (height, width)).numpy()
        out[...] = self._mirrored(resized, row, 2).reshape(out.shape)

    def _resample(
        self, voxels: Voxels, row: int, box: Box, source: Array, fill: float, out: Array
    ) -> None:
        maps, rank, offset = self.maps, voxels.rank, np.zeros(3)
        offset[-rank:] = maps.offsets[row, -rank:] - [side.start for side in box[-rank:]]
        source, out = (a.reshape(-1, *(1, 1, *a.shape[-rank:])[-3:]) for a in (source, out))
        knots = maps.knots[row] if maps.knots is not None and self._params.bends[row] else None
        voxel_map, nearest = VoxelMap(maps.matrices[row], offset, knots), voxels.kind == "mask"
        if compiling.has_numba():
            from shardloader.augmentation import resampling

            sample = resampling.sample_nearest if nearest else resampling.sample_linear
            sample(source, voxel_map, fill, out)
        else:
            _sample_in_torch(source, voxel_map, fill, out, nearest)


def _sample_in_torch(
    source: Array, voxel_map: VoxelMap, fill: float, out: Array, nearest: bool
) -> None:
    source = source.astype(out.dtype)
    if nearest:  # torch cannot gather every type, but it can gather their bits.
        bits = f"i{out.itemsize}"
        fill = np.full(1, fill, out.dtype).view(bits).item()
        source, out = source.view(bits), out.view(bits)
    volumes = torch.from_numpy(source)[None]
    matrix, offset, knots = (None if part is None else part[np.newaxis] for part in voxel_map)
    at = VoxelMaps(matrix, offset, np.array([out.shape[1:]]), knots).beside(volumes).all_positions()
    extents = tensors.upload([source.shape[1:]], volumes.device)
    out[...] = tensors.sample(volumes, at, extents, fill, nearest)[0].numpy()


@contextmanager
def _working(out: Array, dtype: DTypeLike) -> Iterator[Array]:
    """Contiguous memory of this type for the values of `out`: itself, if it is such."""
    if out.dtype == dtype and out.flags.c_contiguous:
        yield out
    else:
        work = scratch("output", out.shape, dtype)
        yield work
        out[...] = work


def _holds(dtype: DTypeLike, value: float) -> bool:
    with suppress(ValueError):
        exact_cast(np.array([value]), dtype)
        return True
    return False


def _shape_of(box: Box) -> Shape:
    return tuple(side.stop - side.start for side in box)
