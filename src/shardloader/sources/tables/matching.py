"""Join a table's rows to cases."""

from __future__ import annotations

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import Any

from shardloader.errors import SourceError
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import (
    STATED_SUBJECT,
    TABLE_ROW,
    Case,
    Layout,
    folders_of,
    stem_of,
    wrapper_depth,
)
from shardloader.sources.listing import some
from shardloader.sources.tables.columns import Table

# One way to read a table's ids: the rule's name, and the id of each case's row, if it has one.
_Reading = tuple[str, list[str | None]]


def _possible_ids(case: Case) -> Iterator[tuple[str, str]]:
    """What a table might call this case, most specific first, each under the rule that gives it."""
    item, folders = case.first, folders_of(case.first)
    stem = stem_of(item)
    yield "key", case.key
    yield "path", "/".join((*folders, item.path.name))
    yield "path without extension", item.name
    yield "file name", item.path.name
    yield "name", case.key.rpartition("/")[2]
    yield "stem", stem
    for depth in range(1, len(folders)):
        yield f"path below level {depth}", "/".join((*folders[depth:], item.path.name))
    cuts = [match.start() for match in re.finditer(r"[-_. ]", stem)]
    for count, cut in reversed(list(enumerate(cuts, 1))):
        yield f"first {count} words", stem[:cut]
    for depth, folder in reversed(list(enumerate(folders))):
        yield f"folder at level {depth}", folder
    for height, folder in enumerate(reversed(folders)):
        yield f"folder at height {height}", folder
    if subject := words.subject_in(item.name):
        yield "subject", subject
        yield "subject without its prefix", subject.removeprefix("sub-")
    if cuts:
        yield "last word", (last := stem[cuts[-1] + 1 :])
        yield "ADNI image number", last.removeprefix("I")


_BY_WHOLE_PATH = ("key", "path", "path without extension")
# Under these rules, two cases with one id are namesakes rather than scans of one subject.
_BY_OWN_NAME = ("file name", "name", "stem", "last word", "ADNI image number", "end of path")


def match_rows(cases: Sequence[Case], table: Table) -> list[_Reading]:
    """The rules that match the most cases, most specific first, and each case's row under them.

    One rule serves all, so that a case missing from the table cannot pick up a stranger's row
    through a looser rule.
    """
    ids = {row_id.replace("\\", "/").removeprefix("./"): row_id for row_id in table.rows}
    hits = [
        {rule: ids[name] for rule, name in _possible_ids(case) if name in ids} for case in cases
    ]
    scores = Counter(rule for hit in hits for rule in hit)
    best = [rule for rule, score in scores.items() if score == max(scores.values())]
    return [(rule, [hit.get(rule) for hit in hits]) for rule in best]


def _match_from_table(cases: Sequence[Case], path: Path, table: Table) -> list[_Reading]:
    """For paths that lead from the table's own folder to the files, or are absolute."""
    ids = {os.path.abspath(path.parent / one.replace("\\", "/")): one for one in table.rows}
    hits = [ids.get(os.path.abspath(case.first.path)) for case in cases]
    return [("path", hits)] if any(hits) else []


