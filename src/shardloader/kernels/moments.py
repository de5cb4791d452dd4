"""The mean and the standard deviation, in one pass."""

from numpy import float64

from shardloader.kernels.compiling import kernel
from shardloader.schema import Array


@kernel("float32[1]")
def moments(values: Array) -> tuple[float, float]:
    total, squares, first = 0.0, 0.0, values[0]
    for n in range(len(values)):
        difference = float64(values[n] - first)  # Large offsets would cancel the variance away.
        total += difference
        squares += difference * difference
    mean = total / len(values)
    return first + mean, max(squares / len(values) - mean * mean, 0.0) ** 0.5
