"""Augment a stored sample on its way into given memory, reading only what the output shows."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal, TypeAlias

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.data import get_worker_info

from shardloader.augmentation import geometry, torch_ops, uncompiled
from shardloader.augmentation.draws import draw_adjustments, draw_movement
from shardloader.augmentation.scratch import scratch
from shardloader.augmentation.steps import AugmentSteps
from shardloader.extras import how_to_install
from shardloader.schema import Array, exact_cast
from shardloader.shards.samples import Box, Samples, Shape, whole

logger = logging.getLogger("shardloader")

# A picture is a 2D uint8 image. It stays uint8, and all its channels change alike.
Treatment: TypeAlias = Literal["image", "picture", "complex", "mask"]


@cache
def back_end() -> ModuleType:
    try:
        import_module("numba")
    except ImportError as error:
        if get_worker_info() is None:  # A worker's parent has said it already.
            logger.warning(
                "Augmentation and axial slices are several times slower here, and take more "
                "memory, because Numba cannot be imported (%s). %s",
                error,
                how_to_install("augment"),
            )
        return uncompiled
    return import_module("shardloader.augmentation.compiled")


@dataclass(frozen=True)
class StoredArray:
    """One field of one sample. Each `alike` channels in a row share their intensity changes."""

    samples: Samples
    name: str
    row: int
    shape: Shape
    treatment: Treatment
    alike: int = 1


class Variation:
    """What one draw does to one sample.

    Args:
        steps: What may be done.
        draw: The sample's random number.
        window: The spatial box that would be delivered without augmentation.
        size: The size that it would be padded to.
        affine: The affine of the whole stored sample, if it has one.
        anchor: A stored voxel that the output must show.
    """

    def __init__(
        self,
        steps: AugmentSteps,
        draw: int,
        window: Box,
        size: Shape,
        affine: Array | None = None,
        anchor: Sequence[int] | None = None,
    ) -> None:
        self._steps, self._draw, self._window, self._rank = steps, draw, window, len(size)
        movement = draw_movement(steps, draw, _shape_of(window))
        spacing = geometry.spacing_of(affine, self._rank)
        self._thick = geometry.thick_axis(spacing) if steps.keep_thick_slices else None
        size = steps.output_size(size)
        self.map = geometry.compose(movement, window, size, spacing, self._thick)
        self._mirrored = tuple(a - self._rank for a, flip in enumerate(movement.flips) if flip)
        self._resamples = movement.warps or movement.crop is not None
        self._upright_crop: Box | None = None
        if self._resamples and anchor is not None:
            self.map = self.map.holding(anchor)
        elif movement.crop is not None and not movement.warps:
            sides = zip(window, movement.crop, strict=True)
            self._upright_crop = tuple(slice(w.start + c.start, w.start + c.stop) for w, c in sides)

    def box(self, stored: StoredArray) -> Box:
        """The part of the array that `write` reads."""
        channels, extent = stored.shape[: -self._rank], stored.shape[-self._rank :]
        if not self._resamples:
            return (*whole(channels), *self._window)
        if stored.treatment == "picture" and self._upright_crop:
            return (*whole(channels), *self._upright_crop)
        return (*whole(channels), *self.map.touched(extent))

    def write(self, stored: StoredArray, box: Box, fill: float, out: Array) -> None:
        """Fill `out`, of any type and strides, from `box(stored)`. Outside the array is `fill`."""
        if 0 in stored.shape:
            out[...] = fill
        elif stored.treatment == "mask":
            self._write_mask(stored, box, fill, out)
        elif stored.treatment == "complex":
            self._write_complex(stored, box, fill, out)
        else:
            self._write_image(stored, box, fill, out)

    def _write_mask(self, stored: StoredArray, box: Box, fill: float, out: Array) -> None:
        if not self._resamples:
            self._copy(stored, box, fill, out)
            return
        source = stored.samples.read_box(stored.name, stored.row, box)
        with _working(out, source.dtype if _holds(source.dtype, fill) else out.dtype) as work:
            self._resample(source, box, fill, work, nearest=True)

    def _write_complex(self, stored: StoredArray, box: Box, fill: float, out: Array) -> None:
        values = np.empty(out.shape, np.complex64)
        if self._resamples:
            source = stored.samples.read_box(stored.name, stored.row, box)
            for part in (np.real, np.imag):
                with _working(part(values), np.float32) as work:
                    self._resample(part(source), box, part(fill), work)
        else:
            self._copy(stored, box, fill, values)
        out[...] = values

    def _write_image(self, stored: StoredArray, box: Box, fill: float, out: Array) -> None:
        is_picture, channels = stored.treatment == "picture", math.prod(out.shape[: -self._rank])
        groups = 1 if is_picture else channels // stored.alike
        adjustments = draw_adjustments(
            self._steps, self._draw, stored.name, groups, self._rank, is_picture
        )
        for steps in adjustments:
            if self._thick is not None and "low_resolution" in steps:
                shares = enumerate(steps["low_resolution"])
                steps["low_resolution"] = [1 if a == self._thick else share for a, share in shares]
        is_resized = is_picture and self._upright_crop is not None
        is_exact = not any(adjustments) and (is_resized or not self._resamples)
        with _working(out, out.dtype if is_exact and is_picture else np.float32) as work:
            if is_resized:
                self._resize(stored, box, work)
            elif self._resamples:
                source = stored.samples.read_box(stored.name, stored.row, box)
                self._resample(source, box, fill, work)
            else:
                self._copy(stored, box, fill, work)
            if any(adjustments):
                back_end().adjust(work.reshape(groups, -1, *work.shape[-2:]), adjustments)
            if is_picture and not is_exact:
                # In this order, min and max pass over a fill that is NaN.
                np.clip(np.rint(work, out=work), min(0, fill), max(255, fill), out=work)

    def _copy(self, stored: StoredArray, box: Box, fill: float, out: Array) -> None:
        shape = _shape_of(box)
        if shape != out.shape:
            out[...] = fill
        corner = np.flip(out[whole(shape)], self._mirrored)
        stored.samples.copy_box(stored.name, stored.row, box, corner)

    def _resize(self, stored: StoredArray, box: Box, out: Array) -> None:
        height, width = self.map.size
        source = stored.samples.read_reduced(stored.name, stored.row, box, (height, width))
        picture = torch.from_numpy(source.reshape(-1, *source.shape[-2:]).copy("K"))
        resized = torch_ops.resize_picture(picture, self.map.size).numpy()
        out[...] = np.flip(resized, self._mirrored).reshape(out.shape)

    def _resample(
        self, source: Array, box: Box, fill: float, out: Array, nearest: bool = False
    ) -> None:
        sample = back_end().sample_nearest if nearest else back_end().sample_linear
        voxel_map = self.map.within(box[-self._rank :]).in_3d()
        sample(self._volumes(source), voxel_map, fill, self._volumes(out))

    def _volumes(self, array: Array) -> Array:
        """As (C, D, H, W), whatever its numbers of channel axes and spatial axes."""
        return array.reshape(-1, *(1, *array.shape[-self._rank :])[-3:])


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
