"""Describe a tree's cases as `reconcile` needs them: their subjects, rows and hashes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from shardloader.cohort.cells import (
    COHORT_COLUMNS,
    FILE_NAME,
    FILES,
    ITEMS,
    SAMPLE_HASH,
    SOURCE,
    Row,
    as_text,
)
from shardloader.cohort.cohort import Cohort
from shardloader.cohort.reconcile import Found
from shardloader.cohort.subjects import (
    connect,
    renewed_subject_ids,
    subject_ids_of,
    subject_ids_of_cases,
)
from shardloader.cohort.withdrawals import Scope, Withdrawals
from shardloader.conversion.plan.grids import Turn
from shardloader.conversion.plan.hashes import digest
from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.plan.stored_files import Probes
from shardloader.conversion.previous_version import Previous, channels_as_arrays
from shardloader.conversion.settings import ConversionSettings
from shardloader.roles.names import IMAGE, MASK
from shardloader.schema import MODALITY_PRESENT, is_internal, name_of
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case, folders_of


def found_in(case: Case, probes: Probes) -> Found:
    """With the cells by which it is known again in a later run."""
    items = case.all_items
    stamps = [(item.path.name, probes[item].stamps) for item in items if item in probes]
    source, name = (as_text(text) for text in (case.first.name, case.first.path.name))
    row = {"key": case.key, SOURCE: source, FILE_NAME: name, FILES: digest(stamps)}
    files = [as_text(item.name) for item in items]
    return Found(case.key, row, files=files, is_gone=not all(item.files for item in items))


def stand_in(root: Path, row: Row) -> tuple[Case, Found]:
    """For a stored sample whose files were never recorded: a case to join the table to."""
    name = PurePosixPath(row.get(SOURCE, str(row["key"])))
    item = Item("gone", str(name), root / name.parent / row.get(FILE_NAME, name.name), ())
    case = Case(str(row["key"]), {"image": [item]}, split=row.get("split"))
    own = {column: row[column] for column in ("key", SOURCE, FILE_NAME, FILES) if column in row}
    files = [row[SOURCE]] if SOURCE in row else []
    return case, Found(case.key, own, files=files, same_as=[row.get(SAMPLE_HASH)], is_gone=True)


def identify(
    cases: Sequence[Case],
    found: Mapping[str, Found],
    old_rows: Mapping[str, Row],
    known_ids: Collection[str],
    withdrawn: Withdrawals,
    warnings: list[str],
) -> None:
    """Give each found sample its subject ids, and mark those who were removed.

    `old_rows` are those of the cases whose files are gone. `known_ids` are ids of stored samples
    that the layout has not been shown, so that it may miss what their folders mean.
    """
    all_ids = subject_ids_of_cases(cases, warnings)
    own_ids = {one for ids in all_ids for one in ids}
    for case, ids in zip(cases, all_ids, strict=True):
        folders = [] if ids else [one for one in folders_of(case.first) if one != case.label]
        ids += [one for one in folders if one in known_ids or withdrawn.has("clue", one)]
        if withdrawn.has("clue", case.first.subject):  # It may be the only patient that is here.
            ids.append(str(case.first.subject))
        if (old := old_rows.get(case.key)) is not None:
            # Format 1 recorded no ids, but a key still names its subject's folder.
            folder = case.key.rpartition("/")[0]
            if ITEMS not in old and folder in own_ids:
                ids.append(folder)
            ids = renewed_subject_ids(subject_ids_of(old), ids, is_whole=ITEMS in old)
        found[case.key].subject_ids = list(dict.fromkeys(ids))
    if withdrawn:
        _mark_withdrawn([found[case.key] for case in cases], withdrawn)


def _mark_withdrawn(everyone: Sequence[Found], withdrawn: Withdrawals) -> None:
    uses = Counter(one.row.get(FILES) for one in everyone)

    def is_listed(one: Found, scope: Scope) -> bool:
        if one.is_gone:
            return False  # The removal would have erased it.
        key, source, files = (one.row[name] for name in ("key", SOURCE, FILES))
        return withdrawn.has_sample(scope, key, source, files if uses[files] == 1 else None)

    for group in connect([one.subject_ids for one in everyone]):
        members = [everyone[place] for place in group]
        whole_subject = any(
            withdrawn.has("clue", *one.subject_ids) or is_listed(one, "with subject")
            for one in members
        )
        for one in members:
            one.is_withdrawn = whole_subject or is_listed(one, "alone")


def table_constants(recipe: Recipe) -> dict[str, Any]:
    """The fields that are known without reading, and fit in a cell. One called split is none."""
    return {
        name: value
        for name, value in recipe.constants.items()
        if name != "split" and (name == "label" or not getattr(value, "ndim", 0))
    }


def fields_in_table(recipe: Recipe, settings: ConversionSettings) -> frozenset[str]:
    """A transform may do anything with a field, so its samples are stored as it leaves them."""
    if settings.transform is not None:
        return frozenset()
    return frozenset(table_constants(recipe)).difference(COHORT_COLUMNS)


def arrays_of(recipe: Recipe) -> set[str]:
    count = len(recipe.parts.get(IMAGE, ()))
    present = recipe.constants.get(MODALITY_PRESENT, [True] * count)
    return {*recipe.arrays, *channels_as_arrays(present)}


def with_same_voxels(recipe: Recipe, probes: Probes) -> list[Recipe]:
    """It, and any other that gives the same. A colour picture is the same among grey ones."""
    parts = {
        name: [
            replace(part, rgb=not part.rgb)
            if probes[part.item].header.picture_mode == "rgb" and not part.is_mask
            else part
            for part in own
        ]
        for name, own in recipe.parts.items()
    }
    return [recipe] if parts == recipe.parts else [recipe, replace(recipe, parts=parts)]


def made_from(recipe: Recipe, probes: Probes, settings: ConversionSettings) -> list[Any]:
    """All but the key and the transform that a sample's stored arrays depend on."""
    in_table = fields_in_table(recipe, settings)
    stored = {n: str(v) for n, v in recipe.constants.items() if n not in in_table and n != "affine"}
    shapes = {name: [info.shape, name_of(info.dtype)] for name, info in recipe.arrays.items()}
    has_affine = "affine" in recipe.constants or "affine" in recipe.arrays
    corrections = _corrections(recipe, probes, settings)
    return [stored, shapes, has_affine, parts_of(recipe, probes), *corrections]


