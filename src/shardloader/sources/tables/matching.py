"""Join a table's rows to cases."""

from __future__ import annotations

import math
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
)
from shardloader.sources.listing import some
from shardloader.sources.tables.columns import Table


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
_BY_OWN_NAME = ("file name", "name", "stem", "last word", "ADNI image number")


def match_rows(cases: Sequence[Case], table: Table) -> list[tuple[str, list[str | None]]]:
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
    if not (readings := match_rows(layout.cases, table)):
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
    layout.cases = _without_rows(layout, path, unmatched, splits_with_rows)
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
                if label:
                    case.label = label[0] if len(label) == 1 else tuple(label)
                if gaps:
                    with_nan.append(case.key)
                case.subjects.append(f"{TABLE_ROW}{row_id}")
                if subject_column and row[subject_column] is not None:
                    case.subjects.append(f"{STATED_SUBJECT}{row[subject_column]}")
                case.columns |= {column: filled[column] for column in columns}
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


def _without_rows(
    layout: Layout, path: Path, unmatched: Sequence[Case], covered: set[str | None]
) -> list[Case]:
    """Keep the test or validation split if the table leaves out all of it; refuse the others."""
    kept = []
    for case in unmatched:
        if case.split not in covered and words.split_in(case.split or "") in ("val", "test"):
            case.label = None
            kept.append(case)
        else:
            layout.refuse(case.key, f"{case.key} ({case.first.path}) has no row in {path}.")
    for split in sorted({str(case.split) for case in kept}):
        keys = some((case.key for case in kept if case.split == split), 5)
        layout.warnings.append(
            f"{path} has no rows for split {split!r} ({keys}): it is unlabelled."
        )
    return kept


def _blank(table: Table, column: str) -> str | float:
    """What stands in for a missing cell of this column."""
    return "" if any(isinstance(row[column], str) for row in table.rows.values()) else math.nan
