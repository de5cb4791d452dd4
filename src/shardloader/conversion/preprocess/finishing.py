"""From a loaded sample to a stored one: read files, preprocess, transform, add internal fields."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardloader.conversion.c_order import in_c_order
from shardloader.conversion.plan.recipes import LOSSES, Recipe
from shardloader.conversion.preprocess.file_values import FileReader, as_dict, holds_files
from shardloader.conversion.preprocess.judge import Judge, array_in
from shardloader.conversion.preprocess.side_effects import Notes
from shardloader.conversion.preprocess.steps import Preprocess
from shardloader.conversion.run.task import Transform
from shardloader.errors import SourceError
from shardloader.roles import doubts
from shardloader.roles.grid import Grid
from shardloader.roles.labelled import foreground_index
from shardloader.schema import (
    MAIN_GRID,
    SOURCE_AFFINE,
    SOURCE_SHAPE,
    Array,
    Field,
    foreground_key,
    is_index,
)
from shardloader.sources.formats.item import Kind

_HALF_PREPROCESSED = (
    "Its arrays were preprocessed, but its files were left for the transform, which has not "
    "replaced them. Give all its fields as files, or all as arrays."
)
_ANY = Field("bytes")  # Stands for what has no axes, and so no role.


class Finished(NamedTuple):
    """`fields` are those of its arrays. `seen` adds the rest, and any that a transform dropped.

    `recipes` say how the files among its values were read. `notes` are the warnings that it gives.
    """

    sample: dict[str, Any]
    fields: Mapping[str, Field]
    seen: dict[str, Field]
    notes: Notes
    recipes: Sequence[Recipe]


@dataclass(frozen=True)
class Finisher:
    """`orders` has a new order for the channels of some fields, from --preprocess-like.

    `max_bytes` limits what the files among a sample's values may claim.
    """

    judge: Judge
    steps: Preprocess | None = None
    orders: Mapping[str, list[int]] = field(default_factory=dict)
    max_bytes: int = 16 << 30

    def finish(
        self,
        loaded: Any,
        kind: Kind | None,
        transform: Transform | None,
        *,
        check_roles: bool = False,
    ) -> Finished:
        """`kind` is None for a sample from Python. Raises SourceError, without naming the sample.

        With `check_roles`, it also looks whether the voxels contradict their roles.
        """
        files, stored_grid = self.file_reader(), {}
        notes = Notes(loaded.pop(LOSSES, []) if isinstance(loaded, dict) else [], [])
        preprocesses = bool(self.steps or self.orders)
        if transform is None or preprocesses:
            loaded = files.read_early(loaded, transform)
        if isinstance(loaded, dict) and SOURCE_AFFINE in loaded:  # It comes from other shards.
            stored_grid = {name: loaded[name] for name in (SOURCE_AFFINE, SOURCE_SHAPE)}
            loaded = {name: value for name, value in loaded.items() if name not in stored_grid}
        may_move = transform is not None or (self.steps is not None and self.steps.changes_grid)
        had_affine = may_move and isinstance(loaded, Mapping) and _has_affine(loaded)
        source_grid = self._source_grid(loaded, kind) if had_affine else {}
        fields_before, role_doubts = dict[str, Field](), []
        try:
            if preprocesses:
                loaded, fields = self.arrays(loaded, kind)
                fields_before = dict(fields)
                if check_roles:
                    role_doubts = list(_doubts(loaded, fields))
                if self.steps:
                    loaded = self.steps.apply(loaded, fields, kind, notes)
            if transform is not None:
                had_files = holds_files(loaded)
                loaded = _transformed(loaded, transform)
                if holds_files(loaded):
                    if had_files and preprocesses:
                        raise SourceError(_HALF_PREPROCESSED)
                    loaded = files.read(loaded)
                kind = kind if kind == "array" else None  # It may have moved the channels.
            sample, fields = self.judge.conformed(as_dict(loaded), kind, skip_vectors=True)
        except ValueError as error:
            raise SourceError(str(error)) from None
        if check_roles and not fields_before:
            role_doubts = list(_doubts(sample, fields))
        sample = {n: in_c_order(v) if type(v) is np.ndarray else v for n, v in sample.items()}
        for name in masks_to_index(fields):
            sample[foreground_key(name)] = foreground_index(array_in(sample, name), fields[name])
        if "affine" in sample and (stored_grid or had_affine):
            # A picture among volumes has no grid to go back to, but needs the same fields.
            sample |= stored_grid or source_grid or self._source_grid(sample, kind, any_rank=True)
        seen = {**dict.fromkeys(sample, _ANY), **fields_before, **fields}
        notes.doubts.extend(files.warnings + role_doubts)
        return Finished(sample, fields, seen, notes, files.recipes)

    def file_reader(self) -> FileReader:
        return FileReader(self.judge.hints.roles, self.max_bytes)

    def arrays(self, loaded: Any, kind: Kind | None) -> tuple[dict[str, Any], Mapping[str, Field]]:
        """A sample as `Preprocess` takes it. Raises SourceError or ValueError."""
        sample, fields = self.judge.conformed(as_dict(loaded), kind)
        sample |= {name: array_in(sample, name) for name in fields}
        sample |= {
            name: sample[name][order] for name, order in self.orders.items() if name in sample
        }
        return sample, fields

    def _source_grid(
        self, sample: Mapping[str, Any], kind: Kind | None, *, any_rank: bool = False
    ) -> dict[str, Array]:
        """The sample's affine and the extent of its volume, if it has both."""
        fields = self.judge.before_transform(sample, kind)
        placed = [one for one in fields.values() if one.has_affine and (any_rank or one.rank >= 3)]
        if not _has_affine(sample) or not (placed or any_rank):
            return {}
        extent = (*(placed[0].max_shape[-3:] if placed else ()), 1, 1, 1)[:3]
        affine = array_in(sample, "affine").astype(np.float64)
        return {SOURCE_AFFINE: affine, SOURCE_SHAPE: np.array(extent, np.int64)}


