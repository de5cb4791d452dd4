"""The kernels that gather voxels from all over a volume."""

from numpy import float32, int32, uint32, uint64

from shardloader.kernels.compiling import kernel
from shardloader.kernels.intrinsics import LANES, between, blend_voxels, prefetch, transpose_tile
from shardloader.schema import Array


@kernel("in {bits}[1], int64, int64, int64, int64, int64, {bits}[1], int64")
def last_axis_first(
    source: Array,
    row_step: int,
    step: int,
    count: int,
    height: int,
    width: int,
    out: Array,
    plane_step: int,
) -> None:
    """out[k * plane_step + i * width + j] = source[i * row_step + j * step + k]."""
    for i in range(height):
        for tile in range(0, width, 8):
            start, to = i * row_step + tile * step, i * width + tile
            for j in range(32, 40):  # What the fourth tile from here will need.
                prefetch(source, start + j * step)
                prefetch(source, start + j * step + count - 1)
            if count >= 8 and tile + 8 <= width:
                for next_k in range(0, count, 8):
                    k = next_k if next_k + 8 <= count else count - 8  # The last tile may overlap.
                    transpose_tile(source, start + k, step, out, to + k * plane_step, plane_step)
            else:
                for j in range(8 if tile + 8 <= width else width - tile):
                    for k in range(count):
                        out[to + k * plane_step + j] = source[start + j * step + k]


@kernel("float32[2], float32[3], float32[2], uint64, uint64, float32[2]")
def bend(
    plane: Array, bends: Array, weights: Array, first: uint64, count: uint64, out: Array
) -> None:
    """For `count` places p from `first` on, in each plane i: plane[:, p] + weights[i] @ bends."""
    for i in range(uint64(len(weights))):
        for axis in range(3):
            for p in range(count):
                out[axis, i * count + p] = plane[axis, first + p]
            for knot in range(weights.shape[1]):
                weight = weights[i, knot]
                if weight != 0:
                    for p in range(count):
                        out[axis, i * count + p] += weight * bends[axis, knot, first + p]


@kernel(
    "float32[2], uint64, uint64, uint64, float32[2], int32[1], int32[1], bool, int32[1], float32[2]"
)
def locate(
    places: Array,
    first: uint64,
    apart: uint64,
    count: uint64,
    shifts: Array,
    extent: Array,
    strides: Array,
    nearest: bool,
    cells: Array,
    fractions: Array,
) -> None:
    """Find the source voxels of `count` places in each of some output planes.

    Place p of plane i lies at places[:, first + i * apart + p] + shifts[i]. `cells` gets the flat
    index of the nearest voxel or of the one before, or -1 outside the source. Unless `nearest`,
    `fractions` gets the way from there to the next voxel, on each axis.
    """
    rounding = float32(0.5 if nearest else 0)
    low, high = rounding - float32(0.5), rounding + float32(0.5)
    x_end, y_end, z_end = float32(extent[0] - 1), float32(extent[1] - 1), float32(extent[2] - 1)
    x_last, y_last = int32(extent[0] - 1 - (x_end > 0)), int32(extent[1] - 1 - (y_end > 0))
    z_last = int32(extent[2] - 1 - (z_end > 0))
    x_stride, y_stride = strides[0], strides[1]
    for i in range(uint64(len(shifts))):
        start, to = first + i * apart, i * count
        x_shift, y_shift = shifts[i, 0] + rounding, shifts[i, 1] + rounding
        z_shift = shifts[i, 2] + rounding
        for p in range(count):
            x = places[0, start + p] + x_shift
            y = places[1, start + p] + y_shift
            z = places[2, start + p] + z_shift
            inside = (x >= low) & (y >= low) & (z >= low)
            inside &= (x < x_end + high) & (y < y_end + high) & (z < z_end + high)
            if nearest:
                plane, row, column = int32(x), int32(y), int32(z)
            else:
                plane, fractions[0, to + p] = between(x, x_end, x_last)
                row, fractions[1, to + p] = between(y, y_end, y_last)
                column, fractions[2, to + p] = between(z, z_end, z_last)
            cell = int32(plane * x_stride + row * y_stride + column)
            cells[to + p] = cell if inside else int32(-1)


@kernel("in {bits}[1], int64, int32[1], {bits}[1], uint64, uint64, {bits}[2]")
def pick(
    source: Array, ahead: int, cells: Array, fill: Array, first: uint64, count: uint64, out: Array
) -> None:
    """Copy the voxels that `locate` found into the planes `out`. See `blend` for `ahead`."""
    outside = fill[0]
    for i in range(uint64(len(out))):
        for p in range(count):
            cell = cells[i * count + p]
            prefetch(source, cell + ahead)
            out[i, first + p] = source[uint32(cell)] if cell >= 0 else outside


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
    """Interpolate between the eight voxels around each position that `locate` found.

    A turned path through memory defeats the processor's own read-ahead, so `ahead` says how far
    off a later plane's voxels will be. `cells` and `fractions` have room for a vector more.
    """
    for i in range(len(out)):
        for p in range(0, count, LANES):
            at, to = i * count + p, i * out.shape[1] + first + p
            blend_voxels(source, strides, cells, fractions, out, at, to, count - p, ahead, fill)
