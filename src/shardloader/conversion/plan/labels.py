"""Choose a tree's label table, and turn labels and columns into field values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.sources.layouts.cases import Layout, folders_of
from shardloader.sources.listing import some
from shardloader.sources.tables import matching
from shardloader.sources.tables.columns import read_table

_UNASKED = ("participants.tsv", "labels.csv", "labels.tsv", "labels.xlsx")


def apply_table(root: Path, layout: Layout, settings: ConversionSettings) -> Path | None:
    """Join the table that was given, or one that the tree brings along. Returns the one used."""
    wanted = [*settings.columns, *filter(None, [settings.subject_column])]
    asked = bool(settings.labels or settings.id_column or settings.label_column or wanted)
    path = settings.labels or _own_table(root, layout)
    if path is None:
        if asked:
            raise ValueError(f"Columns were named, but {root} has no table. Pass --labels TABLE.")
        return None
    if not asked and any(case.label is not None for case in layout.cases):
        layout.warnings.append(f"{path} is not used: labels come from folders. Pass --labels.")
        return None
    id_column = settings.id_column or ("participant_id" if path.name == _UNASKED[0] else None)
    try:
        table = read_table(
            path, id_column, settings.label_column, wanted, need_label=asked and not wanted
        )
    except SourceError as error:
        if asked:
            raise
        layout.warnings.append(f"The table is not used: {error}")
        return None
    if not asked and table.label_column is None:
        others = some(name for name in table.column_names if name != table.id_column)
        layout.warnings.append(f"{path} gives no label. Pick --label-column from: {others}.")
        return None
    if not asked and path.name != _UNASKED[0] and not matching.match_rows(layout.cases, table):
        layout.warnings.append(f"{path} is not used: its ids match no sample.")
        return None
    matching.join(layout, path, table, settings.columns, settings.subject_column)
    return path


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


def add_labels(layout: Layout, recipes: Mapping[str, Recipe], table: Path | None) -> list[str]:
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
        row = dict(case.columns)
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


def _one_type(cells: Sequence[str | int | float]) -> list[object]:
    if any(isinstance(cell, str) or 2**63 <= abs(cell) < np.inf for cell in cells):
        return [str(cell) for cell in cells]
    dtype = np.int64 if all(isinstance(cell, int) for cell in cells) else np.float64
    return [dtype(cell) for cell in cells]
