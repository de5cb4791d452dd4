"""Where a batch's arrays come from: the heap, or one after the other from a slot."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from shardloader.ring.pages import Pages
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

    def expect(self, nbytes: int) -> None:
        """Say how much will be asked for, before any of it is."""

    def clear(self) -> None:
        """Forget the arrays handed out so far, which nobody uses any more."""


HEAP = Allocator()


class SlotAllocator(Allocator):
    """Hands out arrays of at least `smallest` bytes from `slot`, for as long as they fit.

    `slot` is the memory of `pages`, or a lease of it. With None, all arrays come from the heap.
    """

    def __init__(self, slot: Array | None, pages: Pages, smallest: int = 1) -> None:
        self.slot, self.pages = slot, pages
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
        self.pages.reserve(self.used + nbytes)
        array: Array = np.ndarray(shape, dtype, self.slot, self.used)
        self.used += aligned(nbytes)
        return array

    def clear(self) -> None:
        self.used = self.needed = 0


class WorkerAllocator(SlotAllocator):
    """In a worker, which can have its slot swapped for a larger one by `ask_for_room`."""

    slot: Array

    def __init__(self, pages: Pages, ask_for_room: Callable[[int], Pages]) -> None:
        super().__init__(pages.memory, pages)
        self.waited = 0.0  # Seconds, for room.
        self._ask_for_room = ask_for_room

    def expect(self, nbytes: int) -> None:
        if nbytes > len(self.slot) and not self.used:  # It saves a detour over the heap.
            self.enlarge(nbytes)

    def enlarge(self, nbytes: int) -> None:
        """What the slot held is lost."""
        began = time.perf_counter()
        self.pages = self._ask_for_room(nbytes)
        self.slot, self.used = self.pages.memory, 0
        self.waited += time.perf_counter() - began
