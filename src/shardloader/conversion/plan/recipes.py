"""How to make one sample from its files: worked out from headers, carried out in a worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardloader.conversion.c_order import copy_into
from shardloader.conversion.plan.grids import Regrid, Turn, on_one_grid
from shardloader.conversion.plan.parts import (
    Part,
    Target,
    about_layers,
    field_name,
    mask_part,
    read_part,
)
from shardloader.conversion.plan.structure_masks import StructureMask
from shardloader.conversion.preprocess.resample import interpolated_dtype
from shardloader.errors import SourceError
from shardloader.roles import names
from shardloader.roles.guess import lead_field
from shardloader.roles.names import IMAGE, MASK
from shardloader.schema import (
    INTERNAL_PREFIX,
    MODALITY_PRESENT,
    VOXEL_ROLES,
    Array,
    Role,
    common_dtype,
    dtype_holding,
    exact_cast,
)
from shardloader.sources.formats import ArrayInfo, Header, Item
from shardloader.sources.formats.item import Kind
from shardloader.sources.layouts.cases import Case
from shardloader.sources.structures.names import Segments

# Between loading and finishing, a sample carries here the warnings of what its masks have lost.
LOSSES = INTERNAL_PREFIX + "losses"
_FIRST_FIELDS = ("key", "image", "affine", "mask", "label")


@dataclass(frozen=True)
class ReadingRules:
    """--role, --segments and --resample-to. `channels` are the names of the files of `image`."""

    roles: Mapping[str, Role]
    segments: Segments = field(default_factory=dict)
    resample_to: str | None = None
    channels: Sequence[str] = ()


@dataclass
class Recipe:
    """`constants` are the fields known without decoding; `arrays` describes the others."""

    key: str
    kind: Kind
    parts: dict[str, list[Part]] = field(default_factory=dict)
    arrays: dict[str, ArrayInfo] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    structures: StructureMask | None = None  # Then it makes `mask`, from the files of its parts.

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
        own = ["key", *self.arrays, *self.constants]
        first = [name for name in _FIRST_FIELDS if name in own]
        return first + [name for name in own if name not in _FIRST_FIELDS]

    def load(self) -> dict[str, Any]:
        """Decode the sample. The SourceError for a bad one names every bad file in it."""
        sample = {"key": self.key, **self.constants}
        failures, losses = [], list[str]()
        for name, parts in self.parts.items():
            if name == MASK and self.structures:
                continue
            pieces = []
            for part in parts:
                try:
                    pieces.append(read_part(name, part, losses))
                except SourceError as error:
                    failures.append(error)
            if not failures:
                whole = len(parts) == 1 and self._filled_channels(name) is None
                sample |= pieces[0] if whole else {name: self._stack(name, pieces)}
        if failures:
            raise SourceError(" ".join(map(str, failures))) from failures[0]
        if self.structures:
            sample[MASK] = self.structures.draw(losses)
        for name, info in self.arrays.items():
            if name not in sample or sample[name].shape != info.shape:
                raise SourceError(
                    f"{self.title} gave a {name!r} unlike the {info.shape} that its header "
                    "promised. If it changed meanwhile, run the same command again."
                )
        return {name: sample[name] for name in self.names} | ({LOSSES: losses} if losses else {})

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


def write_recipe(
    case: Case,
    headers: Mapping[Item, Header],
    to_rgb: set[tuple[str, int]],
    rules: ReadingRules,
    warnings: list[str],
) -> Recipe:
    """Raises SourceError if the case's files do not fit together."""
    roles = rules.roles
    lead = lead_field(case.items, roles) or next((n for n in case.items if n != MASK), None)
    main = Target(lead or MASK, case.items[lead][0] if lead else case.first, headers)
    if rules.resample_to:
        chosen = _file_named(rules.resample_to, case, rules.channels)
        main = Target(rules.resample_to, chosen, headers, resamples=True)
    recipe = Recipe(case.key, main.header.kind)
    if main.header.affine is not None:
        recipe.constants["affine"] = main.header.affine
    for name, items in case.items.items():
        # A mask that is merely guessed by its name may hold probabilities, and is stored as it is.
        # A palette's colours, though, are never what is meant.
        has_palette = len(items) == 1 and headers[items[0]].picture_mode == "palette"
        is_named_mask = name != lead and names.is_mask(name)
        is_mask = roles.get(name, MASK if has_palette and is_named_mask else name) == MASK
        several = [item for item in items if len(headers[item].arrays) > 1]
        if several and (case.is_stack(name) or is_mask):
            raise SourceError(
                f"{several[0].path} holds several arrays, so it cannot be a mask or a channel. "
                "Pass --layout files to make a field of each."
            )
        if several:
            parts = [Part(items[0])]
            arrays = {field_name(name, k): v for k, v in headers[items[0]].arrays.items()}
        elif name == MASK and case.structures:
            recipe.structures = StructureMask.planned(case, main, rules.segments)
            parts = [file.part for file in recipe.structures.files]
            arrays = {name: ArrayInfo(recipe.structures.shape, np.dtype(np.uint8))}
        elif is_mask:
            parts, info = _masks(name, items, main, may_have_channels=name in roles)
            arrays = {name: info}
            if items[0].format == "jpeg":
                warnings.append(
                    f"{items[0].path} is a JPEG mask, so its compression noise becomes classes. "
                    "Threshold it in a transform, or save it as PNG."
                )
        else:
            has_voxels = roles.get(name, "image") in VOXEL_ROLES
            is_moved = main.resamples and has_voxels and headers[items[0]].kind != "array"
            is_on_grid = is_moved or on_one_grid([main.header, headers[items[0]]])
            target = main if is_on_grid else Target(name, items[0], headers)
            nearest = is_named_mask and name not in roles
            parts, info = _channels(case, name, target, to_rgb, nearest=nearest)
            arrays = {name: info}
            if has_voxels and not is_on_grid:
                warning = f"{items[0].path} lies on another grid than `affine` describes."
                if recipe.kind == "volume":
                    warning += f" To put it there, pass --resample-to {lead}."
                warnings.append(warning)
        if taken := arrays.keys() & {"key", *recipe.arrays, *recipe.constants}:
            raise SourceError(f"{items[0].path} holds an array {min(taken)!r}. Rename that array.")
        recipe.parts[name] = parts
        recipe.arrays |= arrays
        warnings += [
            f"{part.item.path} has its axes in another order than its case, and was turned to fit."
            for part in parts
            if isinstance(part.move, Turn)
        ]
    return recipe


