"""Which of a tree's cases are stored already, which were withdrawn, and which have gone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from shardloader.conversion import cells
from shardloader.conversion.cells import FILE_NAME, FILES, SOURCE, Row
from shardloader.conversion.plan.hashes import digest
from shardloader.conversion.plan.headers import Probe
from shardloader.conversion.plan.plan import Previous
from shardloader.conversion.previous_version import subject_ids_of
from shardloader.conversion.withdrawals import Scope, Withdrawals
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case
from shardloader.sources.subjects import connect, renewed_subject_ids, subject_ids_of_cases


@dataclass(slots=True)
class Candidate:
    """A case of the source. By the cells `match_keys` it is known again in a later run."""

    case: Case
    match_keys: Row
    old: Row | None = None
    subject_ids: Sequence[str] = ()
    is_withdrawn: bool = False


@dataclass(slots=True)
class Absentee:
    """A stored sample that has no case in the source.

    If it stays, its `stand_in` is a case without files, which the table of labels is joined to.
    """

    old: Row
    subject_ids: Sequence[str]
    stand_in: Case | None = None
    is_withdrawn: bool = False


@dataclass
class Roster:
    """Everyone who is in the source, in the output folder, or in both."""

    candidates: list[Candidate]
    absentees: list[Absentee]

    @classmethod
    def of(
        cls, root: Path, cases: Sequence[Case], probes: Mapping[Item, Probe], previous: Previous
    ) -> Roster:
        candidates = [Candidate(case, _match_keys(case, probes)) for case in cases]
        old_rows = cells.rows_of(previous.version.table) if previous.version else []
        absentees = [Absentee(row, subject_ids_of(row)) for row in _match(candidates, old_rows)]
        if previous.keep and not previous.prune:
            taken = {case.key for case in cases}
            for one in absentees:
                if "key" in one.old and one.old["key"] not in taken:
                    one.stand_in = _stand_in(root, one.old)
        return cls(candidates, absentees)

    @cached_property
    def stand_ins(self) -> dict[str, Case]:
        return {one.stand_in.key: one.stand_in for one in self.absentees if one.stand_in}

    def identify(self, withdrawn: Withdrawals, warnings: list[str]) -> None:
        """Once the table is joined: find everyone's subject, and whether it was removed."""
        subject_ids = subject_ids_of_cases(
            [candidate.case for candidate in self.candidates], warnings
        )
        for candidate, own in zip(self.candidates, subject_ids, strict=True):
            candidate.subject_ids = own
        known = {subject_id for own in subject_ids for subject_id in own}
        for absentee in self.absentees:
            if absentee.stand_in:
                (found,) = subject_ids_of_cases([absentee.stand_in], warnings)
                # Format 1 recorded no ids, but a key still names its subject's folder.
                found += known.intersection([absentee.stand_in.key.rpartition("/")[0]])
                absentee.subject_ids = renewed_subject_ids(absentee.subject_ids, found)
        if withdrawn:
            self._mark_withdrawn(withdrawn)

    def _mark_withdrawn(self, withdrawn: Withdrawals) -> None:
        uses = Counter(candidate.match_keys[FILES] for candidate in self.candidates)

        def is_listed(one: Candidate | Absentee, scope: Scope) -> bool:
            if isinstance(one, Absentee):
                return False  # The removal would have erased it.
            key, source, files = (one.match_keys[name] for name in ("key", SOURCE, FILES))
            return withdrawn.has_sample(scope, key, source, files if uses[files] == 1 else None)

        everyone: list[Candidate | Absentee] = [*self.candidates, *self.absentees]
        for group in connect([one.subject_ids for one in everyone]):
            members = [everyone[place] for place in group]
            whole_subject = any(
                withdrawn.has("clue", *one.subject_ids) or is_listed(one, "with subject")
                for one in members
            )
            for one in members:
                one.is_withdrawn = whole_subject or is_listed(one, "alone")


def _match_keys(case: Case, probes: Mapping[Item, Probe]) -> Row:
    files = [(item.path.name, probes[item].stamps) for item in case.all_items if item in probes]
    source, name = (_storable(text) for text in (case.first.name, case.first.path.name))
    return {"key": case.key, SOURCE: source, FILE_NAME: name, FILES: digest(files)}


def _storable(name: str) -> str:
    return name.encode(errors="backslashreplace").decode()


def _match(candidates: Sequence[Candidate], old_rows: Sequence[Row]) -> list[Row]:
    """Give each candidate its old row, and return the rows that are left.

    Keys alone will not do: a new file can lengthen them all, and a scan may be moved to another
    class folder.
    """
    taken: set[int] = set()
    for match_key in (SOURCE, "key", FILES):
        old_uses = Counter(row.get(match_key) for row in old_rows)
        new_uses = Counter(candidate.match_keys[match_key] for candidate in candidates)
        places = {row[match_key]: place for place, row in enumerate(old_rows) if match_key in row}
        for candidate in candidates:
            value = candidate.match_keys[match_key]
            is_unique = old_uses[value] == new_uses[value] == 1
            if candidate.old is None and is_unique and places[value] not in taken:
                candidate.old = old_rows[places[value]]
                taken.add(places[value])
    return [row for place, row in enumerate(old_rows) if place not in taken]


def _stand_in(root: Path, row: Row) -> Case:
    name = PurePosixPath(row.get(SOURCE, str(row["key"])))
    item = Item("gone", str(name), root / name.parent / row.get(FILE_NAME, name.name), ())
    return Case(str(row["key"]), {"image": [item]}, split=row.get("split"))
