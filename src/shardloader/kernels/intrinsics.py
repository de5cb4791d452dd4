"""Small parts that several kernels share. Importing this imports Numba."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numpy import float32, int32

from shardloader.kernels.compiling import inlined

LANES = 8  # The floats in a vector.
_FLOATS, _INTS = (ir.VectorType(kind, LANES) for kind in (ir.FloatType(), cgutils.int32_t))

# An intrinsic writes LLVM instructions that Python has no words for. Callers leave out `typing`.
intrinsic: Callable[[Any], Callable[..., Any]] = extending.intrinsic


def _load(builder: Any, pointer: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def _store(builder: Any, pointer: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def _vector(builder: Any, numbers: list[Any]) -> Any:
    vector = ir.VectorType(numbers[0].type, len(numbers))(ir.Undefined)
    for lane, number in enumerate(numbers):
        vector = builder.insert_element(vector, number, cgutils.int32_t(lane))
    return vector


def _prefetch(builder: Any, pointer: Any) -> None:
    # For reading, into the second-level cache, as data.
    hints = [builder.bitcast(pointer, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 2, 1))]
    kind = ir.FunctionType(ir.VoidType(), [hint.type for hint in hints])
    builder.call(cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), hints)


@intrinsic
def prefetch(typing: Any, voxels: Any, index: Any) -> Any:
    """Start bringing voxels[index] into the cache. An index outside the array does no harm."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(voxels)(context, builder, arguments[0]).data
        _prefetch(builder, builder.gep(start, [arguments[1]]))

    return types.void(voxels, index), generate


def _blender(rank: int) -> Callable[..., Any]:
    @intrinsic
    def blend_lanes(
        typing: Any,
        source: Any,
        strides: Any,
        cells: Any,
        fractions: Any,
        out: Any,
        at: Any,
        to: Any,
        left: Any,
        ahead: Any,
        fill: Any,
    ) -> Any:
        """Interpolate the located positions from `at` on into out.flat[to:]: 8, or those `left`.

        Neighbours along the last axis are fetched as one pair, straight into a vector.
        """

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            voxels, steps, found, shares, target = (
                context.make_array(kind)(context, builder, array)
                for kind, array in zip(signature.args[:5], arguments, strict=False)
            )
            at, to, left, ahead, fill = arguments[5:]
            voxel, fused = context.get_value_type(source.dtype), ("contract",)
            cell = _load(builder, builder.gep(found.data, [at]), _INTS)
            counts = _vector(builder, [builder.trunc(left, cgutils.int32_t)] * LANES)
            is_wanted = builder.icmp_signed("<", _INTS(list(range(LANES))), counts)
            is_inside = builder.and_(is_wanted, builder.icmp_signed(">=", cell, _INTS(None)))
            cell = builder.select(is_inside, cell, _INTS(None))
            places = [builder.extract_element(cell, cgutils.int32_t(n)) for n in range(LANES)]
            for place in places if rank == 3 else ():
                _prefetch(builder, builder.gep(builder.gep(voxels.data, [ahead]), [place]))

            def along(axis: int, start: Any) -> Any:
                if axis < 2:
                    step = builder.load(builder.gep(steps.data, [at.type(axis)]))
                    low, high = along(axis + 1, start), along(axis + 1, builder.gep(start, [step]))
                else:
                    pair = ir.IntType(2 * source.dtype.bitwidth)
                    pairs = [_load(builder, builder.gep(start, [one]), pair) for one in places]
                    both = builder.bitcast(_vector(builder, pairs), ir.VectorType(voxel, 2 * LANES))
                    halves = (_INTS(list(range(side, 2 * LANES, 2))) for side in (0, 1))
                    low, high = (as_floats(builder.shuffle_vector(both, both, h)) for h in halves)
                row = builder.mul(at.type(axis), builder.extract_value(shares.shape, 1))
                share = _load(builder, builder.gep(shares.data, [builder.add(row, at)]), _FLOATS)
                rise = builder.fmul(share, builder.fsub(high, low), flags=fused)
                return builder.fadd(low, rise, flags=fused)

            def as_floats(values: Any) -> Any:
                if isinstance(source.dtype, types.Float):
                    return values
                return (builder.sitofp if source.dtype.signed else builder.uitofp)(values, _FLOATS)

            values = along(3 - rank, voxels.data)
            values = builder.select(is_inside, values, _vector(builder, [fill] * LANES))
            first, is_full = (
                builder.gep(target.data, [to]),
                builder.icmp_signed(">=", left, at.type(LANES)),
            )
            with builder.if_else(is_full, likely=True) as (full, partial):
                with full:
                    _store(builder, first, values)
                with partial, cgutils.for_range(builder, left) as loop:
                    value = builder.extract_element(values, loop.index)
                    builder.store(value, builder.gep(first, [loop.index]))

        return types.void(
            source, strides, cells, fractions, out, at, to, left, ahead, fill
        ), generate

    return blend_lanes


blend_columns, blend_pixels, blend_voxels = map(_blender, (1, 2, 3))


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
        data = context.make_array(values)(context, builder, arguments[0]).data
        table = context.make_array(weights)(context, builder, arguments[3])
        own = builder.gep(table.data, [builder.mul(row, builder.extract_value(table.shape, 1))])
        first = builder.select(cgutils.is_not_null(builder, count), empty.type(0), empty)
        total = cgutils.alloca_once_value(builder, _vector(builder, [first] * LANES))
        with cgutils.for_range(builder, count) as loop:
            weight = _vector(builder, [builder.load(builder.gep(own, [loop.index]))] * LANES)
            place = builder.gep(data, [builder.add(start, builder.mul(step, loop.index))])
            product = builder.fmul(weight, _load(builder, place, _FLOATS))
            builder.store(builder.fadd(builder.load(total), product), total)
        _store(builder, builder.gep(data, [to]), builder.load(total))

    return types.void(values, start, step, weights, row, count, to, empty), generate


@inlined
def between(at: float32, end: float32, last_cell: int32) -> tuple[int32, float32]:
    """The voxel before a position, and the way to the next. The edge voxels reach to the rim."""
    at = at if at > float32(0) else float32(0)
    at = at if at < end else end
    cell = int32(at) if int32(at) < last_cell else last_cell
    return cell, at - float32(cell)
