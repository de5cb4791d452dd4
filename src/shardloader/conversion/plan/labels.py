"""Choose a tree's label table, and turn labels and columns into field values."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from shardloader.cohort.cells import Row
from shardloader.cohort.splits import check_split_name
from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import TABLE_ROW, Case, Label, Layout, folders_of, stem_of
from shardloader.sources.listing import some
from shardloader.sources.tables import bids, matching
from shardloader.sources.tables.columns import Table, read_table

_PARTICIPANTS = "participants.tsv"
_UNASKED = (_PARTICIPANTS, "labels.csv", "labels.tsv", "labels.xlsx")


def join_table(
    root: Path, layout: Layout, settings: ConversionSettings, *, had_table: bool
) -> tuple[Path | None, dict[str, Row]]:
    """Give the cases their labels, columns and stated splits.

    If the stored samples `had_table`, new folders do not take its place.
    Returns the table that was used, and each case's cells that only steer the split.
    """
    if had_table and not (settings.labels or settings.columns or settings.subject_column):
        for case in layout.cases:
            case.label = None
    steering = [*settings.stratify_columns, *filter(None, [settings.split_column])]
    extra = [n for n in dict.fromkeys(steering) if n not in settings.columns + settings.dicom_tags]
    cases = list(layout.cases)
    table = _apply_table(root, layout, replace(settings, columns=settings.columns + extra))
    for case in cases:
        if had_table and not _has_row(case) and not all(item.files for item in case.all_items):
            case.label = None  # It keeps the stored one, which a table may have corrected.
    if settings.split_column:
        layout.cases = [c for c in layout.cases if _takes_split(c, settings.split_column, layout)]
        _require_one_spelling({case.split for case in layout.cases if case.split}, table)
    if not extra:
        return table, {}
    steered = {}
    for case in layout.cases:
        found = {name: case.columns.pop(name) for name in extra if name in case.columns}
        steered[case.key] = {n: found[n] for n in settings.stratify_columns if n in found}
    return table, steered


def _has_row(case: Case) -> bool:
    return any(subject.startswith(TABLE_ROW) for subject in case.subjects)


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


def _apply_table(root: Path, layout: Layout, settings: ConversionSettings) -> Path | None:
    """Join the table that was given, or one that the tree brings along. Returns the one used."""
    wanted = [*settings.columns, *filter(None, [settings.subject_column])]
    asked = bool(settings.labels or settings.id_column or settings.label_columns or wanted)
    path = settings.labels or _own_table(root, layout)
    if path and not asked and any(case.label is not None for case in layout.cases):
        layout.warnings.append(f"{path} is not used: labels come from folders. Pass --labels.")
        return None
    try:
        found = _read(root, path, layout, settings, wanted, need_label=asked and not wanted)
    except SourceError as error:
        if asked:
            raise
        layout.warnings.append(f"The table is not used: {error}")
        return None
    if found is None:
        if asked:
            raise ValueError(f"Columns were named, but {root} has no table. Pass --labels TABLE.")
        return None
    path, table = found
    if not asked and not table.label_columns:
        others = some(name for name in table.column_names if name != table.id_column)
        layout.warnings.append(f"{path} gives no label. Pick --label-column from: {others}.")
        return None
    if not asked and path.name != _PARTICIPANTS and not matching.match_rows(layout.cases, table):
        layout.warnings.append(
            f"{path} is not used: its ids match no sample. If they are paths from another folder, "
            "pass it as --labels."
        )
        return None
    nan_labels = (settings.missing_label or ("nan" if settings.na_values else "fail")) == "nan"
    matching.join(
        layout, path, table, settings.columns, settings.subject_column, nan_labels=nan_labels
    )
    return path


def _read(
    root: Path,
    path: Path | None,
    layout: Layout,
    settings: ConversionSettings,
    wanted: list[str],
    *,
    need_label: bool,
) -> tuple[Path, Table] | None:
    """The table at `path`, unless BIDS' tables of sessions or scans have a column that is used."""
    read = partial(read_table, columns=wanted, na_values=settings.na_values, need_label=need_label)
    label_columns, visits = settings.label_columns, None
    is_participants = path is not None and path.name == _PARTICIPANTS
    id_column = settings.id_column or ("participant_id" if is_participants else None)
    if not settings.labels and not settings.id_column and (is_participants or path is None):
        visits = _visit_table(root, layout)
    if visits and path and not label_columns:  # Only the participants' label is ever guessed.
        label_columns = read_table(path, id_column, need_label=False).label_columns
        label_columns = [name for name in label_columns if name not in wanted]
    if visits and visits.gives_any([*label_columns, *wanted]):
        for case in layout.cases:  # The rows are cases now, and no longer tie a subject together.
            case.subjects += filter(None, [words.subject_in(stem_of(case.first))])
        return visits.path, read(visits.path, bids.KEY, label_columns, sheets=[visits.sheet])
    if visits and not settings.label_columns and not wanted:
        layout.warnings.append(
            f"{visits.path} are not used. For --label-column or --column, they have: "
            f"{some(visits.own_columns)}."
        )
    return (path, read(path, id_column, settings.label_columns)) if path else None


