"""Plan the conversion of a folder from its headers alone."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.conversion.messages import refusal, warn
from shardloader.conversion.plan import entries, field_sets, fitting, modalities, predict
from shardloader.conversion.plan.cohort import Entry, TreeCohort
from shardloader.conversion.plan.fingerprints import digest, transform_digest
from shardloader.conversion.plan.headers import Probe, Survey
from shardloader.conversion.plan.plan import (
    ConversionPlan,
    Earlier,
    FileSamples,
    PlannedShard,
    cut,
    default_shard_size,
)
from shardloader.conversion.plan.recipes import (
    Part,
    Recipe,
    mixed_colours,
    on_one_grid,
    write_recipe,
)
from shardloader.conversion.plan.roster import Roster
from shardloader.conversion.run.task import TaskRunner
from shardloader.conversion.settings import ConversionSettings
from shardloader.conversion.stored import StoredVersion
from shardloader.conversion.withdrawals import Withdrawals
from shardloader.errors import ShardLoaderError, SourceError
from shardloader.schema import Field
from shardloader.shards.manifest import Manifest
from shardloader.sizes import format_size
from shardloader.sources import layouts, subjects
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case, Layout, Problem, SourceTree
from shardloader.sources.listing import some

# Opening and decoding a file takes about as long as writing this many bytes.
_LEAST_WEIGHT = 8000
WITHDRAWN = "removed earlier"


def plan_tree(
    root: Path,
    found: Survey,
    settings: ConversionSettings,
    max_bytes: int,
    runner: TaskRunner | None,
    earlier: Earlier,
) -> ConversionPlan:
    """Without a `runner`, as in a dry run, nothing is read but headers."""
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
        return _plan(root, layout, found, probes, settings, max_bytes, runner, earlier)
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
    runner: TaskRunner | None,
    earlier: Earlier,
) -> ConversionPlan:
    roster = Roster.of(root, layout.cases, probes, earlier)
    layout.cases += roster.stand_ins.values()
    table, steering = entries.join_table(root, layout, settings)
    roster.identify(earlier.withdrawn, layout.warnings if settings.deals else [])
    _leave_out(layout, [one.case for one in roster.candidates if one.is_withdrawn])
    recipes = _write_recipes(layout, probes, max_bytes)
    kept = earlier.kept and earlier.kept.manifest
    known_classes = kept.classes if kept and _same_label(kept, settings) else []
    classes, corrections = entries.add_labels(layout, recipes, roster, table, known_classes)
    steps = fitting.earlier_figures(settings.preprocess, earlier)
    shapes = predict.sample_fields(layout, recipes, steps)
    layout.cases = [case for case in layout.cases if case.key in shapes]
    field_sets.separate(layout, recipes)
    problems = _unless_withdrawn(_problems(root, layout, found), earlier.withdrawn)

    code, usable = transform_digest(settings.transform), {case.key for case in layout.cases}
    planned = [
        entries.entry_of(candidate, recipes[candidate.case.key], probes, settings, code)
        for candidate in roster.candidates
        if candidate.case.key in usable
    ]
    cohort = TreeCohort(planned.copy(), earlier, classes)
    cohort.take_over(roster, corrections, {problem.key for problem in problems})
    for entry in cohort.entries:
        entry.row |= steering.get(entry.key, {})
    layout.warnings += cohort.deal(settings, roster)
    if settings.deals and len({entry.row["subject"] for entry in planned}) == len(planned):
        _warn_of_grouped_names(layout, classes)

    if steps and steps.needs_figures and planned:
        by_split = defaultdict(list)
        for entry in planned:
            by_split[entry.row.get("split")].append(recipes[entry.key])
        steps = fitting.fit_to_files(steps, fitting.training_members(by_split), runner)
        shapes = predict.sample_fields(layout, {key: recipes[key] for key in shapes}, steps)

    plan = ConversionPlan(cohort, classes=classes, problems=problems, preprocess=steps)
    used = table and Path(os.path.abspath(table))
    plan.ignored = [entry for entry in found.ignored + layout.ignored if entry[0] != used]
    plan.leftovers = _leftovers(layout, probes) if plan.problems else []
    plan.fields = predict.merge(layout, shapes)
    in_table = {n for key in usable for n in entries.fields_in_table(recipes[key], settings)}
    plan.table_fields = [name for name in plan.fields if name in in_table]
    plan.table_fields += ["key"] * (settings.transform is None)
    plan.exact = settings.transform is None and not (
        settings.codec or predict.is_bound(settings.preprocess)
    )
    _cut_shards(plan, cohort, recipes, shapes, probes, settings, code)
    described = {
        "layout": layout.name,
        "bare_arrays": all(recipe.kind == "array" for recipe in recipes.values()),
        "channels": layout.channels,
        "mask_classes": layout.mask_classes,
        "table": table and table.name,
        "figures": steps and steps.figures and steps.figures.to_json(),
        "transform": settings.transform and code,
    }
    plan.source = {name: value for name, value in described.items() if value}
    if earlier.prune and found.unlistable:
        raise SourceError(f"{found.unlistable[0][1]} --prune would take its samples for gone.")
    if earlier.kept and planned:
        _require_labels(earlier.kept, planned)
    if earlier.kept and len(cohort.entries) > len(planned):
        _require_alike(earlier.kept.manifest, plan, settings, cohort.gone)
    return plan


def _leave_out(layout: Layout, withdrawn: Sequence[Case]) -> None:
    """Not even their faults are reported, since the manifest would record their names."""
    keys = {case.key for case in withdrawn}
    layout.cases = [case for case in layout.cases if case.key not in keys]
    layout.problems = [problem for problem in layout.problems if problem.key not in keys]
    layout.ignored += [(item.path, WITHDRAWN) for case in withdrawn for item in case.all_items]


def _unless_withdrawn(problems: list[Problem], withdrawn: Withdrawals) -> list[Problem]:
    return [p for p in problems if not withdrawn.mentioned_in(p.key)] if withdrawn else problems


def _same_label(manifest: Manifest, settings: ConversionSettings) -> bool:
    """Naming the column that was guessed before changes nothing."""
    now = settings.to_json().get("label_column")
    return bool(manifest.settings.get("label_column", now) == now)


def _require_labels(version: StoredVersion, planned: Sequence[Entry]) -> None:
    """A table that was found unasked may since have been moved, or have become unreadable."""
    had_table = "table" in version.manifest.source and "label" in version.table.column_names
    if had_table and all(entry.label is None for entry in planned):
        raise ShardLoaderError(
            f"{version.folder} has labels from {version.manifest.source['table']}, but the source "
            "gives none now. Pass --labels and --label-column, or --overwrite to drop them."
        )


def _require_alike(
    manifest: Manifest, plan: ConversionPlan, settings: ConversionSettings, gone: Sequence[str]
) -> None:
    """Samples that cannot be read again must still mean the same as the others."""
    label_kinds_differ = "label" in manifest.fields and bool(manifest.classes) != bool(plan.classes)
    changed = ["label"] * (label_kinds_differ or not _same_label(manifest, settings))
    compared = ("channels", "transform") if manifest.table else ("channels",)
    changed += [name for name in compared if manifest.source.get(name) != plan.source.get(name)]
    if changed and plan.fields:
        way_out = f"Restore {some(gone, 5)}, or pass --prune." if gone else "Mend the bad files."
        raise ShardLoaderError(
            f"The {changed[0]} would change, but some stored samples cannot be read again, and "
            f"would keep the old {changed[0]}. {way_out}"
        )


def _warn_of_grouped_names(layout: Layout, classes: Sequence[str]) -> None:
    if found := subjects.grouped_by_name([case.key for case in layout.cases], len(classes)):
        layout.warnings.append(f"{found[0]} {subjects.way_to_group(layout.cases, found[1])}")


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


def _leftovers(layout: Layout, probes: Mapping[Item, Probe]) -> list[FileSamples]:
    """The files of refused cases, each alone, since they may have faults of their own."""
    used = {item for case in layout.cases for item in case.all_items}
    unused = {path for path, _ in layout.ignored}
    recipes = [
        Recipe(item.name, probe.header.kind, {"image": [Part(item)]}, probe.header.arrays)
        for item, probe in probes.items()
        if item not in used and item.path not in unused
    ]
    return [_file_samples([recipe], probes) for recipe in recipes]


def _file_samples(recipes: Sequence[Recipe], probes: Mapping[Item, Probe]) -> FileSamples:
    states = []
    for recipe in recipes:
        items = [part.item for parts in recipe.parts.values() for part in parts]
        states.append([pair for i in items for pair in zip(i.files, probes[i].states, strict=True)])
    return FileSamples(recipes, states)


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
    cohort: TreeCohort,
    recipes: Mapping[str, Recipe],
    shapes: Mapping[str, Mapping[str, Field]],
    probes: Mapping[Item, Probe],
    settings: ConversionSettings,
    code: str | None,
) -> None:
    """A shard holds samples of one split, since only those surely have the same fields."""
    splits, sizes = defaultdict(list), {}
    for entry in cohort.entries:
        if entry.to_write:
            splits[entry.row.get("split")].append(entry.key)
            sizes[entry.key] = len(entry.key) + predict.stored_size(shapes[entry.key], plan.fields)
    items = {p.item for key in sizes for parts in recipes[key].parts.values() for p in parts}
    plan.source_bytes = sum(state.size for item in items for state in probes[item].states)
    plan.largest_sample = max(sizes.values(), default=0)
    least = 0 if settings.shard_size else _LEAST_WEIGHT
    limit = settings.shard_size or default_shard_size(sum(max(n, least) for n in sizes.values()))
    first_number, options = cohort.earlier.first_number, settings.to_json()
    if plan.preprocess and plan.preprocess.figures:
        options["figures"] = plan.preprocess.figures.to_json()
    for split, keys in splits.items():
        fields = {name: plan.fields[name] for name in shapes[keys[0]]}
        sure = predict.starting_fields(fields, recipes[keys[0]], settings)
        for run in cut([max(sizes[key], least) for key in keys], limit):
            batch = [recipes[key] for key in keys[run]]
            inputs = [_inputs(recipe, probes) for recipe in batch]
            plan.shards.append(
                PlannedShard(
                    first_number + len(plan.shards),
                    _file_samples(batch, probes),
                    sum(sizes[key] for key in keys[run]),
                    sure,
                    # Format 1 recorded a digest of these, so their form must stay.
                    code and digest([code, options, split, sure, inputs]),
                    in_table=entries.fields_in_table(batch[0], settings),
                )
            )


def _inputs(recipe: Recipe, probes: Mapping[Item, Probe]) -> list[Any]:
    constants = {name: str(value) for name, value in recipe.constants.items() if name != "affine"}
    return [recipe.key, constants, entries.parts_of(recipe, probes)]
