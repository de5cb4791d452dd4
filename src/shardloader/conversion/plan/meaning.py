"""What a conversion knows of its fields before it has read a sample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from shardloader.conversion.messages import warn
from shardloader.conversion.preprocess.finishing import Finisher
from shardloader.conversion.preprocess.judge import Judge
from shardloader.errors import SourceError
from shardloader.roles.guess import Hints
from shardloader.roles.matching import channel_order, matched
from shardloader.roles.names import IMAGE
from shardloader.schema import MODALITY_PRESENT, Field


def finisher_for(hints: Hints, like: Mapping[str, Field]) -> Finisher:
    """With the roles and the order of channels that a model was trained on, if `like` has any."""
    stated = {name: one.role for name, one in like.items() if one.is_stated}
    channels, orders, doubts = dict(hints.channels), {}, list[str]()
    for name, one in like.items():
        if not (one.has_voxels and one.channels):
            continue
        found = Field(one.dtype, channels=hints.channels.get(name, ()))
        try:
            order = channel_order(name, one.channels, found, doubts)
        except ValueError as error:
            raise SourceError(f"--preprocess-like does not fit {name!r}: {error}.") from None
        if order:
            channels[name], orders[name] = one.channels, order
    if IMAGE in orders:
        orders[MODALITY_PRESENT] = orders[IMAGE]
    warn(f"--preprocess-like: {doubt}" for doubt in doubts)
    hints = replace(hints, roles=stated | dict(hints.roles), channels=channels)
    return Finisher(Judge(hints), orders=orders)


def require_same_meaning(
    ours: Mapping[str, Field], theirs: Mapping[str, Field], subject: str, way_out: str
) -> None:
    """For samples that are stored side by side as they are. `subject` names the two sides."""
    for name in [name for name in ours if name in theirs and ours[name].has_voxels]:
        doubts: list[str] = []
        try:
            matches = matched(name, [ours[name], theirs[name]], doubts)[1]
        except ValueError as error:
            raise SourceError(f"{subject} disagree about {name!r}: {error}.") from None
        if any(matches):
            raise SourceError(
                f"{subject} order the channels or number the classes of {name!r} differently: "
                f"{_names(ours[name])} and {_names(theirs[name])}. {way_out}"
            )
        warn(f"{subject}: {doubt}" for doubt in doubts)


def _names(field: Field) -> object:
    ignore = {} if field.ignore is None else {field.ignore: "ignore"}
    return list(field.channels) or {**field.classes, **ignore}