def _visit_table(root: Path, layout: Layout) -> bids.VisitTable | None:
    try:
        return bids.visit_table(root, layout.cases)
    except SourceError as error:
        layout.warnings.append(f"The tables of sessions and scans are not used: {error}")
        return None


def _own_table(root: Path, layout: Layout) -> Path | None:
    """Look in the root, and down through folders that only wrap the dataset."""
    folder, chains = root, {folders_of(case.first) for case in layout.cases}
    while True:
        if found := next((folder / name for name in _UNASKED if (folder / name).is_file()), None):
            return found
        below = {chain[:1] for chain in chains}
        if len(below) != 1 or below == {()}:
            return None
        folder, chains = folder.joinpath(*below.pop()), {chain[1:] for chain in chains}


def path_from(root: Path, table: Path) -> str:
    """Where an update looks for the table. Shards get shared, so this is no absolute path."""
    return (
        Path(os.path.relpath(table, root)).as_posix() if table.drive == root.drive else table.name
    )


def add_labels(
    layout: Layout, recipes: Mapping[str, Recipe], table: Path | None, known_classes: Sequence[str]
) -> list[str]:
    """Put labels and columns into the recipes. Returns the classes."""
    classes = _fill_recipes(layout, recipes, table)
    _warn_of_unlabelled_splits(layout, recipes, table)
    return _keep_class_numbers(classes, known_classes, recipes)


def _warn_of_unlabelled_splits(
    layout: Layout, recipes: Mapping[str, Recipe], table: Path | None
) -> None:
    """Those that a table leaves out were named when it was joined."""
    labelled = {
        c.split for c in layout.cases if c.key in recipes and "label" in recipes[c.key].constants
    }
    if not labelled:
        return
    lacking = defaultdict(list)
    for case in layout.cases:
        if case.split not in labelled and case.first.files and (not table or _has_row(case)):
            lacking[case.split].append(case.key)
    for split, keys in lacking.items():
        layout.warnings.append(
            f"The split {split!r} has no label, as it has no class folders ({some(keys, 3)}). If "
            "a table has its ids and classes, pass --labels TABLE."
        )


def _keep_class_numbers(
    classes: list[str], known: Sequence[str], recipes: Mapping[str, Recipe]
) -> list[str]:
    """The `known` classes keep their numbers, and new ones follow them."""
    if not (classes and known):
        has_numbers = any("label" in recipe.constants for recipe in recipes.values())
        return classes if has_numbers else list(known)
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*known, *classes]))}
    for recipe in recipes.values():
        if "label" in recipe.constants:
            recipe.constants["label"] = np.int64(numbers[classes[recipe.constants["label"]]])
    return list(numbers)


def _fill_recipes(layout: Layout, recipes: Mapping[str, Recipe], table: Path | None) -> list[str]:
    """Put each case's label and columns into its recipe. Returns the classes."""
    found = [case.label for case in layout.cases if case.label is not None]
    if not any(case.label is not None and case.key in recipes for case in layout.cases):
        found = []  # Only unreadable files lay in what looked like class folders.
    owner = next((recipe for recipe in recipes.values() if "label" in recipe.arrays), None)
    if found and owner:
        if table:
            raise SourceError(f"{owner.title} and {table} both give a label. Use --column instead.")
        layout.warnings.append(f"{owner.title} holds a label, so folders did not become labels.")
        layout.name = "files" if layout.name == "classes" else layout.name
        found = []
    textual = any(isinstance(label, str) for label in found)
    classes = sorted({str(label) for label in found}) if textual else []
    indices = {name: index for index, name in enumerate(classes)}
    rows = {}
    for case in layout.cases:
        row: dict[str, Label] = dict(case.columns)
        if found and case.label is not None:
            row["label"] = indices[str(case.label)] if textual else case.label
        rows[case.key] = row
    for name in dict.fromkeys(name for row in rows.values() for name in row):
        keys = [key for key, row in rows.items() if name in row and key in recipes]
        for key, value in zip(keys, _one_type([rows[key][name] for key in keys]), strict=True):
            if name in recipes[key].arrays:
                raise SourceError(f"The column {name!r} is also the name of a field. Rename it.")
            recipes[key].constants[name] = value
    return classes


def _one_type(cells: Sequence[Label]) -> list[object]:
    """All as text, as int64 or as float64. A tuple becomes a vector."""
    parts = [part for cell in cells for part in (cell if isinstance(cell, tuple) else [cell])]
    dtype = np.int64 if all(isinstance(part, int) for part in parts) else np.float64
    if any(isinstance(cell, tuple) for cell in cells):
        return [np.array(cell, dtype) for cell in cells]
    if any(isinstance(part, str) or 2**63 <= abs(part) < np.inf for part in parts):
        return [str(cell) for cell in cells]
    return [dtype(part) for part in parts]
