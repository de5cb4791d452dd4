"""The fields that samples will have once stored, worked out without decoding them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.preprocess.finishing import Finisher, masks_to_index
from shardloader.conversion.preprocess.steps import Preprocess
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.roles.guess import Hints, same_in_most, settled
from shardloader.roles.names import MASK
from shardloader.schema import SOURCE_AFFINE, SOURCE_SHAPE, Field, as_value, foreground_key
from shardloader.shards.settling import SAMPLES_COMPARED
from shardloader.sources.layouts.cases import Layout
from shardloader.sources.listing import some

_TEXT = Field("string")


def sample_fields(
    layout: Layout, recipes: Mapping[str, Recipe], finisher: Finisher
) -> dict[str, dict[str, Field]]:
    """Each sample's fields before any transform. One that cannot be preprocessed is refused."""
    predictions = {}
    for key, recipe in recipes.items():
        try:
            predictions[key] = _fields(recipe, finisher)
        except (SourceError, ValueError) as error:
            layout.refuse(key, f"{recipe.title}: {str(error).rstrip('.')}.")
    return predictions


def _fields(recipe: Recipe, finisher: Finisher) -> dict[str, Field]:
    found = {"key": _TEXT}
    found |= {name: Field.of(as_value(value)) for name, value in recipe.constants.items()}
    affine = recipe.constants.get("affine")
    arrays = {name: (info.shape, info.dtype) for name, info in recipe.arrays.items()}
    placing = {} if affine is None else {"affine": (affine.shape, affine.dtype)}
    judged, preprocess = finisher.judge.fields(placing | arrays, recipe.kind), finisher.steps
    if moving := [n for n, one in judged.items() if one.is_stated and one.channel_axis == "last"]:
        arrays |= {n: ((arrays[n][0][-1], *arrays[n][0][:-1]), arrays[n][1]) for n in moving}
        judged = finisher.judge.fields(placing | arrays, recipe.kind)
    if preprocess:
        arrays |= preprocess.predict(judged, affine, recipe.kind)
    found |= {name: Field.of_array(dtype, shape) for name, (shape, dtype) in arrays.items()}
    fields = {name: found[name] for name in recipe.names}
    for name in masks_to_index(judged):
        fields[foreground_key(name)] = Field.of_array(np.int64, (0, 2))
    has_affine = "affine" in fields and fields["affine"].shape == (4, 4)
    if preprocess and preprocess.changes_grid and has_affine:
        fields[SOURCE_AFFINE] = Field.of_array(np.float64, (4, 4))
        fields[SOURCE_SHAPE] = Field.of_array(np.int64, (3,))
    return fields


def merge(layout: Layout, predictions: Mapping[str, Mapping[str, Field]]) -> dict[str, Field]:
    merged: dict[str, Field] = {}
    examples: dict[str, dict[int, Path]] = defaultdict(dict)
    for case in layout.cases:
        path = case.first.path
        for name, field in predictions[case.key].items():
            try:
                merged[name] = merged[name].merge(field) if name in merged else field
            except ValueError as error:
                raise SourceError(f"{path}: {name!r} cannot be stored: {error}.") from None
            examples[name].setdefault(len(field.shape), path)
    for name, by_rank in examples.items():
        if len(by_rank) > 1:
            ranks = some(f"{rank} in {path}" for rank, path in by_rank.items())
            layout.warnings.append(
                f"{name!r} differs in its number of axes ({ranks}), so such samples cannot share "
                "a batch."
            )
    return merged


def forecast(
    fields: Mapping[str, Field], predictions: Mapping[str, Mapping[str, Field]], hints: Hints
) -> dict[str, Field]:
    """The merged fields, as they will be settled once they are written."""
    by_names: dict[frozenset[str], list[dict[str, tuple[int, ...]]]] = defaultdict(list)
    for own in predictions.values():
        if len(examples := by_names[frozenset(own)]) < SAMPLES_COMPARED:
            examples.append({name: field.max_shape for name, field in own.items()})
    return settled(fields, hints, same_in_most([one for few in by_names.values() for one in few]))


def stored_size(own: Mapping[str, Field], merged: Mapping[str, Field]) -> int:
    """A sample keeps its own shapes, but takes the types that hold every sample."""
    return sum(replace(field, dtype=merged[name].dtype).max_nbytes for name, field in own.items())


def shapes_are_estimates(preprocess: Preprocess | None) -> bool:
    """Whether predicted shapes are only upper bounds."""
    return bool(preprocess and preprocess.shapes_depend_on_voxels)


def starting_fields(
    fields: Mapping[str, Field], example: Recipe, settings: ConversionSettings
) -> dict[str, Field] | None:
    """What a shard's writer starts from, to be spared a rewrite. Nothing that could be too wide."""
    if settings.transform is not None or settings.roles:  # Either may change shapes or types.
        return None
    if not shapes_are_estimates(settings.preprocess):
        return dict(fields)
    if example.kind == "array" or not example.arrays.keys() <= {"image", MASK}:
        return None
    starting = dict(fields)
    for name in example.arrays:
        field, rank = fields[name], len(fields[name].shape) - 1
        shape = (field.shape[0], *[None] * rank)
        starting[name] = Field(field.dtype, shape, (field.max_shape[0], *[0] * rank))
    return starting
