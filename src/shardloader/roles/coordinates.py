"""Move points and boxes with their image. No row is ever dropped, and a row of NaN stays NaN.

Points count from the first voxel's centre, and boxes from its outer corner.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import TypeAlias

import numpy as np

from shardloader.schema import Array, Role

# From points (N, rank) on the old grid to where they lie on the new one.
PointMap: TypeAlias = Callable[[Array], Array]

XYXY_ORDER = [1, 0, 3, 2]  # To axis order, and back.


def width_of(role: Role, rank: int) -> int:
    """How many numbers a row has."""
    return rank if role == "points" else 2 * rank


def moved(
    values: Array, role: Role, to_new: PointMap, size: Sequence[int], probes: int = 2
) -> Array:
    """The rows on a new grid of `size`, as float64.

    A box is followed at `probes` places along each axis. Its corners will do unless the map bends.
    """
    values = np.asarray(values, np.float64)
    if not values.size:  # An empty list may have been stored without a width.
        return values
    if role == "points":
        return to_new(values)
    if role == "xyxy":
        return moved(values[:, XYXY_ORDER], "boxes", to_new, size, probes)[:, XYXY_ORDER]
    rank = len(size)
    low, high = values[:, np.newaxis, :rank], values[:, np.newaxis, rank:]
    places = low + lattice(rank, probes) * (high - low)
    landed = to_new(places.reshape(-1, rank) - 0.5).reshape(places.shape) + 0.5
    new_low, new_high = landed.min(axis=1).clip(0, size), landed.max(axis=1).clip(0, size)
    was_empty = (high <= low).any(axis=2)  # Turned, it would gain an area.
    return np.hstack([new_low, np.where(was_empty, new_low, new_high)])


@cache
def lattice(rank: int, probes: int) -> Array:
    """Places on the surface of a box, as shares of its sides: (places, rank)."""
    places = np.array(list(product(np.linspace(0, 1, probes), repeat=rank)))
    return np.asarray(places[((places == 0) | (places == 1)).any(axis=1)])


def in_slice(values: Array, role: Role, axis: int, number: int) -> Array:
    """A volume's rows as one slice sees them: its points, and the cuts through its boxes.

    Any other point becomes NaN, and any other box empty.
    """
    values = np.asarray(values, np.float64).reshape(-1, width_of(role, 3))
    if role == "points":
        is_inside = np.floor(values[:, axis] + 0.5) == number
        return np.where(is_inside[:, np.newaxis], np.delete(values, axis, 1), np.nan)
    low, high = values[:, :3], values[:, 3:]
    is_cut = np.maximum(low[:, axis], number) < np.minimum(high[:, axis], number + 1)
    high = np.where(is_cut[:, np.newaxis], high, low)
    return np.hstack([np.delete(low, axis, 1), np.delete(high, axis, 1)])
