"""The torch back end: whole batches, on any device.

Parameters travel from the host to the device, and nothing comes back, so the host never waits.
Every tensor here has three spatial axes. A 2D sample is one plane thick.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from shardloader.augmentation import filters
from shardloader.augmentation.draws import Adjustments
from shardloader.augmentation.steps import INTENSITY

_VOXELS = (1, 2, 3)


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    host = torch.tensor(np.asarray(values), dtype=dtype, device="cpu")
    if device.type == "cuda":  # From pageable memory, the driver may wait for the stream.
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def positions(
    matrices: Tensor, offsets: Tensor, knots: Tensor | None, size: Sequence[int]
) -> Tensor:
    """Where each output voxel lies in the source, as (N, 3, *size). See `geometry.VoxelMap`."""
    at = offsets[:, :, None, None, None]
    for axis, length in enumerate(size):
        steps = _along(torch.arange(length, device=at.device), axis)
        at = at + matrices[:, :, axis, None, None, None] * steps
    return at if knots is None else at.add_(_spread(knots, size))


def sample(source: Tensor, at: Tensor, extents: Tensor, fill: float, nearest: bool) -> Tensor:
    """Read (N, C, D, H, W) at `positions`. Only the near corner of `extents` (N, 3) is real."""
    ends = extents[:, :, None, None, None] - 1
    inside = ((at >= -0.5) & (at < ends + 0.5)).all(1, keepdim=True)
    at = torch.minimum(at.clamp(min=0), ends)
    if nearest:
        plane, row, column = (at + 0.5).long().unbind(1)
        cells = ((plane * source.shape[3] + row) * source.shape[4] + column).flatten(1)
        picked = source.flatten(2).gather(2, cells[:, None].expand(-1, source.shape[1], -1))
        values: Tensor = picked.unflatten(2, at.shape[2:])
    else:
        axes = [at[:, a] * (2 / max(source.shape[2 + a] - 1, 1)) - 1 for a in (2, 1, 0)]
        if source.shape[2] == at.shape[2] == 1:  # In 2D, which more devices can do.
            grid = torch.stack(axes[:2], -1)[:, 0]
            values = _interpolate(source[:, :, 0].float(), grid)[:, :, None]
        else:
            values = _interpolate(source.float(), torch.stack(axes, -1))
    return values.masked_fill_(~inside, fill)


def fill_beyond(volumes: Tensor, extents: Tensor, fill: float) -> None:
    """Pad all of (N, C, D, H, W) but the near corner of `extents` (N, 3)."""
    for axis, length in enumerate(volumes.shape[2:]):
        is_beyond = torch.arange(length, device=volumes.device) >= extents[:, axis, None, None]
        volumes.masked_fill_(_along(is_beyond, axis), fill)


def _interpolate(source: Tensor, grid: Tensor) -> Tensor:
    return functional.grid_sample(source, grid, "bilinear", "zeros", align_corners=True)


def resize_picture(picture: Tensor, size: Sequence[int]) -> Tensor:
    """Resize uint8 (C, H, W) as torchvision does: what shrinks is averaged, not skipped."""
    has_uint8_kernel = picture.device.type == "cpu"
    source = picture[None] if has_uint8_kernel else picture[None].float()
    resized: Tensor = functional.interpolate(source, tuple(size), mode="bilinear", antialias=True)
    return resized[0] if has_uint8_kernel else as_picture(resized[0])


def as_picture(values: Tensor) -> Tensor:
    return values.round().clamp_(0, 255).to(torch.uint8)


def adjust(
    volumes: Tensor, adjustments: Sequence[Adjustments], thick: Tensor | None = None
) -> None:
    """Change float32 (M, D, H, W) in place. `thick` (M, 3) marks axes to leave uncoarsened."""
    for name in INTENSITY:
        chosen = [number for number, steps in enumerate(adjustments) if name in steps]
        if not chosen:
            continue
        rows = upload(chosen, volumes.device, torch.int64)
        step = _STEPS[name]
        if name == "low_resolution" and thick is not None:
            step = partial(step, spared=thick[rows])
        volumes[rows] = step(volumes[rows], [adjustments[number][name] for number in chosen])


def _along(values: Tensor, axis: int) -> Tensor:
    """Lay the last axis of `values` along one of three spatial axes."""
    return values.reshape(*values.shape[:-1], *(-1 if a == axis else 1 for a in range(3)))


def _each(numbers: Sequence[float], volumes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return upload(numbers, volumes.device, dtype).reshape(-1, 1, 1, 1)


def _spread(knots: Tensor, size: Sequence[int]) -> Tensor:
    """The B-spline through the last three axes. By sums, since matmul may run in TF32."""
    for axis in (2, 1, 0):
        weights = upload(filters.spline(size[axis], knots.shape[axis - 3]).T, knots.device)
        parts = knots.split(1, axis - 3)
        knots = parts[0] * _along(weights[0], axis)
        for part, weight in zip(parts[1:], weights[1:], strict=True):
            knots.addcmul_(part, _along(weight, axis))
    return knots


def _shade(volumes: Tensor, knots: Sequence[Any]) -> Tensor:
    return volumes * _spread(upload(knots, volumes.device), volumes.shape[1:]).exp_()


def _add_noise(volumes: Tensor, noises: Sequence[filters.Noise]) -> Tensor:
    """int32 wraps around like uint32, and a mask after each shift clears the sign's copies."""
    keys = np.array([(noise.step, noise.start) for noise in noises], np.uint32).view(np.int32)
    step, start = (_each(column, volumes, torch.int32) for column in keys.T)
    numbers = torch.arange(math.prod(volumes.shape[1:]), dtype=torch.int32, device=volumes.device)
    bits = numbers.reshape(volumes.shape[1:]) * step + start
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15 & 0x1FFFF)) * 0x735A2D97
    normal = upload(filters.normal_table(), volumes.device)[bits >> 18 & 0x3FFF]
    return volumes.addcmul_(normal, _each([noise.deviation for noise in noises], volumes))


