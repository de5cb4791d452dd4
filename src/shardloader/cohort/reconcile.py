"""What becomes of each sample, for any source. docs/reference/updates.md has it as a table.

The shards may be the last copy. So stored voxels go only if the user asks for that, or if the
sample's own file has changed.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, Literal, TypeAlias

from shardloader.cohort.cells import FILES, SAMPLE_HASH, Row

# An update only adds. With "prune" it also erases what is gone, and "overwrite" starts afresh.
Mode: TypeAlias = Literal["update", "prune", "overwrite"]


@dataclass(slots=True)
class Stored:
    """A sample of the folder. `files` are the names that its files have now, or had last."""

    row: Row
    files: Sequence[str] = ()
    arrays: Collection[str] = ()
    is_lost: bool = False  # Its shard is missing.
    is_unusable: bool = False  # Its files are there, but give no sample now.
    is_displaced: bool = False  # Another scan has taken its files' place.


@dataclass(slots=True)
class Found:
    """A sample of the source. One that `is_gone` is known only from what the folder remembers.

    `name` orders it for dealing, and finds it once it is written. `same_as` has the hashes of
    stored samples whose voxels it would give. `arrays` is None if only reading can tell.
    """

    name: str
    row: Row
    subject_ids: Sequence[str] = ()
    label: Any = None
    files: Sequence[str] = ()
    arrays: Collection[str] | None = None
    same_as: Collection[str | None] = ()
    is_gone: bool = False
    is_withdrawn: bool = False


class Action(Enum):
    ADD = auto()
    REDO = auto()  # Its voxels are read again.
    KEEP = auto()  # Its voxels stay. Its row may change.
    GONE = auto()  # The same, although its source is gone.
    ERASE = auto()
    LEAVE_OUT = auto()
    REFUSE = auto()


class Reason(Enum):
    """Why an update is refused. Each continues a sentence that starts with the samples' keys."""

    REGROUPED = "would be made of other files than before, since the layout is now read otherwise"
    SAME_KEY = "would be replaced by other files that give the same key"
    DISPLACED = "would be replaced by another patient's scan, another series or another file"
    SHRUNK = "would lose a mask, a channel or another field"
    UNREADABLE = "would have to be converted again to fit the others, but their files are gone"


@dataclass(slots=True)
class Verdict:
    action: Action
    stored: Stored | None
    found: Found | None
    reason: Reason | None = None


def reconcile(stored: Sequence[Stored], found: Sequence[Found], mode: Mode) -> list[Verdict]:
    """A verdict for each found sample in order, and then for each other stored one."""
    partners, doubts = _pair(stored, found)
    verdicts = []
    for place, new in enumerate(found):
        old = stored[partners[place]] if place in partners else None
        doubt = doubts.get(partners.get(place, -1))
        verdicts.append(_verdict(old, new, doubt, mode))
    paired = set(partners.values())
    others = (place for place in range(len(stored)) if place not in paired)
    return verdicts + [_verdict(stored[place], None, doubts.get(place), mode) for place in others]


def unpaired(stored: Sequence[Stored], found: Sequence[Found]) -> list[Stored]:
    """The stored samples that no found one stands for."""
    paired = set(_pair(stored, found)[0].values())
    return [old for place, old in enumerate(stored) if place not in paired]


def _verdict(old: Stored | None, new: Found | None, doubt: Reason | None, mode: Mode) -> Verdict:
    outcome = _outcome(old, new, doubt, mode)
    if isinstance(outcome, Reason):
        return Verdict(Action.REFUSE, old, new, outcome)
    return Verdict(outcome, old, new)


def _outcome(
    old: Stored | None, new: Found | None, doubt: Reason | None, mode: Mode
) -> Action | Reason:
    if new and new.is_withdrawn:
        return Action.ERASE if old else Action.LEAVE_OUT
    if old is None:
        return Reason.REGROUPED if new and new.is_gone else Action.ADD
    if mode == "overwrite":
        return Action.REDO if new else Action.ERASE
    if doubt is Reason.REGROUPED:
        return doubt
    if new is None:
        if old.is_unusable:
            return Action.KEEP
        return Action.ERASE if mode == "prune" else Action.GONE
    if old.row.get(SAMPLE_HASH) in new.same_as and (new.is_gone or not old.is_lost):
        return Action.GONE if new.is_gone else Action.KEEP
    if new.is_gone:
        return Reason.UNREADABLE
    if mode == "update" and (loss := doubt or _loss(old, new)):
        return loss
    return Action.REDO


def _loss(old: Stored, new: Found) -> Reason | None:
    if old.is_displaced:
        return Reason.DISPLACED
    lacks_array = new.arrays is not None and not set(old.arrays).issubset(new.arrays)
    return Reason.SHRUNK if lacks_array or 0 < len(new.files) < len(old.files) else None


def _pair(
    stored: Sequence[Stored], found: Sequence[Found]
) -> tuple[dict[int, int], dict[int, Reason]]:
    """For the place of a found sample, that of its stored one. And the doubts, by stored place.

    Keys come last: a new file can lengthen them all, and two sites may use the same.
    """
    partners: dict[int, int] = {}
    doubts: dict[int, Reason] = {}
    homes = {file: place for place, new in enumerate(found) for file in new.files}
    for place, old in enumerate(stored):
        sharing = list(dict.fromkeys(homes[file] for file in old.files if file in homes))
        if len(sharing) > 1 or (sharing and sharing[0] in partners):
            doubts[place] = Reason.REGROUPED
        if sharing:
            partners.setdefault(sharing[0], place)
    for column in (FILES, "key"):
        taken = set(partners.values())
        for new, old_place in _alike_in(column, stored, found):
            if new not in partners and old_place not in taken:
                partners[new] = old_place
                if column == "key" and stored[old_place].files and found[new].files:
                    doubts.setdefault(old_place, Reason.SAME_KEY)
    return partners, doubts


def _alike_in(
    column: str, stored: Sequence[Stored], found: Sequence[Found]
) -> Iterator[tuple[int, int]]:
    """The places of a found and a stored sample that alone have some cell in this column."""
    old_cells, new_cells = ([one.row.get(column) for one in side] for side in (stored, found))
    old_uses, new_uses = Counter(old_cells), Counter(new_cells)
    places = {cell: place for place, cell in enumerate(old_cells)}
    for place, cell in enumerate(new_cells):
        if cell is not None and old_uses[cell] == new_uses[cell] == 1:
            yield place, places[cell]
