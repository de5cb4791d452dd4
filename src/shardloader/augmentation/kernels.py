"""The inner loops of the compiled back end, as plain functions for Numba.

Each inner loop runs over consecutive memory with unsigned indices, which is what lets LLVM turn it
into vector instructions. Every constant is cast, since Numba would otherwise compute in 64 bits.
The kernels call nothing outside this file, because Numba's cache would miss a change there.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, float64, int32, int64, uint32, uint64

from shardloader.schema import Array

# Voxels that `blend` fetches and then interpolates, few enough to stay in the first-level cache.
BURST = 256


@intrinsic
def _pair_at(typing: Any, voxels: Any, index: Any) -> Any:
    """voxels[index] and voxels[index + 1] as one integer, in a single unaligned load."""
    pair = types.Integer.from_bitwidth(2 * voxels.dtype.bitwidth, signed=False)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(voxels)(context, builder, arguments[0]).data
        address = builder.gep(start, [arguments[1]])
        pointer = builder.bitcast(address, context.get_value_type(pair).as_pointer())
        return builder.load(pointer, align=1)

    return pair(voxels, index), generate


@intrinsic
def _prefetch(typing: Any, voxels: Any, index: Any) -> Any:
    """Start bringing voxels[index] into the cache. An index outside the array does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(voxels)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(start, [arguments[1]]), cgutils.voidptr_t)
        # For reading, into the second-level cache, as data.
        hints = [address, *map(cgutils.int32_t, (0, 2, 1))]
        kind = ir.FunctionType(ir.VoidType(), [hint.type for hint in hints])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), hints
        )

    return types.void(voxels, index), generate


def locate(
    plane: Array,
    shifts: Array,
    bends: Array,
    weights: Array,
    extent: Array,
    strides: Array,
    nearest: bool,
    first: uint64,
    count: uint64,
    cells: Array,
    fractions: Array,
) -> None:
    """Find the source voxels of `count` places from `first` on, in each of some output planes.

    Place p of plane i lies at plane[:, p] + shifts[i] + weights[i] @ bends[:, :, p]. `cells` gets
    the flat index of the voxel before that position (or the nearest), or -1 outside the source.
    `fractions` gets the way from there to the next voxel, on each axis.
    """
    rounding = float32(0.5 if nearest else 0.0)
    for i in range(uint64(len(shifts))):
        start = i * count
        for p in range(count):
            cells[start + p] = 0
        for axis in range(3):
            shift = shifts[i, axis]
            for p in range(count):
                fractions[axis, start + p] = plane[axis, first + p] + shift
            for knot in range(weights.shape[1]):
                weight = weights[i, knot]
                if weight != 0:
                    for p in range(count):
                        fractions[axis, start + p] += weight * bends[axis, knot, first + p]
            end = float32(extent[axis] - 1)
            last_cell = end if nearest or end == 0 else end - float32(1)
            stride = strides[axis]
            for p in range(count):
                at = fractions[axis, start + p]
                inside = (at >= float32(-0.5)) & (at < end + float32(0.5)) & (cells[start + p] >= 0)
                at = at if at > float32(0) else float32(0)
                at = at if at < end else end
                cell = int32(at + rounding if at + rounding < last_cell else last_cell)
                fractions[axis, start + p] = at - float32(cell)
                cells[start + p] = int32(cells[start + p] + cell * stride) if inside else int32(-1)


def pick(
    source: Array, cells: Array, fill: Array, first: uint64, count: uint64, out: Array
) -> None:
    """Copy the voxels that `locate` found into the planes `out`."""
    outside = fill[0]
    for i in range(uint64(len(out))):
        for p in range(count):
            cell = cells[i * count + p]
            out[i, first + p] = source[uint32(cell)] if cell >= 0 else outside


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
    """Interpolate between the eight voxels around each position that `locate` found.

    Fetching cannot be vectorised, so it has a loop of its own and takes two voxels at a time.
    `corners` is `fetched` seen as voxels again. A turned path through memory defeats the
    processor's own read-ahead, so `ahead` says how far off a later plane's voxels will be.
    """
    next_plane, next_row = uint64(strides[0]), uint64(strides[1])
    one, two = uint64(1), uint64(2)
    for i in range(uint64(len(out))):
        done = uint64(0)
        while done < count:
            burst = count - done if count - done < uint64(BURST) else uint64(BURST)
            start = i * count + done
            for p in range(burst):
                if cells[start + p] >= 0:
                    cell = uint64(uint32(cells[start + p]))
                    _prefetch(source, int64(cell) + ahead)
                    fetched[p] = _pair_at(source, cell)
                    fetched[p + uint64(BURST)] = _pair_at(source, cell + next_row)
                    fetched[p + uint64(2 * BURST)] = _pair_at(source, cell + next_plane)
                    fetched[p + uint64(3 * BURST)] = _pair_at(source, cell + next_plane + next_row)
            for p in range(burst):
                x, y, z = fractions[0, start + p], fractions[1, start + p], fractions[2, start + p]
                a = two * p
                b, c, d = a + uint64(2 * BURST), a + uint64(4 * BURST), a + uint64(6 * BURST)
                low_low = float32(corners[a])
                low_low += z * (float32(corners[a + one]) - low_low)
                low_high = float32(corners[b])
                low_high += z * (float32(corners[b + one]) - low_high)
                high_low = float32(corners[c])
                high_low += z * (float32(corners[c + one]) - high_low)
                high_high = float32(corners[d])
                high_high += z * (float32(corners[d + one]) - high_high)
                low = low_low + y * (low_high - low_low)
                high = high_low + y * (high_high - high_low)
                value = low + x * (high - low)
                out[i, first + done + p] = value if cells[start + p] >= 0 else fill
            done += burst


