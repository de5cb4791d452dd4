"""The table of a tree: each case's row, and what becomes of the rows that are stored already."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from shardloader.conversion import cells
from shardloader.conversion.cells import (
    COHORT_COLUMNS,
    FILE_NAME,
    FILES,
    SAMPLE_HASH,
    SOURCE,
    SUBJECT_IDS,
    Row,
)
from shardloader.conversion.changes import Changes, shown
from shardloader.conversion.plan.dealing import Dealer
from shardloader.conversion.plan.entries import Entry
from shardloader.conversion.plan.plan import CASE, Previous, split_order
from shardloader.conversion.plan.roster import Absentee, Candidate, Roster
from shardloader.conversion.previous_version import PreviousVersion, subject_ids_of
from shardloader.conversion.settings import ConversionSettings
from shardloader.schema import is_internal
from shardloader.shards.table import STORED_ROW
from shardloader.sources.listing import some
from shardloader.sources.splits import strata
from shardloader.sources.subjects import name_subjects


@dataclass
class TreeCohort:
    """It starts with the source's usable cases. `take_over` and then `deal` complete it."""

    entries: list[Entry]
    previous: Previous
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
        self.withdrawn = sum(one.is_withdrawn for one in roster.candidates)
        if not (version := self.previous.kept):
            return
        self._spare_unchanged(version)
        # What a transform has made of a label or a column is in the stored sample for good.
        corrections = {} if "transform" in version.manifest.settings else corrections
        columns = {name: cell for entry in self.entries for name, cell in entry.row.items()}
        blanks = _blanks({n: c for n, c in columns.items() if n not in version.table.column_names})
        dropped = set(version.table_fields).difference(columns, ["label"]) if columns else set()
        for one in self._unread_that_stay(roster, refused):
            row = blanks | one.old | corrections.get(str(one.old.get("key")), {})
            row["split"] = one.stand_in.split if one.stand_in else one.old.get("split")
            row = {name: cell for name, cell in row.items() if name not in dropped}
            label = shown(row.get("label"), self.classes)
            self.entries.append(
                Entry(row, one.subject_ids, label, old=one.old, to_write=False, in_source=False)
            )

    def _unread_that_stay(self, roster: Roster, refused: Collection[str]) -> list[Absentee]:
        """Of the stored samples that have no usable case. Notes which are gone or removed."""
        usable = {entry.key for entry in self.entries}
        unusable = [
            Absentee(one.old, subject_ids_of(one.old), is_withdrawn=one.is_withdrawn)
            for one in roster.candidates
            if one.old and one.case.key not in usable
        ]
        staying = []
        for place, one in enumerate([*unusable, *roster.absentees]):
            key, has_case = str(one.old.get("key")), place < len(unusable)
            is_gone = not (has_case or key in refused or one.old.get(SOURCE) in refused)
            if one.is_withdrawn or (is_gone and self.previous.prune):
                self.removed.append(key)
                continue
            staying.append(one)
            if is_gone:
                self.gone.append(key)
        return staying

    def _spare_unchanged(self, version: PreviousVersion) -> None:
        shards, broken = version.manifest.shards, set(version.broken_files())
        is_lost = np.repeat([s.file in broken for s in shards], [s.samples for s in shards])
        for entry in self.entries:
            if (
                entry.old
                and entry.row[SAMPLE_HASH]
                and entry.old.get(SAMPLE_HASH) == entry.row[SAMPLE_HASH]
            ):
                entry.to_write = bool(is_lost[entry.old[STORED_ROW]])

    def deal(self, settings: ConversionSettings, roster: Roster) -> list[str]:
        """Give each entry its subject, split and fold, and put them in order. Returns warnings."""
        entries, dealer, warnings = self.entries, Dealer(settings, self.previous), []
        columns = [[entry.row.get(name) for entry in entries] for name in settings.stratify_columns]
        layers = strata([entry.label for entry in entries], columns)
        members = []
        for entry, stratum in zip(entries, layers, strict=True):
            described = (entry.key, entry.subject_ids, stratum, entry.row.get("split"))
            if entry.old and not entry.in_source:
                members.append(dealer.stored_member(*described, entry.old))
            else:
                members.append(dealer.member(*described, entry.old))
        leaving = self._leaving(roster)
        if self.in_source:
            warnings = dealer.deal([*members, *map(dealer.former_member, leaving)])
        if leaving and not self.previous.keep:
            keys = some((str(old.get("key")) for old in leaving), 5)
            warnings.append(
                f"--overwrite drops {len(leaving):,} stored samples whose source is gone or "
                f"unusable: {keys}. --update would keep them."
            )
        subjects = name_subjects([one.subject_ids for one in entries], [one.key for one in entries])
        for entry, member, subject in zip(entries, members, subjects, strict=True):
            entry.row |= {
                "subject": subject,
                "split": member.split,
                SUBJECT_IDS: "\n".join(entry.subject_ids),
            }
            if settings.folds:
                entry.row["fold"] = None if member.fold is None else np.int64(member.fold)
            entry.row = {name: cell for name, cell in entry.row.items() if cell is not None}
        entries.sort(key=lambda entry: (split_order(entry.row.get("split")), entry.key))
        return warnings

    def _leaving(self, roster: Roster) -> list[Row]:
        """The stored rows that the next version will lack."""
        staying = {entry.old[STORED_ROW] for entry in self.entries if entry.old}
        everyone: list[Candidate | Absentee] = [*roster.candidates, *roster.absentees]
        return [one.old for one in everyone if one.old and one.old[STORED_ROW] not in staying]

    def finish(self, written: pa.Table) -> tuple[pa.Table, Changes]:
        new = {}
        for number, row in enumerate(cells.rows_of(written), self.previous.first_row):
            new[row.pop(CASE)] = row | {STORED_ROW: np.int64(number)}
        rows, changes = self._outcome(new)
        return cells.table_of(rows), changes

    def forecast(self, failing: frozenset[str] = frozenset()) -> tuple[list[Row], Changes]:
        """The rows and changes if every sample is written but those with the `failing` hashes."""
        new = {
            entry.key: _read_cells(entry) | {SAMPLE_HASH: entry.row[SAMPLE_HASH]}
            for entry in self.entries
            if entry.to_write and entry.row[SAMPLE_HASH] not in failing
        }
        return self._outcome(new)

    def _outcome(self, new: Mapping[str, Row]) -> tuple[list[Row], Changes]:
        version = self.previous.version
        changes = Changes(gone=self.gone, removed=self.removed, withdrawn=self.withdrawn)
        rows, pairs = [], []
        for entry in self.entries:
            if entry.to_write and entry.key in new:
                read = {n: cell for n, cell in new[entry.key].items() if n not in COHORT_COLUMNS}
                row = entry.row | read
                (changes.redone if entry.old else changes.added).append(entry.key)
            elif (
                entry.old and self.previous.keep
            ):  # Unchanged, or it has failed and stays as it is.
                row = entry.row | _read_cells(entry)
                if SAMPLE_HASH not in entry.old:
                    row.pop(SAMPLE_HASH, None)
            else:
                continue
            rows.append(row)
            if entry.old:
                pairs.append((entry.old, row))
        if version:
            changes.compare(pairs, version.manifest.classes, self.classes)
            changes.migrated = version.needs_migration
        return rows, changes


def _read_cells(entry: Entry) -> Row:
    """The cells of the old row that describe the stored arrays."""
    planned = (SOURCE, FILE_NAME, FILES, SUBJECT_IDS, *COHORT_COLUMNS)
    read = entry.read_cells
    return {
        name: cell
        for name, cell in (entry.old or {}).items()
        if name not in planned and (read is None or is_internal(name) or name in read)
    }


def _blanks(examples: Row) -> Row:
    """What a sample that cannot be read gets in new columns, unless the table of labels has it."""
    return {
        name: "" if isinstance(cell, str) else np.float64(math.nan)
        for name, cell in examples.items()
        if not is_internal(name) and name not in (*COHORT_COLUMNS, "label")
    }
