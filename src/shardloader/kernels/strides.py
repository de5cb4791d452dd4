"""Kernels take a strided array as one run of memory, and step through it themselves."""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shardloader.schema import Array

WIDEST_ITEM = 8  # In bytes. No integer is wider, so such items have no `bits_of`.


def bits_of(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """The unsigned integer of its width. A kernel that only moves items sees them as that."""
    return np.dtype(f"u{dtype.itemsize}")


def lies_in_rows(array: Array) -> bool:
    """Whether a kernel can step through `flat(array)`."""
    is_regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return is_regular and array.strides[-1] == array.itemsize


def span(array: Array) -> int:
    """How many items lie in memory from its first to its last."""
    axes = zip(array.shape, array.strides, strict=True)
    return int(1 + sum((n - 1) * stride for n, stride in axes) // array.itemsize)


def flat(array: Array) -> Array:
    """All memory from its first item to its last."""
    if array.flags.c_contiguous:
        return array.reshape(-1)
    return as_strided(array, (span(array),), (array.itemsize,))


def stepped(array: Array) -> tuple[Array, int, tuple[int, ...]]:
    """For up to four axes, also mirrored ones: its bits, its first item's place, and four steps."""
    steps = [stride // array.itemsize for stride in array.strides]
    forwards = array[tuple(slice(None, None, -1 if step < 0 else 1) for step in steps)]
    first = sum((1 - n) * step for n, step in zip(array.shape, steps, strict=True) if step < 0)
    return flat(forwards).view(bits_of(array.dtype)), first, (0, 0, 0, *steps)[-4:]
