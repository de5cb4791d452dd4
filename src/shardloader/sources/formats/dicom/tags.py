"""Look up a frame's tags, wherever its kind of file keeps them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from pydicom.datadict import keyword_dict
from pydicom.multival import MultiValue
from pydicom.sequence import Sequence

from shardloader.sources.formats.item import Refusal

# Where a classic series that was converted to one enhanced file keeps its other tags.
_CONVERTED = (
    "UnassignedPerFrameConvertedAttributesSequence",
    "UnassignedSharedConvertedAttributesSequence",
)


class Private(NamedTuple):
    """A vendor's tag. Its full number depends on which block the file gave to `creator`."""

    group: int
    creator: str
    offset: int


@dataclass(frozen=True)
class FrameTags:
    """The tags that apply to one frame.

    A tag is named by a `Private`, a keyword, or a path through sequences such as
    "PlanePositionSequence/ImagePositionPatient". Enhanced files follow that path from the frame's
    functional groups, while classic files have its last keyword at the top level.
    """

    dataset: Any
    groups: tuple[Any, ...]  # The frame's own functional groups, then the shared ones.
    private_blocks: dict[tuple[int, str], int]
    overrides: tuple[Any, ...] = ()  # Items whose tags stand in for those at the top level.

    @classmethod
    def of(cls, dataset: Any) -> FrameTags:
        """The tags that all of a file's frames share."""
        blocks = {
            (tag.group, str(dataset[tag].value).strip()): tag.group << 16 | tag.element << 8
            for tag in list(dataset.keys())
            if tag.is_private_creator
        }
        tags, shared = cls(dataset, (), blocks), items(dataset, "SharedFunctionalGroupsSequence")
        return tags.with_groups(shared[0]) if shared else tags

    def with_groups(self, groups: Any) -> FrameTags:
        """The tags of a frame that has these functional groups of its own."""
        converted = [item for name in _CONVERTED for item in items(groups, name)[:1]]
        return replace(self, groups=(groups, *self.groups), overrides=(*converted, *self.overrides))

    def with_item(self, item: Any) -> FrameTags:
        """The tags of a frame that this item of some sequence describes."""
        return replace(self, overrides=(item, *self.overrides))

    def values(self, name: str | Private) -> list[Any]:
        """The tag's values, or a sequence's items. Empty if it is absent."""
        if isinstance(name, Private):
            block = self.private_blocks.get((name.group, name.creator))
            element = None if block is None else self.dataset.get(block | name.offset)
            return [] if element is None else values(element.value)
        path = name.split("/")
        for group in self.groups:
            if found := _follow(group, path):
                return found
        for dataset in (*self.overrides, self.dataset):
            if found := _follow(dataset, path[-1:]):
                return found
        return _follow(self.dataset, path) if len(path) > 1 else []

    def private_items(self, sequence: Private) -> list[Any]:
        """Empty also where implicit VR has left the sequence as bytes of an unknown type."""
        return [item for item in self.values(sequence) if not isinstance(item, bytes)]

    def numbers(self, *names: str | Private) -> list[float]:
        """The values of the first of these tags that is present."""
        for name in names:
            if numbers := [float(value) for value in self.values(name)]:
                if not all(map(math.isfinite, numbers)):
                    keyword = str(name).rpartition("/")[2]
                    raise Refusal(f"has {keyword} {numbers}, which is not a number")
                return numbers
        return []

    def hints(self, *names: str | Private) -> list[float]:
        """Like `numbers`, for tags that one can do without: a malformed one counts as absent."""
        try:
            return self.numbers(*names)
        except Exception:  # pydicom raises every kind there is.
            return []


def values(element: Any) -> list[Any]:
    """An element's values as a list, however many it has."""
    if isinstance(element, MultiValue | Sequence | list):
        return list(element)
    return [] if element is None or element == "" else [element]


def items(dataset: Any, keyword: str) -> list[Any]:
    return list(dataset.get(keyword) or ())


def _follow(dataset: Any, path: list[str]) -> list[Any]:
    found = [dataset]
    for keyword in path:
        element = found[0].get(keyword_dict[keyword]) if found else None
        if element is None:
            return []
        found = values(element.value)
    return found
