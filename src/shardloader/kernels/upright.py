"""The kernels for a volume that is only zoomed or resized, so that its rows stay rows.

`cells` and `fractions` are as in `volumes`, but for each of the three axes alone, in a row each.
"""

from numpy import float32, int64, uint32, uint64

from shardloader.kernels.compiling import kernel
from shardloader.kernels.intrinsics import LANES, blend_columns
from shardloader.schema import Array


@kernel("in {voxel}[1], int32[1], int32[2], float32[2], float32, float32[1], float32[3]")
def blend(
    source: Array,
    strides: Array,
    cells: Array,
    fractions: Array,
    fill: float32,
    line: Array,
    out: Array,
) -> None:
    """Four rows of the source are blended into `line`, and the output's row is read from that."""
    depth, height, width = out.shape
    next_plane, next_row, columns = uint64(strides[0]), uint64(strides[1]), cells[2]
    for n in range(uint64(depth * height)):
        i, j = n // uint64(height), n % uint64(height)
        if cells[0, i] < 0 or cells[1, j] < 0:
            for k in range(width):
                out[i, j, k] = fill
            continue
        x, y, a = fractions[0, i], fractions[1, j], uint64(cells[0, i] + cells[1, j])
        b, c, d = a + next_row, a + next_plane, a + next_plane + next_row
        for z in range(uint64(len(line))):
            low, high = float32(source[a + z]), float32(source[c + z])
            low += y * (float32(source[b + z]) - low)
            high += y * (float32(source[d + z]) - high)
            line[z] = low + x * (high - low)
        for k in range(0, width, LANES):
            to = int64(n) * width + k
            blend_columns(line, strides, columns, fractions, out, k, to, width - k, 0, fill)


@kernel("in {bits}[1], int32[2], {bits}[1], {bits}[3]")
def pick(source: Array, cells: Array, fill: Array, out: Array) -> None:
    outside = fill[0]
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            start, signs = cells[0, i] + cells[1, j], cells[0, i] | cells[1, j]
            for k in range(out.shape[2]):
                cell = cells[2, k]
                out[i, j, k] = source[uint32(start + cell)] if signs | cell >= 0 else outside
