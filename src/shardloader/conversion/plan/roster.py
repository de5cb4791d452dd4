"""Which of a tree's cases are stored already, which were withdrawn, and which have gone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from shardloader.conversion import cells
from shardloader.conversion.cells import FILE_NAME, FILES, SOURCE, Row
from shardloader.conversion.plan.fingerprints import digest
from shardloader.conversion.plan.headers import Probe
from shardloader.conversion.plan.plan import Earlier
from shardloader.conversion.stored import clues_of
from shardloader.conversion.withdrawals import Scope, Withdrawals
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case
from shardloader.sources.subjects import clues_of_cases, connect, renewed_clues


@dataclass(slots=True)
class Candidate:
    """A case of the source. `marks` are the cells by which it is known again in a later run."""

    case: Case
    marks: Row
    old: Row | None = None
    clues: Sequence[str] = ()
    is_withdrawn: bool = False


@dataclass(slots=True)
class Absentee:
    """A stored sample that has no case in the source.

    If it stays, its `stand_in` is a case without files, which the table of labels is joined to.
    """

    old: Row
    clues: Sequence[str]
    stand_in: Case | None = None
    is_withdrawn: bool = False


@dataclass
class Roster:
    """Everyone who is in the source, in the output folder, or in both."""

    candidates: list[Candidate]
    absentees: list[Absentee]

    @classmethod
    def of(
        cls, root: Path, cases: Sequence[Case], probes: Mapping[Item, Probe], earlier: Earlier
    ) -> Roster:
        candidates = [Candidate(case, _marks(case, probes)) for case in cases]
        old_rows = cells.rows_of(earlier.version.table) if earlier.version else []
        absentees = [Absentee(row, clues_of(row)) for row in _match(candidates, old_rows)]
        if earlier.keep and not earlier.prune:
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
        clues = clues_of_cases([candidate.case for candidate in self.candidates], warnings)
        for candidate, own in zip(self.candidates, clues, strict=True):
            candidate.clues = own
        known = {clue for own in clues for clue in own}
        for absentee in self.absentees:
            if absentee.stand_in:
                (found,) = clues_of_cases([absentee.stand_in], warnings)
                # Format 1 recorded no clues, but a key still names its subject's folder.
                found += known.intersection([absentee.stand_in.key.rpartition("/")[0]])
                absentee.clues = renewed_clues(absentee.clues, found)
        if withdrawn:
            self._mark_withdrawn(withdrawn)

    def _mark_withdrawn(self, withdrawn: Withdrawals) -> None:
        uses = Counter(candidate.marks[FILES] for candidate in self.candidates)

        def is_listed(one: Candidate | Absentee, scope: Scope) -> bool:
            if isinstance(one, Absentee):
                return False  # The removal would have erased it.
            key, source, files = (one.marks[name] for name in ("key", SOURCE, FILES))
            return withdrawn.has_sample(scope, key, source, files if uses[files] == 1 else None)

        everyone: list[Candidate | Absentee] = [*self.candidates, *self.absentees]
        for group in connect([one.clues for one in everyone]):
            members = [everyone[place] for place in group]
            whole_subject = any(
                withdrawn.has("clue", *one.clues) or is_listed(one, "with subject")
                for one in members
            )
            for one in members:
                one.is_withdrawn = whole_subject or is_listed(one, "alone")


def _marks(case: Case, probes: Mapping[Item, Probe]) -> Row:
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
    for mark in (SOURCE, "key", FILES):
        old_uses = Counter(row.get(mark) for row in old_rows)
        new_uses = Counter(candidate.marks[mark] for candidate in candidates)
        places = {row[mark]: place for place, row in enumerate(old_rows) if mark in row}
        for candidate in candidates:
            value = candidate.marks[mark]
            is_unique = old_uses[value] == new_uses[value] == 1
            if candidate.old is None and is_unique and places[value] not in taken:
                candidate.old = old_rows[places[value]]
                taken.add(places[value])
    return [row for place, row in enumerate(old_rows) if place not in taken]


def _stand_in(root: Path, row: Row) -> Case:
    name = PurePosixPath(row.get(SOURCE, str(row["key"])))
    item = Item("gone", str(name), root / name.parent / row.get(FILE_NAME, name.name), ())
    return Case(str(row["key"]), {"image": [item]}, split=row.get("split"))