def _corrections(recipe: Recipe, probes: Probes, settings: ConversionSettings) -> list[str]:
    """What earlier releases did wrong to such a sample, so that an update does it again."""
    moves = {name: parts[0].move for name, parts in recipe.parts.items() if name != MASK}
    corrections = [name for name, move in moves.items() if isinstance(move, Turn)]
    steps, shapes = settings.preprocess, [info.shape[1:] for info in recipe.arrays.values()]
    is_slice = recipe.kind == "volume" and any(shape.count(1) == 1 for shape in shapes)
    is_cut_to_cube = steps and isinstance(steps.size, tuple) and len(steps.size) == 1
    if is_slice and is_cut_to_cube:
        corrections.append("one slice")
    # A stack's stored --spacing was counted in voxels. As millimetres, it would wipe the stack out.
    has_new_size = any(
        probes[item].header.plain_affine is not None
        and not (item.format == "tiff" and steps and steps.spacing)
        for item in recipe.items
    )
    if has_new_size:
        corrections.append("voxel size")
    return corrections


def parts_of(recipe: Recipe, probes: Probes) -> list[Any]:
    """What is known of a sample's files. Their stamps cover their headers, so the affine too."""
    return [
        (name, part.item.name, part.rgb, probes[part.item].stamps)
        for name, parts in recipe.parts.items()
        for part in parts
    ]


def fill_in_unread(cohort: Cohort, previous: Previous, *, is_final: bool) -> None:
    """Samples that cannot be read keep the cells that the table does not give them anew.

    They get blanks in new columns. If `is_final`, a transform has used their cells for good.
    """
    if not (kept := previous.kept):
        return
    given = {
        name: cell for entry in cohort.entries if entry.found for name, cell in entry.row.items()
    }
    stored = {*COHORT_COLUMNS, "label", *kept.table.column_names}
    blanks = {
        name: "" if isinstance(cell, str) else np.float64(math.nan)
        for name, cell in given.items()
        if not is_internal(name) and name not in stored
    }
    is_any_read = any(entry.is_read for entry in cohort.entries)
    dropped = set(kept.table_fields).difference(given, ["label"]) if is_any_read else set()
    for entry in cohort.entries:
        if entry.old and not entry.is_read:
            old = {name: cell for name, cell in entry.old.items() if name not in COHORT_COLUMNS}
            row = blanks | ((entry.row | old) if is_final else (old | entry.row))
            entry.row = {name: cell for name, cell in row.items() if name not in dropped}
