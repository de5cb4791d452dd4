"""The one formula behind every normalisation: clip, subtract, divide."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from shardloader.schema import Array


@dataclass(frozen=True)
class ValueMap:
    """float32((clip(x, low, high) - centre) / spread), worked out in float64.

    Each step is one correctly rounded operation, so every machine gets the same bits. A result
    that is not finite becomes 0. An infinite `spread` thus makes everything 0.
    """

    centre: float
    spread: float
    low: float = -math.inf
    high: float = math.inf
    keeps_zero: bool = False  # Where x is 0, so is the result.

    def apply(self, values: Array) -> Array:
        if self.spread == math.inf:  # Dividing would give some zeros a minus sign.
            return np.zeros(values.shape, np.float32)
        exact = values.astype(np.float64)
        if (self.low, self.high) != (-math.inf, math.inf):
            np.clip(exact, self.low, self.high, out=exact)
        exact -= self.centre
        exact /= self.spread
        result: Array = np.nan_to_num(exact.astype(np.float32), copy=False, posinf=0, neginf=0)
        if self.keeps_zero:
            result[values == 0] = 0
        return result
