"""Copy into a view whose last axis runs backwards, which NumPy does one item at a time."""

import numpy as np
from numpy import uint64

from shardloader.kernels.compiling import kernel
from shardloader.kernels.strides import WIDEST_ITEM, bits_of, stepped
from shardloader.schema import Array


def suits(source: Array, out: Array) -> bool:
    is_reversed = source.strides[-1] == source.itemsize == -out.strides[-1]
    is_plain_copy = source.dtype == out.dtype and source.itemsize <= WIDEST_ITEM
    return is_reversed and is_plain_copy and out.ndim <= 4


def prepare(dtype: np.dtype[np.generic]) -> None:
    if dtype.itemsize <= WIDEST_ITEM:
        _reverse.compiled(bits_of(dtype))


def copy(source: Array, out: Array) -> None:
    """Only where it `suits`."""
    (values, start, steps), (into, to, out_steps) = stepped(source), stepped(out)
    rows, shape = np.array([[start], [to]]), (1, 1, 1, *out.shape)[-4:]
    for length, apart in zip(shape[:3], np.array([steps, out_steps]).T, strict=False):
        if length > 1:
            rows = (rows[..., np.newaxis] + apart[:, None, None] * np.arange(length)).reshape(2, -1)
    _reverse.compiled(values.dtype)(values, into, rows, shape[3])


@kernel("in {bits}[1], {bits}[1], int64[2], uint64")
def _reverse(source: Array, out: Array, rows: Array, width: uint64) -> None:
    """`rows` says where each row's first item lies: in the source, and in the output."""
    for row in range(rows.shape[1]):
        first, last = uint64(rows[0, row]), uint64(rows[1, row])
        for k in range(width):
            out[last - k] = source[first + k]
