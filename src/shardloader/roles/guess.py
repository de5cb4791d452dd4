"""Settle what each field is: from what the user has stated, and else from names and shapes."""

from __future__ import annotations

import difflib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias, TypeVar

from shardloader.roles import names
from shardloader.roles.coordinates import width_of
from shardloader.roles.grid import Grid
from shardloader.schema import (
    COORDINATE_ROLES,
    MAIN_GRID,
    MODALITY_PRESENT,
    ROLES,
    VOXEL_ROLES,
    ChannelAxis,
    Field,
    Role,
    foreground_key,
    is_internal,
)

# Whether two fields have the same last axes, so many of them, in most samples.
SameExtent: TypeAlias = Callable[[str, str, int], bool]
# Volumes and pictures from files have their channels first. Array files say nothing about their
# axes. Python's samples should have their channels first, but may not.
Origin: TypeAlias = Literal["files", "arrays", "python"]

_Names = TypeVar("_Names")

_MOST_COLOURS = 4
_MOST_LIKELY_CHANNELS = 16


@dataclass(frozen=True)
class Hints:
    """What is known besides the fields' names and shapes.

    `affine_of` is the field whose file gave `affine`. `ignore_label` is the user's, for all masks.
    """

    roles: Mapping[str, Role] = field(default_factory=dict)
    origin: Origin = "python"
    affine_of: str | None = None
    channels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    classes: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    ignores: Mapping[str, int] = field(default_factory=dict)
    ignore_label: int | None = None

    def filled_from(self, fields: Mapping[str, Field]) -> Hints:
        """With what these settled fields say, where this says nothing."""
        with_affine = (name for name, one in fields.items() if one.has_affine)
        return replace(
            self,
            roles={n: one.role for n, one in fields.items() if one.is_stated} | dict(self.roles),
            affine_of=self.affine_of or next(with_affine, None),
            channels={n: one.channels for n, one in fields.items()} | _given(self.channels),
            classes={n: one.classes for n, one in fields.items()} | _given(self.classes),
            ignores={n: f.ignore for n, f in fields.items() if f.ignore} | dict(self.ignores),
        )


def _given(names: Mapping[str, _Names]) -> dict[str, _Names]:
    return {name: own for name, own in names.items() if own}


def checked_roles(roles: object) -> dict[str, Role]:
    """The argument `roles`. Raises TypeError or ValueError."""
    if roles is not None and not isinstance(roles, Mapping):
        raise TypeError(f'roles is {roles!r}. Give it by field, as in {{"gtv": "mask"}}.')
    for name, role in (roles or {}).items():
        if role not in ROLES:
            close = difflib.get_close_matches(str(role).lower(), ROLES, 1)
            guess = f" Did you mean {close[0]}?" if close else ""
            raise ValueError(
                f"The role of {name!r} is {role!r}, which is unknown.{guess} Choose from "
                f"{', '.join(ROLES)}."
            )
    return dict(roles or {})


def require_fields(roles: Collection[str], fields: Collection[str]) -> None:
    """Raises ValueError if a role is stated for a field that does not exist."""
    known = [name for name in fields if not is_internal(name)]
    for name in roles:
        if name not in known:
            raise ValueError(
                f"A role is given for {name!r}, but there is no such field. Name one of "
                f"{', '.join(known)} in --role or roles=."
            )


def settled(
    fields: Mapping[str, Field], hints: Hints, same_extent: SameExtent | None = None
) -> dict[str, Field]:
    """The fields with their roles, grids and axes. Raises ValueError if a stated role cannot be.

    Without `same_extent`, they are those of a single sample.
    """
    same_extent = same_extent or same_in_most([{n: f.max_shape for n, f in fields.items()}])
    result = {name: one.unsettled for name, one in fields.items()}
    main = _main_field(fields, hints.roles, same_extent)
    others = [name for name in fields if name != main and _is_array(name, fields[name])]
    for name in [main, *others] if main else []:
        likely = _role_by_name(name) if name == main else _likely_role(name, fields[name])
        role = hints.roles.get(name, likely)
        if role in VOXEL_ROLES:
            result[name] = _placed(name, role, result, hints, same_extent)
    if main and _has_affine(fields):
        owner = result.get(hints.affine_of or main, result[main])
        for name, one in result.items():
            result[name] = replace(one, has_affine=one.has_voxels and one.grid == owner.grid)
    stated = {name: role for name, role in hints.roles.items() if name in fields}
    result = restated(result, stated, same_extent)
    return {name: _with_names(name, result, hints) for name in result}


