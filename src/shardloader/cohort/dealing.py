"""Splits and folds for any source, keeping those that the output folder has given before."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from shardloader.cohort import cells
from shardloader.cohort.cells import Row
from shardloader.cohort.splits import Member, SplitRules, assign
from shardloader.cohort.subjects import subject_ids_of
from shardloader.cohort.withdrawals import anonymous

# The split and fold of each subject that has no sample left, by the digests of its ids.
FormerSubjects: TypeAlias = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Dealer:
    """Earlier splits are kept if they came from the same --split and --seed, and folds likewise."""

    rules: SplitRules
    stratify: Sequence[str] = ()
    keeps_splits: bool = False
    keeps_folds: bool = False
    former: FormerSubjects = field(default_factory=dict)

    def member(
        self, name: str, subject_ids: Sequence[str], stratum: str, row: Row, old: Row | None
    ) -> Member:
        """`row` has the split that the source states. `old` is the row that it had, if any."""
        member = Member(name, subject_ids, stratum, row.get("split"))
        split, fold = (old.get("split"), old.get("fold")) if old else self._before(subject_ids, row)
        if self.keeps_splits:
            member.dealt_split = split
        if self.keeps_folds and fold is not None:
            member.dealt_fold = str(fold)
        return member

    def take_split_as_dealt(self, member: Member) -> None:
        """For a sample that cannot be read: its split may be no statement of the source."""
        if member.split == member.dealt_split and member.split in (self.rules.shares or ()):
            member.split = None

    def former_member(self, old: Row) -> Member:
        """A sample that is leaving the folder, but still shows where its subject belongs."""
        member = self.member("", subject_ids_of(old), "", old, old)
        self.take_split_as_dealt(member)
        member.counted = False
        return member

    def deal(self, members: Sequence[Member]) -> list[str]:
        """Set each member's split and fold. Returns warnings."""
        warnings = assign(members, self.rules)
        if any(member.split for member in members if member.counted):
            for member in members:  # The first split of a folder that had none.
                member.split = member.split or "train"
        return warnings

    def note(self, member: Member, row: Row) -> None:
        """Write its split and fold into its row."""
        dealt: dict[str, Any] = {"split": member.split}
        if self.rules.folds:
            dealt["fold"] = member.fold
        for name, cell in dealt.items():
            row.pop(name, None)
            if cell is not None:
                row[name] = np.int64(cell) if name == "fold" else cell

    def remembered(self, leaving: Iterable[Row], staying: pa.Table) -> FormerSubjects:
        """Splits that were dealt by other rules are not worth remembering."""
        still_hold = self.keeps_splits or self.keeps_folds
        return former_subjects(self.former, leaving if still_hold else (), staying)

    def _before(self, subject_ids: Sequence[str], row: Row) -> Sequence[Any]:
        digests = _digests(subject_ids, row) if self.former else []
        return next((self.former[one] for one in digests if one in self.former), (None, None))


def former_subjects(
    known: FormerSubjects, leaving: Iterable[Row], staying: pa.Table
) -> FormerSubjects:
    """Those to remember, so that a later scan does not cross from training to testing."""
    former = dict(known)
    for row in leaving:
        places = [row.get("split"), int(row["fold"]) if "fold" in row else None]
        former |= dict.fromkeys(_digests(subject_ids_of(row), row), places)
    if not former:
        return former
    for row in cells.rows_of(staying):
        for digest in _digests(subject_ids_of(row), row):
            former.pop(digest, None)
    return former


def _digests(subject_ids: Sequence[str], row: Row) -> list[str]:
    """A sample without ids is a subject of its own."""
    names = subject_ids or ([row["key"]] if "key" in row else [])
    return [anonymous("former", name) for name in names]
