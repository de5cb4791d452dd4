"""Augment a batch where it lies, as a `device_transform`.

The host draws all that does not depend on the batch's values. The voxel spacing and the true shapes
of padded samples lie on the device, and reading them would make the host wait. So the last part of
`geometry.compose` is done there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardloader.augmentation import geometry, torch_ops
from shardloader.augmentation.draws import draw_adjustments, draw_movement, fresh_draws
from shardloader.augmentation.steps import AugmentSteps
from shardloader.augmentation.torch_ops import upload
from shardloader.roles.names import is_mask
from shardloader.schema import shape_key

_FORMS = "(N, C, H, W) or (N, C, D, H, W)"


def augment_batch(steps: AugmentSteps, batch: Any, pad: float | Mapping[str, float]) -> Any:
    if isinstance(batch, Tensor):
        return augment_batch(steps, {"image": batch}, pad)["image"]
    if isinstance(batch, tuple | list):
        values = augment_batch(steps, dict(zip(_names(batch), batch, strict=True)), pad).values()
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if not isinstance(batch, Mapping):
        raise TypeError(f"Augment takes a dict, tuple or tensor, not a {type(batch).__name__}.")
    images = batch[_main_field(batch)]
    with torch.no_grad(), torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
        return augment_fields(steps, batch, fresh_draws(len(images)).tolist(), pad)


def augment_fields(
    steps: AugmentSteps,
    batch: Mapping[str, Any],
    draws: Sequence[int],
    pad: float | Mapping[str, float] = 0,
) -> dict[str, Any]:
    """With the same draws, this gives what `reading` gives for the whole samples."""
    main = _main_field(batch)
    count, _, *grid = batch[main].shape
    rank, affine = len(grid), batch.get("affine")
    steps.check_rank(rank, f"field {main!r}, of shape {tuple(batch[main].shape)},")
    if not (isinstance(affine, Tensor) and affine.shape == (count, 4, 4)):
        affine = None
    variation = _BatchVariation(steps, draws, batch[main], affine, batch.get(shape_key(main)))
    result = dict(batch)
    for name, value in batch.items():
        is_tensor = isinstance(value, Tensor) and name != "affine" and value.ndim > rank
        if not (is_tensor and len(value) == count and list(value.shape[-rank:]) == grid):
            continue
        fill = pad.get(name, 0) if isinstance(pad, Mapping) else pad
        # MONAI's MetaTensor would keep a wrong affine, and setting one makes the host wait.
        result[name] = variation.apply(name, value.as_subclass(Tensor), fill)
        if steps.has("resized_crop") and shape_key(name) in batch:
            shapes = result[shape_key(name)] = batch[shape_key(name)].clone()
            shapes[:, -rank:] = upload(variation.size, shapes.device, shapes.dtype)
    if affine is not None:
        result["affine"] = variation.moved(affine)
    return result


def _names(batch: Sequence[Any]) -> list[str]:
    """A tuple starts with the images. After them, floats are images too, and integers masks."""
    names = ["image"]
    for place, value in enumerate(batch[1:], 1):
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if is_float and value.shape[1:] == (4, 4):
            names.append("affine" if "affine" not in names else f"affine {place}")
        else:
            names.append(f"{'image' if is_float else 'mask'} {place}")
    return names


def _main_field(batch: Mapping[str, Any]) -> str:
    is_sample = isinstance(batch.get("key"), str) or getattr(batch.get("affine"), "ndim", 0) == 2
    arrays = {k: v for k, v in batch.items() if isinstance(v, Tensor) and v.ndim in (4, 5)}
    if is_sample or not arrays:
        shapes = {k: tuple(v.shape) for k, v in batch.items() if isinstance(v, Tensor)}
        raise ValueError(
            f"Augment was called on {'one sample, ' if is_sample else ''}{shapes}, but needs a "
            f"batch with images of the shape {_FORMS}. To change samples, pass it as augment= "
            "to ShardDataset, RandomPatches or Slices."
        )
    return max(arrays, key=lambda name: (name == "image", not is_mask(name), arrays[name].numel()))


def _check_pad(name: str, fill: float, dtype: torch.dtype) -> None:
    """torch would wrap -1 around to class 255."""
    if not dtype.is_floating_point and torch.tensor(fill, device="cpu").to(dtype).item() != fill:
        raise ValueError(
            f"pad is {fill} for {name!r}, which {dtype} cannot hold. Give pad by field, as in "
            f"{{'image': {fill}}}, or cast the mask to a wider type."
        )


class _BatchVariation:
    """What the draws do to the samples of one batch. In its maps, 2D is one plane of 3D."""

    def __init__(
        self,
        steps: AugmentSteps,
        draws: Sequence[int],
        images: Tensor,
        affine: Tensor | None,
        shapes: Tensor | None,
    ) -> None:
        self._steps, self._draws, self._device = steps, draws, images.device
        grid = tuple(images.shape[2:])
        self._rank, self.size = len(grid), steps.output_size(grid)
        self._movements = [draw_movement(steps, draw, grid) for draw in draws]
        self._is_padded = shapes is not None
        extents = full = upload([grid] * len(draws), self._device)
        if shapes is not None:  # They may date from before the batch was cropped.
            extents = torch.minimum(shapes[:, -self._rank :].to(full), full)
        self._extents = self._in_3d(extents, 1)
        spacing = torch.ones_like(full)
        if affine is not None:
            lengths = affine[:, :3, : self._rank].to(full).square().sum(1).sqrt()
            is_usable = (lengths.isfinite() & (lengths > 0)).all(1, keepdim=True)
            spacing = torch.where(is_usable, lengths, spacing)
        self._thick = self._thick_axes(spacing)
        self._matrices, self._offsets = self._compose(spacing, extents, grid)
        self._at = torch_ops.positions(
            torch.nn.functional.pad(self._matrices, (3 - self._rank, 0) * 2),
            self._in_3d(self._offsets, 0),
            self._knots(spacing),
            (1, *self.size)[-3:],
        )

    def apply(self, name: str, values: Tensor, fill: float) -> Tensor:
        grid = (1, *values.shape[-self._rank :])[-3:]
        volumes = values.reshape(len(values), -1, *grid)
        is_picture = values.dtype == torch.uint8 and self._rank == 2 and not is_mask(name)
        if is_mask(name) or values.dtype == torch.bool:
            _check_pad(name, fill, values.dtype)
            moved = torch_ops.sample(volumes, self._at, self._extents, fill, nearest=True)
        elif values.is_complex():
            self._steps.check_complex(name)
            parts = (volumes.real, fill.real), (volumes.imag, fill.imag)
            moved = torch.complex(*(self._move(part, value, False) for part, value in parts))
        else:
            moved = self._move(volumes, fill, is_picture)
            self._adjust(name, moved, is_picture)
        if self._is_padded and not self._steps.has("resized_crop"):
            torch_ops.fill_beyond(moved, self._extents, fill)
        if is_picture:
            moved = torch_ops.as_picture(moved)
        return moved.reshape(*values.shape[: -self._rank], *self.size)

    def moved(self, affine: Tensor) -> Tensor:
        affine = affine if affine.is_floating_point() else affine.float()
        axes, result = affine[:, :, : self._rank, None], affine.clone()
        result[:, :, : self._rank] = (axes * self._matrices.to(affine)[:, None]).sum(2)
        result[:, :, 3] += (axes[..., 0] * self._offsets.to(affine)[:, None]).sum(2)
        return result

    def _in_3d(self, per_axis: Tensor, first: float) -> Tensor:
        return torch.nn.functional.pad(per_axis, (3 - self._rank, 0), value=first)

    def _thick_axes(self, spacing: Tensor) -> Tensor:
        """(N, rank): true for the axis that `geometry.thick_axis` gives."""
        if not self._steps.keep_thick_slices or self._rank == 2:
            return torch.zeros_like(spacing, dtype=torch.bool)
        others = torch.maximum(spacing.roll(1, 1), spacing.roll(2, 1))
        return spacing > geometry.THICK * others

    def _compose(
        self, spacing: Tensor, extents: Tensor, grid: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        turns = upload([geometry.turn(one, None) for one in self._movements], self._device)
        for axis in range(3) if self._steps.keep_thick_slices and self._rank == 3 else ():
            in_plane = upload([geometry.turn(one, axis) for one in self._movements], self._device)
            turns = torch.where(self._thick[:, axis, None, None], in_plane, turns)
        framings = [geometry.framing(one, grid, self.size) for one in self._movements]
        centre, pivot, steps = upload(framings, self._device).unbind(1)
        if not self._steps.has("resized_crop"):
            centre = pivot = (extents - 1) / 2
        elif self._is_padded:  # The crop was drawn on the padded grid, so it shrinks to fit.
            shares = extents / upload(grid, self._device)
            centre, steps = (centre + 0.5) * shares - 0.5, steps * shares
        matrices = turns * (spacing[:, None] / spacing[:, :, None]) * steps[:, None]
        return matrices, centre - (matrices * pivot[:, None]).sum(2)

    def _knots(self, spacing: Tensor) -> Tensor | None:
        drawn = [one.knots for one in self._movements]
        some = next((knots for knots in drawn if knots is not None), None)
        if some is None:
            return None
        all_knots = [geometry.knots_in_3d(0 * some if one is None else one) for one in drawn]
        voxels_per_millimetre = self._in_3d(~self._thick / spacing, 0)
        return upload(all_knots, self._device) * voxels_per_millimetre[:, :, None, None, None]

    def _move(self, volumes: Tensor, fill: float, is_picture: bool) -> Tensor:
        """In float32. Samples that are only mirrored keep their exact values."""
        moved = volumes.new_empty((*volumes.shape[:2], *self._at.shape[2:]), dtype=torch.float32)
        rows_by_nearness: dict[bool, list[int]] = {}
        for row, one in enumerate(self._movements):
            if is_picture and one.crop and not one.warps and not self._is_padded:
                crop = volumes[row, :, 0, one.crop[0], one.crop[1]]
                resized = torch_ops.resize_picture(crop, self.size)
                moved[row, :, 0] = resized.flip((1 + np.flatnonzero(one.flips)).tolist())
            else:
                rows_by_nearness.setdefault(not (one.warps or one.crop), []).append(row)
        for nearest, chosen in rows_by_nearness.items():
            rows = upload(chosen, self._device, torch.int64)
            source, extents = volumes[rows].float(), self._extents[rows]
            moved[rows] = torch_ops.sample(source, self._at[rows], extents, fill, nearest)
        return moved

    def _adjust(self, name: str, volumes: Tensor, is_picture: bool) -> None:
        groups = 1 if is_picture else volumes.shape[1]
        adjustments = [
            steps
            for draw in self._draws
            for steps in draw_adjustments(self._steps, draw, name, groups, self._rank, is_picture)
        ]
        thick = self._thick[:, None].expand(-1, groups, -1).flatten(0, 1)
        grouped = volumes.view(len(adjustments), -1, *volumes.shape[-2:])
        torch_ops.adjust(grouped, adjustments, thick if self._rank == 3 else None)
