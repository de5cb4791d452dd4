"""The next version's table: what the source gives, and the stored rows that stay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardloader.cohort.cells import (
    COHORT_COLUMNS,
    SAMPLE_HASH,
    SUBJECT_IDS,
    WHERE_FROM,
    Row,
)
from shardloader.cohort.changes import Changes, shown
from shardloader.cohort.dealing import Dealer
from shardloader.cohort.reconcile import Action, Found, Reason, Verdict
from shardloader.cohort.splits import Member, strata
from shardloader.cohort.subjects import subject_ids_of
from shardloader.errors import ShardLoaderError
from shardloader.schema import is_internal
from shardloader.shards.table import STORED_ROW
from shardloader.sources.listing import some

_PLANNED = frozenset([*WHERE_FROM, SUBJECT_IDS, *COHORT_COLUMNS])
_WRITTEN = (Action.ADD, Action.REDO)
_STAYING = (*_WRITTEN, Action.KEEP, Action.GONE)


@dataclass(slots=True)
class Entry:
    """One sample of the next version. `row` is what is known of it, and `old` its stored row."""

    action: Action
    row: Row
    old: Row | None
    found: Found | None

    @property
    def name(self) -> str:
        return self.found.name if self.found else f"stored {self.key}"

    @property
    def key(self) -> str:
        return str(self.row.get("key", self.found and self.found.name))

    @property
    def to_write(self) -> bool:
        return self.action in _WRITTEN

    @property
    def is_read(self) -> bool:
        """Whether it comes from files or objects that are there now."""
        return self.found is not None and not self.found.is_gone

    @property
    def subject_ids(self) -> Sequence[str]:
        return self.found.subject_ids if self.found else subject_ids_of(self.row)


class Cohort:
    """Raises ShardLoaderError if any verdict is a refusal.

    `classes` and `old_classes` name the labels of the next version and of the stored one.
    """

    def __init__(
        self, verdicts: Sequence[Verdict], classes: Sequence[str], old_classes: Sequence[str]
    ) -> None:
        _require_no_refusal(verdicts)
        self._classes, self._old_classes = classes, old_classes
        self.entries = [_entry(one) for one in verdicts if one.action in _STAYING]
        erased = [one for one in verdicts if one.stored and one.action is Action.ERASE]
        self.erased = [one.stored.row for one in erased if one.stored]
        # Those whose subjects may come back.
        self.leaving = [one.stored.row for one in erased if one.stored and not one.found]
        self._withdrawn = sum(
            bool(v.found and v.found.is_withdrawn and not v.found.is_gone) for v in verdicts
        )

    def deal(
        self, dealer: Dealer, *, by_label: bool = True, bystanders: Sequence[Member] = ()
    ) -> list[str]:
        """Give each row its split and fold. `bystanders` are dealt too. Returns warnings."""
        labels = [self.label_of(entry) if by_label else None for entry in self.entries]
        columns = [[entry.row.get(name) for entry in self.entries] for name in dealer.stratify]
        members = [
            dealer.member(entry.name, entry.subject_ids, stratum, entry.row, entry.old)
            for entry, stratum in zip(self.entries, strata(labels, columns), strict=True)
        ]
        for entry, member in zip(self.entries, members, strict=True):
            if not entry.is_read:
                dealer.take_split_as_dealt(member)
        warnings = dealer.deal([*members, *bystanders, *map(dealer.former_member, self.erased)])
        for entry, member in zip(self.entries, members, strict=True):
            dealer.note(member, entry.row)
        return warnings

    def label_of(self, entry: Entry) -> Any:
        if entry.found and entry.found.label is not None:
            return entry.found.label
        return shown(entry.row.get("label"), self._classes)

    def outcome(self, written: Mapping[str, Row]) -> tuple[list[Row], Changes]:
        """`written` has the cells that reading gave, by name. A sample that it lacks has failed."""
        removed = [str(row.get("key")) for row in self.erased]
        changes, rows, pairs = Changes(removed=removed, withdrawn=self._withdrawn), [], []
        for entry in self.entries:
            if entry.to_write and entry.name in written:
                read = written[entry.name]
                row = entry.row | {n: cell for n, cell in read.items() if n not in COHORT_COLUMNS}
                (changes.redone if entry.old else changes.added).append(entry.key)
            elif entry.old and STORED_ROW in entry.old:
                row = _with_stored_voxels(entry, entry.old)
                if entry.action is Action.GONE:
                    changes.gone.append(entry.key)
            else:
                continue
            rows.append(row)
            if entry.old:
                pairs.append((entry.old, row))
        changes.compare(pairs, self._old_classes, self._classes)
        return rows, changes

    def forecast(self, failing: frozenset[str] = frozenset()) -> tuple[list[Row], Changes]:
        """The outcome if every sample is written but those with the `failing` hashes."""
        return self.outcome(
            {
                entry.name: _read_before(entry, entry.old or {})
                for entry in self.entries
                if entry.to_write and entry.row.get(SAMPLE_HASH) not in failing
            }
        )


def _entry(verdict: Verdict) -> Entry:
    old = verdict.stored.row if verdict.stored else None
    row = verdict.found.row if verdict.found else old
    return Entry(verdict.action, dict(row or {}), old, verdict.found)


def _read_before(entry: Entry, old: Row) -> Row:
    """The cells of the old row that only reading can give."""
    arrays = entry.found.arrays if entry.found else ()
    return {
        name: cell
        for name, cell in old.items()
        if name not in _PLANNED and (arrays is None or is_internal(name) or name in arrays)
    }


def _with_stored_voxels(entry: Entry, old: Row) -> Row:
    row = entry.row | _read_before(entry, old)
    if entry.to_write:  # That has failed, so the row must still say where its voxels came from.
        row = {name: cell for name, cell in row.items() if name not in WHERE_FROM}
        row |= {name: old[name] for name in WHERE_FROM if name in old}
    return row


def _require_no_refusal(verdicts: Sequence[Verdict]) -> None:
    if not (reason := next((one.reason for one in verdicts if one.reason), None)):
        return
    samples = [one.stored or one.found for one in verdicts if one.reason is reason]
    keys = some((str(one.row.get("key")) for one in samples if one), 5)
    raise ShardLoaderError(
        f"Nothing was changed, because the stored samples {keys} {reason.value}. "
        + _WAYS_OUT[reason]
    )


_OR_PRUNE = "If you mean to replace them, pass --prune, which also erases all whose files are gone."
_OR_APART = "or convert them into a folder of their own and open both with ShardDataset([...])."
_WAYS_OUT = {
    Reason.REGROUPED: f"Name and arrange the new files as the stored ones were, {_OR_APART}",
    Reason.SAME_KEY: f"Give the new files other names. {_OR_PRUNE}",
    Reason.DISPLACED: f"Give the new files or folders other names. {_OR_PRUNE}",
    Reason.SHRUNK: f"Restore what is missing. {_OR_PRUNE}",
    Reason.UNREADABLE: f"Restore those files, or make the new ones like them, {_OR_APART}",
}
