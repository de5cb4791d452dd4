"""The table of a tree: each case's row, and what becomes of the rows that are stored already."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.conversion import cells
from shardloader.conversion.cells import CLUES, COHORT_COLUMNS, FILE_NAME, FILES, SOURCE, STAMP, Row
from shardloader.conversion.changes import Changes, shown
from shardloader.conversion.plan.dealing import Dealer
from shardloader.conversion.plan.plan import CASE, Earlier, split_order
from shardloader.conversion.plan.roster import Roster
from shardloader.conversion.settings import ConversionSettings
from shardloader.conversion.stored import StoredVersion, clues_of
from shardloader.schema import is_internal
from shardloader.shards.table import STORED_ROW
from shardloader.sources.splits import strata
from shardloader.sources.subjects import name_subjects


@dataclass(slots=True)
class Entry:
    """One sample of the next version.

    `row` is what the plan knows of it, and `old` the row that it has in the folder. `label` is
    the label as the source gives it, and `read_cells` names the cells that only reading can give:
    None for all, as under a transform.
    """

    row: Row
    clues: Sequence[str]
    label: Any = None
    read_cells: Collection[str] | None = ()
    old: Row | None = None
    to_write: bool = True
    in_source: bool = True

    @property
    def key(self) -> str:
        return str(self.row["key"])


@dataclass
class TreeCohort:
    """It starts with the source's usable cases. `take_over` and then `deal` complete it."""

    entries: list[Entry]
    earlier: Earlier
    classes: Sequence[str]
    withdrawn: int = 0
    gone: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)

    @property
    def in_source(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.in_source]

    def take_over(
        self, roster: Roster, corrections: Mapping[str, Row], refused: Collection[str]
    ) -> None:
        """Decide what becomes of the stored samples.

        `corrections` has the cells that the table of labels gives those whose source is gone.
        `refused` has the keys and names of files that are there, but cannot be used.
        """
        withdrawn = [one for one in roster.candidates if one.is_withdrawn]
        self.withdrawn = len(withdrawn)
        if not (version := self.earlier.kept):
            return
        self.removed = [str(one.old["key"]) for one in withdrawn if one.old]
        self._spare_unchanged(version)
        usable = {entry.key for entry in self.entries}
        others = (one for one in roster.candidates if one.case.key not in usable)
        staying = [one.old for one in others if one.old and not one.is_withdrawn]
        for old in roster.absent:
            is_gone = old.get("key") not in refused and old.get(SOURCE) not in refused
            if is_gone:
                (self.removed if self.earlier.prune else self.gone).append(str(old.get("key")))
            if not (is_gone and self.earlier.prune):
                staying.append(old)
        example = self.entries[0].row if self.entries else {}
        dropped = set(version.table_fields).difference(example, ["label"]) if example else set()
        # What a transform has made of a label or a column is in the stored sample for good.
        corrections = {} if "transform" in version.manifest.settings else corrections
        for old in staying:
            corrected = corrections.get(str(old.get("key")), {})
            entry = _kept_entry(old, corrected, example, self.classes)
            entry.row = {name: cell for name, cell in entry.row.items() if name not in dropped}
            self.entries.append(entry)

    def _spare_unchanged(self, version: StoredVersion) -> None:
        shards, broken = version.manifest.shards, set(version.broken_files())
        is_lost = np.repeat([s.file in broken for s in shards], [s.samples for s in shards])
        for entry in self.entries:
            if entry.old and entry.row[STAMP] and entry.old.get(STAMP) == entry.row[STAMP]:
                entry.to_write = bool(is_lost[entry.old[STORED_ROW]])

    def deal(self, settings: ConversionSettings, roster: Roster) -> list[str]:
        """Give each entry its subject, split and fold, and put them in order. Returns warnings."""
        entries, dealer, warnings = self.entries, Dealer(settings, self.earlier), []
        columns = [[entry.row.get(name) for entry in entries] for name in settings.stratify_columns]
        layers = strata([entry.label for entry in entries], columns)
        members = [
            dealer.member(entry.key, entry.clues, stratum, entry.row.get("split"), entry.old)
            if entry.in_source
            else dealer.absent_member(entry.key, stratum, entry.old or {}, counted=True)
            for entry, stratum in zip(entries, layers, strict=True)
        ]
        if self.in_source:
            dropped = roster.absent if self.earlier.prune or not self.earlier.keep else ()
            ghosts = [dealer.absent_member("", "", old, counted=False) for old in dropped]
            warnings = dealer.deal(members + ghosts)
        subjects = name_subjects([one.clues for one in entries], [one.key for one in entries])
        for entry, member, subject in zip(entries, members, subjects, strict=True):
            entry.row |= {"subject": subject, "split": member.split, CLUES: "\n".join(entry.clues)}
            if settings.folds:
                entry.row["fold"] = None if member.fold is None else np.int64(member.fold)
            entry.row = {name: cell for name, cell in entry.row.items() if cell is not None}
        entries.sort(key=lambda entry: (split_order(entry.row.get("split")), entry.key))
        return warnings

    def finish(self, written: pa.Table) -> tuple[pa.Table, Changes]:
        new = {}
        for number, row in enumerate(cells.rows_of(written), self.earlier.first_row):
            new[row.pop(CASE)] = row | {STORED_ROW: np.int64(number)}
        rows, changes = self._outcome(new)
        return cells.table_of(rows), changes

    def forecast(self, failing: frozenset[str] = frozenset()) -> tuple[list[Row], Changes]:
        """The rows and changes if every sample is written but those with the `failing` stamps."""
        new = {
            entry.key: _read_cells(entry) | {STAMP: entry.row[STAMP]}
            for entry in self.entries
            if entry.to_write and entry.row[STAMP] not in failing
        }
        return self._outcome(new)

    def _outcome(self, new: Mapping[str, Row]) -> tuple[list[Row], Changes]:
        version = self.earlier.version
        changes = Changes(gone=self.gone, removed=self.removed, withdrawn=self.withdrawn)
        rows, pairs = [], []
        for entry in self.entries:
            if entry.to_write and entry.key in new:
                row = entry.row | {
                    n: c for n, c in new[entry.key].items() if n not in COHORT_COLUMNS
                }
                (changes.redone if entry.old else changes.added).append(entry.key)
            elif entry.old and self.earlier.keep:  # Unchanged, or it has failed and stays as it is.
                row = entry.row | _read_cells(entry)
                if STAMP not in entry.old:
                    row.pop(STAMP, None)
            else:
                continue
            rows.append(row)
            if entry.old:
                pairs.append((entry.old, row))
        if version:
            changes.compare(pairs, version.manifest.classes, self.classes)
            changes.migrated = version.manifest.table is None
        return rows, changes


def _read_cells(entry: Entry) -> Row:
    """The cells of the old row that describe the stored arrays."""
    planned = (SOURCE, FILE_NAME, FILES, CLUES, *COHORT_COLUMNS)
    read = entry.read_cells
    return {
        name: cell
        for name, cell in (entry.old or {}).items()
        if name not in planned and (read is None or is_internal(name) or name in read)
    }


def _kept_entry(old: Row, corrections: Row, example: Row, classes: Sequence[str]) -> Entry:
    """A sample that cannot be read keeps its cells, and gets blanks in the columns that are new."""
    blanks = {
        name: "" if isinstance(cell, str) else np.float64(math.nan)
        for name, cell in example.items()
        if not is_internal(name) and name not in (*COHORT_COLUMNS, "label")
    }
    row = blanks | old | {n: cell for n, cell in corrections.items() if n != "split"}
    label = shown(row.get("label"), classes)
    return Entry(row, clues_of(old), label, old=old, to_write=False, in_source=False)
