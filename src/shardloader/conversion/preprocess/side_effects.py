"""Warnings for what a change of grid does unasked: a class erased, or padding that stands out."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from shardloader.conversion.preprocess.spatial import Spatial
from shardloader.roles.labelled import classes_in
from shardloader.schema import Array
from shardloader.sources.listing import some

_VOXELS_GLANCED_AT = 1 << 16
_NOTICEABLE = 0.25  # Of a channel's standard deviation.


class Notes(NamedTuple):
    """Warnings. `losses` are about one sample, and follow its name. `doubts` hold for all."""

    losses: list[str]
    doubts: list[str]


@contextmanager
def watching_classes(grid: Spatial, flag: str, notes: Notes) -> Iterator[None]:
    """Notes the classes that the masks lose meanwhile."""
    masks = {name: one for name, one in grid.fields.items() if one.role == "mask"}

    def classes() -> dict[str, set[int]]:
        return {n: values_in(classes_in(a, masks[n])) for n, a in grid.arrays.items() if n in masks}

    before = classes()
    yield
    for name, left in classes().items():
        if lost := before[name] - left:
            notes.losses.append(about_erased(name, lost, masks[name].classes, flag))


def about_erased(mask: str, classes: Set[int], titles: Mapping[int, str], flag: str) -> str:
    listed = some((f"{n} ({titles[n]})" if n in titles else n for n in sorted(classes)), 5)
    return f"{mask!r} has lost class {listed}. Not one voxel of it is left on the grid of {flag}."


def values_in(mask: Array) -> set[int]:
    """Those but 0. Only the first voxel of each run is sorted, which spares nearly all."""
    flat = mask.ravel("K")
    return set(np.unique(np.append(flat[1:][flat[1:] != flat[:-1]], flat[:1])).tolist()) - {0}


def backgrounds(grid: Spatial) -> list[float | None]:
    """For each channel of the images, the round number that fills its corners, if one does."""
    return [_background(channel) for channel in _channels(grid)]


def unlike_padding(source_backgrounds: list[float | None], grid: Spatial) -> Iterator[str]:
    """For a grid whose values are final, and that is about to be padded with 0."""
    if any(_background(channel) for channel in _channels(grid)):
        values = [value or 0 for value in source_backgrounds]
        values = values if len(set(values)) > 1 else values[:1]
        flags = " ".join(f"--pad-value {value:g}" for value in values)
        yield (
            "--size pads with 0, after any normalising, and that stands out from the images' "
            f"background. To pad with their background, pass {flags}."
        )


def _channels(grid: Spatial) -> Iterator[Array]:
    for name, array in grid.arrays.items():
        if grid.fields[name].role == "image":
            yield from array.real if array.ndim > grid.rank else [array.real]


def _background(channel: Array) -> float | None:
    glance = channel.flat[:: channel.size // _VOXELS_GLANCED_AT | 1].astype(np.float64)
    corners = channel[np.ix_(*[[0, -1]] * channel.ndim)].astype(np.float64)
    known = glance[np.isfinite(glance)]
    noticeable = _NOTICEABLE * float(known.std()) if known.size else 0
    if not (np.isfinite(corners).all() and np.ptp(corners) < noticeable):
        return None
    level = float(np.median(corners))
    # Rounded, so that scans whose noise differs still get the same advice.
    return round(level, -math.floor(math.log10(noticeable))) if abs(level) > noticeable else 0