def _file_named(name: str, case: Case, channels: Sequence[str]) -> Item:
    """The first of a field, or that of one of the image's channels."""
    if name in case.items and not (name == MASK and case.structures):
        return case.items[name][0]
    places = {channel.casefold(): place for place, channel in enumerate(channels)}
    images = case.by_place(IMAGE) if IMAGE in case.items else {}
    if item := images.get(places.get(name.casefold(), -1)):
        return item
    raise SourceError(
        f"Case {case.key} has no file of {name!r}, whose grid --resample-to asks for."
    )


def _channels(
    case: Case, name: str, target: Target, to_rgb: set[tuple[str, int]], *, nearest: bool
) -> tuple[list[Part], ArrayInfo]:
    parts, infos = [], []
    for place, item in case.by_place(name).items():
        header = target.headers[item]
        (info,) = header.arrays.values()
        rgb = header.picture_mode is not None and (name, place) in to_rgb
        add_axis = header.kind == "array" and case.is_stack(name)
        shape, dtype = info.shape, info.dtype
        if add_axis:
            shape = (1, *shape)
        elif rgb:
            shape = (3, *shape[1:])
        move = None if item is target.item else target.move_for(item, nearest=nearest)
        if move:
            shape = (shape[0], *target.grid.shape)
        if isinstance(move, Regrid) and not nearest:
            dtype = interpolated_dtype(dtype)
        parts.append(Part(item, rgb, move, add_axis))
        infos.append(ArrayInfo(shape, dtype))
    if len(infos) == 1:
        return parts, infos[0]
    stacked = (sum(info.shape[0] for info in infos), *infos[0].shape[1:])
    return parts, ArrayInfo(stacked, common_dtype(*(info.dtype for info in infos)))


def _masks(
    name: str, items: Sequence[Item], target: Target, *, may_have_channels: bool
) -> tuple[list[Part], ArrayInfo]:
    planned = [mask_part(item, target, is_stacked=len(items) > 1) for item in items]
    parts, shapes = zip(*planned, strict=True)
    shape = shapes[0] if len(parts) == 1 else (sum(one[0] for one in shapes), *shapes[0][1:])
    header = target.headers[items[0]]
    if (len(parts) > 1 or (header.kind != "array" and shape[0] > 1)) and not may_have_channels:
        raise SourceError(about_layers(name, items[0], header))
    return list(parts), ArrayInfo(shape, np.dtype(np.uint8))
