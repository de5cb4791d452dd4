"""A batch's spatial steps as one map for each sample, from the output's voxels to the source's.

There are always three axes: a 2D sample is one plane thick. The same code computes in NumPy for
`augment=`, and in torch for a batch on a device, whose affines and shapes the host may not read.
Products of whole positions are written as sums, since a device may run matmul in TF32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from shardloader.augmentation.tensors import along, upload
from shardloader.schema import Array

Numbers: TypeAlias = Any  # An array on the host, or a tensor on the batch's device.

# A slice is thick above three times both other spacings. The margin keeps rounding from deciding
# for the common 1 x 1 x 3 mm.
_THICK = 3.01
_IDENTITY = np.eye(3)
_PROBES_WHEN_BENT = 7
_NEWTON_ROUNDS = 16
_NUDGE = 1 / 8  # In voxels, to measure a slope.
_CLOSE_ENOUGH = 1e-4  # In voxels.


def library(values: Numbers) -> Any:
    return np if isinstance(values, np.ndarray) else torch


def beside(other: Numbers, values: Numbers) -> Numbers:
    """The values, on the device if `other` lies there. Until then, NumPy computes faster."""
    is_apart = isinstance(values, np.ndarray) and not isinstance(other, np.ndarray)
    return upload(values, other.device) if is_apart else values


def in_3d(per_axis: Numbers, fill: float) -> Numbers:
    """With `fill` for the first axes, where there are fewer than three."""
    missing, xp = 3 - per_axis.shape[-1], library(per_axis)
    if not missing:
        return per_axis
    return xp.concatenate([xp.full_like(per_axis[..., :1], fill)] * missing + [per_axis], -1)


@dataclass(frozen=True)
class Space:
    """The axes that all samples share.

    Attributes:
        subject: The field whose axes they are, for messages.
        rank: 2 or 3.
        extent: Their lengths, if those are the same in every sample.
        has_affine: Whether each sample has an affine for them.
        flat_axis: In 3D, the axis along which every volume is stored one voxel thick.
        is_waveform: In 2D, whether the axes are channels and time.
        keep_thick_slices: See Augment.
    """

    subject: str
    rank: int
    extent: tuple[int, ...] | None = None
    has_affine: bool = False
    flat_axis: int | None = None
    is_waveform: bool = False
    keep_thick_slices: bool = False


@dataclass
class Frames:
    """What each sample of a batch would show without augmentation. All but `affines` are (N, 3).

    Attributes:
        space: What they share.
        lengths: Its extent, as far as the host knows. On a device that includes a batch's padding.
        sizes: The size of its output.
        starts: Its first voxel in the source.
        extents: Its true extent. It lies on the device if any of the following do.
        stored: The extent of the stored volume that it is part of.
        affines: Those of the sources.
    """

    space: Space
    lengths: Array
    sizes: Array
    starts: Numbers
    extents: Numbers
    stored: Numbers
    affines: Numbers | None

    @cached_property
    def spacing(self) -> Numbers:
        """Millimetres between voxels; 1 where the affine is missing or has no usable length."""
        if self.affines is None:
            return beside(self.extents, np.ones((1, 3)))
        lengths = (self.affines[:, :3, : self.space.rank] ** 2).sum(1) ** 0.5
        is_usable = ((lengths > 0) & (lengths < np.inf)).all(1)[:, None]
        return in_3d(library(lengths).where(is_usable, lengths, 1.0), 1)

    @cached_property
    def thick(self) -> Numbers:
        """True for the axes along which nothing is turned, zoomed or deformed."""
        if self.space.rank == 2:
            return np.array([[True, self.space.is_waveform, False]])
        stored, by_spacing = self.stored, False
        if self.space.keep_thick_slices:
            stored = beside(self.spacing, stored)
            by_spacing = (self.spacing[:, :, None] > _THICK * self.spacing[:, None]).sum(2) == 2
        is_flat = stored == 1
        return library(stored).where(is_flat.sum(1)[:, None] == 1, is_flat, by_spacing)


class SpatialParams:
    """What the spatial steps make of some frames. Each step fills in its own part.

    Attributes:
        rotations: (N, 3, 3), in millimetres, from the output to the source.
        strides: (N, 3): the signed source voxels to an output voxel, before any crop or rotation.
        knots: (N, 3, ...): the knots of a spline of further shifts, in source voxels.
        crops: (N, 2, 3), on the host: the start and stop of the part that is resized to the output.
        resized: (N, 3), in place of `crops`: the size to which all of the sample is brought. The
            output shows its middle.
        rescales: Whether every sample is resized, in one of those two ways.
        warps: (N,), on the host: whether a sample is more than mirrored, cropped and resized.
        bends: (N,), on the host: whether its knots count.
    """

    def __init__(self, frames: Frames, crops: bool) -> None:
        self.frames, lengths = frames, frames.lengths
        self.rotations: Numbers | None = None
        self.strides: Numbers = np.ones(lengths.shape)
        self.knots: Numbers | None = None
        self.crops = lengths[:, np.newaxis] * [[0], [1]] if crops else None
        self.resized: Numbers | None = None
        self.rescales = crops
        self.warps, self.bends = np.zeros(len(lengths), bool), np.zeros(len(lengths), bool)

    def stretch(self, factors: Numbers) -> None:
        """Multiply the strides. The product lies on the device if either of the two does."""
        self.strides = beside(factors, self.strides) * beside(self.strides, factors)

    def windows(self) -> Numbers | None:
        """(N, 2, 3): the edges of what fills the output, unless that is the frame as it is."""
        frames, put = self.frames, partial(beside, self.frames.extents)
        if self.crops is not None:  # A crop that was drawn with a batch's padding shrinks to fit.
            return put(self.crops) * (frames.extents / put(np.maximum(frames.lengths, 1)))[:, None]
        if self.resized is None:
            return None
        xp, sizes = library(self.resized), put(frames.sizes)
        half = (self.resized - sizes) / 2
        starts = xp.where(half > 0, xp.round(half), xp.ceil(half))  # As torchvision rounds.
        scales = frames.extents.clip(min=1) / self.resized
        return xp.stack([starts, starts + sizes], 1) * scales[:, None]

    @cached_property
    def nudges(self) -> Numbers | None:
        """(N, 3), to add to a mask's positions, so that rounding decides none of a resize's ties.

        Those positions are multiples of 1 / (2 * resized), so no other one changes its voxel.
        """
        if self.resized is None:
            return None
        zeros = 0 * self.frames.extents  # `resized` may be one row for all samples.
        return zeros + 1 / (4 * self.resized)

    def composed(self) -> VoxelMaps:
        """One map for each sample."""
        frames, put = self.frames, partial(beside, self.frames.extents)
        strides = put(self.strides)
        # The source's point to turn about, and the output's point that shows it.
        centres = pivots = (frames.extents - 1) / 2
        if (windows := self.windows()) is not None:
            sizes = put(frames.sizes)
            centres, pivots = (windows.sum(1) - 1) / 2, (sizes - 1) / 2
            strides = strides * (windows[:, 1] - windows[:, 0]) / sizes
        turns = put(_IDENTITY if self.rotations is None else self.rotations)
        if self.rotations is not None and frames.affines is not None:
            turns = turns * frames.spacing[:, None] / frames.spacing[:, :, None]
        matrices = turns * strides[:, None]
        offsets = frames.starts + centres - (matrices * pivots[:, None]).sum(2)
        return VoxelMaps(matrices, offsets, frames.sizes, self.knots)


@dataclass(frozen=True)
class VoxelMaps:
    """Output voxel v shows the source position matrix @ v + offset, plus the spline of `knots`."""

    matrices: Numbers
    offsets: Numbers
    sizes: Array
    knots: Numbers | None

    def __getitem__(self, rows: slice | list[int] | Array) -> VoxelMaps:
        knots = None if self.knots is None else self.knots[rows]
        return VoxelMaps(self.matrices[rows], self.offsets[rows], self.sizes[rows], knots)

    @property
    def probes(self) -> int:
        """At how many places along each side a box has to be followed."""
        return 2 if self.knots is None else _PROBES_WHEN_BENT

    def beside(self, other: Tensor) -> VoxelMaps:
        put = partial(beside, other)
        return VoxelMaps(put(self.matrices), put(self.offsets), self.sizes, put(self.knots))

    def positions(self, voxels: Numbers) -> Numbers:
        """What the output shows at (N, P, 3). Beyond its edge, the spline keeps its value there."""
        straight = (self.matrices[:, None] * voxels[:, :, None]).sum(3) + self.offsets[:, None]
        return straight if self.knots is None else straight + self._shifts(voxels)

    def all_positions(self) -> Tensor:
        """What each voxel of the output shows, as (N, 3, D, H, W). Only in torch."""
        size, at = self.sizes[0].tolist(), self.offsets[:, :, None, None, None]
        for axis, length in enumerate(size):
            steps = along(torch.arange(length, device=at.device), axis)
            at = at + self.matrices[:, :, axis, None, None, None] * steps
        positions: Tensor = at if self.knots is None else at.add_(spread(self.knots, size))
        return positions

    def found(self, positions: Numbers) -> Numbers:
        """Where the output shows (N, P, rank): the inverse of `positions`.

        A spline is inverted by Newton's method. A step that leads no closer is halved.
        """
        rank, wanted, xp = positions.shape[-1], in_3d(positions, 0), library(positions)
        voxels = _solve(self.matrices[:, None], wanted - self.offsets[:, None])
        if self.knots is None:
            return voxels[..., -rank:]
        miss, step = self._newton(voxels, wanted)
        for _ in range(_NEWTON_ROUNDS):
            if xp is np and not (miss > _CLOSE_ENOUGH).any():  # A device cannot be asked.
                break
            new_miss, new_step = self._newton(voxels + step, wanted)
            is_closer = new_miss < miss
            voxels = xp.where(is_closer, voxels + step, voxels)
            miss = xp.where(is_closer, new_miss, miss)
            step = xp.where(is_closer, new_step, step / 2)
        return voxels[..., -rank:]

    def moved(self, affines: Numbers, rank: int) -> Numbers:
        """The outputs' 4x4 affines, given the sources'."""
        axes = affines[:, :, :rank]
        turned = (axes[..., None] * self.matrices[:, None, -rank:, -rank:]).sum(2)
        origins = affines[:, :, 3] + (axes * self.offsets[:, None, -rank:]).sum(2)
        return library(axes).concatenate([turned, affines[:, :, rank:3], origins[..., None]], 2)

    def holding(self, rows: list[int], anchors: Array) -> VoxelMaps:
        """These rows shifted as little as it takes for a voxel to show each anchor. On the host."""
        some, offsets = self[rows], self.offsets.copy()
        exact = np.linalg.solve(some.matrices, (anchors - some.offsets)[..., np.newaxis])[..., 0]
        voxels = np.minimum(np.maximum(np.rint(exact), 0), some.sizes - 1)
        offsets[rows] += anchors - some.positions(voxels[:, np.newaxis])[:, 0]
        return replace(self, offsets=offsets)

    def touched(self, extents: Array) -> tuple[Array, Array]:
        """The starts and stops of boxes in the sources that hold all that is read. On the host."""
        reach = self.matrices * (self.sizes[:, np.newaxis] - 1)
        low = self.offsets + np.minimum(reach, 0).sum(2)
        high = low + abs(reach).sum(2)
        if self.knots is not None:  # A B-spline stays within the range of its knots.
            low, high = low + self.knots.min((2, 3, 4)), high + self.knots.max((2, 3, 4))
        starts = np.maximum(np.minimum(np.floor(low), extents - 1), 0)
        stops = np.minimum(np.maximum(np.ceil(high), starts) + 1, extents)
        return starts.astype(int), stops.astype(int)

    def _shifts(self, voxels: Numbers) -> Numbers:
        assert self.knots is not None
        per_voxel = (self.sizes > 1) / np.maximum(self.sizes - 1, 1)
        shares = voxels * beside(voxels, per_voxel)[:, None]
        planes, rows, columns = (
            _weights(shares[..., a], self.knots.shape[2 + a]) for a in range(3)
        )
        einsum = library(voxels).einsum
        shifts = einsum("naijk,npk->npaij", self.knots, columns)
        return einsum("npai,npi->npa", einsum("npaij,npj->npai", shifts, rows), planes)

    def _newton(self, voxels: Numbers, wanted: Numbers) -> tuple[Numbers, Numbers]:
        """How far from `wanted` these voxels show, and the step that should close the gap."""
        count, points, _ = voxels.shape
        nudged = voxels[:, :, None] + beside(voxels, _NUDGE * np.eye(4, 3))
        shifts = self._shifts(nudged.reshape(count, 4 * points, 3)).reshape(count, points, 4, 3)
        slopes = (shifts[:, :, :3] - shifts[:, :, 3:]).swapaxes(2, 3) / _NUDGE
        gap = wanted - replace(self, knots=None).positions(voxels) - shifts[:, :, 3]
        return (gap**2).sum(2)[..., None] ** 0.5, _solve(self.matrices[:, None] + slopes, gap)


@lru_cache(maxsize=64)
def spline(length: int, knots: int) -> Array:
    """The weights [voxel, knot] of a cubic B-spline across an axis. Each row sums to 1."""
    return np.asarray(_weights(np.linspace(0, 1, length), knots), np.float32)


def spread(knots: Tensor, size: Sequence[int]) -> Tensor:
    """The B-spline through the last three axes, at every voxel."""
    for axis in (2, 1, 0):
        weights = upload(spline(size[axis], knots.shape[axis - 3]).T, knots.device)
        parts = knots.split(1, axis - 3)
        knots = parts[0] * along(weights[0], axis)
        for part, weight in zip(parts[1:], weights[1:], strict=True):
            knots.addcmul_(part, along(weight, axis))
    return knots


def _weights(shares: Numbers, knots: int) -> Numbers:
    """Of each knot, at these shares of an axis. A single knot is a constant."""
    if knots == 1:
        return library(shares).ones_like(shares)[..., None]
    at = 1 + shares.clip(0, 1) * (knots - 3)
    distance = abs(at[..., None] - beside(at, np.arange(knots)))
    far, near = (2 - distance).clip(min=0), (1 - distance).clip(min=0)
    return (far * far * far - 4 * near * near * near) / 6


def _solve(matrices: Numbers, vectors: Numbers) -> Numbers:
    """By Cramer's rule, since torch's solvers make the host wait."""

    def after(rows: int, columns: int) -> Numbers:
        return library(matrices).roll(matrices, (-rows, -columns), (-2, -1))

    cofactors = after(1, 1) * after(2, 2) - after(1, 2) * after(2, 1)
    determinants = (matrices[..., :1, :] * cofactors[..., :1, :]).sum(-1)
    return (cofactors * vectors[..., None]).sum(-2) / determinants
