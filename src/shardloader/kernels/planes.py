"""The kernels that turn, zoom and deform 2D samples, many in one call. See `volumes` for 3D."""

from numpy import float32, int32, uint64

from shardloader.kernels.compiling import kernel
from shardloader.kernels.intrinsics import LANES, between, blend_pixels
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


@kernel("in {voxel}[1], int32[1], int64, int32[1], float32[2], float32, int64, int64, float32[2]")
def blend(
    source: Array,
    strides: Array,
    ahead: int,
    cells: Array,
    fractions: Array,
    fill: float32,
    first: int,
    count: int,
    out: Array,
) -> None:
    """Like `volumes.blend`, between four pixels.

    It takes `ahead` only so that one caller serves both. A plane fits the cache.
    """
    for i in range(len(out)):
        for p in range(0, count, LANES):
            at, to = i * count + p, i * out.shape[1] + first + p
            blend_pixels(source, strides, cells, fractions, out, at, to, count - p, ahead, fill)
