"""Which of a tree's cases are stored already, which were withdrawn, and which have gone."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from shardloader.conversion import cells
from shardloader.conversion.cells import FILE_NAME, FILES, SOURCE, Row
from shardloader.conversion.plan.fingerprints import digest
from shardloader.conversion.plan.headers import Probe
from shardloader.conversion.plan.plan import Earlier
from shardloader.conversion.withdrawals import Scope, Withdrawals
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case
from shardloader.sources.subjects import clues_of_cases, connect


@dataclass(slots=True)
class Candidate:
    """A case of the source. `marks` are the cells by which it is known again in a later run."""

    case: Case
    marks: Row
    old: Row | None = None
    clues: Sequence[str] = ()
    is_withdrawn: bool = False


@dataclass
class Roster:
    """`absent` are the stored rows without a case.

    Those that stay have `stand_ins`: cases without files, through which they are still joined to
    the table of labels.
    """

    candidates: list[Candidate]
    absent: list[Row]
    stand_ins: dict[str, Case] = field(default_factory=dict)

    @classmethod
    def of(
        cls, root: Path, cases: Sequence[Case], probes: Mapping[Item, Probe], earlier: Earlier
    ) -> Roster:
        candidates = [Candidate(case, _marks(case, probes)) for case in cases]
        old_rows = cells.rows_of(earlier.version.table) if earlier.version else []
        roster = cls(candidates, _match(candidates, old_rows))
        if earlier.keep and not earlier.prune:
            taken = {case.key for case in cases}
            rows = [row for row in roster.absent if "key" in row and row["key"] not in taken]
            roster.stand_ins = {str(row["key"]): _stand_in(root, row) for row in rows}
        return roster

    def identify(self, withdrawn: Withdrawals, warnings: list[str]) -> None:
        """Once the table is joined: find each case's subject, and whether it was removed."""
        clues = clues_of_cases([candidate.case for candidate in self.candidates], warnings)
        for candidate, own in zip(self.candidates, clues, strict=True):
            candidate.clues = own
        if not withdrawn:
            return
        uses = Counter(candidate.marks[FILES] for candidate in self.candidates)

        def is_listed(candidate: Candidate, scope: Scope) -> bool:
            key, source, files = (candidate.marks[name] for name in ("key", SOURCE, FILES))
            return withdrawn.has_sample(scope, key, source, files if uses[files] == 1 else None)

        for group in connect(clues):
            members = [self.candidates[place] for place in group]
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