def _filter(
    design: Callable[[int, float], filters.Taps],
    volumes: Tensor,
    values: Sequence[Sequence[float]],
    spared: Tensor | None = None,
) -> Tensor:
    for axis, length in enumerate(volumes.shape[1:]):
        taps = [design(length, value[axis]) for value in values]
        radius = max(one.radius for one in taps)
        if radius == 0:
            continue
        bands = upload([one.band(radius) for one in taps], volumes.device)
        padded = functional.pad(volumes, (0, 0) * (2 - axis) + (radius, radius))
        filtered = torch.zeros_like(volumes)
        for d in range(2 * radius + 1):
            filtered.addcmul_(padded.narrow(1 + axis, d, length), _along(bands[:, d], axis))
        if spared is not None:
            filtered = torch.where(spared[:, axis, None, None, None], volumes, filtered)
        volumes = filtered
    return volumes


def _brighten(volumes: Tensor, factors: Sequence[float]) -> Tensor:
    return volumes.mul_(_each(factors, volumes))


def _contrast(volumes: Tensor, factors: Sequence[float]) -> Tensor:
    low, high = volumes.amin(_VOXELS, keepdim=True), volumes.amax(_VOXELS, keepdim=True)
    mean = volumes.mean(_VOXELS, keepdim=True)
    return volumes.sub_(mean).mul_(_each(factors, volumes)).add_(mean).clamp_(low, high)


def _gamma(volumes: Tensor, exponents: Sequence[float]) -> Tensor:
    deviation, mean = torch.std_mean(volumes, _VOXELS, correction=0, keepdim=True)
    low, high = volumes.amin(_VOXELS, keepdim=True), volumes.amax(_VOXELS, keepdim=True)
    volumes.sub_(low).div_((high - low).clamp_(min=filters.TINY)).pow_(_each(exponents, volumes))
    new_deviation, new_mean = torch.std_mean(volumes, _VOXELS, correction=0, keepdim=True)
    return (
        volumes.sub_(new_mean).mul_(deviation / new_deviation.clamp_(min=filters.TINY)).add_(mean)
    )


_STEPS: dict[str, Callable[..., Tensor]] = {
    "bias_field": _shade,
    "noise": _add_noise,
    "blur": partial(_filter, filters.gaussian),
    "brightness": _brighten,
    "contrast": _contrast,
    "low_resolution": partial(_filter, filters.coarsened),
    "inverted_gamma": lambda volumes, exponents: _gamma(volumes.neg_(), exponents).neg_(),
    "gamma": _gamma,
}
