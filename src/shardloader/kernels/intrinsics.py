"""Small parts that several kernels share. Importing this imports Numba."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numpy import float32, int32

from shardloader.kernels.compiling import inlined

# Voxels that `blend` fetches and then interpolates, few enough to stay in the first-level cache.
BURST = 256

# An intrinsic writes LLVM instructions that Python has no words for. Callers leave out `typing`.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic


@intrinsic
def pair_at(typing: Any, voxels: Any, index: Any) -> Any:
    """voxels[index] and voxels[index + 1] as one integer, in a single unaligned load."""
    pair = types.Integer.from_bitwidth(2 * voxels.dtype.bitwidth, signed=False)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = context.make_array(voxels)(context, builder, arguments[0]).data
        address = builder.gep(start, [arguments[1]])
        pointer = builder.bitcast(address, context.get_value_type(pair).as_pointer())
        return builder.load(pointer, align=1)

    return pair(voxels, index), generate


@intrinsic
def prefetch(typing: Any, voxels: Any, index: Any) -> Any:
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


@intrinsic
def transpose_tile(
    typing: Any, source: Any, start: Any, step: Any, out: Any, out_start: Any, out_step: Any
) -> Any:
    """Transpose 8 rows of 8 items in registers. In each array, the rows lie a step apart."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        row_pointer = ir.VectorType(context.get_value_type(source.dtype), 8).as_pointer()

        def pointers(kind: Any, array: Any, first: Any, apart: Any) -> list[Any]:
            data = context.make_array(kind)(context, builder, array).data
            places = (builder.add(first, builder.mul(apart, apart.type(n))) for n in range(8))
            return [builder.bitcast(builder.gep(data, [place]), row_pointer) for place in places]

        rows = [builder.load(pointer, align=1) for pointer in pointers(source, *arguments[:3])]
        lanes = ir.VectorType(cgutils.int32_t, 8)
        zips = lanes([0, 8, 1, 9, 2, 10, 3, 11]), lanes([4, 12, 5, 13, 6, 14, 7, 15])
        for _ in range(3):  # Zipping row n with row n + 4, three times over, is a transposition.
            rows = [builder.shuffle_vector(rows[n], rows[n + 4], z) for n in range(4) for z in zips]
        for row, pointer in zip(rows, pointers(out, *arguments[3:]), strict=True):
            builder.store(row, pointer, align=1)

    return types.void(source, start, step, out, out_start, out_step), generate


@intrinsic
def weigh_lanes(
    typing: Any,
    values: Any,
    start: Any,
    step: Any,
    weights: Any,
    row: Any,
    count: Any,
    to: Any,
    empty: Any,
) -> Any:
    """Sum `count` vectors of 8 floats, a step apart, by weights[row] into values[to:][:8].

    The sum of none is `empty`.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        _, start, step, _, row, count, to, empty = arguments
        vector = ir.VectorType(ir.FloatType(), 8)
        data = context.make_array(values)(context, builder, arguments[0]).data
        table = context.make_array(weights)(context, builder, arguments[3])
        first_weight = builder.mul(row, builder.extract_value(table.shape, 1))

        def at(index: Any) -> Any:
            return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())

        def in_all_lanes(number: Any) -> Any:
            one = builder.insert_element(vector(ir.Undefined), number, cgutils.int32_t(0))
            return builder.shuffle_vector(one, one, ir.VectorType(cgutils.int32_t, 8)([0] * 8))

        first = builder.select(cgutils.is_not_null(builder, count), empty.type(0), empty)
        total = cgutils.alloca_once_value(builder, in_all_lanes(first))
        with cgutils.for_range(builder, count) as loop:
            weight = builder.load(builder.gep(table.data, [builder.add(first_weight, loop.index)]))
            lanes = builder.load(at(builder.add(start, builder.mul(step, loop.index))), align=4)
            product = builder.fmul(in_all_lanes(weight), lanes)
            builder.store(builder.fadd(builder.load(total), product), total)
        builder.store(builder.load(total), at(to), align=4)

    return types.void(values, start, step, weights, row, count, to, empty), generate


@inlined
def between(at: float32, end: float32, last_cell: int32) -> tuple[int32, float32]:
    """The voxel before a position, and the way to the next. The edge voxels reach to the rim."""
    at = at if at > float32(0) else float32(0)
    at = at if at < end else end
    cell = int32(at) if int32(at) < last_cell else last_cell
    return cell, at - float32(cell)
