"""One file's share of a field: how it is read, and how it gets onto its case's grid."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from shardloader.conversion.plan.grids import Regrid, Turn, VoxelGrid, regrid_onto, turn_onto
from shardloader.conversion.preprocess.masks import as_grey, as_mask
from shardloader.conversion.preprocess.side_effects import about_erased, values_in
from shardloader.errors import SourceError
from shardloader.roles.guess import how_to_state
from shardloader.schema import Array
from shardloader.sources.formats import Header, Item, read
from shardloader.sources.structures.names import flag_for


@dataclass(frozen=True)
class Part:
    item: Item
    rgb: bool = False  # An image is made RGB; a mask has colour channels to lose.
    move: Turn | Regrid | None = None
    add_axis: bool = False
    is_mask: bool = False  # It is read as class numbers, and checked.


@dataclass(frozen=True)
class Target:
    """The file whose grid the others have to fit. If it `resamples`, they are made to."""

    field: str
    item: Item
    headers: Mapping[Item, Header]
    resamples: bool = False

    @property
    def header(self) -> Header:
        return self.headers[self.item]

    @property
    def grid(self) -> VoxelGrid:
        return VoxelGrid.of(self.header)

    def move_for(self, item: Item, *, nearest: bool) -> Turn | Regrid | None:
        """None if it lies there already. Raises SourceError if it cannot get there."""
        header = self.headers[item]
        grid = VoxelGrid.of(header)
        try:
            return turn_onto(grid, self.grid)
        except ValueError as error:
            how = str(error)
        if grid.affine is None or self.grid.affine is None:
            raise self.misfit(item, how)
        try:
            regrid = regrid_onto(grid, self.grid, nearest=nearest)
        except ValueError as error:
            raise self.misfit(item, str(error) if self.resamples else how) from None
        # Slicer saves no more than the box around its segments.
        if self.resamples or (header.structures and regrid.keeps_voxels):
            return regrid
        raise self.misfit(item, how, f"If both headers are right, pass --resample-to {self.field}.")

    def misfit(self, item: Item, how: str, way_out: str = "") -> SourceError:
        return SourceError(
            f"{item.path} does not lie on the grid of {self.item.path}: {how}. "
            + (way_out or "Register it to that grid, or correct its header.")
        )


def mask_part(item: Item, target: Target, *, is_stacked: bool) -> tuple[Part, tuple[int, ...]]:
    """With the shape that it will have."""
    header, extent = target.headers[item], target.grid.shape
    shape = next(iter(header.arrays.values())).shape
    in_colour = header.picture_mode is not None and shape[0] > 1
    channels = 1 if in_colour else shape[0]
    if header.kind != "array" and target.header.kind != "array":
        move = target.move_for(item, nearest=True)
        return Part(item, in_colour, move, is_mask=True), (channels, *extent)
    # A bare array's axes have no meaning, so the image's channels may be at either end.
    mine = [size for size in VoxelGrid.of(header).shape if size > 1]
    theirs = [size for size in extent if size > 1]
    if mine not in (theirs, theirs[1:], theirs[:-1]):
        raise target.misfit(item, f"shape {shape} against {extent}")
    if header.kind != "array":
        return Part(item, in_colour, is_mask=True), (channels, *shape[1:])
    add_axis = is_stacked or (target.header.kind != "array" and shape == extent)
    return Part(item, add_axis=add_axis, is_mask=True), (1, *shape) if add_axis else shape


def about_layers(name: str, item: Item, header: Header) -> str:
    """For a mask that turns out to have several channels."""
    if header.structures:
        return (
            f"{item.path} has segments that overlap. To merge them by name, pass a flag such as "
            f"{flag_for(header.structures)}."
        )
    return (
        f"{item.path} gives a mask with several channels. Merge them into class numbers. Or, if "
        f"each channel is a class, say {how_to_state(name, 'mask')}."
    )


def read_part(name: str, part: Part, losses: list[str]) -> dict[str, Array]:
    """`losses` gets a warning if resampling erases a class, or cuts into one."""
    arrays = read(part.item, rgb=part.rgb and not part.is_mask, raw_palette=part.is_mask)
    if len(arrays) > 1:
        return {field_name(name, inner): array for inner, array in arrays.items()}
    (array,) = arrays.values()
    array = array[None] if part.add_axis else array
    if part.is_mask:
        try:
            array = as_mask(as_grey(array) if part.rgb else array)
        except ValueError as error:
            raise SourceError(
                f"{part.item.path} cannot be a mask: {error}. Save it as whole class numbers, or "
                f"say {how_to_state(name, 'target')}."
            ) from None
    moved = part.move.apply(array) if part.move else array
    if isinstance(part.move, Regrid) and part.move.nearest and np.isrealobj(array):
        is_classes = part.is_mask or array.dtype.kind != "f"
        if is_classes and (lost := values_in(array) - values_in(moved)):
            losses.append(about_erased(name, lost, {}, "its image"))
        elif part.is_mask and part.move.cuts(array):
            losses.append(f"part of {part.item.path.name} lies outside the image, and is cut off.")
    return {name: moved}


def field_name(name: str, inner: str) -> str:
    """For an array of a file that holds several."""
    return inner if name == "image" else f"{name}_{inner}"
