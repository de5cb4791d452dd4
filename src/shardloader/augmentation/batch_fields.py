"""What the tensors of a batch are: as a loader of shards knows them, as stated, or as guessed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from shardloader.augmentation.layout import Layout
from shardloader.augmentation.recipe import Recipe
from shardloader.roles.grid import Grid
from shardloader.roles.guess import Hints, regridded, require_fields, same_in_most, settled
from shardloader.schema import COORDINATE_ROLES, VOXEL_ROLES, Field, Role, shape_key

_Forms = tuple[tuple[str, str, tuple[int, ...]], ...]


@dataclass(frozen=True, eq=False)
class Known:
    """What a loader of shards knows. The user's code may have changed the batch since.

    Attributes:
        fields: What its dataset reads.
        stored: The fields that those are cut from.
        is_cut: Whether its samples are patches or slices.
        tuple_names: The fields in a tuple, if it makes tuples.
    """

    fields: Mapping[str, Field]
    stored: Mapping[str, Field]
    is_cut: bool
    tuple_names: tuple[str, ...]


class Fitted(NamedTuple):
    layout: Layout
    stored_size: tuple[int, ...] | None  # That of the volumes, if the samples are parts of them.


def fitted(
    recipe: Recipe, batch: Mapping[str, Any], roles: Mapping[str, Role], known: Known | None
) -> Fitted:
    """Raises ValueError unless the batch has images, and the recipe and roles suit it."""
    require_fields(roles, batch)
    shapes = {shape_key(name) for name in batch}
    tensors = {n: v for n, v in batch.items() if isinstance(v, Tensor) and n not in shapes}
    largest = max(tensors.values(), key=lambda value: (value.ndim, value.numel()), default=None)
    is_sample = isinstance(batch.get("key"), str) or getattr(batch.get("affine"), "ndim", 0) == 2
    if largest is not None and not is_sample:
        forms = tuple(
            (name, str(value.dtype).removeprefix("torch."), tuple(value.shape[1:]))
            for name, value in tensors.items()
            if value.shape[:1] == largest.shape[:1]
        )
        padded = frozenset(name for name in tensors if shape_key(name) in batch)
        if found := _fitted(recipe, forms, tuple(roles.items()), known, padded):
            return found
    found_shapes = {name: tuple(value.shape) for name, value in tensors.items()}
    raise ValueError(
        f"Augment was called on {'one sample, ' if is_sample else ''}{found_shapes}, but needs a "
        "batch with images of the shape (N, C, H, W) or (N, C, D, H, W). To change samples, pass "
        "it as augment= to ShardDataset, RandomPatches or Slices."
    )


@lru_cache(maxsize=32)
def _fitted(
    recipe: Recipe,
    forms: _Forms,
    roles: tuple[tuple[str, Role], ...],
    known: Known | None,
    padded: frozenset[str],
) -> Fitted | None:
    """From each tensor's name, type and shape for one sample. None if there is no image."""
    read = Grid.of(known.fields) if known else None
    told = dict(known.fields) if known else {}
    if read:  # Points and boxes of another grid must not join this one.
        told = {name: one for name, one in told.items() if name in read or not one.has_coordinates}
    fields = _told(forms, dict(roles), told)
    grid, stored_size = read, None
    if known and read and _is_as_read(fields.get(read.main), told[read.main], read):
        stored: Mapping[str, Field] = known.stored
        stored_size = stored[read.main].max_shape[-read.rank :] if known.is_cut else None
    else:
        stored = _guessed(fields, read)
        grid = Grid.of(stored)
    if grid is None:
        return None
    # These belong to the image even if their shape does not fit, which must not pass in silence.
    bound = (*grid.voxels, *(name for name, role in roles if role in VOXEL_ROLES))
    is_foreign = known and read and "affine" in known.stored and not read.has_affine
    grid = replace(grid, voxels=bound, has_affine=not is_foreign)
    shapes = {name: field.max_shape for name, field in fields.items()}
    fields = regridded(fields, grid, grid.rank, same_in_most([shapes]))
    grid = _fitting(Grid.of(fields) or grid, shapes, bool(recipe.spatial))
    return Fitted(Layout(recipe, fields, grid, stored, is_padded=grid.main in padded), stored_size)


def _told(forms: _Forms, roles: Mapping[str, Role], known: Mapping[str, Field]) -> dict[str, Field]:
    """With the meaning that the user or the loader gives them, if their axes have room for it."""
    fields = {name: Field(dtype, shape, shape) for name, dtype, shape in forms}
    for name, role in roles.items():
        if role != "other" and not (name in fields and fields[name].shape):
            raise ValueError(
                f"{name!r} has no array for each sample, so its role cannot be {role}. Stack it "
                "into one tensor, or leave it out of roles=."
            )
    for name, field in fields.items():
        if name in roles:
            fields[name] = replace(field, role=roles[name], is_stated=True)
        elif name in known and len(field.shape) >= min(known[name].rank, len(known[name].shape)):
            fields[name] = field.meaning_as(known[name])
    return fields


def _is_as_read(field: Field | None, read: Field, grid: Grid) -> bool:
    """Whether the main field's axes are sure to mean what the dataset says."""
    if field is None or not field.has_voxels or len(field.shape) != len(read.shape):
        return False
    may_have_channels = len(read.shape) == read.rank == 3
    if may_have_channels and not (grid.has_affine or grid.coordinates):
        return False
    fits = all(size in (None, found) for size, found in zip(read.shape, field.shape, strict=True))
    return fits and read.rank > 1 and read.channel_axis != "last"


def _guessed(fields: Mapping[str, Field], read: Grid | None) -> dict[str, Field]:
    """The fields that have the form of images, settled anew but for their roles."""
    images = {
        name: field
        for name, field in fields.items()
        if len(field.shape) in (3, 4) and field.role not in COORDINATE_ROLES
    }
    roles = {name: one.role for name, one in images.items() if one.is_stated or one.has_voxels}
    off_grid = (n for n, one in images.items() if read and one.grid is not None and n not in read)
    return settled(images, Hints(roles | dict.fromkeys(off_grid, "other")))


def _fitting(grid: Grid, shapes: Mapping[str, tuple[int, ...]], moves: bool) -> Grid:
    """Without the fields of another extent. If the grid moves, such a field is an error."""
    extent = shapes[grid.main][-grid.rank :]
    odd = [name for name in grid.voxels if shapes[name][-grid.rank :] != extent]
    if odd and moves:
        raise ValueError(
            f"{odd[0]!r} has the shape {shapes[odd[0]]} for each sample, so it cannot move with "
            f"{grid.main!r}, which has {shapes[grid.main]}. Resize it after Augment, or leave it "
            f'as it is with roles={{"{odd[0]}": "other"}}.'
        )
    return replace(grid, voxels=tuple(name for name in grid.voxels if name not in odd))