def apply_bands(
    values: Array, bands: Array, radius: int, kept: Array, plane: Array, row: Array
) -> None:
    """Filter a volume in place, along each axis in turn.

    new[n] is the sum over d of bands[axis, d, n] * old[n + d - radius]. `kept` holds the old values
    of the planes that are still needed, and `row` has `radius` zeros at each end.
    """
    depth, height, width = values.shape
    for i in range(depth):
        slot = i % len(kept)
        for j in range(height):
            for k in range(width):
                kept[slot, j, k] = values[i, j, k]
                plane[j, k] = 0
        for d in range(2 * radius + 1):
            weight, other = bands[0, d, i], i + d - radius
            if weight != 0:
                old = kept[other % len(kept)] if other <= i else values[other]
                for j in range(height):
                    for k in range(width):
                        plane[j, k] += weight * old[j, k]
        for j in range(height):
            for k in range(width):
                row[uint64(radius + k)] = 0
                values[i, j, k] = 0
            for d in range(2 * radius + 1):
                weight, other = bands[1, d, j], j + d - radius
                if weight != 0:
                    for k in range(width):
                        row[uint64(radius + k)] += weight * plane[other, k]
            for d in range(2 * radius + 1):
                for k in range(width):
                    values[i, j, k] += bands[2, d, k] * row[uint64(d + k)]


def add_noise(values: Array, table: Array, deviation: float32, step: uint32, start: uint32) -> None:
    """Add table[hash of the voxel's number] to each voxel. `filters.Noise` specifies the hash."""
    for n in range(len(values)):
        bits = uint32(uint32(n) * step + start)
        bits = uint32((bits ^ (bits >> uint32(16))) * uint32(0x21F0AAAD))
        bits = uint32((bits ^ (bits >> uint32(15))) * uint32(0x735A2D97))
        values[n] += deviation * table[bits >> uint32(18)]


def moments(values: Array) -> tuple[float, float]:
    """The mean and the standard deviation."""
    total, squares, first = 0.0, 0.0, values[0]
    for n in range(len(values)):
        difference = float64(values[n] - first)  # Large offsets would cancel the variance away.
        total += difference
        squares += difference * difference
    mean = total / len(values)
    return first + mean, max(squares / len(values) - mean * mean, 0.0) ** 0.5


def power(values: Array, zero: float32, factor: float32, exponent: float32) -> None:
    """Replace x by ((x - zero) * factor) ** exponent, for bases from 0 to 1, to within 1e-6.

    The C library's powf takes one value at a time. This is 2 ** (exponent * log2(base)) by two
    short series, on the exponent and mantissa bits.
    """
    for n in range(len(values)):
        base = (values[n] - zero) * factor
        bits = float32(base).view(np.int32)
        twos = int32(
            int32(bits - 0x3F3504F3) >> 23
        )  # Leaves a mantissa within a factor of √2 of 1.
        mantissa = int32(bits - (twos << 23)).view(np.float32)
        s = (mantissa - float32(1)) / (mantissa + float32(1))
        t = s * s
        series = float32(0.9617967) + t * (float32(0.5770780) + t * float32(0.4121986))
        log = float32(twos) + s * (float32(2.8853901) + t * series)
        scaled = exponent * log if exponent * log > float32(-60) else float32(-60)
        whole = int32(scaled - float32(0.5))
        f = scaled - float32(whole)
        series = float32(0.009618129) + f * (float32(0.001333356) + f * float32(0.000154035))
        series = float32(0.2402265) + f * (float32(0.05550411) + f * series)
        result = float32(1) + f * (float32(0.6931472) + f * series)
        result *= int32((whole + 127) << 23).view(np.float32)
        values[n] = result if base > 0 else float32(0)