def masks_to_index(fields: Mapping[str, Field]) -> list[str]:
    return [
        name
        for name, one in fields.items()
        if one.role == "mask" and one.grid == MAIN_GRID and len(one.shape) > 1
    ]


def doubts_about(fields: Mapping[str, Field], steps: Preprocess | None) -> Iterator[str]:
    """What the names and shapes of a folder's fields say against their roles."""
    for name, one in fields.items():
        if one.channel_axis == "last":
            yield doubts.about_channels_last(name, one)
    if not (steps and (grid := Grid.of(fields))):
        return
    if steps.changes_grid:
        yield from doubts.when_moved(fields, grid)
    if isinstance(steps.size, tuple) and fields[grid.main].shape == (None, *steps.size):
        yield doubts.about_waveforms(grid.main, fields[grid.main])
    if steps.orient:
        yield from doubts.when_turned(fields, grid)
    if steps.normalize or steps.clip:
        yield from doubts.when_rescaled(fields, grid)


def form_of(sample: Mapping[str, Any]) -> dict[str, str]:
    """What must be alike in all samples of a split, whichever shards they fall into."""
    return {name: _form(value) for name, value in sample.items() if not is_index(name)}


def check_form(sample: Mapping[str, Any], form: Mapping[str, str] | None) -> None:
    if form and (found := form_of(sample)) != form:
        raise SourceError(
            f"It has the fields {found}, but the first sample has {form}. Give every sample the "
            "same fields."
        )


def with_indexes(sample: Mapping[str, Any], names: Collection[str]) -> Mapping[str, Any]:
    """With just the indexes among `names`. A mask that is off its image's grid has none itself."""
    blank = {name: np.empty((0, 2), np.int64) for name in names if is_index(name)}
    own = {name: value for name, value in sample.items() if name in blank or not is_index(name)}
    return own | {name: value for name, value in blank.items() if name not in own}


def describe(error: Exception) -> str:
    """An exception from the user's code, and where it was raised, as one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})."


def _form(value: object) -> str:
    if isinstance(value, str):
        return "text"
    return "bytes" if isinstance(value, bytes) else "numbers"


def _transformed(sample: Any, transform: Transform) -> Any:
    try:
        return transform(sample)
    except Exception as error:
        raise SourceError(f"The transform raised {describe(error)}") from error


def _doubts(sample: Mapping[str, Any], fields: Mapping[str, Field]) -> Iterator[str]:
    for name, one in fields.items():
        if doubts.may_be_mask(name, one):
            yield from doubts.about_values(name, array_in(sample, name))


def _has_affine(sample: Mapping[str, Any]) -> bool:
    return "affine" in sample and np.shape(sample["affine"]) == (4, 4)