def _match_ends_of_paths(layout: Layout, path: Path, table: Table) -> list[_Reading]:
    """For paths that start in another folder. As many folders as possible must agree, for all."""
    endings = defaultdict(list)
    for row_id in table.rows:
        parts = row_id.replace("\\", "/").split("/")
        for start in range(len(parts)):
            endings["/".join(parts[start:])].append(row_id)
    files = [case.first for case in layout.cases]
    wrapper = wrapper_depth(files)
    below = [(folders_of(file)[wrapper:], file) for file in files]
    names = [("/".join((*at, f.path.name)), "/".join((*at, stem_of(f)))) for at, f in below]
    top = Path(os.path.abspath(files[0].path)).parents[len(below[0][0])]
    for start in range(1, len(top.parts) + 1):
        above = "".join(f"{folder}/" for folder in top.parts[start:])
        hits = [endings.get(above + full) or endings.get(above + bare, []) for full, bare in names]
        if any(hits):
            break
    else:
        return []
    for case, rows in zip(layout.cases, hits, strict=True):
        if len(rows) > 1:
            raise SourceError(
                f"{case.key} fits the rows {some(map(repr, rows), 3)} of {path} alike. Write the "
                f"paths as they are under {top}."
            )
    file, row_id = next((file, rows[0]) for file, rows in zip(files, hits, strict=True) if rows)
    if not above:
        if len({words.split_in(row_id), words.split_in(top.name)} - {None}) > 1:
            return []  # test/1.png is not train/1.png.
        layout.warnings.append(
            f"The paths in {path} start in another folder: {row_id!r} is taken for {file.path}."
        )
    return [("end of path", [rows[0] if rows else None for rows in hits])]


def join(
    layout: Layout,
    path: Path,
    table: Table,
    columns: Sequence[str],
    subject_column: str | None,
    *,
    nan_labels: bool = False,
) -> None:
    """Give each case its label, columns and subject, and refuse those without a row.

    With `nan_labels`, a missing number in a label column is NaN, and no reason to refuse.
    """
    layout.warnings += table.warnings
    if not layout.cases:
        return
    readings = (
        match_rows(layout.cases, table)
        or _match_from_table(layout.cases, path, table)
        or _match_ends_of_paths(layout, path, table)
    )
    if not readings:
        raise SourceError(
            f"No sample has a row in {path}. Column {table.id_column!r} holds "
            f"{some(map(repr, table.rows), 5)}; the samples are "
            f"{some((repr(case.key) for case in layout.cases), 5)}. Ids are compared as text, "
            "so 007 is not 7. "
            + (_advice(layout.cases, table.rows) or "Correct them, or pass --id-column.")
        )
    rule, row_ids = readings[0]
    if rule not in _BY_WHOLE_PATH:
        layout.warnings += _rivals(path, layout.cases, [ids for _, ids in readings])[:1]
    sharing = defaultdict(list)
    for case, row_id in zip(layout.cases, row_ids, strict=True):
        sharing[row_id].append(case)
    unmatched = sharing.pop(None, [])
    if unused := [row_id for row_id in table.rows if row_id not in sharing]:
        advice = _advice(unmatched, set(unused))
        layout.warnings.append(
            f"{path} has rows that match no sample: {some(unused, 100)}. {advice}".strip()
        )
    splits_with_rows = {cases[0].split for cases in sharing.values()}
    keeps_folders = _goes_with_folders(layout, path, table, splits_with_rows)
    layout.cases = _without_rows(layout, path, unmatched, splits_with_rows, keeps_folders)
    blanks = {column: _blank(table, column) for column in (*columns, *table.label_columns)}
    with_nan = []
    for row_id, cases in sharing.items():
        assert row_id is not None
        row = table.rows[row_id]
        gaps = [column for column in table.label_columns if row[column] is None]
        filled = {name: blanks[name] if (cell := row[name]) is None else cell for name in blanks}
        lacks_a_class = bool(gaps) and blanks[gaps[0]] == ""
        for case in cases:
            if len(cases) > 1 and rule in _BY_OWN_NAME:
                layout.refuse(
                    case.key,
                    f"Row {row_id!r} of {path} fits {some((c.key for c in cases), 5)} alike. "
                    "Write whole keys in the table.",
                )
            elif lacks_a_class or (gaps and not nan_labels):
                way_out = "" if lacks_a_class else " To keep it as NaN, pass --missing-label nan."
                layout.refuse(
                    case.key, f"{case.key} has an empty {gaps[0]!r} cell in {path}.{way_out}"
                )
            else:
                label: list[Any] = [filled[column] for column in table.label_columns]
                if keeps_folders:
                    case.label = str(label[0])
                elif label:
                    case.label = label[0] if len(label) == 1 else tuple(label)
                if gaps:
                    with_nan.append(case.key)
                case.subjects.append(f"{TABLE_ROW}{row_id}")
                if subject_column and row[subject_column] is not None:
                    case.subjects.append(f"{STATED_SUBJECT}{row[subject_column]}")
                case.columns |= {column: filled[column] for column in columns}
                case.persons = {n: own.get(row_id, "") for n, own in table.persons.items()}
                layout.cases.append(case)
    layout.cases.sort(key=lambda case: case.key)
    if with_nan:
        layout.warnings.append(
            f"{path} lacks a label for {len(with_nan):,} of {len(layout.cases):,} samples "
            f"({some(with_nan, 5)}). It is stored as NaN: leave those out of your loss."
        )


