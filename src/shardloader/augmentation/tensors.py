"""Sampling and its helpers in torch: whole batches, on any device.

Parameters travel from the host to the device, and nothing comes back, so the host never waits.
Every tensor here has three spatial axes. A 2D sample is one plane thick.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

VOXELS = (1, 2, 3)  # The spatial axes of (M, D, H, W).
_WITH_STREAMS = ("cuda", "npu", "xpu")


def upload(values: Any, device: torch.device, dtype: torch.dtype = torch.float32) -> Tensor:
    host = torch.tensor(np.asarray(values), dtype=dtype, device="cpu")
    if device.type in _WITH_STREAMS:  # From pageable memory, the driver may wait for the stream.
        return host.pin_memory().to(device, non_blocking=True)
    return host.to(device)


def per_volume(numbers: Any, volumes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """One number for each of (M, D, H, W), in a shape that broadcasts."""
    return upload(numbers, volumes.device, dtype).reshape(-1, 1, 1, 1)


def along(values: Tensor, axis: int) -> Tensor:
    """Lay the last axis of `values` along one of three spatial axes."""
    return values.reshape(*values.shape[:-1], *(-1 if a == axis else 1 for a in range(3)))


def sample(source: Tensor, at: Tensor, extents: Tensor, fill: float, nearest: bool) -> Tensor:
    """Read (N, C, D, H, W) at positions (N, 3, ...). Only the near corner of `extents` is real."""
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
        volumes.masked_fill_(along(is_beyond, axis), fill)


def _interpolate(source: Tensor, grid: Tensor) -> Tensor:
    try:
        return functional.grid_sample(source, grid, "bilinear", "zeros", align_corners=True)
    except NotImplementedError as error:
        raise NotImplementedError(
            f"torch {torch.__version__} cannot interpolate in {grid.shape[-1]}D on "
            f"{source.device.type}. For volumes on MPS, use torch 2.9 or later. Or let the workers "
            "augment: give the Augment to the dataset as augment=, and not as device_transform."
        ) from error


def resize_picture(picture: Tensor, size: Sequence[int]) -> Tensor:
    """Resize uint8 (C, H, W) as torchvision does: what shrinks is averaged, not skipped."""
    has_uint8_kernel = picture.device.type == "cpu" and max(size) > 1  # It fails on one pixel.
    source = picture[None] if has_uint8_kernel else picture[None].float()
    resized: Tensor = functional.interpolate(source, tuple(size), mode="bilinear", antialias=True)
    return resized[0] if has_uint8_kernel else as_picture(resized[0])


def resize_windows(
    pictures: Tensor, windows: Tensor, extents: Tensor, size: Sequence[int], fill: float
) -> Tensor:
    """The same for a window of each of (N, C, H, W), in rounded float32.

    `windows` (N, 2, 2) has their low and high edges, which may lie between pixels. Pixels around a
    window count too, but only the near corner of `extents` (N, 2) is real.
    """
    values, is_inside = pictures.float(), []
    for axis, count in enumerate(size):
        low, high = windows[:, :, axis, None, None].unbind(1)
        step, extent = (high - low) / count, extents[:, axis, None, None]
        centres = low + step * (torch.arange(count, device=low.device)[:, None] + 0.5)
        pixels = torch.arange(pictures.shape[2 + axis], device=low.device) + 0.5
        weights = (step.clamp(min=1) - (pixels - centres).abs()).clamp_(min=0) * (pixels < extent)
        weights /= weights.sum(2, keepdim=True).clamp_(min=1e-6)
        values = (weights[:, None] @ values).transpose(2, 3)
        is_inside.append((centres >= 0) & (centres < extent))
    inside = is_inside[0] & is_inside[1].transpose(1, 2)
    return values.round_().masked_fill_(~inside[:, None], fill)


def as_picture(values: Tensor) -> Tensor:
    return values.round().clamp_(0, 255).to(torch.uint8)
