"""The table of a Python source. Nothing is known of its samples until they have been read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from shardloader.cohort import cells, leaks
from shardloader.cohort.cells import FILE_NAME, SOURCE, Row
from shardloader.cohort.changes import Changes, shown
from shardloader.cohort.cohort import Cohort
from shardloader.cohort.reconcile import Found, Stored, reconcile
from shardloader.cohort.splits import Member, check_split_name
from shardloader.cohort.subjects import (
    name_subjects,
    subject_ids_of,
    subject_ids_of_sample,
)
from shardloader.conversion.messages import warn
from shardloader.conversion.plan.plan import Outcome
from shardloader.conversion.previous_version import Previous
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.schema import INTERNAL_PREFIX
from shardloader.shards.table import STORED_ROW
from shardloader.sources.tables.columns import names_a_person

# While shards are written: the source's key in a dict of sources, and the sample's index in it.
_PART, _INDEX = INTERNAL_PREFIX + "part", INTERNAL_PREFIX + "index"


def origin_cells(part: str | None, index: int) -> Row:
    return {_PART: part, _INDEX: index} if part else {_INDEX: index}


def place_name(part: str | None, index: int) -> str:
    return f"{part}/{index}" if part else str(index)


def require_enough_samples(samples: int, settings: ConversionSettings) -> None:
    """Before any is read. That there are enough subjects shows only afterwards."""
    if settings.folds and settings.folds > samples:
        raise SourceError(
            f"--folds asks for {settings.folds} parts, but there are only {samples} samples."
        )


def require_columns(fields: Collection[str], settings: ConversionSettings) -> None:
    for name in [*settings.stratify, *filter(None, [settings.split_column])]:
        if name not in fields:
            raise ValueError(f"The samples have no field {name!r} to split by: {list(fields)}.")


@dataclass(frozen=True)
class DatasetTable:
    """`lengths` has the length of each map-style source, and `columns` the table of each
    source that brings one along. `origin` names the place of --rows, since nobody chose their
    keys. `names` are the fields that the samples turned out to have.
    """

    settings: ConversionSettings
    previous: Previous
    classes: Sequence[str]
    lengths: Mapping[str | None, int]
    columns: Mapping[str | None, pa.Table]
    origin: str | None = None
    names: Collection[str] | None = None

    def outcome(self, written: pa.Table) -> Outcome:
        if not written.num_rows:
            return Outcome(written, Changes())
        table, changes, leaving = self._described(written)
        table = _with_subjects(cells.without(table, _PART, _INDEX))
        return Outcome(_by_split(table, list(self.settings.split or ())), changes, leaving)

    def places_by_split(self, found: pa.Table) -> dict[str | None, list[tuple[str | None, int]]]:
        """The part and index of the samples in each split, given the cells of all."""
        table, places = self._described(found)[0], defaultdict(list)
        described = (cells.cells_of(table, name) for name in ("split", _PART, _INDEX))
        for split, part, index in zip(*described, strict=True):
            places[split].append((part, int(index)))
        return places

    def _described(self, written: pa.Table) -> Outcome:
        first = self.previous.first_row
        rows = pa.array(np.arange(first, first + written.num_rows))
        table = self._with_brought_columns(cells.with_column(written, STORED_ROW, rows))
        table = self._with_stated_splits(table)
        if self.origin:
            table = cells.with_column(
                table, FILE_NAME, pa.array([self.origin] * len(table), pa.large_string())
            )
        if not (self.settings.deals or self.previous.kept):  # Spares making millions of rows.
            return Outcome(table, Changes())
        return self._reconciled(table)

    def _with_brought_columns(self, table: pa.Table) -> pa.Table:
        if not self.columns:
            return table
        rows = {part: cells.rows_of(columns) for part, columns in self.columns.items() if columns}
        places = zip(cells.cells_of(table, _PART), table[_INDEX].to_pylist(), strict=True)
        brought = cells.table_of([rows[part][i] if part in rows else {} for part, i in places])
        new = [name for name in brought.column_names if not cells.has_column(table, name)]
        columns = [*table.columns, *(brought[name] for name in new)]
        return pa.table(columns, names=[*table.column_names, *new])

    def _with_stated_splits(self, table: pa.Table) -> pa.Table:
        """A sample's own field `split` counts only if split_column names it."""
        column = self.settings.split_column or _PART
        if column not in table.column_names:
            return cells.without(table, "split")
        splits = table[column].cast(pa.large_string())
        for name in splits.unique().to_pylist():
            try:
                check_split_name(name)
            except ValueError as error:
                raise SourceError(f"In the field {column!r}: {error}") from None
        return cells.with_column(table, "split", splits)

    def _reconciled(self, table: pa.Table) -> Outcome:
        """With splits and folds, and in an update with the stored samples that stay."""
        previous, settings, by_key = self.previous, self.settings, _has_keys(table)
        if previous.kept and not (by_key and _has_keys(previous.kept.table)):
            raise SourceError("An update needs a field 'key' that tells all samples apart.")
        places, subject_ids = _places(table), _subject_ids(table)
        by_place = not by_key and _are_known_by_place(previous.rows, table)
        if not by_key:
            table = cells.with_column(table, SOURCE, cells.column_of(SOURCE, places))
        rows = cells.rows_of(_with_subjects(table))
        found = [
            Found(place, row, ids, files=[place] if by_place else [], arrays=self.names)
            for place, row, ids in zip(places, rows, subject_ids, strict=True)
        ]
        stored = [
            Stored(row, [row[SOURCE]] if by_place and SOURCE in row else ())
            for row in previous.rows
        ]
        if self.names:
            for one in previous.described(stored):
                if "label" in one.row:
                    one.arrays = {*one.arrays, "label"}
                one.is_displaced = bool(self.origin) and one.row.get(FILE_NAME) != self.origin
        cohort = Cohort(reconcile(stored, found, previous.mode), self.classes, previous.classes)
        stated = [one for ids in subject_ids for one in ids]
        if settings.deals and "subject" not in table.column_names:
            labels = [shown(row.get("label"), self.classes) for row in rows]
            warn(_leaks(table, subject_ids, labels))
        # A plain split of a Python source ignores labels, and a seed must keep its split.
        by_label = bool(len(set(stated)) < len(stated) or settings.stratify or settings.folds)
        warn(
            cohort.deal(
                previous.dealer(settings), by_label=by_label, bystanders=self._skipped(table)
            )
        )
        cohort.entries.sort(key=lambda entry: entry.is_read)  # The kept come first.
        rows, changes = cohort.outcome({place: {} for place in places})
        return Outcome(cells.table_of(rows), changes, cohort.leaving)

    def _skipped(self, table: pa.Table) -> list[Member]:
        """Bad samples are dealt too, so that mending one moves no other."""
        if self.previous.version or self.settings.split_column:
            return []
        missing = np.setdiff1d(np.arange(self.lengths.get(None, 0)), table[_INDEX].to_numpy())
        return [Member(str(index), stratum=str(None)) for index in missing]


