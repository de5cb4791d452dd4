"""Figures of a whole training split, which every sample is then preprocessed with."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardloader.schema import Array


class Foreground(NamedTuple):
    """One channel's labelled voxels: two percentiles, the mean and the standard deviation."""

    low: float
    high: float
    mean: float
    std: float


@dataclass(frozen=True)
class Figures:
    """`foreground` has an entry for each channel of each image field."""

    spacing: tuple[float, ...] | None = None
    foreground: dict[str, list[Foreground]] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        foreground = {
            name: [channel._asdict() for channel in channels]
            for name, channels in self.foreground.items()
        }
        entries = {"spacing": list(self.spacing or ()), "foreground": foreground}
        return {name: value for name, value in entries.items() if value}

    @classmethod
    def from_json(cls, entries: Mapping[str, Any]) -> Figures:
        """Raises ValueError if they are not what `to_json` gives."""
        try:
            spacing = tuple(map(float, entries.get("spacing", ())))
            foreground = {
                name: [Foreground(*(float(c[key]) for key in Foreground._fields)) for c in channels]
                for name, channels in entries.get("foreground", {}).items()
            }
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(f"its figures are damaged ({error!r})") from None
        channels = [channel for found in foreground.values() for channel in found]
        if len(spacing) not in (0, 3) or not all(0 < mm < math.inf for mm in spacing):
            raise ValueError(f"its figures give the spacing {spacing}")
        if not all(np.isfinite(c).all() and c.low <= c.high and c.std >= 0 for c in channels):
            raise ValueError(f"its figures give the intensities {channels}")
        return cls(spacing or None, foreground)


class Sketch(NamedTuple):
    """Enough of one scan's labelled voxels to pool them with the others'."""

    quantiles: Array
    mean: float
    variance: float

    @classmethod
    def of(cls, values: Array, size: int) -> Sketch | None:
        """None if no value is a number."""
        known = np.sort(values[np.isfinite(values)], axis=None).astype(np.float64)
        if not known.size:
            return None
        middles = (2 * np.arange(size, dtype=np.int64) + 1) * known.size // (2 * size)
        return cls(known[middles].astype(np.float32), float(known.mean()), float(known.var()))


def pool_sketches(sketches: Sequence[Sketch], percentiles: Sequence[float]) -> Foreground:
    """Every scan weighs the same, however large its mask, as in nnU-Net."""
    pooled = np.concatenate([sketch.quantiles for sketch in sketches])
    low, high = np.percentile(pooled, percentiles, overwrite_input=True)
    means = np.array([sketch.mean for sketch in sketches])
    variance = np.mean([sketch.variance for sketch in sketches]) + means.var()
    return Foreground(float(low), float(high), float(means.mean()), math.sqrt(variance))
