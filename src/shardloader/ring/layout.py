"""Cut one batch's arrays from a slot, one after the other."""

import math
from typing import Any

import numpy as np

from shardloader.schema import Array

ALIGNMENT = 64
# Smaller arrays are delivered as copies, so that kept labels and losses hold no slot.
SMALL_BYTES = 64 << 10


def aligned(nbytes: int, boundary: int = ALIGNMENT) -> int:
    return -(-nbytes // boundary) * boundary


class Room:
    """Hands out arrays from `memory` while they fit, then from the heap.

    Arrays below `smallest` bytes always come from the heap.
    """

    def __init__(self, memory: Array | None = None, smallest: int = 1) -> None:
        self.memory = memory
        self.needed = 0  # The size of a slot that would have held everything.
        self.used = 0
        self.spilled: dict[int, Array] = {}  # What did not fit, by address.
        self._smallest = smallest

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < self._smallest:
            return np.empty(shape, dtype)
        self.needed += aligned(nbytes)
        if self.memory is not None and self.used + nbytes <= len(self.memory):
            array: Array = np.ndarray(shape, dtype, self.memory, self.used)
            self.used += aligned(nbytes)
        else:
            array = np.empty(shape, dtype)
            self.spilled[array.ctypes.data] = array
        return array

    def clear(self) -> None:
        self.needed, self.used, self.spilled = 0, 0, {}
