"""Bring a volume's last axis to the front, fetching each cache line only once."""

from collections.abc import Iterable

import numpy as np

from shardloader.kernels import compiling
from shardloader.kernels.strides import WIDEST_ITEM, flat, lies_in_rows
from shardloader.schema import Array

_ROWS_IN_CACHE = 4


def prepare(types: Iterable[str]) -> None:
    """Compile what volumes of these types need."""
    for dtype in map(np.dtype, types):
        _kernel(dtype)


def last_axis_first(source: Array, out: Array) -> None:
    """From (H, W, slices) into (slices, H, W) of the same type, each slice contiguous."""
    transpose, size = _kernel(source.dtype), source.itemsize
    if transpose is not None and lies_in_rows(source):
        row_step, step, _ = (stride // size for stride in source.strides)
        bits, out_bits = (flat(array).view(f"u{size}") for array in (source, out))
        transpose(bits, row_step, step, *out.shape, out_bits, out.strides[0] // size)
        return
    for first in range(0, len(source), _ROWS_IN_CACHE):
        rows = slice(first, first + _ROWS_IN_CACHE)
        out[:, rows] = source[rows].transpose(2, 0, 1)


def _kernel(dtype: np.dtype[np.generic]) -> compiling.Function | None:
    if not compiling.has_numba() or dtype.itemsize > WIDEST_ITEM:
        return None
    from shardloader.kernels import volumes

    return volumes.last_axis_first.compiled(dtype)
