"""Volumes come in Fortran order and are stored in C order. NumPy's copy between them is slow."""

from __future__ import annotations

import numpy as np

from shardloader.schema import Array

_FITS_IN_CACHE = 1 << 18
# Rows whose length is a power of two would all compete for the same few cache lines.
_ROW_PADDING_BYTES = 64


def in_c_order(array: Array) -> Array:
    if array.flags.c_contiguous:
        return array
    out = np.empty(array.shape, array.dtype)
    copy_into(out, array)
    return out


def copy_into(out: Array, array: Array) -> None:
    """`out[...] = array`, 3 to 20 times faster where a volume's axes are the other way round.

    Each plane is gathered along the source's fast axis into a buffer that stays in the cache,
    and only then transposed.
    """
    if array.ndim != 4 or array[:1].nbytes <= _FITS_IN_CACHE or array.shape[3] == 1:
        out[...] = array
        return
    fast = min((0, 1, 2), key=lambda axis: abs(array.strides[axis + 1]))
    if fast == 2:
        out[...] = array
        return
    source, target = (np.moveaxis(volume, 2 - fast, 1) for volume in (array, out))
    channels, planes, length, depth = source.shape
    padded = length + _ROW_PADDING_BYTES // array.itemsize
    buffer = np.empty((depth, padded), array.dtype)[:, :length].T
    for index in np.ndindex(channels, planes):
        buffer[...] = source[index]
        target[index] = buffer