def restated(
    fields: Mapping[str, Field], roles: Mapping[str, Role], same_extent: SameExtent
) -> dict[str, Field]:
    """Settled fields, with the roles that the user gives them. Raises ValueError like `settled`."""
    result = dict(fields)
    # Points and boxes go last, since they need to know their grid.
    for name, role in sorted(roles.items(), key=lambda item: item[1] in COORDINATE_ROLES):
        one = result[name]
        if role == "other":
            one = one.unsettled
        elif not _is_array(name, one):
            raise ValueError(
                f"Field {name!r} is {one}, so its role cannot be {role}. Give that role to an "
                f"array, or say {how_to_state(name, 'other')}."
            )
        elif role in COORDINATE_ROLES:
            one = _as_coordinates(name, role, result)
        elif not one.has_voxels:
            one = _placed(name, role, result, Hints(roles), same_extent)
        elif role != one.role:
            one = replace(one, role=role, classes={}, ignore=None, is_indexed=False)
        result[name] = replace(one, is_stated=True)
    return result


def regridded(
    fields: Mapping[str, Field], grid: Grid | None, rank: int, same_extent: SameExtent
) -> dict[str, Field]:
    """With one grid of `rank` axes, for when a size or a transform overrules what was settled.

    What lay on `grid` stays on it, and any unsettled array that fits joins it. The rest stay put.
    """
    arrays = {
        name: one
        for name, one in fields.items()
        if _is_array(name, one) and (one.has_voxels or not one.is_stated)
    }
    were_on_it = [name for name in (grid.voxels if grid else ()) if name in arrays]
    able = [name for name, one in arrays.items() if len(one.shape) >= rank]
    if not (were_on_it or able):
        return dict(fields)
    main = were_on_it[0] if were_on_it else max(able, key=lambda name: arrays[name].max_nbytes)
    has_affine = _has_affine(fields) and (grid is None or grid.has_affine)
    result = dict(fields)
    for name, one in fields.items():
        if name in were_on_it or (name in able and same_extent(name, main, rank)):
            role = one.role if one.has_voxels else _likely_role(name, one)
            result[name] = replace(
                one,
                role=role,
                grid=MAIN_GRID,
                rank=rank,
                channel_axis=None,
                is_main=name == main,
                has_affine=has_affine,
            )
        elif one.has_voxels:
            result[name] = replace(one, grid=(one.grid or 0) + 1)
    stated = {name: one.role for name, one in result.items() if one.has_coordinates}
    return restated(result, stated, same_extent)


def same_in_most(samples: Sequence[Mapping[str, Sequence[int]]]) -> SameExtent:
    """From the shapes of some samples. Two fields agree if they do in half of those with both."""

    def same_extent(name: str, other: str, rank: int) -> bool:
        both = [shapes for shapes in samples if name in shapes and other in shapes]
        return 2 * sum(one[name][-rank:] == one[other][-rank:] for one in both) >= max(len(both), 1)

    return same_extent


def lead_field(fields: Collection[str], roles: Mapping[str, Role]) -> str | None:
    """Of a case's files, whose grid and affine the others have to fit."""
    images = [name for name in fields if roles.get(name, _role_by_name(name)) == "image"]
    return names.IMAGE if names.IMAGE in images else next(iter(images), None)


def how_to_state(name: str, role: str) -> str:
    return f'--role {name}={role} (in Python, roles={{"{name}": "{role}"}})'


def first_axis_looks_spatial(shape: Sequence[int]) -> bool:
    """Whether it is too long for channels, or about as long as the others."""
    first, *others = shape
    return first > _MOST_LIKELY_CHANNELS or (first > _MOST_COLOURS and 4 * first >= min(others))


def _is_array(name: str, one: Field) -> bool:
    return bool(one.shape) and name != "affine" and not is_internal(name)


def _has_affine(fields: Mapping[str, Field]) -> bool:
    return "affine" in fields and fields["affine"].shape == (4, 4)


def _likely_role(name: str, one: Field) -> Role:
    return "mask" if one.dtype == "bool" and name != names.IMAGE else _role_by_name(name)


