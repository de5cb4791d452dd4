"""Augment a batch where it lies, as a `device_transform`.

The host draws all that does not depend on the batch's values. The affines and the true shapes of
padded samples lie on the device, and reading them would make the host wait. So the maps are
composed there.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardloader.augmentation import tensors
from shardloader.augmentation.batch_fields import Fitted, Known, fitted
from shardloader.augmentation.draws import fresh_draws
from shardloader.augmentation.geometry import Frames, VoxelMaps, beside, in_3d
from shardloader.augmentation.layout import Layout, Voxels
from shardloader.augmentation.plan import AugmentPlan, change_in_torch
from shardloader.augmentation.recipe import Recipe
from shardloader.augmentation.tensors import upload
from shardloader.roles.coordinates import lattice
from shardloader.roles.guess import checked_roles
from shardloader.schema import Array, Role, shape_key

Pad = float | Mapping[str, float]


def augment_batch(
    recipe: Recipe,
    batch: Any,
    pad: Pad = 0,
    roles: Mapping[Any, Role] | None = None,
    known: Known | None = None,
    review: Callable[[Layout], None] | None = None,
) -> Any:
    """`review` is shown the layout of a batch whose fields are `known`, to warn about it."""
    if isinstance(batch, Tensor):
        return augment_batch(recipe, (batch,), pad, roles)[0]
    if isinstance(batch, tuple | list):
        roles = checked_roles(roles)
        if known and len(batch) == len(known.tuple_names):
            names: Sequence[str] = known.tuple_names
        else:
            names, known = _names(batch, roles), None
        by_place: dict[Any, str] = dict(enumerate(names))
        roles = {by_place.get(key, key): role for key, role in roles.items()}
        named = dict(zip(names, batch, strict=True))
        values = augment_batch(recipe, named, pad, roles, known, review).values()
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    if not isinstance(batch, Mapping):
        raise TypeError(f"Augment takes a dict, tuple or tensor, not a {type(batch).__name__}.")
    fit = fitted(recipe, batch, checked_roles(roles), known)
    if known and review:
        review(fit.layout)
    return augment_fields(fit, batch, fresh_draws(len(batch[fit.layout.grid.main])), pad)


def augment_fields(fit: Fitted, batch: Mapping[str, Any], draws: Array, pad: Pad) -> dict[str, Any]:
    """With the same draws, this gives what `reading` gives for the whole samples."""
    layout = fit.layout
    grid, images, result = layout.grid, batch[layout.grid.main], dict(batch)
    with torch.no_grad(), torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
        changer = _BatchChanger(fit, batch, draws)
        for name, voxels in layout.voxels.items():
            fill = pad.get(name, 0) if isinstance(pad, Mapping) else pad
            # MONAI's MetaTensor would keep a wrong affine, and setting one makes the host wait.
            result[name] = changer.voxels(voxels, batch[name].as_subclass(Tensor), fill)
            if layout.size and shape_key(name) in batch:
                shapes = result[shape_key(name)] = batch[shape_key(name)].clone()
                shapes[:, -grid.rank :] = upload(layout.size, shapes.device, shapes.dtype)
        if layout.recipe.spatial:
            for name, role in grid.coordinates.items():
                result[name] = changer.coordinates(batch[name], role, batch.get(shape_key(name)))
        if grid.has_affine:
            result["affine"] = changer.affines(batch["affine"])
    return result


def _names(batch: Sequence[Any], roles: Mapping[Any, Role]) -> list[str]:
    """A tuple starts with the images. After them, floats are images too, and integers masks."""
    names = ["image"]
    for place, value in enumerate(batch[1:], 1):
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if is_float and value.shape[1:] == (4, 4) and place not in roles:
            names.append("affine" if "affine" not in names else f"affine {place}")
        else:
            names.append(f"{'image' if is_float else 'mask'} {place}")
    return names


def _check_pad(name: str, fill: float, dtype: torch.dtype) -> None:
    """torch would wrap -1 around to class 255."""
    if not dtype.is_floating_point and torch.tensor(fill, device="cpu").to(dtype).item() != fill:
        raise ValueError(
            f"pad is {fill} for {name!r}, which {dtype} cannot hold. Give pad by field, as in "
            f"{{'image': {fill}}}, or cast the mask to a wider type."
        )


class _BatchChanger:
    """Carries out one batch's plan."""

    def __init__(self, fit: Fitted, batch: Mapping[str, Any], draws: Array) -> None:
        layout, stored_size = fit
        main, rank = layout.grid.main, layout.space.rank
        images, shapes = batch[main], batch.get(shape_key(main))
        self._rank, self._device, self._is_padded = rank, images.device, shapes is not None
        self._layout = layout
        self._size = layout.size or tuple(images.shape[-rank:])

        def for_each(size: Sequence[int]) -> Array:
            return np.array([(1, *size)[-3:]] * len(images)).reshape(-1, 3)

        lengths = for_each(images.shape[-rank:])
        self._extents = upload(lengths, self._device)
        if shapes is not None:  # They may date from before the batch was cropped.
            true_shapes = in_3d(shapes[:, -rank:].to(self._extents), 1)
            self._extents = torch.minimum(true_shapes, self._extents)
        affines = batch["affine"].to(self._extents) if layout.grid.has_affine else None
        # What the host knows stays there, since NumPy composes small maps faster.
        extents = self._extents if self._is_padded or affines is not None else lengths
        stored = self._extents if self._is_padded else lengths
        if stored_size is not None:
            stored = for_each(stored_size)
        frames = Frames(layout.space, lengths, for_each(self._size), 0, extents, stored, affines)
        self._plan = AugmentPlan(layout, draws, frames)
        self._params = self._plan.spatial

    @cached_property
    def _maps(self) -> VoxelMaps:
        return self._params.composed().beside(self._extents)

    @cached_property
    def _at(self) -> Tensor:
        return self._maps.all_positions()

    def voxels(self, voxels: Voxels, values: Tensor, fill: float) -> Tensor:
        volumes = values.reshape(len(values), -1, *(1, *values.shape[-self._rank :])[-3:])
        if voxels.kind == "mask":
            _check_pad(voxels.name, fill, values.dtype)
            at, nudges = self._at, self._params.nudges
            at = at if nudges is None else at + beside(at, nudges)[:, :, None, None, None]
            moved = tensors.sample(volumes, at, self._extents, fill, nearest=True)
        elif voxels.kind == "complex":
            parts = (volumes.real, fill.real), (volumes.imag, fill.imag)
            moved = torch.complex(*(self._move(part, value, False) for part, value in parts))
        else:
            moved = self._move(volumes, fill, voxels.kind == "picture")
            groups = voxels.groups(moved.shape[1])
            changes = self._plan.changes(voxels, groups, slice(0, len(moved)))
            change_in_torch(moved.view(len(moved) * groups, -1, *moved.shape[-2:]), changes)
        if normalize := voxels.normalize:
            moved = moved.round_().clamp_(0, 255) if voxels.kind == "picture" else moved
            normalize.in_torch(moved.flatten(2), voxels.full_scale)
        if self._is_padded and self._layout.size is None:
            tensors.fill_beyond(moved, self._extents, fill)
        if voxels.kind == "picture" and not normalize:
            moved = tensors.as_picture(moved)
        return moved.reshape(*values.shape[: -self._rank], *self._size)

    def affines(self, affines: Tensor) -> Tensor:
        maps, device = self._maps, affines.device  # Which may be another than the images'.
        maps = replace(maps, matrices=maps.matrices.to(device), offsets=maps.offsets.to(device))
        moved: Tensor = maps.moved(affines, self._rank)
        return moved

    def coordinates(self, values: Tensor, role: Role, shapes: Tensor | None) -> Tensor:
        """What `roles.coordinates.moved` gives, for a batch of rows."""
        rows = values.to(self._extents)
        if role == "points":
            moved: Tensor = self._maps.found(rows)
        elif role == "boxes":
            moved = self._boxes(rows.unflatten(2, (2, -1))).flatten(2)
        else:
            moved = self._boxes(rows.unflatten(2, (2, 2)).flip(3)).flip(3).flatten(2)
        if shapes is not None:  # The padding may be another value than NaN, and has to stay so.
            is_padding = torch.arange(rows.shape[1], device=rows.device) >= shapes[:, :1].to(rows)
            moved = torch.where(is_padding[..., None], rows, moved)
        return moved.to(values.device, values.dtype if values.is_floating_point() else None)

    def _boxes(self, corners: Tensor) -> Tensor:
        """From and to (N, boxes, 2, rank)."""
        low, high = corners.split(1, 2)
        shares = lattice(self._rank, self._maps.probes)
        places = low + upload(shares, self._device) * (high - low)
        landed = self._maps.found(places.flatten(1, 2) - 0.5).reshape(places.shape) + 0.5
        is_resized = self._layout.size is not None
        ends = upload(self._maps.sizes, self._device) if is_resized else self._extents
        landed = torch.minimum(landed.clamp(min=0), ends[:, None, None, -self._rank :])
        new_low, new_high = landed.amin(2), landed.amax(2)
        was_empty = (high <= low).any(3)  # Turned, it would gain an area.
        return torch.stack([new_low, torch.where(was_empty, new_low, new_high)], 2)

    def _move(self, volumes: Tensor, fill: float, is_picture: bool) -> Tensor:
        """In float32. Samples that are only mirrored keep their exact values."""
        shape = (*volumes.shape[:2], *(1, *self._size)[-3:])
        moved = volumes.new_empty(shape, dtype=torch.float32)
        warps, rescales = self._params.warps, self._params.rescales
        has_unknown_crops = self._is_padded and self._params.crops is not None
        averages = rescales and is_picture and not has_unknown_crops
        blends = warps if averages or not rescales else np.ones_like(warps)
        for blend, chosen in (True, blends.nonzero()[0]), (False, (~blends).nonzero()[0]):
            if not len(chosen):
                continue
            rows = upload(chosen, self._device, torch.int64)
            if averages and not blend:
                moved[rows, :, 0] = self._resized(volumes[:, :, 0], chosen, rows, fill)
            else:
                source, extents = volumes[rows].float(), self._extents[rows]
                moved[rows] = tensors.sample(source, self._at[rows], extents, fill, not blend)
        return moved

    def _resized(self, pictures: Tensor, chosen: Array, rows: Tensor, fill: float) -> Tensor:
        """The chosen pictures, averaged as they shrink. `rows` is `chosen` on the device."""
        if self._params.crops is None:
            windows = beside(self._extents, self._params.windows())[rows, :, 1:]
            extents = self._extents[rows, 1:]
            resized = tensors.resize_windows(pictures[rows], windows, extents, self._size, fill)
        else:
            crops = []
            for row in chosen.tolist():
                (_, top, left), (_, bottom, right) = self._params.crops[row].tolist()
                crop = pictures[row, :, top:bottom, left:right]
                crops.append(tensors.resize_picture(crop, self._size))
            resized = torch.stack(crops)
        is_mirrored = beside(rows, self._params.strides)[rows] < 0
        for axis in (-2, -1):
            flips = is_mirrored[:, axis, None, None, None]
            resized = torch.where(flips, resized.flip(axis), resized)
        return resized.float()
