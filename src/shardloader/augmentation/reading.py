"""Augment stored samples on their way into given memory, as many at once as stay in the cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike

from shardloader.augmentation import cpu
from shardloader.augmentation.geometry import VoxelMaps
from shardloader.augmentation.layout import Layout, Voxels
from shardloader.augmentation.plan import AugmentPlan, Changes, change_in_torch, change_with_kernels
from shardloader.augmentation.regions import COPY, RESAMPLE, RESIZE, Regions
from shardloader.augmentation.scratch import scratch
from shardloader.kernels import compiling
from shardloader.schema import Array, can_hold
from shardloader.shards.samples import ALL, Box, Samples, Shape, whole, within

_VOXELS_AT_ONCE = 1 << 18
_BACKWARDS = slice(None, None, -1)


def prepare(layout: Layout) -> None:
    """Compile what this layout needs, and nothing else."""
    if compiling.has_numba():
        for step in layout.recipe.steps:
            step.prepare()
        cpu.prepare(layout)


class VoxelReader:
    """Reads one field of a batch's samples as a plan says. `shapes` are those of their arrays."""

    def __init__(
        self,
        samples: Samples,
        shapes: list[Shape],
        voxels: Voxels,
        plan: AugmentPlan,
        regions: Regions,
    ) -> None:
        self._samples, self._shapes, self._voxels = samples, shapes, voxels
        self._plan, self._regions = plan, regions
        self._ways, self._starts, self._stops = regions.boxes(voxels.kind == "picture")
        self._is_empty: Any = (self._stops <= self._starts).any(1)
        self._ways[self._is_empty] = COPY
        is_alike = not (voxels.is_encoded or voxels.varies) and len(set(shapes)) == 1
        self._is_stackable = len(shapes) > 1 and is_alike and regions.is_small_and_whole.all()

    def box(self, row: int) -> Box:
        """The part of the array that `write` reads."""
        rank = self._voxels.rank
        sides = map(slice, self._starts[row].tolist(), self._stops[row].tolist())
        return whole(self._shapes[row][:-rank]) + tuple(sides)[-rank:]

    def expect(self, rows: range) -> None:
        if self._is_stackable:
            boxes = dict.fromkeys(rows, whole(self._shapes[rows[0]]))
        else:
            boxes = {row: self.box(row) for row in rows}
        self._samples.expect(self._voxels.name, boxes)

    def write(self, rows: range, fill: float, out: Array) -> None:
        """Fill `out`, of any type and strides. Outside the stored array is `fill`."""
        is_stackable = self._is_stackable
        # A sample's rounding would depend on the others: in torch, or if a picture's fill is 0.5.
        is_apart = not compiling.has_numba() or (self._voxels.kind == "picture" and fill % 1 > 0)
        at_once = 0 if is_apart else _VOXELS_AT_ONCE
        largest = max(out[0].size, math.prod(self._shapes[rows[0]]) if is_stackable else 1, 1)
        count = max(at_once // largest, 1)
        move = self._move_stacked if is_stackable and min(count, len(out)) > 1 else self._move_each
        for start in range(0, len(out), count):
            some, target = rows[start : start + count], out[start : start + count]
            if self._voxels.kind == "mask":
                move(some, fill, target)
                continue
            changes = self._changes(some, target)
            with _working(target, self._working_type(some, target, bool(changes))) as work:
                move(some, fill, work)
                self._adjust(some, changes, fill, work)

    def _changes(self, rows: range, out: Array) -> Changes:
        groups = self._voxels.groups(math.prod(out.shape[1 : -self._voxels.rank]))
        span = slice(rows.start, rows.stop)
        return self._plan.changes(self._voxels, groups, span) if out.size else []

    def _working_type(self, rows: range, out: Array, is_changed: bool) -> DTypeLike:
        voxels = self._voxels
        if voxels.kind == "picture" and not (is_changed or voxels.normalize):
            is_only_copied = set(self._ways[rows.start : rows.stop].tolist()) == {COPY}
            return out.dtype if is_only_copied else np.float32
        return np.complex64 if voxels.kind == "complex" else np.float32

    def _adjust(self, rows: range, changes: Changes, fill: float, work: Array) -> None:
        """The intensity steps, a picture's rounding, and `normalize`."""
        voxels, has_numba = self._voxels, compiling.has_numba()
        channels = math.prod(work.shape[1 : -voxels.rank])
        if changes:
            plane = (1, *work.shape[-voxels.rank :])[-2:]
            volumes = work.reshape(len(work) * voxels.groups(channels), -1, *plane)
            if has_numba:
                change_with_kernels(volumes, changes)
            else:
                change_in_torch(torch.from_numpy(volumes), changes)
        is_blended = RESAMPLE in self._ways[rows.start : rows.stop].tolist()
        if voxels.kind == "picture" and (changes or is_blended):
            # In this order, min and max pass over a fill that is NaN.
            np.rint(work, out=work).clip(min(0, fill), max(255, fill), out=work)
        if voxels.normalize and work.size:
            images = work.reshape(len(work), channels, -1)
            if has_numba:
                voxels.normalize.with_kernels(images, voxels.full_scale)
            else:
                voxels.normalize.in_torch(torch.from_numpy(images), voxels.full_scale)

    def _move_each(self, rows: range, fill: float, out: Array) -> None:
        name, samples = self._voxels.name, self._samples
        for place, row in enumerate(rows):
            box, way, target = self.box(row), self._ways[row], out[place : place + 1]
            if way == COPY:
                inside = self._padded(row, fill, target)[0]
                if inside.size and self._voxels.is_encoded:
                    samples.copy_box(name, row, box, inside)
                elif inside.size:
                    cpu.copy(samples.read_box(name, row, box), inside)
            elif way == RESIZE:
                self._resize_one(row, box, fill, target)
            else:
                source = samples.read_box(name, row, box)
                self._resample(slice(row, row + 1), source[np.newaxis], fill, target)

    def _move_stacked(self, rows: range, fill: float, out: Array) -> None:
        """Whole samples of one shape are read in one call, and those that move alike in one."""
        span = slice(rows.start, rows.stop)
        stack, ways = self._samples.gather(self._voxels.name, span), self._ways[span]
        # Copies go together only if they mirror the same axes, so they get numbers from 0 to -7.
        mirrors = self._regions.is_mirrored[span] @ (1, 2, 4)
        groups = np.where(ways == COPY, -mirrors, ways)
        for group in set(groups.tolist()):
            places = np.flatnonzero(groups == group)
            some, is_all = places + rows.start, len(places) == len(out)
            sources = stack if is_all else stack[places]
            part = out if is_all else np.empty((len(places), *out.shape[1:]), out.dtype)
            if group == RESAMPLE:
                self._resample(some, sources, fill, part)
            elif group == RESIZE:
                boxes, windows = (array[some] for array in self._resizing)
                cpu.resize(_as_pictures(sources), boxes, windows, fill, _as_pictures(part))
            elif (inside := self._padded(some[0], fill, part)).size:
                cpu.copy(sources[(ALL, *self.box(some[0]))], inside)
            if not is_all:
                out[places] = part

    def _padded(self, row: int, fill: float, out: Array) -> Array:
        """Pad outputs that are copied like this row's, and give the view that its box goes into."""
        rank = self._voxels.rank
        if self._is_empty[row]:
            out[...] = fill
            return out[..., :0]
        low, high = self._regions.windows[row, :, -rank:].astype(int).tolist()
        shown: Any = [slice(b - a) for a, b in zip(low, high, strict=True)]
        flips: Any = [_BACKWARDS if one else ALL for one in self._regions.is_mirrored[row, -rank:]]
        part: Any = within(tuple(map(slice, low, high)), self.box(row)[-rank:])
        inside: Array = out[(..., *shown)][(..., *flips)][(..., *part)]
        if inside.shape != out.shape:
            out[...] = fill
        return inside

    @cached_property
    def _resizing(self) -> tuple[Array, Array]:
        """For all rows, the `boxes` and `windows` of `cpu.resize`."""
        starts, regions = self._starts[:, np.newaxis, 1:], self._regions
        windows = regions.windows[:, :, 1:] - starts
        windows = np.where(regions.is_mirrored[:, np.newaxis, 1:], windows[:, ::-1], windows)
        boxes = np.concatenate([starts, self._stops[:, np.newaxis, 1:] - starts], 1)
        return np.ascontiguousarray(boxes), np.ascontiguousarray(windows, np.float64)

    def _resize_one(self, row: int, box: Box, fill: float, out: Array) -> None:
        """Only for a random crop may a JPEG be decoded at a smaller scale."""
        boxes, windows = self._resizing
        lengths = boxes[row, 1]
        height, width = lengths.tolist() if self._regions.params.crops is None else out.shape[-2:]
        source = self._samples.read_reduced(self._voxels.name, row, box, (height, width))
        found = np.array([[(0, 0), source.shape[-2:]]])
        scaled = windows[row : row + 1] * (found[:, 1] / lengths)
        cpu.resize(_as_pictures(source[np.newaxis]), found, scaled, fill, _as_pictures(out))

    def _resample(self, rows: Array | slice, sources: Array, fill: float, out: Array) -> None:
        """`sources` holds the rows' boxes."""
        kind, rank, maps = self._voxels.kind, self._voxels.rank, self._regions.maps[rows]
        offsets = maps.offsets - self._starts[rows]
        if kind == "mask" and (nudges := self._regions.params.nudges) is not None:
            offsets += nudges[rows]
        offsets[:, :-rank] = 0
        is_bent = any(self._regions.params.bends[rows].tolist())
        maps = VoxelMaps(maps.matrices, offsets, maps.sizes, maps.knots if is_bent else None)
        dtype: DTypeLike = np.float32
        if kind == "mask":
            dtype = sources.dtype if can_hold(sources.dtype, fill) else out.dtype
        parts = [(sources, fill, out)]
        if kind == "complex":
            parts = [(sources.real, fill.real, out.real), (sources.imag, fill.imag, out.imag)]
        for source, value, target in parts:
            with _working(target, dtype, "resampled") as work:
                source, work = (_as_volumes(array, rank) for array in (source, work))
                cpu.resample(source, maps, value, work, kind == "mask", rank == 3)


def _as_pictures(samples: Array) -> Array:
    return samples.reshape(len(samples), -1, *samples.shape[-2:])


def _as_volumes(samples: Array, rank: int) -> Array:
    """As (N, C, D, H, W)."""
    return samples.reshape(len(samples), -1, *(1, 1, *samples.shape[-rank:])[-3:])


@contextmanager
def _working(out: Array, dtype: DTypeLike, purpose: str = "output") -> Iterator[Array]:
    """Contiguous memory of this type for the values of `out`: itself, if it is such."""
    if out.dtype == dtype and out.flags.c_contiguous:
        yield out
    else:
        work = scratch(purpose, out.shape, dtype)
        yield work
        out[...] = work
