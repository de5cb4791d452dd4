"""Where the data contradicts a guess: a sentence that says so, and what to type.

Each is raised only when it matters, and none about a role that the user has stated.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from shardloader.roles import names
from shardloader.roles.grid import Grid
from shardloader.roles.guess import first_axis_looks_spatial, how_to_state
from shardloader.schema import Array, Field, public

# The channels' names of a field whose file says that it holds a vector for each voxel.
VECTOR_CHANNELS = ("x", "y", "z")

_MOST_CLASSES = 32
_FEWEST_VOXELS_A_CLASS = 16
_VOXELS_GLANCED_AT = 4096


def when_moved(fields: Mapping[str, Field], grid: Grid) -> Iterator[str]:
    """For when the grid is cropped, resampled or mirrored."""
    for name, field in public(fields).items():
        if name in grid or name == "affine" or (field.is_stated and field.role == "other"):
            continue
        stays = f"stays as it is while {grid.main!r} is cut or moved"
        if field.has_voxels:
            yield (
                f"Field {name!r} is {field}, which is another grid, so it {stays}. If the two "
                "belong together, store them with the channel axis first and on one grid. If not, "
                f"say {how_to_state(name, 'other')}."
            )
        elif role := _likely_coordinates(name, field, grid.rank):
            may_be_xyxy = role == "boxes" and grid.rank == 2
            columns = ", or xyxy if columns come first" if may_be_xyxy else ""
            yield (
                f"Field {name!r} is {field}, which looks like {role}, but it {stays}. To move it "
                f"along, say {how_to_state(name, role)}{columns}. To leave it, say other."
            )
    main = fields.get(grid.main)
    if main and _may_lack_channel_axis(main) and grid.rank == main.rank:
        yield (
            f"Field {grid.main!r} is {main}, and its first axis counts as channels, so only the "
            "other two are cut or moved. If it is a volume, store it as volume[None]. If not, say "
            f"{how_to_state(grid.main, 'image')}."
        )


def when_turned(fields: Mapping[str, Field], grid: Grid) -> Iterator[str]:
    """For when the grid is mirrored or rotated."""
    for name, field in _guessed_images(fields, grid):
        is_named = names.VECTORS.search(name) and field.channel_count == grid.rank
        if is_named or field.channels == VECTOR_CHANNELS[: max(field.channel_count, 2)]:
            yield (
                f"Field {name!r} seems to hold vectors. They move with the image, but are not "
                "mirrored or turned, so they then point the wrong way. Leave out flip, rotate and "
                f"--orient, or correct them yourself and say {how_to_state(name, 'target')}."
            )


def when_rescaled(fields: Mapping[str, Field], grid: Grid) -> Iterator[str]:
    """For when the images' values are normalised or changed at random."""
    for name, field in _guessed_images(fields, grid):
        if not field.is_main and (names.TARGET.search(name) or names.VECTORS.search(name)):
            yield (
                f"Field {name!r} counts as an image, so its values are changed like a scan's. If "
                f"it is something to predict, say {how_to_state(name, 'target')}. If not, say "
                "image."
            )


def may_be_mask(name: str, field: Field) -> bool:
    """Whether to ask `about_values`."""
    is_guess = field.role == "image" and not field.is_stated and name != names.IMAGE
    return is_guess and field.rank > 1 and field.dtype[0] in "uif"


def about_values(name: str, values: Array) -> Iterator[str]:
    """For the voxels of one sample. A blank one tells nothing."""
    glance = values.flat[:: values.size // _VOXELS_GLANCED_AT + 1]
    if not _are_few_whole_numbers(np.unique(glance), values.size):
        return  # As for nearly every scan, without sorting all of it.
    found = np.unique(values)
    if len(found) > 1 and _are_few_whole_numbers(found, values.size):
        yield (
            f"Field {name!r} counts as an image, so it is blended and normalised, but it holds "
            f"only a few whole numbers. If those are classes, say {how_to_state(name, 'mask')}. If "
            "not, say image or target."
        )


def about_channels_last(name: str, field: Field) -> str:
    return (
        f"Field {name!r} is {field}, which looks like a picture with its channels last. Patches, "
        "Augment and --size need them first. To store them so, convert with "
        f"{how_to_state(name, field.role)}."
    )


def about_waveforms(name: str, field: Field) -> str:
    return (
        f"Field {name!r} is {field}, because long and narrow samples were taken for waveforms and "
        "cut in time only. If they are pictures, give --size two numbers."
    )


def _are_few_whole_numbers(distinct: Array, voxels: int) -> bool:
    is_few = len(distinct) <= min(_MOST_CLASSES, voxels // _FEWEST_VOXELS_A_CLASS)
    return is_few and bool((distinct == np.rint(distinct)).all())


def _guessed_images(fields: Mapping[str, Field], grid: Grid) -> Iterator[tuple[str, Field]]:
    for name, field in fields.items():
        if name in grid and field.role == "image" and not field.is_stated:
            yield name, field


def _likely_coordinates(name: str, field: Field, rank: int) -> str | None:
    if not field.shape or field.dtype[0] not in "uif" or rank < 2:
        return None
    if names.BOXES.search(name):
        return "boxes"
    if names.POINTS.search(name):
        return "points"
    is_square = field.shape[0] == field.shape[-1]  # Such as a camera's matrix.
    if len(field.shape) != 2 or is_square:
        return None
    return {rank: "points", 2 * rank: "boxes"}.get(field.max_shape[1])


def _may_lack_channel_axis(field: Field) -> bool:
    is_guess = not (field.is_stated or field.channels) and field.channel_axis != "last"
    has_three_axes = (len(field.shape), field.rank) == (3, 2)
    return is_guess and has_three_axes and first_axis_looks_spatial(field.max_shape)