def _role_by_name(name: str) -> Role:
    return "mask" if names.is_mask(name) else "image"


def _main_field(
    fields: Mapping[str, Field], roles: Mapping[str, Role], same_extent: SameExtent
) -> str | None:
    """The array whose grid counts: the image, else one under the mask, else the largest."""
    arrays = {
        name: one
        for name, one in fields.items()
        if _is_array(name, one) and roles.get(name, "image") in VOXEL_ROLES
    }
    if names.IMAGE in arrays and roles.get(names.IMAGE, "image") == "image":
        return names.IMAGE
    sizes = {name: math.prod(one.max_shape) for name, one in arrays.items()}
    largest = max(sizes.values(), default=0)
    # A small matrix beside a large mask is no image.
    able = [name for name in arrays if name in roles or 8 * sizes[name] >= largest]
    masks = [n for n in arrays if roles.get(n, n) == "mask" and len(arrays[n].shape) > 1]

    def priority(name: str) -> tuple[bool, bool, bool, int]:
        one, others = arrays[name], [mask for mask in masks if mask != name]
        is_under_mask = any(len(one.shape) > 1 and same_extent(name, mask, 2) for mask in others)
        is_under_mask |= name in masks and sizes[name] == largest
        is_image = len(one.shape) > 1 and roles.get(name, _likely_role(name, one)) == "image"
        return roles.get(name) == "image", is_under_mask, is_image, sizes[name]

    return max(able, key=priority, default=None)


def _placed(
    name: str, role: Role, fields: Mapping[str, Field], hints: Hints, same_extent: SameExtent
) -> Field:
    """On the grid of a field that is settled already, or else on one of its own."""
    one = fields[name]
    mains = sorted((n for n in fields if fields[n].is_main), key=lambda n: fields[n].grid or 0)
    is_named = name in hints.roles or name in (names.IMAGE, names.MASK)
    has_affine = _has_affine(fields)
    rank, channel_axis = _axes(one, hints.origin, has_affine)
    if not mains and channel_axis != "last":
        mask_rank = _rank_of_mask(fields, hints)
        if 0 < mask_rank < rank and same_extent(name, names.MASK, mask_rank):
            is_picture = (len(one.shape), mask_rank) == (3, 2)
            rank, channel_axis = mask_rank, "first" if is_picture else None
    for main in mains:
        host = fields[main]
        if host.channel_axis == "last":
            has_hosts_plane = len(one.shape) == 3 and one.max_shape[:2] == host.max_shape[:2]
            if name in hints.roles and has_hosts_plane:
                channel_axis = "last"
            fits = _plane(one, channel_axis) == _plane(host, "last")
        elif channel_axis == "last" and host.rank == 2:
            # A copy for display stays apart. A mask or a stated field must not be left behind.
            fits = (is_named or role == "mask") and _plane(one, "last") == _plane(host, None)
        else:
            fits = len(one.shape) >= host.rank and same_extent(name, main, host.rank)
            channel_axis = None if fits and channel_axis == "last" else channel_axis
        if fits:
            return _joined(one, role, host, channel_axis, has_affine or name == names.MASK)
    if mains and role == "mask" and is_named and len(one.shape) >= fields[mains[0]].rank > 1:
        # A mask of the wrong shape is an error later, and must not be left behind in silence.
        return _joined(one, role, fields[mains[0]], channel_axis, True)
    is_large_enough = len(one.shape) > (1 if role == "mask" else 2)
    if mains and name not in hints.roles and (not is_large_enough or _may_be_rows(name)):
        return one
    is_colours = one.max_shape[0] <= _MOST_COLOURS and one.shape[0] is not None
    is_sure = is_named or has_affine or is_colours or hints.origin != "python"
    if channel_axis == "first" and not is_sure:
        channel_axis = None
    grid = max((fields[main].grid or 0) + 1 for main in mains) if mains else MAIN_GRID
    return replace(one, role=role, grid=grid, rank=rank, channel_axis=channel_axis, is_main=True)


def _rank_of_mask(fields: Mapping[str, Field], hints: Hints) -> int:
    """A mask with fewer axes than the image's shape suggests shows which are space. 0 if none."""
    is_mask = names.MASK in fields and hints.roles.get(names.MASK, "mask") == "mask"
    return len(fields[names.MASK].shape) if is_mask and hints.origin != "files" else 0


