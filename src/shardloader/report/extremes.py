"""A few voxels so far from all others that normalising flattens the image, or has done so.

Only ratios of distances count, so the answer is the same before and after `zscore` or `minmax`.
"""

from dataclasses import dataclass

import numpy as np

from shardloader.schema import Array

# Both are multiples of the other voxels' distance from the median. Real scans reach about 5.
_FAR = 100
_FAR_IF_FADING = 10_000  # A hot spot in PET fades into its surroundings, as a resampled fault does.
_MOST_VOXELS = 1000


@dataclass(frozen=True)
class Extremes:
    """`count` voxels are far out, the farthest at `value`. The rest lie from `low` to `high`.

    `may_be_sparse` means that the rest is blank, or that they fade into it. An image of a few dots
    looks like that, but so does a scan whose other values were lost in rounding.
    """

    count: int
    value: float
    low: float
    high: float
    may_be_sparse: bool


def extremes_of(channel: Array, low: float, median: float, high: float) -> Extremes | None:
    """Takes the 1st, 50th and 99th percentile. None if it has no extremes and is not sparse."""
    usual = max(high - median, median - low)
    lowest, highest = float(channel.min()), float(channel.max())
    if highest - median < _FAR * usual and median - lowest < _FAR * usual:
        return None
    tails = channel[(channel < low) | (channel > high)].astype(np.float64)
    tails = np.append(tails[np.isfinite(tails)], [low, high])
    tails = tails[np.argsort(-np.abs(tails - median))]
    distances = np.abs(tails - median)
    few = min(max(channel.size // 1000, 10), channel.size // 100, _MOST_VOXELS)
    others = max(distances[: few + 1].min(), usual)
    count = int(np.count_nonzero(distances > _FAR * others))
    stand_apart = count > 0 and 0 < _FAR * distances[count] < distances[count - 1]
    if not stand_apart and distances[0] <= _FAR_IF_FADING * others:
        count = 0
    is_nearly_blank = _FAR_IF_FADING * usual <= distances[0]
    if not count and not is_nearly_blank:
        return None
    return Extremes(count, tails[0], tails[count:].min(), tails[count:].max(), not stand_apart)
