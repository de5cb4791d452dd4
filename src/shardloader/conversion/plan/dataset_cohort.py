"""The table of a Python source. Nothing is known of its samples until they have been read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.conversion import cells
from shardloader.conversion.cells import SOURCE, Row
from shardloader.conversion.changes import Changes, shown
from shardloader.conversion.messages import warn
from shardloader.conversion.plan.dealing import Dealer
from shardloader.conversion.plan.plan import Previous
from shardloader.conversion.previous_version import subject_ids_of
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.schema import INTERNAL_PREFIX
from shardloader.shards.table import STORED_ROW
from shardloader.sources.splits import Member, check_split_name, strata
from shardloader.sources.subjects import grouped_by_name, name_subjects, subject_ids_of_sample

# While shards are written: the source's key in a dict of sources, and the sample's index in it.
_PART, _INDEX = INTERNAL_PREFIX + "part", INTERNAL_PREFIX + "index"


def origin_cells(part: str | None, index: int) -> Row:
    return {_PART: part, _INDEX: index} if part else {_INDEX: index}


def place_name(part: str | None, index: int) -> str:
    return f"{part}/{index}" if part else str(index)


def require_columns(fields: Collection[str], settings: ConversionSettings) -> None:
    for name in [*settings.stratify, *filter(None, [settings.split_column])]:
        if name not in fields:
            raise ValueError(f"The samples have no field {name!r} to split by: {list(fields)}.")


@dataclass(frozen=True)
class DatasetCohort:
    """`lengths` has the length of each map-style source, and `columns` the table of each
    source that brings one along.
    """

    settings: ConversionSettings
    previous: Previous
    classes: Sequence[str]
    lengths: Mapping[str | None, int]
    columns: Mapping[str | None, pa.Table]

    def finish(self, written: pa.Table) -> tuple[pa.Table, Changes]:
        table, changes = self._described(written)
        table = _with_subjects(cells.without(table, _PART, _INDEX))
        return _by_split(table, list(self.settings.split or ())), changes

    def places_by_split(self, found: pa.Table) -> dict[str | None, list[tuple[str | None, int]]]:
        """The part and index of the samples in each split, given the cells of all."""
        table, places = self._described(found)[0], defaultdict(list)
        described = (cells.cells_of(table, name) for name in ("split", _PART, _INDEX))
        for split, part, index in zip(*described, strict=True):
            places[split].append((part, int(index)))
        return places

    def _described(self, written: pa.Table) -> tuple[pa.Table, Changes]:
        first = self.previous.first_row
        rows = pa.array(np.arange(first, first + written.num_rows))
        table = self._with_brought_columns(cells.with_column(written, STORED_ROW, rows))
        table, changes = self._with_stated_splits(table), Changes()
        if self.settings.deals or self.previous.keep:
            table = self._dealt(table, changes)
        return table, changes

    def _with_brought_columns(self, table: pa.Table) -> pa.Table:
        if not self.columns:
            return table
        rows = {part: cells.rows_of(columns) for part, columns in self.columns.items() if columns}
        places = zip(cells.cells_of(table, _PART), table[_INDEX].to_pylist(), strict=True)
        brought = cells.table_of([rows[part][i] if part in rows else {} for part, i in places])
        for name in brought.column_names:
            if name not in table.column_names:
                table = table.append_column(name, brought[name])
        return table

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

    def _dealt(self, table: pa.Table, changes: Changes) -> pa.Table:
        """With splits and folds, and in an update with the stored samples that stay."""
        version, keep = self.previous.version, self.previous.keep
        names, by_key = self._names(table), _has_keys(table)
        if keep and not (by_key and version and _has_keys(version.table)):
            raise SourceError("An update needs a field 'key' that tells all samples apart.")
        stored = cells.rows_of(version.table) if version else []
        dealer = Dealer(self.settings, self.previous)
        if by_key:
            old_rows = {str(row["key"]): row for row in stored if "key" in row}
        else:
            table = cells.with_column(table, SOURCE, cells.column_of(SOURCE, names))
            old_rows = _rows_by_place(stored, table)
        olds = [old_rows.pop(name, None) for name in names]
        kept = list(old_rows.values()) if keep and not self.previous.prune else []
        members = self._members(table, olds, kept, dealer)
        staying = {row[STORED_ROW] for row in [*olds, *kept] if row}
        former = [dealer.former_member(row) for row in stored if row[STORED_ROW] not in staying]
        warn(dealer.deal([*members, *self._skipped(table), *former]))

        table = cells.joined([table, cells.table_of(kept)])
        table = cells.with_column(table, "split", cells.column_of("", [m.split for m in members]))
        if self.settings.folds:
            table = cells.with_column(table, "fold", pa.array([m.fold for m in members], "int64"))
        if version:
            changes.added = [name for name, old in zip(names, olds, strict=True) if not old]
            changes.redone = [name for name, old in zip(names, olds, strict=True) if old]
            (changes.gone if kept else changes.removed).extend(old_rows)
            rows = cells.rows_of(_with_subjects(table)[: len(names)])
            pairs = [
                ({"key": name} | old, {"key": name} | row)
                for name, old, row in zip(names, olds, rows, strict=True)
                if old
            ]
            changes.compare(pairs, version.manifest.classes, self.classes)
            changes.migrated = version.needs_migration
        return table.take(np.roll(np.arange(table.num_rows), len(kept)))  # The kept come first.

    def _names(self, table: pa.Table) -> list[str]:
        """What each sample is known by in a later run: its key, or else its place."""
        return list(map(str, table["key"].to_pylist())) if _has_keys(table) else _places(table)

    def _members(
        self, table: pa.Table, olds: Sequence[Row | None], kept: Sequence[Row], dealer: Dealer
    ) -> list[Member]:
        def column(name: str) -> list[Any]:
            return cells.cells_of(table, name) + [row.get(name) for row in kept]

        subject_ids = _subject_ids(table)
        stated = [subject_id for own in subject_ids for subject_id in own]
        has_subjects = len(set(stated)) < len(stated)
        if self.settings.deals and not stated and "key" in table.column_names:
            keys = list(map(str, table["key"].to_pylist()))
            if found := grouped_by_name(keys, len(self.classes)):
                warn([f"{found[0]} To keep them together, give each sample a field 'subject'."])
        # A plain split of a Python source ignores labels, and a seed must keep its split.
        by_label = has_subjects or self.settings.stratify or self.settings.folds
        labels = [shown(label, self.classes) if by_label else None for label in column("label")]
        layers = strata(labels, [column(name) for name in self.settings.stratify_columns])
        described = zip(_places(table), subject_ids, layers, column("split"), olds, strict=False)
        return [dealer.member(*description) for description in described] + [
            dealer.stored_member(
                f"stored {row['key']}", subject_ids_of(row), stratum, row.get("split"), row
            )
            for row, stratum in zip(kept, layers[table.num_rows :], strict=True)
        ]

    def _skipped(self, table: pa.Table) -> list[Member]:
        """Bad samples are dealt too, so that mending one moves no other."""
        if self.previous.version or self.settings.split_column:
            return []
        missing = np.setdiff1d(np.arange(self.lengths.get(None, 0)), table[_INDEX].to_numpy())
        return [Member(str(index), stratum=str(None)) for index in missing]


def _has_keys(table: pa.Table) -> bool:
    keys = table["key"] if "key" in table.column_names else None
    return keys is not None and len(keys.drop_null().unique()) == table.num_rows


def _rows_by_place(stored: Sequence[Row], table: pa.Table) -> dict[str, Row]:
    """Samples without keys are known by their place in the source, unless they have subjects."""
    if all(_subject_ids(table)) and all(map(subject_ids_of, stored)):
        return {}
    if stored and len(stored) != table.num_rows:
        warn(
            [
                f"The source has {table.num_rows:,} samples and had {len(stored):,}. Unless new "
                "ones were only added at the end, some have changed their split or fold. To keep "
                "those, give each sample a field 'key' or 'subject'."
            ]
        )
    if len(stored) > table.num_rows:  # Samples have left, so the others have moved up.
        return {}
    return {row[SOURCE]: row for row in stored if SOURCE in row}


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