def _leaks(
    table: pa.Table, subject_ids: Sequence[Sequence[str]], labels: Sequence[object]
) -> list[str]:
    subjects = name_subjects(subject_ids, _places(table))
    persons = {n: table[n].to_pylist() for n in table.column_names if names_a_person(n)}
    if name := leaks.in_columns(persons, subjects):
        return [
            f"Several samples share a value in the field {name!r}, but count as different "
            "subjects, so they may be split up. To keep them together, call that field 'subject'."
        ]
    keys = table["key"].to_pylist() if "key" in table.column_names else []
    if keys and (cuts := leaks.in_names(list(map(str, keys)), subjects, labels)):
        return [f"{leaks.describe(cuts)} To keep them together, give each a field 'subject'."]
    return []


def _has_keys(table: pa.Table) -> bool:
    keys = table["key"] if "key" in table.column_names else None
    return keys is not None and len(keys.drop_null().unique()) == table.num_rows


def _are_known_by_place(stored: Sequence[Row], table: pa.Table) -> bool:
    """Samples without keys are known by their place in the source, unless they have subjects."""
    if all(_subject_ids(table)) and all(map(subject_ids_of, stored)):
        return False
    if stored and len(stored) != table.num_rows:
        warn(
            [
                f"The source has {table.num_rows:,} samples and had {len(stored):,}. Unless new "
                "ones were only added at the end, some have changed their split or fold. To keep "
                "those, give each sample a field 'key' or 'subject'."
            ]
        )
    return bool(len(stored) <= table.num_rows)  # Or else some left, and the others moved up.


def _places(table: pa.Table) -> list[str]:
    pairs = zip(cells.cells_of(table, _PART), table[_INDEX].to_pylist(), strict=True)
    return [place_name(part, index) for part, index in pairs]


def _subject_ids(table: pa.Table) -> list[list[str]]:
    pairs = zip(cells.cells_of(table, "key"), cells.cells_of(table, "subject"), strict=True)
    return [subject_ids_of_sample(key, subject) for key, subject in pairs]


def _with_subjects(table: pa.Table) -> pa.Table:
    """A sample's own `subject` stays as it is. Without one, keys may tell."""
    if "key" not in table.column_names:
        return table
    if "subject" in table.column_names and not table["subject"].null_count:
        return table
    subject_ids = _subject_ids(table)
    if not any(subject_ids):
        return table
    subjects = name_subjects(subject_ids, list(map(str, table["key"].to_pylist())))
    return cells.with_column(table, "subject", cells.column_of("subject", subjects))


def _by_split(table: pa.Table, first: Sequence[str]) -> pa.Table:
    """Splits in the order of `first`, and then in the order of the source."""
    if "split" not in table.column_names or table["split"].null_count:
        return table
    found = table["split"].combine_chunks().dictionary_encode()
    names = found.dictionary.to_pylist()
    ranks = np.array([[*first, *names].index(name) for name in names])
    return table.take(np.argsort(ranks[found.indices.to_numpy()], kind="stable"))
