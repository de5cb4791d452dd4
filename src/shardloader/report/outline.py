"""Whether a mask's outline lies on edges of its image.

Contrast is the mean change of intensity across the outline. A mask that belongs where it is has
more contrast there than a few voxels away, and a displaced one has about the same.
"""

from dataclasses import dataclass

import numpy as np

from shardloader.schema import Array

_SHIFTS = (-6, -3, 3, 6)
_LEAST_CROSSINGS = 60
_MOST_CROSSINGS = 1500


@dataclass(frozen=True)
class OutlineFit:
    """The contrast in place, divided by that of the typical shift and by that of the best move."""

    over_typical: float
    over_best: float
    best_move: str


def outline_fit(inside: Array, image: Array) -> OutlineFit | None:
    """`image` has a channel axis before the axes of `inside`. None for too short an outline."""
    axes = [axis for axis, size in enumerate(inside.shape) if size > max(_SHIFTS)]
    crossings = _crossings(inside, axes)
    if crossings.shape[-1] < _LEAST_CROSSINGS:
        return None
    shifted, flipped = {}, {}
    for axis in axes:
        last = inside.shape[axis] - 1
        for shift in _SHIFTS:
            moved = crossings.copy()
            moved[axis] = np.clip(moved[axis] + shift, 0, last)
            shifted[f"shifted by {shift} on axis {axis}"] = _contrast(image, moved)
        moved = crossings.copy()
        moved[axis] = last - moved[axis]
        flipped[f"flipped on axis {axis}"] = _contrast(image, moved)
    in_place, typical = _contrast(image, crossings), np.median(list(shifted.values()), axis=0)
    # A structure may show in one modality only, so the channel that fits best speaks.
    channel = int(np.argmax([_ratio(*pair) for pair in zip(in_place, typical, strict=True)]))
    moves = shifted | flipped
    best = max(moves, key=lambda move: moves[move][channel])
    return OutlineFit(
        _ratio(in_place[channel], typical[channel]),
        _ratio(in_place[channel], moves[best][channel]),
        best,
    )


def _crossings(inside: Array, axes: list[int]) -> Array:
    """Pairs of neighbours that the outline separates: (coordinate, which of the two, pair)."""
    found = [np.empty((inside.ndim, 2, 0), np.int64)]
    for axis in axes:
        changes = np.diff(inside, axis=axis)
        firsts = np.array(np.unravel_index(np.flatnonzero(changes), changes.shape))
        pairs = np.stack([firsts, firsts], axis=1)
        pairs[axis, 1] += 1
        found.append(pairs)
    pairs = np.concatenate(found, axis=-1)
    count = pairs.shape[-1]
    return pairs[..., np.linspace(0, count - 1, min(count, _MOST_CROSSINGS)).astype(int)]


def _contrast(image: Array, crossings: Array) -> Array:
    """For each channel."""
    values = image[(slice(None), *crossings)].astype(np.float64)
    values[~np.isfinite(values)] = 0
    contrast: Array = np.abs(values[:, 0] - values[:, 1]).mean(axis=1)
    return contrast


def _ratio(contrast: float, other: float) -> float:
    """At most 100. Where the image is flat in both places, neither is better."""
    return float(contrast / max(other, contrast / 100)) if contrast or other else 1.0
