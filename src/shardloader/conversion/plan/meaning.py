"""What a conversion knows of its fields before it has read a sample."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from shardloader.conversion.messages import warn
from shardloader.conversion.preprocess.finishing import Finisher
from shardloader.conversion.preprocess.judge import Judge
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.roles.guess import Hints, require_fields
from shardloader.roles.matching import channel_order, differences
from shardloader.roles.names import IMAGE
from shardloader.schema import MODALITY_PRESENT, Field


def finisher_for(hints: Hints, like: Mapping[str, Field], stored: Mapping[str, Field]) -> Finisher:
    """With the roles and the order of channels of `like`, or else of the `stored` samples."""
    like = like or _as_model(stored, hints)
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


def _as_model(stored: Mapping[str, Field], hints: Hints) -> dict[str, Field]:
    """The stored fields, with their channels only where the source has the same ones.

    Other differences are judged later, by whether all samples can be read again.
    """
    model = {}
    for name, one in stored.items():
        has_same_channels = sorted(one.channels) == sorted(hints.channels.get(name, ()))
        model[name] = one if has_same_channels else replace(one, channels=())
    return model


def require_roles_to_fit(settings: ConversionSettings, fields: Mapping[str, Field]) -> None:
    """Raises ValueError if --role or --ignore-label is for a field that is not there."""
    require_fields(settings.roles, fields)
    if settings.ignore_label is not None and not any(f.role == "mask" for f in fields.values()):
        raise ValueError("--ignore-label needs a mask, but no field is one. Name it with --role.")


def require_same_meaning(sides: Mapping[str, Mapping[str, Field]], way_out: str) -> None:
    """For samples that are stored side by side as they are. The keys say what each side is."""
    subject, doubts = " and ".join(sides), list[str]()
    if reason := next(differences(list(sides.values()), doubts), None):
        raise SourceError(f"{subject} {reason}. {way_out}")
    warn(f"{subject}: {doubt}" for doubt in doubts)
