"""The weights and tables behind the steps. Both back ends use these very numbers."""

from dataclasses import dataclass
from functools import cache, lru_cache
from statistics import NormalDist

import numpy as np

from shardloader.schema import Array

TINY = 1e-7  # The least that gamma divides by, so that a constant image stays finite.
_NOISE_LEVELS = 2**14


@dataclass(frozen=True)
class Noise:
    """Voxel n gets deviation * normal_table()[hash(n * step + start)], in 32-bit arithmetic.

    The hash is `x ^= x >> 16; x *= 0x21F0AAAD; x ^= x >> 15; x *= 0x735A2D97; x >>= 18`.
    """

    deviation: float
    step: int
    start: int


@cache
def normal_table() -> Array:
    """Evenly spaced quantiles of the standard normal distribution, which reach 4."""
    quantile = NormalDist().inv_cdf
    return np.array([quantile((n + 0.5) / _NOISE_LEVELS) for n in range(_NOISE_LEVELS)], np.float32)


@dataclass(frozen=True)
class Taps:
    """A filter along one axis: new[n] is the sum over t of weights[t, n] * old[sources[t, n]]."""

    sources: Array
    weights: Array

    @property
    def radius(self) -> int:
        return int(np.abs(self.sources - np.arange(self.sources.shape[1])).max())

    def band(self, radius: int) -> Array:
        """The same filter as weights [d, n] for old[n + d - radius]."""
        places = np.arange(self.sources.shape[1])
        band = np.zeros((2 * radius + 1, len(places)), np.float32)
        for sources, weights in zip(self.sources, self.weights, strict=True):
            band[sources - places + radius, places] += weights
        return band


def gaussian(length: int, sigma: float) -> Taps:
    """Cut off at about three sigmas, and mirrored at the ends, as in nnU-Net."""
    radius = int(3 * sigma + 0.25)
    if radius == 0 or length == 1:
        return Taps(np.arange(length)[np.newaxis], np.ones((1, length)))
    offsets = np.arange(-radius, radius + 1)[:, np.newaxis]
    weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    period = 2 * (length - 1)
    sources = (np.arange(length) + offsets) % period
    return Taps(np.minimum(sources, period - sources), weights / weights.sum() * np.ones(length))


def coarsened(length: int, share: float) -> Taps:
    """Keep the nearest voxels of a grid with this share of the length, and interpolate back."""
    kept = max(round(length * share), 1)
    sources = (2 * np.arange(kept) + 1) * length // (2 * kept)
    at = np.clip((np.arange(length) + 0.5) * kept / length - 0.5, 0, kept - 1)
    before = at.astype(np.int64)
    after = np.minimum(before + 1, kept - 1)
    return Taps(sources[np.stack([before, after])], np.stack([1 - (at - before), at - before]))


@lru_cache(maxsize=64)
def spline(length: int, knots: int) -> Array:
    """The weights [voxel, knot] of a cubic B-spline across an axis. Each row sums to 1."""
    at = np.linspace(1, knots - 2, length)
    distance = np.abs(at[:, np.newaxis] - np.arange(knots))
    weights = np.maximum(2 - distance, 0) ** 3 - 4 * np.maximum(1 - distance, 0) ** 3
    return np.asarray(weights / 6, np.float32)


def spread_over_planes(knots: Array, height: int, width: int) -> Array:
    """Interpolate values at knots along the last two axes."""
    rows, columns = spline(height, knots.shape[-2]), spline(width, knots.shape[-1])
    return np.asarray(rows @ knots.astype(np.float32) @ columns.T)
