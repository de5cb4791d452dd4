"""Where a batch's arrays come from: the heap, or one after the other from a slot."""

import math
from typing import Any

import numpy as np

from shardloader.schema import Array

ALIGNMENT = 64
# Smaller arrays are delivered as copies, so that kept labels and losses hold no slot.
SMALL_BYTES = 64 << 10


def aligned(nbytes: int, boundary: int = ALIGNMENT) -> int:
    return -(-nbytes // boundary) * boundary


class Allocator:
    """Hands out arrays from the heap."""

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return np.empty(shape, dtype)

    def copy(self, values: Array, dtype: np.dtype[Any]) -> Array:
        out = self.array(values.shape, dtype)
        out[...] = values
        return out

    def clear(self) -> None:
        """Forget the arrays handed out so far, which nobody uses any more."""


HEAP = Allocator()


class SlotAllocator(Allocator):
    """Hands out arrays of at least `smallest` bytes from `slot`, for as long as they fit."""

    def __init__(self, slot: Array | None, smallest: int = 1) -> None:
        self.slot = slot
        self.used = 0
        self.needed = 0  # The size of a slot that would have held everything.
        self._smallest = smallest

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < self._smallest:
            return np.empty(shape, dtype)
        self.needed += aligned(nbytes)
        if self.slot is None or self.used + nbytes > len(self.slot):
            return np.empty(shape, dtype)
        array: Array = np.ndarray(shape, dtype, self.slot, self.used)
        self.used += aligned(nbytes)
        return array

    def clear(self) -> None:
        self.used = self.needed = 0
