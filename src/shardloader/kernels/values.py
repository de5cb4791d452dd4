"""Passes over the values of some volumes: those at `places` among the rows of `volumes`."""

import numpy as np
from numpy import float32, float64, int32

from shardloader.kernels.compiling import inlined, kernel
from shardloader.schema import Array


def measured(volumes: Array, places: Array) -> Array:
    """Four rows, with each volume's mean, deviation, least and greatest value."""
    figures = np.empty((4, len(places)))
    measure(volumes, places, figures)
    return figures


@inlined
def _in_order(bits: int32) -> int32:
    """A float's bits as an integer that sorts as it does, and back. Only those vectorise."""
    return int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel("float32[2], int64[1], float64[2]")
def measure(volumes: Array, places: Array, figures: Array) -> None:
    for n in range(len(places)):
        values = volumes[places[n]]
        total, squares, first = 0.0, 0.0, values[0]
        low = high = _in_order(float32(first).view(int32))
        for p in range(len(values)):
            difference = float64(values[p] - first)  # Large offsets would cancel the variance away.
            total += difference
            squares += difference * difference
            rank = _in_order(float32(values[p]).view(int32))
            low, high = rank if rank < low else low, rank if rank > high else high
        mean = total / len(values)
        variance = squares / len(values) - mean * mean
        figures[0, n], figures[1, n] = first + mean, 0.0 if variance < 0 else np.sqrt(variance)
        figures[2, n] = int32(_in_order(low)).view(float32)
        figures[3, n] = int32(_in_order(high)).view(float32)


@kernel("float32[2], int64[1], float64[2]")
def rescale(volumes: Array, places: Array, lines: Array) -> None:
    """Each row of `lines` is a factor, an offset, and the least and the greatest result."""
    for n in range(len(places)):
        values, factor, offset = volumes[places[n]], float32(lines[n, 0]), float32(lines[n, 1])
        low, high = float32(lines[n, 2]), float32(lines[n, 3])
        for p in range(len(values)):
            value = values[p] * factor + offset
            value = low if value < low else value
            values[p] = high if value > high else value


def lines_of(factors: Array, offsets: Array | float = 0, limits: Array | None = None) -> Array:
    """For `rescale`. `limits` has two rows."""
    lines = np.empty((len(factors), 4))
    lines[:, 0], lines[:, 1] = factors, offsets
    lines[:, 2:] = (-np.inf, np.inf) if limits is None else limits.T
    return lines
