"""Plan the conversion of a folder from its headers alone, in four stages.

1. The layout groups the files into cases.
2. `_samples` gives each case a label and a recipe, and refuses those that cannot be used.
3. `_cohort` compares them with the stored samples, and deals the splits and folds.
4. `_plan` settles the types, and cuts what must be written into shards.

Only the first two change the layout's cases. The others just add warnings.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.conversion.cells import Row
from shardloader.conversion.messages import refusal, warn
from shardloader.conversion.plan import entries, field_sets, fitting, labels, modalities, predict
from shardloader.conversion.plan.hashes import transform_digest
from shardloader.conversion.plan.headers import Probe, Survey
from shardloader.conversion.plan.meaning import finisher_for, require_roles_to_fit
from shardloader.conversion.plan.plan import ConversionPlan, FileSamples, Previous
from shardloader.conversion.plan.recipes import (
    Part,
    Recipe,
    mixed_colours,
    on_one_grid,
    write_recipe,
)
from shardloader.conversion.plan.roster import Roster
from shardloader.conversion.plan.tree_cohort import TreeCohort
from shardloader.conversion.plan.tree_shards import cut_shards, file_samples
from shardloader.conversion.plan.update_checks import check_update, known_classes
from shardloader.conversion.preprocess.finishing import Finisher
from shardloader.conversion.run.task import TaskRunner
from shardloader.conversion.settings import ConversionSettings
from shardloader.conversion.withdrawals import Withdrawals
from shardloader.errors import SourceError
from shardloader.roles.guess import Hints
from shardloader.roles.names import IMAGE
from shardloader.schema import Field, Role
from shardloader.shards.settling import hints_in
from shardloader.sizes import format_size
from shardloader.sources import layouts, subjects
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case, Layout, Problem, SourceTree, annotations_in
from shardloader.sources.listing import some

_WITHDRAWN = "removed earlier"


@dataclass(frozen=True)
class _TreeSamples:
    """The layout's usable cases, with each one's recipe and predicted fields by key.

    `steering` has the cells that only steer the split, and `corrections` those that the table of
    labels gives stored samples whose files are gone.
    """

    layout: Layout
    probes: Mapping[Item, Probe]
    roster: Roster
    recipes: Mapping[str, Recipe]
    shapes: Mapping[str, Mapping[str, Field]]
    finisher: Finisher
    classes: list[str]
    table: Path | None
    steering: Mapping[str, Row]
    corrections: Mapping[str, Row]


def plan_tree(
    root: Path,
    found: Survey,
    settings: ConversionSettings,
    max_bytes: int,
    runner: TaskRunner | None,
    previous: Previous,
) -> ConversionPlan:
    """Without a `runner`, as in a dry run, nothing is measured that needs voxels."""
    if not found.items:
        seen = [f"{path.name} ({reason})" for path, reason in found.ignored + found.unlistable]
        passed = f" Passed over: {some(seen, 10)}." if seen else ""
        raise SourceError(f"{root} holds no image or array files.{passed}")
    probes = {item: probe for item, probe in found.probes.items() if isinstance(probe, Probe)}

    def share_a_grid(items: Sequence[Item]) -> bool:
        return on_one_grid([probes[item].header for item in items if item in probes])

    headers = {item: probe.header for item, probe in probes.items()}
    allows_gaps = settings.missing_modality == "zeros"
    tree = SourceTree(root, found.items, share_a_grid, headers, allows_gaps, settings.roles)
    layout = Layout(settings.layout)
    try:
        layout = layouts.arrange(tree, settings.layout, settings.fields)
        samples = _samples(root, layout, probes, settings, max_bytes, previous)
        problems = _unless_withdrawn(_problems(root, layout, found), previous.withdrawn)
        cohort = _cohort(samples, problems, settings, previous)
        plan = _plan(_fitted(samples, cohort, runner), cohort, problems, settings, found)
    except SourceError as error:
        if not (problems := _problems(root, layout, found)):
            raise
        others = refusal(problems, "Only headers were read so far.")
        raise SourceError(f"{error}\nAlso {others}") from error
    finally:
        warn(layout.warnings)
    if plan.forecast and settings.transform is None and not previous.kept:
        require_roles_to_fit(settings, plan.forecast)
    check_update(plan, cohort, settings, found)
    return plan


def _samples(
    root: Path,
    layout: Layout,
    probes: Mapping[Item, Probe],
    settings: ConversionSettings,
    max_bytes: int,
    previous: Previous,
) -> _TreeSamples:
    roster = Roster.of(root, layout.cases, probes, previous)
    layout.cases += roster.stand_ins.values()
    table, steering = labels.join_table(root, layout, settings)
    roster.identify(previous.withdrawn, layout.warnings if settings.deals else [])
    _leave_out(layout, [one.case for one in roster.candidates if one.is_withdrawn])
    recipes = _write_recipes(layout, probes, settings.roles, max_bytes)
    known = known_classes(previous, settings, layout.cases)
    classes, corrections = labels.add_labels(layout, recipes, roster, table, known)
    finisher = finisher_for(_hints(layout, recipes, probes, settings), settings.like)
    finisher = replace(finisher, steps=fitting.previous_figures(settings.preprocess, previous))
    shapes = predict.sample_fields(layout, recipes, finisher)
    layout.cases = [case for case in layout.cases if case.key in shapes]
    field_sets.separate(layout, recipes, annotations_in(settings.roles) | {"label"})
    usable = {case.key: recipes[case.key] for case in layout.cases}
    return _TreeSamples(
        layout, probes, roster, usable, shapes, finisher, classes, table, steering, corrections
    )


def _hints(
    layout: Layout,
    recipes: Mapping[str, Recipe],
    probes: Mapping[Item, Probe],
    settings: ConversionSettings,
) -> Hints:
    hints = hints_in(settings.to_json(), _described(layout, recipes))
    firsts = next(iter(recipes.values())).parts if recipes else {}
    in_files = {n: probes[parts[0].item].header.channels for n, parts in firsts.items()}
    named = {name: channels for name, channels in hints.channels.items() if channels}
    return replace(hints, channels=in_files | named)


def _described(layout: Layout, recipes: Mapping[str, Recipe]) -> dict[str, Any]:
    return {
        "layout": layout.name,
        "bare_arrays": all(recipe.kind == "array" for recipe in recipes.values()),
        "channels": layout.channels,
        "mask_classes": layout.mask_classes,
    }


def _cohort(
    samples: _TreeSamples,
    problems: Sequence[Problem],
    settings: ConversionSettings,
    previous: Previous,
) -> TreeCohort:
    code = transform_digest(settings.transform)
    planned = [
        entries.entry_of(candidate, recipe, samples.probes, settings, code, samples.finisher.orders)
        for candidate in samples.roster.candidates
        if (recipe := samples.recipes.get(candidate.case.key))
    ]
    cohort = TreeCohort(planned, previous, samples.classes)
    cohort.take_over(samples.roster, samples.corrections, {problem.key for problem in problems})
    for entry in cohort.entries:
        entry.row |= samples.steering.get(entry.key, {})
    samples.layout.warnings += cohort.deal(settings, samples.roster)
    found_subjects = {entry.row["subject"] for entry in cohort.in_source}
    if settings.deals and len(found_subjects) == len(samples.recipes):
        _warn_of_grouped_names(samples.layout, samples.classes)
    return cohort


def _fitted(samples: _TreeSamples, cohort: TreeCohort, runner: TaskRunner | None) -> _TreeSamples:
    """With the figures of the training split, if preprocessing needs any."""
    steps, judge = samples.finisher.steps, samples.finisher.judge
    if not (steps and steps.needs_figures and samples.recipes):
        return samples
    by_split = defaultdict(list)
    for entry in cohort.in_source:
        by_split[entry.row.get("split")].append(samples.recipes[entry.key])
    steps = fitting.fit_to_files(steps, judge, fitting.training_members(by_split), runner)
    finisher = replace(samples.finisher, steps=steps)
    shapes = predict.sample_fields(samples.layout, samples.recipes, finisher)
    return replace(samples, finisher=finisher, shapes=shapes)


def _plan(
    samples: _TreeSamples,
    cohort: TreeCohort,
    problems: list[Problem],
    settings: ConversionSettings,
    found: Survey,
) -> ConversionPlan:
    layout, steps, recipes = samples.layout, samples.finisher.steps, samples.recipes.values()
    fields = predict.merge(layout, samples.shapes)
    in_table = {name for recipe in recipes for name in entries.fields_in_table(recipe, settings)}
    if settings.transform is None:
        in_table.add("key")
    order = samples.finisher.orders.get(IMAGE, range(len(layout.channels)))
    described = {
        **_described(layout, samples.recipes),
        "channels": [layout.channels[place] for place in order if layout.channels],
        "table": samples.table and samples.table.name,
        "figures": steps and steps.figures and steps.figures.to_json(),
        "transform": settings.transform and transform_digest(settings.transform),
    }
    table = samples.table and Path(os.path.abspath(samples.table))
    plan = ConversionPlan(
        cohort,
        samples.finisher,
        fields=fields,
        forecast=predict.forecast(fields, samples.shapes, samples.finisher.judge.hints),
        table_fields=[name for name in fields if name in in_table],
        classes=samples.classes,
        source={name: value for name, value in described.items() if value},
        problems=problems,
        leftovers=_leftovers(layout, samples.probes) if problems else [],
        ignored=[entry for entry in found.ignored + layout.ignored if entry[0] != table],
        exact=not (settings.transform or settings.codec or predict.is_bound(steps)),
    )
    cut_shards(plan, cohort, samples.recipes, samples.shapes, samples.probes, settings)
    return plan


def _leave_out(layout: Layout, withdrawn: Sequence[Case]) -> None:
    """Not even their faults are reported, since the manifest would record their names."""
    keys = {case.key for case in withdrawn}
    layout.cases = [case for case in layout.cases if case.key not in keys]
    layout.problems = [problem for problem in layout.problems if problem.key not in keys]
    layout.ignored += [(item.path, _WITHDRAWN) for case in withdrawn for item in case.all_items]


def _unless_withdrawn(problems: list[Problem], withdrawn: Withdrawals) -> list[Problem]:
    return [p for p in problems if not withdrawn.mentioned_in(p.key)] if withdrawn else problems


def _warn_of_grouped_names(layout: Layout, classes: Sequence[str]) -> None:
    if found := subjects.grouped_by_name([case.key for case in layout.cases], len(classes)):
        layout.warnings.append(f"{found[0]} {subjects.way_to_group(layout.cases, found[1])}")


def _problems(root: Path, layout: Layout, found: Survey) -> list[Problem]:
    """Unreadable files count unless the layout has no use for them."""
    unused = {path for path, _ in layout.ignored}
    problems = [Problem(p.relative_to(root).as_posix(), text) for p, text in found.unlistable]
    problems += [
        probe
        for item, probe in found.probes.items()
        if isinstance(probe, Problem) and item.path not in unused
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
    return [file_samples([recipe], probes) for recipe in recipes]


def _write_recipes(
    layout: Layout, probes: Mapping[Item, Probe], roles: Mapping[str, Role], max_bytes: int
) -> dict[str, Recipe]:
    headers = {item: probe.header for item, probe in probes.items()}
    to_rgb = mixed_colours(layout.cases, headers)
    recipes = {}
    for case in layout.cases:
        if not all(item in probes for item in case.all_items):
            continue
        layout.warnings += [text for item in case.all_items for text in headers[item].warnings]
        try:
            recipe = write_recipe(case, headers, to_rgb, roles, layout.warnings)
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
