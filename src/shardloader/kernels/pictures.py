"""The kernel that resizes uint8 pictures as Pillow does, averaging what shrinks."""

import numpy as np
from numpy import float32, uint64

from shardloader.kernels.compiling import inlined, kernel
from shardloader.kernels.intrinsics import LANES, transpose_tile, weigh_lanes
from shardloader.schema import Array


@inlined
def _find_taps(low: float, high: float, length: int, taps: Array, weights: Array) -> None:
    """For each new pixel, its first old one and their number, and the weights of a triangle."""
    step = (high - low) / len(taps)
    radius = abs(step) if abs(step) > 1 else 1.0
    for k in range(len(taps)):
        centre = low + (k + 0.5) * step
        first, end = int(centre - radius + 0.5), int(centre + radius + 0.5)
        first, end = first if first > 0 else 0, end if end < length else length
        count, total = end - first if 0 <= centre < length else 0, 0.0
        for t in range(count):
            total += radius - abs(first + t + 0.5 - centre)
        for t in range(count):
            weights[k, t] = (radius - abs(first + t + 0.5 - centre)) / total
        taps[k, 0], taps[k, 1] = first, count


@kernel(
    "in uint8[1], int64[1], int64[3], float64[3], float32, float32[4], int64[2], float32[2], "
    "int64[2], float32[2], float32[2], float32[1]"
)
def resize(
    source: Array,
    strides: Array,
    boxes: Array,
    windows: Array,
    fill: float32,
    out: Array,
    rows: Array,
    row_weights: Array,
    columns: Array,
    column_weights: Array,
    lines: Array,
    turned: Array,
) -> None:
    """Rows are summed first. Eight results are then transposed, so that columns sum as vectors.

    The channels are planes, or else interleaved. A window whose edges are swapped is mirrored.
    All arguments after `out` are working memory.
    """
    _, channels, height, width = out.shape
    together, pitch = strides[3], lines.shape[1]  # The channels that share a line of memory.
    tile = len(turned) - LANES * LANES
    for n in range(len(out)):
        _find_taps(windows[n, 0, 0], windows[n, 1, 0], boxes[n, 1, 0], rows, row_weights)
        _find_taps(windows[n, 0, 1], windows[n, 1, 1], boxes[n, 1, 1], columns, column_weights)
        corner = n * strides[0] + boxes[n, 0, 0] * strides[2] + boxes[n, 0, 1] * together
        length = boxes[n, 1, 1] * together
        for plane in range(0, channels, together):
            for top in range(0, height, LANES):
                count = LANES if top + LANES <= height else height - top
                for j in range(count):
                    for x in range(length):
                        lines[j, x] = 0
                    for t in range(rows[top + j, 1]):
                        weight = row_weights[top + j, t]
                        start = corner + plane * strides[1] + (rows[top + j, 0] + t) * strides[2]
                        for x in range(length):
                            lines[j, x] += weight * float32(source[uint64(start + x)])
                for x in range(0, length, LANES):
                    transpose_tile(lines, x, pitch, turned, x * LANES, LANES)
                for channel in range(together):
                    for k in range(width):
                        first = (columns[k, 0] * together + channel) * LANES
                        taps = columns[k, 1]
                        weigh_lanes(
                            turned, first, together * LANES, column_weights, k, taps,
                            tile + k % LANES * LANES, fill,
                        )  # fmt: skip
                        if k % LANES == LANES - 1 or k == width - 1:
                            transpose_tile(turned, tile, LANES, lines, k - k % LANES, pitch)
                    for j in range(count):
                        is_inside = rows[top + j, 1] > 0
                        for x in range(width):
                            value = lines[j, x]
                            value = value if value == fill else np.rint(value)
                            out[n, plane + channel, top + j, x] = value if is_inside else fill
