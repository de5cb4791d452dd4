"""Slices of located volumes, seen as 2D `Samples`, so that they are cut like stored ones."""

from collections.abc import Mapping
from itertools import groupby
from typing import NamedTuple

import numpy as np

from shardloader.kernels import transposing
from shardloader.roles.coordinates import in_slice
from shardloader.schema import Array, Field
from shardloader.shards.samples import ALL, Box, Samples, Shape, StoredBoxes, whole

_THICKEST_SLAB = 32


class _Slab(NamedTuple):
    """Slices of one volume that are read together. `row` is that of the first to be wanted."""

    row: int
    first: int
    last: int


class SlicedSamples(Samples):
    """Row n is slice `numbers[n]` of row n of `volumes`, with `contexts[name]` on each side.

    Successive rows with the same `volume_ids` and nearby slices share one read.
    """

    def __init__(
        self,
        volumes: Samples,
        volume_ids: Array,
        numbers: Array,
        axis: int,
        contexts: Mapping[str, int],
    ) -> None:
        self._volumes, self._axis, self._contexts = volumes, axis - 3, contexts
        self._numbers: list[int] = numbers.tolist()
        self._slabs = _slabs(volume_ids.tolist(), self._numbers)
        self._volume_shapes = {name: volumes.shapes(name) for name in contexts}
        self._held: tuple[str, _Slab, Array] | None = None

    def __len__(self) -> int:
        return len(self._numbers)

    def shapes(self, name: str) -> list[Shape]:
        shapes, context = self._volume_shapes[name], self._contexts[name]
        sliced = {shape: slice_shape(shape, self._axis, context) for shape in set(shapes)}
        return [sliced[shape] for shape in shapes]

    def stored_boxes(self, name: str, boxes: dict[int, Box]) -> StoredBoxes:
        slabs = sorted({self._slabs[row] for row in boxes})
        return self._volumes.stored_boxes(name, {slab.row: self._box(name, slab) for slab in slabs})

    def read_box(self, name: str, row: int, box: Box) -> Array:
        slab, context = self._slabs[row], self._contexts[name]
        slices = self._read(name, slab)
        middle = self._numbers[row] - max(slab.first - context, 0)
        if not context:
            return slices[..., middle, :, :][box]
        # Not by take(), which would first copy the whole slab.
        wanted = np.arange(middle - context, middle + context + 1).clip(0, slices.shape[-3] - 1)
        around = slices[..., wanted, :, :]
        return around.reshape(slice_shape(slices.shape, -3, context))[box]

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        rows, shapes = range(len(self))[span], self.shapes(name)
        boxes = {row: whole(shapes[row]) for row in rows}
        self.expect(name, boxes)
        if out is None:
            dtype = self.read_box(name, rows[0], boxes[rows[0]]).dtype
            out = np.empty((len(rows), *shapes[rows[0]]), dtype)
        for slab, members in groupby(rows, self._slabs.__getitem__):
            group = list(members)
            targets = out[group[0] - rows[0] :][: len(group)]
            if self._axis == -1 and not self._contexts[name] and self._are_all_of(slab, group):
                _last_axis_first(self._stored(name, slab), np.moveaxis(targets, 0, -3))
                continue
            for row, target in zip(group, targets, strict=True):
                self.copy_box(name, row, boxes[row], target)
        return out

    def _box(self, name: str, slab: _Slab) -> Box:
        shape, context = self._volume_shapes[name][slab.row], self._contexts[name]
        box = list(whole(shape))
        stop = min(slab.last + context + 1, shape[self._axis])
        box[self._axis] = slice(max(slab.first - context, 0), stop)
        return tuple(box)

    def _stored(self, name: str, slab: _Slab) -> Array:
        return self._volumes.read_box(name, slab.row, self._box(name, slab))

    def _read(self, name: str, slab: _Slab) -> Array:
        """As (..., slice, H, W)."""
        if self._held is None or self._held[:2] != (name, slab):
            self._held = None  # Lets the heap use its memory again.
            stored = self._stored(name, slab)
            if self._axis == -1:
                slices = np.empty(np.moveaxis(stored, -1, -3).shape, stored.dtype)
                _last_axis_first(stored, slices)
            else:
                slices = stored.swapaxes(self._axis, -3)
            self._held = name, slab, slices
        return self._held[2]

    def _are_all_of(self, slab: _Slab, rows: list[int]) -> bool:
        """Whether these rows are the slab's slices in order, so that it can go straight to them."""
        return [self._numbers[row] for row in rows] == list(range(slab.first, slab.last + 1))


class SlicedCoordinates(Samples):
    """The points and boxes of the same slices, with two axes and in the types of `fields`."""

    def __init__(
        self, volumes: Samples, numbers: Array, axis: int, fields: Mapping[str, Field]
    ) -> None:
        self._volumes, self._numbers, self._axis, self._fields = volumes, numbers, axis, fields

    def __len__(self) -> int:
        return len(self._numbers)

    def shapes(self, name: str) -> list[Shape]:
        return [(count, self._fields[name].max_shape[1]) for count, _ in self._volumes.shapes(name)]

    def stored_boxes(self, name: str, boxes: dict[int, Box]) -> StoredBoxes:
        return self._volumes.stored_boxes(name, dict.fromkeys(boxes, ()))

    def read_box(self, name: str, row: int, box: Box) -> Array:
        field = self._fields[name]
        stored = self._volumes.read_box(name, row, whole(self._volumes.shapes(name)[row]))
        return in_slice(stored, field.role, self._axis, self._numbers[row]).astype(field.dtype)[box]


def slice_shape(shape: Shape, axis: int, context: int) -> Shape:
    """`axis` counts from the end. Each channel is followed by its own neighbours."""
    channels, plane = shape[:-3], list(shape[-3:])
    del plane[axis]
    if context:
        channels = (*channels[:-1], (channels or (1,))[-1] * (2 * context + 1))
    return (*channels, *plane)


def _slabs(volume_ids: list[int], numbers: list[int]) -> list[_Slab]:
    """The slab of each row."""
    slabs: list[_Slab] = []
    row = 0
    while row < len(numbers):
        first = last = numbers[row]
        end = row + 1
        while end < len(numbers) and volume_ids[end] == volume_ids[row]:
            if max(last, numbers[end]) - min(first, numbers[end]) >= _THICKEST_SLAB:
                break
            first, last, end = min(first, numbers[end]), max(last, numbers[end]), end + 1
        slabs += [_Slab(row, first, last)] * (end - row)
        row = end
    return slabs


def _last_axis_first(stored: Array, out: Array) -> None:
    """From (..., H, W, slices) into (..., slices, H, W), fetching each cache line only once."""
    if not stored.size:
        return
    for channel in np.ndindex(stored.shape[:-3]):
        transposing.last_axis_first(stored[channel], out[channel])
