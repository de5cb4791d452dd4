"""BIDS keeps what changes between visits in sessions.tsv and scans.tsv, one file a subject."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from shardloader.errors import SourceError
from shardloader.sources.layouts.bids.names import BidsFile
from shardloader.sources.layouts.cases import Case
from shardloader.sources.tables.columns import fold_name
from shardloader.sources.tables.sheets import Row, Sheet, read_sheets

KEY = "shardloader.key"
_IDS = ("participant_id", "session_id", "filename")
_BLANKS = ("", "n/a")


class _Entry(NamedTuple):
    line: int
    cells: dict[str, str]


class VisitTable(NamedTuple):
    """`sheet` has a row for each case, under its key. `path` is a pattern for its files."""

    path: Path
    sheet: Sheet
    own_columns: list[str]  # Those that sessions or scans give.

    def gives_any(self, columns: Sequence[str]) -> bool:
        return not set(map(fold_name, columns)).isdisjoint(map(fold_name, self.own_columns))


def visit_table(root: Path, cases: Sequence[Case]) -> VisitTable | None:
    """A scan's row overrides its session's, and that its participant's. None if neither exists."""
    read = cache(_read)  # For this call only: the files may change.
    merged, kind = {}, "scans"
    own_columns: dict[str, None] = {}
    for case in cases:
        file = BidsFile.of(case.first)
        if file.home is None:
            continue
        home, subject = root / file.home, file.parts[0]
        session = f"ses-{file.entities['ses']}" if "ses" in file.entities else ""
        visit = home / subject / session
        prefix = "_".join(filter(None, (subject, session)))
        scans = read(visit / f"{prefix}_scans.tsv", "filename")
        names = [
            item.path.relative_to(visit).as_posix()
            for item in case.all_items
            if item.path.is_relative_to(visit)
        ]
        session_rows = [
            read(home / "sessions.tsv", "participant_id", "session_id").get((subject, session)),
            read(home / subject / f"{subject}_sessions.tsv", "session_id").get((session,)),
        ]
        scan_row = next((scans[name,] for name in names if (name,) in scans), None)
        own = list(filter(None, [*session_rows, scan_row]))
        kind = "sessions" if any(session_rows) else kind
        own_columns |= {name: None for entry in own for name in entry.cells if name not in _IDS}
        participant = read(home / "participants.tsv", "participant_id").get((subject,))
        if entries := list(filter(None, [participant, *own])):
            merged[case.key] = _merge(entries)
    if not own_columns:
        return None
    header = list(dict.fromkeys(name for entry in merged.values() for name in entry.cells))
    rows: list[Row] = [(1, [KEY, *header])]
    for key, (line, cells) in merged.items():
        rows.append((line, [key, *(cells.get(name, "") for name in header)]))
    return VisitTable(
        root / "sub-*" / f"*_{kind}.tsv", Sheet(rows, delimiter="\t"), list(own_columns)
    )


def _merge(entries: Sequence[_Entry]) -> _Entry:
    cells: dict[str, str] = {}
    for entry in entries:
        cells |= {
            name: cell
            for name, cell in entry.cells.items()
            if cell not in _BLANKS or name not in cells
        }
    return _Entry(entries[-1].line, cells)


def _read(path: Path, *id_columns: str) -> dict[tuple[str, ...], _Entry]:
    """The rows under their ids. Empty if there is no such file, or it has no rows."""
    sheets = read_sheets(path) if path.is_file() else []
    if not sheets or len(sheets[0].rows) < 2:
        return {}
    (_, header), *body = sheets[0].rows
    if missing := [name for name in id_columns if name not in header]:
        raise SourceError(f"{path} has no column {missing[0]!r}, which BIDS asks for. Add it.")
    entries: dict[tuple[str, ...], _Entry] = {}
    for line, cells in body:
        entry = _Entry(line, dict(zip(header, cells + [""] * len(header), strict=False)))
        row_id = tuple(entry.cells[name] for name in id_columns)
        if entries.setdefault(row_id, entry).cells != entry.cells:
            raise SourceError(
                f"{path} gives different values for {' '.join(row_id)} (lines "
                f"{entries[row_id].line} and {line}). Keep one row for each."
            )
    return entries