def _rivals(
    path: Path, cases: Sequence[Case], readings: Sequence[Sequence[str | None]]
) -> list[str]:
    """In 3/7.nii, the patient's number and the scan's may both be ids in the table."""
    return [
        f"{case.key} fits both row {taken!r} and row {other!r} of {path}, and was given the "
        "first. If that is wrong, write whole keys in the table."
        for reading in readings[1:]
        for case, taken, other in zip(cases, readings[0], reading, strict=True)
        if taken and other and taken != other
    ]


def _advice(cases: Sequence[Case], rows: Container[str]) -> str:
    """Spreadsheets drop leading zeros, and IXI's table calls IXI002 just 2."""
    for case in cases[:100]:
        for word in re.split(r"[-_. /]", case.key):
            if not (match := re.fullmatch(r"(\D*)(0*(\d+))", word)):
                continue
            prefix, digits, number = match.groups()
            if row := next((text for text in (digits, number) if text in rows), None):
                padded = f'TEXT(A2,"{"0" * len(digits)}")'
                formula = f'"{prefix}"&{padded}' if prefix else padded
                return (
                    f"If row {row!r} means {word!r}, write the ids that way in the table "
                    f"(in a spreadsheet, ={formula})."
                )
    return ""


def _goes_with_folders(layout: Layout, path: Path, table: Table, covered: set[str | None]) -> bool:
    """Whether the table leaves the training split to its class folders, and names their classes."""
    others = [case for case in layout.cases if case.split not in covered and case.label is not None]
    if len(table.label_columns) != 1 or all(_is_held_out(case) for case in others):
        return False
    classes = {str(case.label) for case in others}
    cells = {row[table.label_columns[0]] for row in table.rows.values()} - {None}
    labels = set(map(str, cells))
    if (strangers := sorted(labels - classes)) and any(case.first.files for case in others):
        layout.warnings.append(
            f"{path} has the labels {some(strangers, 5)}, which are not among the class folders "
            f"({some(sorted(classes), 5)}). If they mean those, write the folders' names."
        )
    return not classes.isdisjoint(labels)


def _is_held_out(case: Case) -> bool:
    return words.split_in(case.split or "") in ("val", "test")


def _without_rows(
    layout: Layout,
    path: Path,
    unmatched: Sequence[Case],
    covered: set[str | None],
    keeps_folders: bool,
) -> list[Case]:
    """Keep a split that the table leaves out, if it has classes or needs none."""
    kept, unlabelled = [], defaultdict(list)
    for case in unmatched:
        if case.split not in covered and keeps_folders and case.label is not None:
            kept.append(case)
        elif case.split not in covered and _is_held_out(case):
            case.label = None
            kept.append(case)
            unlabelled[str(case.split)].append(case.key)
        else:
            layout.refuse(case.key, f"{case.key} ({case.first.path}) has no row in {path}.")
    for split, keys in sorted(unlabelled.items()):
        layout.warnings.append(
            f"{path} has no rows for split {split!r} ({some(keys, 5)}): it is unlabelled. To label "
            "it, add them."
        )
    return kept


def _blank(table: Table, column: str) -> str | float:
    """What stands in for a missing cell of this column."""
    return "" if any(isinstance(row[column], str) for row in table.rows.values()) else math.nan
