"""From a tree's cases to entries of the table: their labels, their cells and their stamps."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.conversion.cells import COHORT_COLUMNS, STAMP, Row
from shardloader.conversion.plan import labels
from shardloader.conversion.plan.cohort import Entry
from shardloader.conversion.plan.fingerprints import digest
from shardloader.conversion.plan.headers import Probe
from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.plan.roster import Candidate, Roster
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case, Layout
from shardloader.sources.splits import check_split_name


def join_table(
    root: Path, layout: Layout, settings: ConversionSettings
) -> tuple[Path | None, dict[str, Row]]:
    """Give the cases their labels, columns and stated splits.

    Returns the table that was used, and each case's cells that only steer the split.
    """
    steering = [*settings.stratify_columns, *filter(None, [settings.split_column])]
    extra = [n for n in dict.fromkeys(steering) if n not in settings.columns + settings.dicom_tags]
    table = labels.apply_table(root, layout, replace(settings, columns=settings.columns + extra))
    if settings.split_column:
        layout.cases = [c for c in layout.cases if _takes_split(c, settings.split_column, layout)]
        _require_one_spelling({case.split for case in layout.cases if case.split}, table)
    steered = {}
    for case in layout.cases if extra else ():
        found = {name: case.columns.pop(name) for name in extra if name in case.columns}
        steered[case.key] = {n: found[n] for n in settings.stratify_columns if n in found}
    return table, steered


def _require_one_spelling(splits: Collection[str], table: Path | None) -> None:
    spellings: dict[str, str] = {}
    for split in sorted(splits):
        if (other := spellings.setdefault(split.lower(), split)) != split:
            raise SourceError(f"{table} has the splits {other!r} and {split!r}. Spell them alike.")


def _takes_split(case: Case, column: str, layout: Layout) -> bool:
    if column not in case.columns:
        return True  # The table leaves out its whole split, which it keeps.
    cell = case.columns[column]
    if cell == "" or cell != cell:
        layout.refuse(case.key, f"{case.key} has an empty cell in the split column {column!r}.")
        return False
    try:
        check_split_name(str(cell))
    except ValueError as error:
        layout.refuse(case.key, f"{case.key}, in the split column {column!r}: {error}")
        return False
    case.split = str(cell)
    return True


def add_labels(
    layout: Layout,
    recipes: Mapping[str, Recipe],
    roster: Roster,
    table: Path | None,
    known_classes: Sequence[str],
) -> tuple[list[str], dict[str, Row]]:
    """Put labels and columns into the recipes, and take the stand-ins out of the layout.

    Returns the classes, and the cells that the table has for each stand-in.
    """
    joined = {c.key: Recipe(c.key, "array") for c in layout.cases if c.key in roster.stand_ins}
    everyone = {**recipes, **joined}
    classes = _keep_class_numbers(
        labels.add_labels(layout, everyone, table), known_classes, everyone
    )
    layout.cases = [case for case in layout.cases if case.key not in roster.stand_ins]
    layout.problems = [p for p in layout.problems if p.key not in roster.stand_ins]
    return classes, {key: recipe.constants for key, recipe in joined.items()}


def _keep_class_numbers(
    classes: list[str], known: Sequence[str], recipes: Mapping[str, Recipe]
) -> list[str]:
    """The `known` classes keep their numbers, and new ones follow them."""
    if not (classes and known):
        return classes
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*known, *classes]))}
    for recipe in recipes.values():
        if "label" in recipe.constants:
            recipe.constants["label"] = np.int64(numbers[classes[recipe.constants["label"]]])
    return list(numbers)


def table_constants(recipe: Recipe) -> dict[str, Any]:
    """The fields that are known without reading, and fit in a cell."""
    return {
        name: value
        for name, value in recipe.constants.items()
        if name == "label" or not getattr(value, "ndim", 0)
    }


def fields_in_table(recipe: Recipe, settings: ConversionSettings) -> frozenset[str]:
    """A transform may do anything with a field, so its samples are stored as it leaves them."""
    if settings.transform is not None:
        return frozenset()
    return frozenset(table_constants(recipe)).difference(COHORT_COLUMNS)


def entry_of(
    candidate: Candidate,
    recipe: Recipe,
    probes: Mapping[Item, Probe],
    settings: ConversionSettings,
    code: str | None,
) -> Entry:
    """`code` is the transform's digest. Without one there is no stamp, so nothing is reused."""
    in_table = fields_in_table(recipe, settings)
    stored = {n: str(v) for n, v in recipe.constants.items() if n not in in_table and n != "affine"}
    shapes = {name: [info.shape, info.dtype.name] for name, info in recipe.arrays.items()}
    made_from = [
        code,
        recipe.key,
        stored,
        shapes,
        "affine" in recipe.names,
        parts_of(recipe, probes),
    ]
    row = candidate.marks | table_constants(recipe)
    row |= {"split": candidate.case.split, STAMP: code and digest(made_from)}
    read_cells = recipe.arrays if settings.transform is None else None
    return Entry(row, candidate.clues, candidate.case.label, read_cells, candidate.old)


def parts_of(recipe: Recipe, probes: Mapping[Item, Probe]) -> list[Any]:
    """What is known of a sample's files. Their stamps cover their headers, so the affine too."""
    return [
        (name, part.item.name, part.rgb, probes[part.item].stamps)
        for name, parts in recipe.parts.items()
        for part in parts
    ]