def _joined(one: Field, role: Role, host: Field, channel_axis: ChannelAxis, is_sure: bool) -> Field:
    if channel_axis != "last":
        has_channels = len(one.shape) > host.rank and host.channel_axis == "first"
        channel_axis = "first" if has_channels and is_sure else None
    return replace(
        one,
        role=role,
        grid=host.grid,
        rank=host.rank,
        channel_axis=channel_axis,
        has_affine=host.has_affine,
    )


def _axes(one: Field, origin: Origin, has_affine: bool) -> tuple[int, ChannelAxis]:
    """How many axes are space, and where the channels are."""
    shape, count = one.max_shape, len(one.shape)
    if count < 3:
        is_long = count == 2 and shape[0] <= _MOST_LIKELY_CHANNELS and shape[1] >= 8 * shape[0]
        return (1 if is_long and one.dtype != "uint8" else count), None
    if origin == "files":
        return count - 1, "first"
    ends_in_colours = count == 3 and one.shape[2] in (1, 3, 4) and min(shape[:2]) > _MOST_COLOURS
    if origin == "arrays":
        if ends_in_colours and one.dtype == "uint8" and shape[2] > 1:
            return 2, "last"
        return (3 if count == 3 and shape[0] > _MOST_COLOURS else count - 1), None
    if count == 3 and has_affine and first_axis_looks_spatial(shape):
        return 3, None
    return (2, "last") if ends_in_colours else (count - 1, "first")


def _plane(one: Field, channel_axis: ChannelAxis) -> tuple[int, ...]:
    return one.max_shape[:2] if channel_axis == "last" else one.max_shape[-2:]


def _may_be_rows(name: str) -> bool:
    return bool(names.POINTS.search(name) or names.BOXES.search(name))


def _as_coordinates(name: str, role: Role, fields: Mapping[str, Field]) -> Field:
    hosts = [one for other, one in fields.items() if one.has_voxels and other != name]
    if not hosts:
        raise ValueError(
            f"Field {name!r} holds {role}, but there is no image for them to lie on. Store one, or "
            f"say {how_to_state(name, 'other')}."
        )
    one, host = fields[name], min(hosts, key=lambda host: host.grid or 0)
    if role == "xyxy" and host.rank != 2:
        raise ValueError(
            f"xyxy is for pictures, but the image of {name!r} has {host.rank} spatial axes. Give "
            f"each box's low and high corner in axis order, and say {how_to_state(name, 'boxes')}."
        )
    width = width_of(role, host.rank)
    if host.rank == 2 and one.max_shape[1:] == (width_of(role, 3),) and role != "xyxy":
        raise ValueError(
            f"Field {name!r} has {role} with three axes, but its image has two besides its "
            "channels. If that is a volume, store it as volume[None]."
        )
    if one.max_shape[1:] != (width,) or one.dtype == "bool" or one.dtype.startswith("complex"):
        raise ValueError(
            f"Field {name!r} is {one}, but {role} on an image with {host.rank} spatial axes need "
            f"numbers of the shape (N, {width}). Store them as array.reshape(-1, {width}), with "
            f"classes or scores in a field of their own; or say {how_to_state(name, 'other')}."
        )
    return replace(one.unsettled, role=role, grid=host.grid, rank=host.rank)


def _with_names(name: str, fields: Mapping[str, Field], hints: Hints) -> Field:
    """Names count only if there is one for each channel, which a transform may have changed."""
    one = fields[name]
    if name == MODALITY_PRESENT:
        channels = hints.channels.get(names.IMAGE, ())
        return replace(one, channels=channels) if one.shape == (len(channels),) else one
    if not one.has_voxels:
        return one
    channels = hints.channels.get(name, ())
    if len(one.shape) == one.rank + 1 and one.shape[0] == len(channels):
        one = replace(one, channels=channels)
    if one.role != "mask":
        return one
    ignore = hints.ignores.get(name) if hints.ignore_label is None else hints.ignore_label
    classes = {v: title for v, title in hints.classes.get(name, {}).items() if v != ignore}
    return replace(one, classes=classes, ignore=ignore, is_indexed=foreground_key(name) in fields)
