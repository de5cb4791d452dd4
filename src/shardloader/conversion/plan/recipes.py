"""How to make one sample from its files: worked out from headers, carried out in a worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardloader.conversion.c_order import copy_into
from shardloader.conversion.plan.grids import Turn, VoxelGrid, turn_onto
from shardloader.conversion.preprocess.masks import as_grey, as_mask
from shardloader.errors import SourceError
from shardloader.roles import names
from shardloader.roles.guess import how_to_state, lead_field
from shardloader.roles.names import IMAGE, MASK
from shardloader.schema import (
    MODALITY_PRESENT,
    VOXEL_ROLES,
    Array,
    Role,
    common_dtype,
    dtype_holding,
    exact_cast,
)
from shardloader.sources.formats import ArrayInfo, Header, Item, read
from shardloader.sources.formats.item import Kind
from shardloader.sources.layouts.cases import Case

_FIRST_FIELDS = ("key", "image", "affine", "mask", "label")


@dataclass(frozen=True)
class Part:
    """One item's share of a field."""

    item: Item
    rgb: bool = False  # An image is made RGB; a mask has colour channels to lose.
    turn: Turn | None = None
    add_axis: bool = False
    is_mask: bool = False  # It is read as class numbers, and checked.


@dataclass
class Recipe:
    """`constants` are the fields known without decoding; `arrays` describes the others."""

    key: str
    kind: Kind
    parts: dict[str, list[Part]] = field(default_factory=dict)
    arrays: dict[str, ArrayInfo] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return str(self.items[0].path)

    @property
    def items(self) -> list[Item]:
        return [part.item for parts in self.parts.values() for part in parts]

    @property
    def nbytes(self) -> int:
        return sum(info.nbytes for info in self.arrays.values())

    @property
    def names(self) -> list[str]:
        names = ["key", *self.arrays, *self.constants]
        first = [name for name in _FIRST_FIELDS if name in names]
        return first + [name for name in names if name not in _FIRST_FIELDS]

    def load(self) -> dict[str, Any]:
        """Decode the sample. The SourceError for a bad one names every bad file in it."""
        sample = {"key": self.key, **self.constants}
        failures = []
        for name, parts in self.parts.items():
            pieces = []
            for part in parts:
                try:
                    pieces.append(read_part(name, part))
                except SourceError as error:
                    failures.append(error)
            if not failures:
                whole = len(parts) == 1 and self._filled_channels(name) is None
                sample |= pieces[0] if whole else {name: self._stack(name, pieces)}
        if failures:
            raise SourceError(" ".join(map(str, failures))) from failures[0]
        for name, info in self.arrays.items():
            if name not in sample or sample[name].shape != info.shape:
                raise SourceError(
                    f"{self.title} gave a {name!r} unlike the {info.shape} that its header "
                    "promised. If it changed meanwhile, run the same command again."
                )
        return {name: sample[name] for name in self.names}

    def _stack(self, name: str, pieces: Sequence[Mapping[str, Array]]) -> Array:
        arrays = [piece[name] for piece in pieces]
        dtype = dtype_holding(self.arrays[name].dtype, arrays)
        stack, start = np.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), dtype), 0
        try:
            for array in arrays:
                copy_into(stack[start : start + len(array)], exact_cast(array, dtype))
                start += len(array)
        except ValueError as error:
            raise SourceError(f"{self.title} cannot be stacked with the others: {error}.") from None
        if (filled := self._filled_channels(name)) is None:
            return stack
        with_gaps = np.zeros((len(filled), *stack.shape[1:]), dtype)
        with_gaps[filled] = stack
        return with_gaps

    def _filled_channels(self, name: str) -> Array | None:
        """Which of a field's channels its files give. None if they give all."""
        present = self.constants.get(MODALITY_PRESENT) if name == IMAGE else None
        return present if isinstance(present, np.ndarray) and not present.all() else None


def read_part(name: str, part: Part) -> dict[str, Array]:
    arrays = read(part.item, rgb=part.rgb and not part.is_mask, raw_palette=part.is_mask)
    if len(arrays) > 1:
        return {_field_name(name, inner): array for inner, array in arrays.items()}
    (array,) = arrays.values()
    array = array[None] if part.add_axis else array
    array = part.turn.apply(array) if part.turn else array
    if not part.is_mask:
        return {name: array}
    try:
        return {name: as_mask(as_grey(array) if part.rgb else array)}
    except ValueError as error:
        raise SourceError(
            f"{part.item.path} cannot be a mask: {error}. Save it as whole class numbers, or "
            f"say {how_to_state(name, 'target')}."
        ) from None


def _field_name(name: str, inner: str) -> str:
    return inner if name == "image" else f"{name}_{inner}"


def grid_of(header: Header) -> VoxelGrid:
    shape = next(iter(header.arrays.values())).shape
    return VoxelGrid(shape if header.kind == "array" else shape[1:], header.affine)


