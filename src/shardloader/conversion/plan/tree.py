"""Plan the conversion of a folder from its headers alone."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.conversion.messages import refusal, warn
from shardloader.conversion.plan import field_sets, labels, modalities, predict
from shardloader.conversion.plan.fingerprints import digest, transform_digest
from shardloader.conversion.plan.headers import Probe, Survey
from shardloader.conversion.plan.plan import (
    ConversionPlan,
    FileSamples,
    PlannedShard,
    cut,
    default_shard_size,
    shard_name,
    split_order,
)
from shardloader.conversion.plan.recipes import (
    Part,
    Recipe,
    mixed_colours,
    on_one_grid,
    write_recipe,
)
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.schema import Field
from shardloader.sizes import format_size
from shardloader.sources import layouts
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Layout, Problem, SourceTree
from shardloader.sources.listing import some
from shardloader.sources.splits import split_cases

# Opening and decoding a file takes about as long as writing this many bytes.
_LEAST_WEIGHT = 8000


def plan_tree(
    root: Path, found: Survey, settings: ConversionSettings, max_bytes: int
) -> ConversionPlan:
    if not found.items:
        seen = [f"{path.name} ({reason})" for path, reason in found.ignored + found.unlistable]
        passed = f" Passed over: {some(seen, 10)}." if seen else ""
        raise SourceError(f"{root} holds no image or array files.{passed}")
    probes = {item: probe for item, probe in found.probes.items() if isinstance(probe, Probe)}

    def share_a_grid(items: Sequence[Item]) -> bool:
        return on_one_grid([probes[item].header for item in items if item in probes])

    headers = {item: probe.header for item, probe in probes.items()}
    tree = SourceTree(
        root, found.items, share_a_grid, headers, settings.missing_modality == "zeros"
    )
    layout = Layout(settings.layout)
    try:
        layout = layouts.arrange(tree, settings.layout, settings.fields)
        return _plan(root, layout, found, probes, settings, max_bytes)
    except SourceError as error:
        if not (problems := _problems(root, layout, found)):
            raise
        others = refusal(problems, "Only headers were read so far.")
        raise SourceError(f"{error}\nAlso {others}") from error
    finally:
        warn(layout.warnings)


def _plan(
    root: Path,
    layout: Layout,
    found: Survey,
    probes: Mapping[Item, Probe],
    settings: ConversionSettings,
    max_bytes: int,
) -> ConversionPlan:
    table = labels.apply_table(root, layout, settings)
    recipes = _write_recipes(layout, probes, max_bytes)
    classes = labels.add_labels(layout, recipes, table)
    shapes = predict.sample_fields(layout, recipes, settings.preprocess)
    layout.cases = [case for case in layout.cases if case.key in shapes]
    field_sets.separate(layout, recipes)
    if settings.split and layout.cases:
        split_cases(layout, settings.split, settings.seed)
    plan = ConversionPlan(classes=classes, problems=_problems(root, layout, found))
    used = table and Path(os.path.abspath(table))
    plan.ignored = [entry for entry in found.ignored + layout.ignored if entry[0] != used]
    plan.leftovers = _leftovers(layout, probes) if plan.problems else []
    plan.fields = predict.merge(layout, shapes)
    plan.exact = settings.transform is None and not (
        settings.codec or predict.is_bound(settings.preprocess)
    )
    _cut_shards(plan, layout, recipes, shapes, probes, settings)
    counts = Counter(str(case.label) for case in layout.cases if case.label is not None)
    described = {
        "layout": layout.name,
        "bare_arrays": all(recipe.kind == "array" for recipe in recipes.values()),
        "channels": layout.channels,
        "mask_classes": layout.mask_classes,
        "table": table and table.name,
        "class_counts": [counts[name] for name in classes],
    }
    plan.source = {name: value for name, value in described.items() if value}
    if all(prints := [shard.fingerprint for shard in plan.shards]):
        left_out = [problem.key for problem in plan.problems]
        plan.source["fingerprint"] = digest([prints, classes, plan.source, left_out])
    return plan


def _problems(root: Path, layout: Layout, found: Survey) -> list[Problem]:
    """Unreadable files count unless the layout has no use for them."""
    unused = {path for path, _ in layout.ignored}
    problems = [Problem(p.relative_to(root).as_posix(), text) for p, text in found.unlistable]
    problems += [
        Problem(item.name, probe)
        for item, probe in found.probes.items()
        if isinstance(probe, str) and item.path not in unused
    ]
    return sorted(problems + layout.problems)


def _leftovers(layout: Layout, probes: Mapping[Item, Probe]) -> list[Recipe]:
    """The files of refused cases, each alone, since they may have faults of their own."""
    used = {item for case in layout.cases for item in case.all_items}
    unused = {path for path, _ in layout.ignored}
    return [
        Recipe(item.name, probe.header.kind, {"image": [Part(item)]}, probe.header.arrays)
        for item, probe in probes.items()
        if item not in used and item.path not in unused
    ]


def _write_recipes(
    layout: Layout, probes: Mapping[Item, Probe], max_bytes: int
) -> dict[str, Recipe]:
    headers = {item: probe.header for item, probe in probes.items()}
    to_rgb = mixed_colours(layout.cases, headers)
    recipes = {}
    for case in layout.cases:
        if not all(item in probes for item in case.all_items):
            continue
        layout.warnings += [text for item in case.all_items for text in headers[item].warnings]
        try:
            recipe = write_recipe(case, headers, to_rgb, layout.warnings)
        except SourceError as error:
            layout.refuse(case.key, str(error))
            continue
        if (nbytes := recipe.nbytes) > max_bytes:
            layout.refuse(
                case.key,
                f"{recipe.title} makes a sample of {format_size(nbytes)}, above the limit of "
                f"{format_size(max_bytes)}. If that is its true size, raise --max-sample-size.",
            )
            continue
        recipe.constants |= probes[case.first].tags
        recipes[case.key] = recipe
    modalities.fill_gaps(layout, recipes, headers)
    if any("affine" in recipe.constants for recipe in recipes.values()):
        for recipe in recipes.values():
            if "affine" not in recipe.names:
                recipe.constants["affine"] = np.eye(4)
                layout.warnings.append(
                    f"{recipe.title} has no geometry, unlike others; its affine is the identity."
                )
    return recipes


def _cut_shards(
    plan: ConversionPlan,
    layout: Layout,
    recipes: Mapping[str, Recipe],
    shapes: Mapping[str, Mapping[str, Field]],
    probes: Mapping[Item, Probe],
    settings: ConversionSettings,
) -> None:
    sizes = {
        case.key: len(case.key) + predict.stored_size(shapes[case.key], plan.fields)
        for case in layout.cases
    }
    items = {item for case in layout.cases for item in case.all_items}
    plan.source_bytes = sum(size for item in items for size, _ in probes[item].stamps)
    plan.largest_sample = max(sizes.values(), default=0)
    least = 0 if settings.shard_size else _LEAST_WEIGHT
    limit = settings.shard_size or default_shard_size(sum(max(n, least) for n in sizes.values()))
    splits = defaultdict(list)
    for case in layout.cases:
        splits[case.split].append(case.key)
    code = transform_digest(settings.transform)
    for split in sorted(splits, key=split_order):
        keys = splits[split]
        fields = {name: plan.fields[name] for name in shapes[keys[0]]}
        sure = predict.starting_fields(fields, recipes[keys[0]], settings)
        for run in cut([max(sizes[key], least) for key in keys], limit):
            batch = [recipes[key] for key in keys[run]]
            inputs = [_inputs(recipe, probes) for recipe in batch]
            plan.shards.append(
                PlannedShard(
                    shard_name(split, len(plan.shards), settings.to),
                    split,
                    FileSamples(batch),
                    sum(sizes[key] for key in keys[run]),
                    sure,
                    code and digest([code, settings.to_json(), split, sure, inputs]),
                )
            )


def _inputs(recipe: Recipe, probes: Mapping[Item, Probe]) -> list[Any]:
    """All that a sample's bytes depend on. The affine is covered by its file's stamp."""
    constants = {name: str(value) for name, value in recipe.constants.items() if name != "affine"}
    parts = [
        (name, part.item.name, part.rgb, probes[part.item].stamps)
        for name, parts in recipe.parts.items()
        for part in parts
    ]
    return [recipe.key, constants, parts]
