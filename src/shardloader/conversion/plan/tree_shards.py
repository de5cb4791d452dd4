"""Cut the cases that must be written into shards."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardloader.cohort.cohort import Cohort
from shardloader.conversion.plan import predict, tree_samples
from shardloader.conversion.plan.hashes import digest, transform_digest
from shardloader.conversion.plan.headers import FileState, Probe
from shardloader.conversion.plan.plan import (
    ConversionPlan,
    FileSamples,
    PlannedShard,
    cut,
    default_shard_size,
)
from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.settings import ConversionSettings
from shardloader.schema import FOREGROUND, Field
from shardloader.sources.formats import Item

# Opening and decoding a file takes about as long as writing this many bytes.
_LEAST_WEIGHT = 8000


def cut_shards(
    plan: ConversionPlan,
    cohort: Cohort,
    recipes: Mapping[str, Recipe],
    shapes: Mapping[str, Mapping[str, Field]],
    probes: Mapping[Item, Probe],
    settings: ConversionSettings,
    first_number: int,
) -> None:
    """A shard holds samples of one split, since only those surely have the same fields."""
    splits, sizes = defaultdict(list), {}
    for entry in cohort.entries:
        if entry.to_write:
            splits[entry.row.get("split")].append(entry.key)
            sizes[entry.key] = len(entry.key) + predict.stored_size(shapes[entry.key], plan.fields)
    items = {item for key in sizes for item in recipes[key].items}
    plan.source_bytes = sum(state.size for item in items for state in probes[item].states)
    plan.largest_sample = max(sizes.values(), default=0)
    least = 0 if settings.shard_size else _LEAST_WEIGHT
    limit = settings.shard_size or default_shard_size(sum(max(n, least) for n in sizes.values()))
    code = transform_digest(settings.transform)
    options = settings.to_json()
    if "figures" in plan.source:
        options["figures"] = plan.source["figures"]
    if plan.finisher.orders:
        options["channel orders"] = plan.finisher.orders
    for split, keys in splits.items():
        fields = {name: plan.fields[name] for name in shapes[keys[0]]}
        starting = predict.starting_fields(fields, recipes[keys[0]], settings)
        # Format 1 recorded a digest of the hashes below, so their form must stay.
        hashed = starting and {n: f for n, f in starting.items() if f"{FOREGROUND}." not in n}
        for run in cut([max(sizes[key], least) for key in keys], limit):
            batch = [recipes[key] for key in keys[run]]
            inputs = [_inputs(recipe, probes) for recipe in batch]
            plan.shards.append(
                PlannedShard(
                    first_number + len(plan.shards),
                    file_samples(batch, probes),
                    sum(sizes[key] for key in keys[run]),
                    starting,
                    code and digest([code, options, split, hashed, inputs]),
                    in_table=tree_samples.fields_in_table(batch[0], settings),
                )
            )


def _inputs(recipe: Recipe, probes: Mapping[Item, Probe]) -> list[Any]:
    constants = {name: str(value) for name, value in recipe.constants.items() if name != "affine"}
    return [recipe.key, constants, tree_samples.parts_of(recipe, probes)]


def file_samples(recipes: Sequence[Recipe], probes: Mapping[Item, Probe]) -> FileSamples:
    states = []
    for recipe in recipes:
        own: list[tuple[Path, FileState]] = []
        for item in recipe.items:
            own += zip(item.files, probes[item].states, strict=True)
        states.append(own)
    return FileSamples(recipes, states)
