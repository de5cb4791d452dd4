"""A recipe, fitted to the fields of some samples: what becomes of each, or why it cannot be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shardloader.augmentation.geometry import Space
from shardloader.augmentation.kinds import WIDENED_TYPES, Kind, kind_of
from shardloader.augmentation.recipe import Recipe
from shardloader.augmentation.step import ColourStep, SpatialStep
from shardloader.augmentation.steps.normalize import Normalize
from shardloader.roles import doubts
from shardloader.roles.grid import Grid
from shardloader.schema import Field


class Voxels(NamedTuple):
    """One field on the grid.

    Attributes:
        name: Its key, which also seeds its intensity steps.
        kind: How it is sampled.
        rank: How many of its last axes move.
        is_adjusted: Whether the intensity steps and `normalize` change it.
        alike: How many channels in a row are changed as one. None means all.
        is_grey: Whether it has one channel.
        is_encoded: Whether it is stored compressed.
        varies: Whether its stored shape does.
        normalize: That step, if it applies.
    """

    name: str
    kind: Kind
    rank: int
    is_adjusted: bool
    alike: int | None
    is_grey: bool
    is_encoded: bool
    varies: bool
    normalize: Normalize | None

    @property
    def delivered_type(self) -> str | None:
        """None if the field keeps its own."""
        return "float32" if self.normalize else WIDENED_TYPES.get(self.kind)

    @property
    def full_scale(self) -> float:
        return 255 if self.kind == "picture" else 1

    def groups(self, channels: int) -> int:
        return 1 if self.alike is None else channels // self.alike


@dataclass(eq=False)
class Layout:
    """Raises ValueError if the recipe does not suit the fields.

    Attributes:
        recipe: What to do.
        fields: What the samples hold.
        grid: Which of those move together.
        stored: The fields that the samples are cut from, which say what their axes are.
        alike: How many channels in a row are one image, as a slice and its neighbours are.
        is_padded: Whether samples of many sizes have been padded to the shapes of `fields`.
    """

    recipe: Recipe
    fields: Mapping[str, Field]
    grid: Grid
    stored: Mapping[str, Field]
    alike: int = 1
    is_padded: bool = False

    def __post_init__(self) -> None:
        recipe, fields, grid, stored = self.recipe, self.fields, self.grid, self.stored
        names = [name for name in fields if name in grid.voxels]
        if not names:
            raise ValueError(f"augment= needs an image or a mask, but fields is {list(fields)}.")
        last = [name for name in names if stored.get(name, fields[name]).channel_axis == "last"]
        for step in recipe.steps:
            # Of (H, W, 3), axis 0 is taken to be the width, so this flip happens to be a mirror.
            is_mirror = step.name == "flip" and step.values == (0,) and last == names
            if last and not (is_mirror or step.is_pointwise):
                raise ValueError(doubts.about_channels_last(last[0], stored[last[0]]))
        self.space = self._space(names[0])
        for step in recipe.steps:
            step.check(self.space)
        sizes = (step.size(self.space) for step in reversed(recipe.spatial))
        self.size = next((size for size in sizes if size), None)
        self.voxels = {name: self._voxels(name, name in last) for name in names}

    def _voxels(self, name: str, has_channels_last: bool) -> Voxels:
        field, rank = self.fields[name], self.space.rank
        if self.grid.rank == 1 and field.shape[-2:-1] != self.stored[self.grid.main].shape[:1]:
            rank = 1  # It shares only the waveform's time.
        kind = kind_of(field, rank)
        steps = [step for step in self.recipe.steps if not isinstance(step, SpatialStep)]
        is_adjusted = kind != "mask" and field.role == "image" and bool(steps)
        if kind == "complex" and is_adjusted:
            raise ValueError(
                f"Field {name!r} is complex, and {steps[0].name} has no meaning for that. Keep to "
                "the spatial steps, or store its magnitude."
            )
        if is_adjusted:
            for step in steps:
                step.check_image(name, field, rank)
                if self.alike > 1 and isinstance(step, ColourStep):
                    raise ValueError(
                        f"{step.name} would take neighbouring slices for colours. Leave it out."
                    )
        stored = self.stored.get(name, field)
        return Voxels(
            name,
            kind,
            rank,
            is_adjusted,
            alike=self.alike if kind == "image" and not has_channels_last else None,
            is_grey=field.shape[:-rank] in ((), (1,)),
            is_encoded=stored.is_encoded,
            varies=stored.varies,
            normalize=self.recipe.normalize if is_adjusted else None,
        )

    def _space(self, name: str) -> Space:
        """A waveform counts as a plane of channels and time."""
        field, grid, main = self.fields[name], self.grid, self.stored[self.grid.main]
        subject = f"field {name!r}, {field},"
        is_waveform = 1 in (grid.rank, main.rank) and len(main.shape) == 2
        rank = 2 if is_waveform else grid.rank
        if rank not in (2, 3):
            raise ValueError(f"Augment needs 2 or 3 spatial axes, but {subject} has {rank}.")
        flat = [axis for axis, most in enumerate(main.max_shape[-3:]) if most == 1 and rank == 3]
        varies = self.is_padded or None in field.shape[-rank:]
        return Space(
            subject,
            rank,
            extent=None if varies else field.max_shape[-rank:],
            has_affine=grid.has_affine,
            flat_axis=flat[0] if len(flat) == 1 else None,
            is_waveform=is_waveform,
            keep_thick_slices=self.recipe.keep_thick_slices,
        )
