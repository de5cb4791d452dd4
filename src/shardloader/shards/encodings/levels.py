"""Floats that were made from integers, stored as integers again.

Scaling and normalising turn each integer into one float, so a channel keeps a few thousand
distinct values: its levels. Each voxel is stored as the position of its level. Levels are told
apart by their bits, so `levels[codes]` is exact whatever made the floats.
"""

import numpy as np
import pyarrow as pa

from shardloader.schema import Array

MOST_LEVELS = 1 << 16
_PROBED_VOXELS = 1 << 17
_VOXELS_AT_ONCE = 1 << 16


def as_levels(channels: Array) -> tuple[Array, Array] | None:
    """For floats (channels, voxels): (codes, levels), or None if there are too many levels.

    `levels` has a sorted row for each channel, filled up with zeros.
    """
    codes, rows = np.empty(channels.shape, np.uint16), []
    for values, out in zip(channels, codes, strict=True):
        row = _find_levels(values, out)
        if row is None:
            return None
        rows.append(row)
    levels = np.zeros((len(rows), max(map(len, rows))), channels.dtype)
    for padded, row in zip(levels, rows, strict=True):
        padded[: len(row)] = row
    return codes.astype(code_type(levels.shape[1]), copy=False), levels


def code_type(level_count: int) -> type[np.uint8 | np.uint16]:
    return np.uint8 if level_count <= 256 else np.uint16


def _find_levels(values: Array, codes: Array) -> Array | None:
    bits = values.view(f"u{values.itemsize}")
    # A level that few voxels share costs more than it saves. The background is free either way.
    most = min(MOST_LEVELS, max(int(np.count_nonzero(bits != bits[0])) // 2, 256))
    step = len(bits) // _PROBED_VOXELS
    # True floats would fill a hash table as large as the volume. A few voxels give them away.
    if step > 1 and len(_distinct(bits[:: step | 1])[0]) > most:
        return None
    distinct, positions = _distinct(bits)
    if len(distinct) > most:
        return None
    levels = distinct.view(values.dtype)
    order = np.argsort(levels, kind="stable")  # Neighbouring voxels then get similar codes.
    ranks = np.argsort(order).astype(np.uint16)
    for first in range(0, len(bits), _VOXELS_AT_ONCE):
        part = slice(first, first + _VOXELS_AT_ONCE)
        codes[part] = ranks.take(positions[part])
    return levels[order]


def _distinct(bits: Array) -> tuple[Array, Array]:
    """Like np.unique with return_inverse, but unsorted and ten times as fast."""
    found = pa.array(bits).dictionary_encode()
    return found.dictionary.to_numpy(), found.indices.to_numpy()
