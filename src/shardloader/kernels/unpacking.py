"""From an inflated chunk to its place in a box, in one pass: unshuffle, look up and scatter."""

import numpy as np
from numpy import int64, uint16, uint64

from shardloader.kernels.compiling import kernel
from shardloader.kernels.intrinsics import prefetch
from shardloader.kernels.strides import WIDEST_ITEM, bits_of, stepped
from shardloader.schema import Array


def prepare(dtype: np.dtype[np.generic]) -> None:
    """Compile what outputs of this type need."""
    if dtype.itemsize <= WIDEST_ITEM:
        _scatter.compiled(bits_of(dtype))


class Scatter:
    """Fills `out`, of up to four axes and any strides, from chunks that hold codes.

    A code has one or two bytes, and `table` has the value of each, in `out`'s type.
    """

    def __init__(self, table: Array, chunk_shape: tuple[int, ...], out: Array) -> None:
        self._out, self._first, steps = stepped(out)
        self._table, self._run = table.view(self._out.dtype), _scatter.compiled(self._out.dtype)
        self._codes, _, code_steps = stepped(np.empty(chunk_shape, np.uint16))
        self._steps = np.array([code_steps, steps])
        self._missing_axes = [0, 1, 0] * (4 - out.ndim)  # The kernel's `piece` always has four.

    def __call__(
        self, planes: Array, in_chunk: tuple[slice, ...], in_box: tuple[slice, ...]
    ) -> None:
        """Put a part of the chunk with these byte planes. Raises ValueError for a wrong code."""
        piece = self._missing_axes.copy()
        for own, there in zip(in_chunk, in_box, strict=True):
            piece += own.start, own.stop, there.start
        arrays = planes, self._codes, self._table, self._steps, self._out
        if not self._run(*arrays, self._first, np.array(piece)):
            raise ValueError(f"a code beyond its {len(self._table)} levels")


@kernel("in uint8[2], uint16[1], in {bits}[1], int64[2], {bits}[1], int64, int64[1]")
def _scatter(
    planes: Array, codes: Array, table: Array, steps: Array, out: Array, first: int, piece: Array
) -> bool:
    """`steps` has the chunk's and the output's. For each axis, `piece` has its start and stop in
    the chunk, and its start in the output. `codes` is working memory.
    """
    start, last = 0, 0
    for axis in range(4):
        start += piece[3 * axis] * steps[0, axis]
        last += (piece[3 * axis + 1] - 1) * steps[0, axis]
        first += piece[3 * axis + 2] * steps[1, axis]
    upper, weight, largest = uint64(len(planes) - 1), uint16(256 * (len(planes) - 1)), uint16(0)
    for n in range(uint64(start), uint64(last + 1)):
        codes[n] = code = uint16(planes[0, n] + planes[upper, n] * weight)
        largest = code if code > largest else largest
    if largest >= len(table):
        return False
    width, step = uint64(piece[10] - piece[9]), uint64(steps[1, 3])  # Negative ones wrap around.
    for c in range(piece[1] - piece[0]):
        for i in range(piece[4] - piece[3]):
            for j in range(piece[7] - piece[6]):
                at = uint64(start + c * steps[0, 0] + i * steps[0, 1] + j * steps[0, 2])
                to = uint64(first + c * steps[1, 0] + i * steps[1, 1] + j * steps[1, 2])
                end = at + width
                for k in range(0, 48, 16):  # The next plane's row lies far off in the output.
                    prefetch(out, int64(to) + steps[1, 1] + k * steps[1, 3])
                while at + uint64(8) <= end:
                    for k in range(uint64(8)):  # A loop of a known length is unrolled.
                        out[to + k * step] = table[codes[at + k]]
                    at, to = at + uint64(8), to + uint64(8) * step
                while at < end:
                    out[to] = table[codes[at]]
                    at, to = at + uint64(1), to + step
    return True
