"""What a layout makes of a tree: which files form each sample, and what was left over."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple, TypeAlias

from shardloader.extras import extra_behind
from shardloader.roles.names import MASK
from shardloader.schema import Role
from shardloader.sources.formats import Header, Item
from shardloader.sources.listing import some

Fields: TypeAlias = Mapping[str, Sequence[str]]  # The patterns of --field.
Folders: TypeAlias = tuple[str, ...]
OnOneGrid: TypeAlias = Callable[[Sequence[Item]], bool]
Label: TypeAlias = str | int | float | tuple[int | float, ...]

# What a table adds to a case's `subjects` has a prefix, since its row 7 need not be its subject 7.
STATED_SUBJECT, TABLE_ROW = "subject ", "row "

ZEROS_HINT = "To keep a case that lacks a modality, pass --missing-modality zeros."


class SettledLayout(NamedTuple):
    """What the first conversion made of the tree. It also holds for a few files that come later."""

    classes: Sequence[str] = ()
    channels: Sequence[str] = ()
    structure_files: Collection[str] = ()  # The names of the items that masks were built from.


@dataclass(frozen=True)
class SourceTree:
    """All that a layout may go by: the files, their headers, and a few flags.

    In an update, an item without `files` is one that is stored, and has been deleted since.
    """

    root: Path
    items: Sequence[Item]
    on_one_grid: OnOneGrid
    headers: Mapping[Item, Header]  # Unreadable files have none.
    allow_missing_modality: bool = False
    roles: Mapping[str, Role] = field(default_factory=dict)
    settled: SettledLayout = field(default_factory=SettledLayout)
    resamples: bool = False  # Whether a case's files may lie on different grids.
    masked_folders: Collection[Folders] = ()  # Each gets one mask from --segments.

    def path_of(self, item: Item) -> str:
        return "/".join(item.path.parts[len(self.root.parts) :]) or "."

    def match(self, pattern: re.Pattern[str], item: Item) -> re.Match[str] | None:
        """A pattern of --field covers the item's whole path, with or without its extension."""
        return pattern.fullmatch(self.path_of(item)) or pattern.fullmatch(item.name)


class Problem(NamedTuple):
    """Why a file or sample cannot be converted. The message names it in full."""

    key: str
    message: str
    missing_extra: str = ""  # If installing that would mend it.

    @classmethod
    def of(cls, key: str, error: Exception) -> Problem:
        return cls(key, str(error), extra_behind(error))


@dataclass
class Case:
    """One sample to be. Several items under one field are stacked as its channels.

    `folders` are those above the case, which may name its split and class. Cases that share
    any of their `subjects` stay in one split. Under --missing-modality zeros, `present` says
    which of the layout's channels the items of `image` are. Under --segments, `structures` names
    those that are taken from each item of `mask`.
    """

    key: str
    items: dict[str, list[Item]]
    folders: tuple[str, ...] = ()
    split: str | None = None
    label: Label | None = None
    subjects: list[str] = field(default_factory=list)
    columns: dict[str, str | int | float] = field(default_factory=dict)
    present: tuple[bool, ...] = ()
    structures: dict[Item, tuple[str, ...]] = field(default_factory=dict)
    persons: dict[str, str] = field(default_factory=dict)  # Unused cells that may name a subject.

    @property
    def first(self) -> Item:
        return next(iter(self.items.values()))[0]

    def is_stack(self, name: str) -> bool:
        return len(self.items[name]) > 1 or (name == "image" and bool(self.present))

    def by_place(self, name: str) -> dict[int, Item]:
        """A field's items, under their places in its stack. A missing modality leaves a gap."""
        present = self.present if name == "image" else ()
        places = [place for place, there in enumerate(present) if there] or count()
        return dict(zip(places, self.items[name], strict=False))

    @property
    def all_items(self) -> list[Item]:
        return [item for items in self.items.values() for item in items]


@dataclass
class Layout:
    name: str
    cases: list[Case] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)
    mask_classes: dict[str, str] = field(default_factory=dict)
    structures: dict[str, int] = field(default_factory=dict)  # How many cases have each.
    structure_files: list[Item] = field(default_factory=list)  # It was made without these.
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    ignored: list[tuple[Path, str]] = field(default_factory=list)
    refused: dict[Item, int] = field(default_factory=dict)  # The place of each one's problem.

    def refuse(self, key: str, message: str, items: Iterable[Item] = ()) -> None:
        self.refused |= dict.fromkeys(items, len(self.problems))
        self.problems.append(Problem(key, message))


def annotations_in(roles: Mapping[str, Role]) -> set[str]:
    """The fields that a case may lack, as those of a test set do."""
    return {MASK} | {name for name, role in roles.items() if role not in ("image", "other")}


def folders_of(item: Item) -> tuple[str, ...]:
    return tuple(item.name.split("/")[:-1])


def folder_name_of(item: Item) -> str:
    """The folder that it lies in, or "" at the root."""
    folders = folders_of(item)
    return folders[-1] if folders else ""


def stem_of(item: Item) -> str:
    return item.name.rpartition("/")[2]


def shared_start(chains: Sequence[Sequence[str]]) -> int:
    """How many leading parts all of them have in common."""
    columns = zip(*chains, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))


def wrapper_depth(items: Iterable[Item]) -> int:
    """How many folders only wrap the dataset. Their names say nothing, even BrainSeg_data."""
    return shared_start(list(set(map(folders_of, items))))


def paths(items: Iterable[Item], most: int = 20) -> str:
    """Their paths, listed for a message."""
    return some((item.path for item in items), most)


def shorten_keys(cases: Sequence[Case]) -> None:
    """Keep only the last part of each key, if that tells all cases apart."""
    ids = [case.key.rpartition("/")[2] for case in cases]
    if max(Counter(ids).values(), default=0) == 1:
        for case, case_id in zip(cases, ids, strict=True):
            case.key = case_id
