"""What a BIDS file's name says: sub-01_ses-a_echo-1_T1w has three entities and a suffix."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import folder_name_of, folders_of, stem_of

_IN_PLACE = re.compile(
    r"(?P<home>(?:[^/]+/)*?)(?P<subject>sub-[^/_]+)/(?:ses-[^/]+/)?(?P<datatype>[a-z]+)/"
    r"(?P=subject)(?:_[^/_][^/_-]*-[^/_]+)*_[^/_-]+"
)
_NOT_RAW = frozenset({"derivatives", "sourcedata", "code", "stimuli"})
# These change what an image shows. The others, such as run or task, give another like image.
_OF_KIND = ("ce", "trc", "stain", "echo", "flip", "inv", "mt", "part", "space", "res", "desc")


@dataclass(frozen=True)
class BidsFile:
    item: Item
    entities: dict[str, str]  # In the name's order. A bare word has the value "".
    suffix: str
    home: str | None  # The dataset's folder, ending in / or empty. None if misnamed or misplaced.

    @classmethod
    def of(cls, item: Item) -> BidsFile:
        *parts, suffix = stem_of(item).split("_")
        entities = dict(part.partition("-")[::2] for part in parts)
        if entities.get("space") == "orig":  # A derivative that stayed on its source's grid.
            del entities["space"]
        place = _IN_PLACE.fullmatch(item.name)
        return cls(item, entities, suffix, place["home"] if place else None)

    @property
    def datatype(self) -> str:
        return folder_name_of(self.item)

    @property
    def outside_raw_data(self) -> bool:
        return not _NOT_RAW.isdisjoint(folders_of(self.item))

    @property
    def parts(self) -> list[str]:
        """The entities as they are written."""
        return stem_of(self.item).split("_")[:-1]


def varying_entities(scans: Sequence[BidsFile]) -> set[str]:
    """The entities that make several kinds of image out of one suffix, among these scans."""
    return {name for name in _OF_KIND if len({scan.entities.get(name) for scan in scans}) > 1}


def kind_of(scan: BidsFile, varying: set[str]) -> str:
    """What the image shows, as in T1w or echo-2_part-phase_MEGRE."""
    parts = [f"{name}-{value}" for name, value in scan.entities.items() if name in varying]
    return "_".join([*parts, scan.suffix])
