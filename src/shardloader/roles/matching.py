"""Line up the channels and classes of one field in several folders, by their names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count

import numpy as np

from shardloader.roles.guess import how_to_state
from shardloader.schema import Array, Field

# BIDS, the Decathlon and two generations of BraTS spell these differently.
_SAME_MODALITY = {
    **dict.fromkeys(("t1w", "t1n"), "t1"),
    **dict.fromkeys(("t1c", "t1gd", "t1wce"), "t1ce"),
    "t2w": "t2",
    "t2f": "flair",
}


@dataclass(frozen=True)
class Match:
    """How one folder's values change: its channels in their new order, and its new numbers."""

    order: list[int] = field(default_factory=list)
    numbers: Mapping[int, int] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.order or self.numbers)

    def renumbered(self, values: Array, dtype: str) -> Array:
        """A value that is no class, such as -1 for none, stays as it is."""
        if not self.numbers:
            return values
        old, new = self._lookup
        places = old.searchsorted(values).clip(max=len(old) - 1)
        return np.where(old[places] == values, new[places], values).astype(dtype)

    @cached_property
    def _lookup(self) -> Array:
        return np.array(sorted(self.numbers.items())).T


class IndexMatch(Match):
    """For a mask's list of labelled voxels, whose first column has the classes."""

    def renumbered(self, values: Array, dtype: str) -> Array:
        return np.stack([super().renumbered(values[:, 0], dtype), values[:, 1]], axis=1)


def matched(name: str, fields: Sequence[Field], doubts: list[str]) -> tuple[Field, list[Match]]:
    """The field that holds them all, and how each gets there. The first with names sets the order.

    Raises ValueError if they surely differ. What merely cannot be checked goes into `doubts`.
    """
    joint = _common_meaning(name, fields)
    for one in fields:
        joint = joint.merge(one)
    channels = next((one.channels for one in fields if _has_names(one.channels)), joint.channels)
    orders = [channel_order(name, channels, one, doubts) for one in fields]
    if len({one.max_shape[:1] for one in fields}) > 1:
        channels = ()
    classes, ignore, numbers = _joint_classes(name, fields, doubts)
    highest = max((number for own in numbers for number in own.values()), default=0)
    if highest and np.dtype(joint.dtype).kind in "iu" and highest > np.iinfo(joint.dtype).max:
        joint = replace(joint, dtype="int32")
    is_indexed = all(one.is_indexed for one in fields) and not any(orders)
    joint = replace(joint, channels=channels, classes=classes, ignore=ignore, is_indexed=is_indexed)
    return joint, list(map(Match, orders, numbers))


def differences(sides: Sequence[Mapping[str, Field]], doubts: list[str]) -> Iterator[str]:
    """Why these samples cannot be put side by side as they are. Each continues "They ..."."""
    for name in dict.fromkeys(name for side in sides for name in side):
        fields = [side[name] for side in sides if name in side and side[name].has_voxels]
        try:
            matches = matched(name, fields, doubts)[1] if fields else []
        except ValueError as error:
            yield f"disagree about {name!r}: {error}"
            continue
        if any(matches):
            listed = " and ".join(dict.fromkeys(map(_names_in, fields)))
            yield f"order the channels or number the classes of {name!r} differently: {listed}"


def _names_in(field: Field) -> str:
    ignore = {} if field.ignore is None else {field.ignore: "ignore"}
    return str(list(field.channels) or {**field.classes, **ignore})


def channel_order(name: str, wanted: Sequence[str], found: Field, doubts: list[str]) -> list[int]:
    """Which of the channels of `found` stands for each wanted one. Empty if none moves."""
    ours, theirs = ([_spelling(one) for one in names] for names in (wanted, found.channels))
    if ours == theirs or not _has_names(wanted) or (len(wanted) == 1 and not _has_names(theirs)):
        return []
    if sorted(ours) == sorted(theirs) and len(set(ours)) == len(ours):
        return [theirs.index(one) for one in ours]
    listed = f"{list(wanted)} and {list(found.channels) if theirs else 'ones without names'}"
    pairs = zip(ours, theirs, strict=False)
    # A name that repeats, such as nnU-Net's CT or noNorm, says how to normalise, not what it is.
    are_distinct = len(set(ours)) == len(ours) == len(theirs) == len(set(theirs))
    if are_distinct and any(a != b and (a in theirs or b in ours) for a, b in pairs):
        raise ValueError(
            f"its channels are {listed}. They differ, and so do the places of those that both "
            f"have. Name them in one order, with a --field {name}=PATTERN for each"
        )
    doubts.append(
        f"The channels of {name!r} cannot be matched by name: {listed}. They are taken in the "
        f"order that they have. If that is wrong, convert with a --field {name}=PATTERN for each."
    )
    return []


def _common_meaning(name: str, fields: Sequence[Field]) -> Field:
    roles = list(dict.fromkeys(one.role for one in fields))
    stated = [one.role for one in fields if one.is_stated]
    if len(roles) > 1 and stated:
        raise ValueError(
            f"its role is {roles[0]} in one and {roles[1]} in another. If it is the same thing in "
            f"all, say {how_to_state(name, stated[0])}"
        )
    if len({one.channel_axis == "last" for one in fields}) > 1:
        raise ValueError(
            "its channels come first in some and last in others. To store them first, convert "
            f"with {how_to_state(name, 'image')}"
        )
    return max(fields, key=lambda one: one.rank)


def _joint_classes(
    name: str, fields: Sequence[Field], doubts: list[str]
) -> tuple[dict[int, str], int | None, list[dict[int, int]]]:
    """The classes and the ignore label of all, and for each the values that change."""
    ignores = list(dict.fromkeys(one.ignore for one in fields if one.ignore is not None))
    if not all(one.classes for one in fields):
        if len(ignores) > 1:
            raise ValueError(f"it has the ignore labels {ignores}, and classes without names")
        if len({(bool(one.classes), one.ignore) for one in fields}) > 1:
            doubts.append(
                f"The classes of {name!r} cannot be matched by name, since only some folders name "
                "them or have an ignore label. Each value is taken to mean the same in all."
            )
    ignore = next(iter(ignores), None)
    classes: dict[int, str] = {}
    numbers = []
    for one in fields:
        own = {} if one.ignore is None or ignore is None else {one.ignore: ignore}
        known = {_spelling(title): number for number, title in classes.items()}
        found = {value: known.get(_spelling(title)) for value, title in one.classes.items()}
        for value, title in one.classes.items():
            own[value] = found[value] or value
            if not found[value] and value in (ignore, *found.values()):  # Surely another class.
                taken = {*classes, *one.classes, ignore}
                own[value] = next(number for number in count(1) if number not in taken)
            elif not found[value] and value in classes:
                doubts.append(
                    f"In {name!r}, class {value} is {classes[value]!r} in one folder and {title!r} "
                    "in another, and they are taken for one. If they are, spell them alike in "
                    "dataset.json. If not, give them different numbers. Then convert again."
                )
            classes.setdefault(own[value], title)
        numbers.append({old: new for old, new in own.items() if old != new})
    return dict(sorted(classes.items())), ignore, numbers


def _has_names(channels: Sequence[str]) -> bool:
    return not all(name.isdigit() for name in channels)


def _spelling(name: str) -> str:
    plain = re.sub(r"[-_ ]", "", name.casefold())
    return _SAME_MODALITY.get(plain, plain)