def write_recipe(
    case: Case,
    headers: Mapping[Item, Header],
    to_rgb: set[tuple[str, int]],
    roles: Mapping[str, Role],
    warnings: list[str],
) -> Recipe:
    """Raises SourceError if the case's files do not fit together."""
    lead = lead_field(case.items, roles) or next((n for n in case.items if n != MASK), None)
    main = case.items[lead][0] if lead else case.first
    recipe = Recipe(case.key, headers[main].kind)
    if headers[main].affine is not None:
        recipe.constants["affine"] = headers[main].affine
    for name, items in case.items.items():
        # A mask that is merely guessed by its name may hold probabilities, and is stored as it is.
        # A palette's colours, though, are never what is meant.
        has_palette = len(items) == 1 and headers[items[0]].picture_mode == "palette"
        likely = MASK if has_palette and name != lead and names.is_mask(name) else name
        is_mask = roles.get(name, likely) == MASK
        several = [item for item in items if len(headers[item].arrays) > 1]
        if several and (case.is_stack(name) or is_mask):
            raise SourceError(
                f"{several[0].path} holds several arrays, so it cannot be a mask or a channel. "
                "Pass --layout files to make a field of each."
            )
        if several:
            parts = [Part(items[0])]
            arrays = {_field_name(name, k): v for k, v in headers[items[0]].arrays.items()}
        elif is_mask:
            parts, info = _masks(name, items, main, headers, may_have_channels=name in roles)
            arrays = {name: info}
            if items[0].format == "jpeg":
                warnings.append(
                    f"{items[0].path} is a JPEG mask, so its compression noise becomes classes. "
                    "Threshold it in a transform, or save it as PNG."
                )
        else:
            is_on_grid = on_one_grid([headers[main], headers[items[0]]])
            parts, info = _channels(case, name, main if is_on_grid else items[0], headers, to_rgb)
            arrays = {name: info}
            if not is_on_grid and roles.get(name, "image") in VOXEL_ROLES:
                warnings.append(f"{items[0].path} lies on another grid than `affine` describes.")
        if taken := arrays.keys() & {"key", *recipe.arrays, *recipe.constants}:
            raise SourceError(f"{items[0].path} holds an array {min(taken)!r}. Rename that array.")
        recipe.parts[name] = parts
        recipe.arrays |= arrays
        warnings += [
            f"{part.item.path} has its axes in another order than its case, and was turned to fit."
            for part in parts
            if part.turn
        ]
    return recipe


def on_one_grid(headers: Sequence[Header]) -> bool:
    try:
        for header in headers[1:]:
            turn_onto(grid_of(header), grid_of(headers[0]))
    except ValueError:
        return False
    return True


def _turn(item: Item, target: Item, headers: Mapping[Item, Header]) -> Turn | None:
    try:
        return turn_onto(grid_of(headers[item]), grid_of(headers[target]))
    except ValueError as error:
        raise _misfit(item, target, str(error)) from None


def _misfit(item: Item, target: Item, how: str) -> SourceError:
    return SourceError(
        f"{item.path} does not lie on the grid of {target.path}: {how}. Resample it to that "
        "grid, or correct its header."
    )


def _channels(
    case: Case,
    name: str,
    target: Item,
    headers: Mapping[Item, Header],
    to_rgb: set[tuple[str, int]],
) -> tuple[list[Part], ArrayInfo]:
    """Each file is turned onto the grid of `target`."""
    parts, infos = [], []
    for place, item in case.by_place(name).items():
        header = headers[item]
        (info,) = header.arrays.values()
        rgb = header.picture_mode is not None and (name, place) in to_rgb
        add_axis = header.kind == "array" and case.is_stack(name)
        shape = info.shape
        if add_axis:
            shape = (1, *shape)
        elif rgb:
            shape = (3, *shape[1:])
        if turn := None if item is target else _turn(item, target, headers):
            shape = (shape[0], *grid_of(headers[target]).shape)
        parts.append(Part(item, rgb, turn, add_axis))
        infos.append(ArrayInfo(shape, info.dtype))
    if len(infos) == 1:
        return parts, infos[0]
    stacked = (sum(info.shape[0] for info in infos), *infos[0].shape[1:])
    return parts, ArrayInfo(stacked, common_dtype(*(info.dtype for info in infos)))


def _masks(
    name: str,
    items: Sequence[Item],
    image: Item,
    headers: Mapping[Item, Header],
    *,
    may_have_channels: bool,
) -> tuple[list[Part], ArrayInfo]:
    parts, shapes = zip(
        *(_mask(item, image, headers, len(items) > 1) for item in items), strict=True
    )
    shape = shapes[0] if len(parts) == 1 else (sum(one[0] for one in shapes), *shapes[0][1:])
    has_channels = len(parts) > 1 or (headers[items[0]].kind != "array" and shape[0] > 1)
    if has_channels and not may_have_channels:
        raise SourceError(
            f"{items[0].path} gives a mask with several channels. Merge them into class numbers. "
            f"Or, if each channel is a class, say {how_to_state(name, 'mask')}."
        )
    return list(parts), ArrayInfo(shape, np.dtype(np.uint8))


def _mask(
    item: Item, image: Item, headers: Mapping[Item, Header], is_stacked: bool
) -> tuple[Part, tuple[int, ...]]:
    header = headers[item]
    shape, target = next(iter(header.arrays.values())).shape, grid_of(headers[image]).shape
    in_colour = header.picture_mode is not None and shape[0] > 1
    channels = 1 if in_colour else shape[0]
    if header.kind != "array" and headers[image].kind != "array":
        return Part(item, in_colour, _turn(item, image, headers), is_mask=True), (channels, *target)
    # A bare array's axes have no meaning, so the image's channels may be at either end.
    mine = [size for size in grid_of(header).shape if size > 1]
    theirs = [size for size in target if size > 1]
    if mine not in (theirs, theirs[1:], theirs[:-1]):
        raise _misfit(item, image, f"shape {shape} against {target}")
    if header.kind != "array":
        return Part(item, in_colour, is_mask=True), (channels, *shape[1:])
    add_axis = is_stacked or (headers[image].kind != "array" and shape == target)
    return Part(item, add_axis=add_axis, is_mask=True), (1, *shape) if add_axis else shape
