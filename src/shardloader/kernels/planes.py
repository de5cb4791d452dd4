"""The kernels that turn, zoom and deform 2D samples, many in one call. See `volumes` for 3D."""

from numpy import float32, int32, uint32, uint64

from shardloader.kernels.compiling import kernel
from shardloader.kernels.intrinsics import BURST, between, pair_at
from shardloader.schema import Array


@kernel(
    "float32[3], float32[3], float32[2], float32[4], float32[2], int32[1], int32[1], bool, "
    "int32[1], float32[2], float32[2]"
)
def locate(
    by_row: Array,
    by_column: Array,
    shifts: Array,
    bends: Array,
    weights: Array,
    extent: Array,
    strides: Array,
    nearest: bool,
    cells: Array,
    fractions: Array,
    line: Array,
) -> None:
    """Find the source pixels of some rows of each sample's output.

    Along each axis a, pixel (j, k) of sample n lies at by_row[n, a, j] + by_column[n, a, k] +
    bends[n, a, j] @ weights[:, k] + shifts[n, a]. `cells` and `fractions` are as in 3D, with the
    samples in place of the planes. `line` is working memory for one row.
    """
    rounding = float32(0.5 if nearest else 0)
    low, high = rounding - float32(0.5), rounding + float32(0.5)
    y_end, z_end = float32(extent[1] - 1), float32(extent[2] - 1)
    y_last, z_last = int32(extent[1] - 1 - (y_end > 0)), int32(extent[2] - 1 - (z_end > 0))
    y_stride, width, to = strides[1], uint64(by_column.shape[2]), uint64(0)
    for n in range(len(shifts)):
        start = int32(n * strides[0])
        y_shift, z_shift = shifts[n, 0] + rounding, shifts[n, 1] + rounding
        for j in range(by_row.shape[2]):
            for axis in range(2):
                at = by_row[n, axis, j]
                for k in range(width):
                    line[axis, k] = at + by_column[n, axis, k]
                for knot in range(len(weights)):
                    bend = bends[n, axis, j, knot]
                    for k in range(width):
                        line[axis, k] += bend * weights[knot, k]
            for k in range(width):
                y, z = line[0, k] + y_shift, line[1, k] + z_shift
                inside = (y >= low) & (z >= low) & (y < y_end + high) & (z < z_end + high)
                if nearest:
                    row, column = int32(y), int32(z)
                else:
                    row, fractions[1, to + k] = between(y, y_end, y_last)
                    column, fractions[2, to + k] = between(z, z_end, z_last)
                cells[to + k] = int32(start + row * y_stride + column) if inside else int32(-1)
            to += width


@kernel(
    "in {voxel}[1], int32[1], int64, int32[1], float32[2], float32, {pair}[1], {voxel}[1], "
    "uint64, uint64, float32[2]"
)
def blend(
    source: Array,
    strides: Array,
    ahead: int,
    cells: Array,
    fractions: Array,
    fill: float32,
    fetched: Array,
    corners: Array,
    first: uint64,
    count: uint64,
    out: Array,
) -> None:
    """Like `volumes.blend`, between four pixels. A plane fits the cache, so `ahead` is not used."""
    next_row, one, two = uint64(strides[1]), uint64(1), uint64(2)
    for i in range(uint64(len(out))):
        done = uint64(0)
        while done < count:
            burst = count - done if count - done < uint64(BURST) else uint64(BURST)
            start = i * count + done
            for p in range(burst):
                if cells[start + p] >= 0:
                    cell = uint64(uint32(cells[start + p]))
                    fetched[p] = pair_at(source, cell)
                    fetched[p + uint64(BURST)] = pair_at(source, cell + next_row)
            for p in range(burst):
                y, z = fractions[1, start + p], fractions[2, start + p]
                a, b = two * p, two * p + uint64(2 * BURST)
                low, high = float32(corners[a]), float32(corners[b])
                low += z * (float32(corners[a + one]) - low)
                high += z * (float32(corners[b + one]) - high)
                value = low + y * (high - low)
                out[i, first + done + p] = value if cells[start + p] >= 0 else fill
            done += burst
