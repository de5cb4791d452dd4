"""What every reader offers for some located samples, however and wherever they are stored."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from shardloader.schema import Array, Field, Value

if TYPE_CHECKING:
    from shardloader.shards.reader import Selection

Shape: TypeAlias = tuple[int, ...]
# One slice for each axis, with a start and a stop that lie inside the array.
Box: TypeAlias = tuple[slice, ...]
ALL = slice(None)
# For each of the shards' selections under some samples, a box for some of its rows.
StoredBoxes: TypeAlias = "list[tuple[Selection, dict[int, Box]]]"


class Samples(Protocol):
    """`row` counts from 0 within these samples, and a `span` is a run of rows.

    A subclass needs only `__len__`, `shapes` and `read_box`. The other methods are there to be done
    faster. A fault in one sample's bytes raises DamagedSample.
    """

    def __len__(self) -> int: ...

    def shapes(self, name: str) -> list[Shape]:
        """Each sample's shape. No voxels are read."""

    def read_box(self, name: str, row: int, box: Box) -> Array:
        """A box as a read-only array of the stored type, without a copy if that is possible."""

    def stored_boxes(self, name: str, boxes: dict[int, Box]) -> StoredBoxes:
        """What reading these boxes reads from shards. `()` stands for a whole array or text."""
        return []

    def expect(self, name: str, boxes: dict[int, Box]) -> None:
        """Say which box of which row is about to be read, so that all are asked for at once."""
        for selection, stored in self.stored_boxes(name, boxes):
            selection.expect(name, stored)

    def prefetch(self, name: str, boxes: dict[int, Box]) -> None:
        """Get these boxes into the node cache, for a later batch."""
        for selection, stored in self.stored_boxes(name, boxes):
            selection.prefetch(name, stored)

    def copy_box(self, name: str, row: int, box: Box, out: Array) -> None:
        """Copy a box into `out`, which has the box's shape, any strides and any type."""
        copy_array(out, self.read_box(name, row, box))

    def read_reduced(self, name: str, row: int, box: Box, at_least: tuple[int, int]) -> Array:
        """A box of a picture (C, H, W) that is about to be resized to `at_least`.

        A JPEG is decoded at the smallest scale that leaves the box that large. Anything else is
        exactly `read_box`.
        """
        return self.read_box(name, row, box)

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        """A field of fixed shape, stacked in the stored type: in contiguous `out`, or anew."""
        rows, shapes = range(len(self))[span], self.shapes(name)
        boxes = {row: whole(shapes[row]) for row in rows}
        self.expect(name, boxes)
        if out is None:
            return np.stack([self.read_box(name, row, box) for row, box in boxes.items()])
        for place, (row, box) in enumerate(boxes.items()):
            self.copy_box(name, row, box, out[place, ...])
        return out

    def texts(self, name: str, span: slice = ALL) -> list[str] | list[bytes]:
        raise KeyError(f"There are only arrays here, and {name!r} is none.")


class Overlay(Samples):
    """The same samples twice: the fields `names` come from `top`, and the others from `base`."""

    def __init__(self, base: Samples, top: Samples, names: Collection[str]) -> None:
        self._base, self._top, self._names = base, top, names

    def __len__(self) -> int:
        return len(self._base)

    def shapes(self, name: str) -> list[Shape]:
        return self._of(name).shapes(name)

    def read_box(self, name: str, row: int, box: Box) -> Array:
        return self._of(name).read_box(name, row, box)

    def stored_boxes(self, name: str, boxes: dict[int, Box]) -> StoredBoxes:
        return self._of(name).stored_boxes(name, boxes)

    def copy_box(self, name: str, row: int, box: Box, out: Array) -> None:
        self._of(name).copy_box(name, row, box, out)

    def read_reduced(self, name: str, row: int, box: Box, at_least: tuple[int, int]) -> Array:
        return self._of(name).read_reduced(name, row, box, at_least)

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        return self._of(name).gather(name, span, out)

    def texts(self, name: str, span: slice = ALL) -> list[str] | list[bytes]:
        return self._of(name).texts(name, span)

    def _of(self, name: str) -> Samples:
        return self._top if name in self._names else self._base


def whole(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def within(frame: Box, box: Box) -> Box:
    """Where `box` lies in an array that holds `frame`."""
    sides = zip(frame, box, strict=True)
    return tuple(slice(side.start - at.start, side.stop - at.start) for at, side in sides)


def box_of(array: Array, box: Box) -> Array:
    index: Any = (*box, ...)  # The ellipsis keeps an array without axes an array.
    return read_only(array[index])


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def first_value(samples: Samples, name: str, field: Field) -> Value:
    """The first sample's whole value. An array is read-only, and a view of a raw file."""
    if field.is_text:
        return samples.texts(name)[0]
    return samples.read_box(name, 0, whole(samples.shapes(name)[0]))


def copy_array(out: Array, values: Array) -> None:
    """Copy between arrays of one shape, casting to the type of `out`."""
    cut_into_rows = not (values.flags.c_contiguous and out.flags.c_contiguous)
    if (
        cut_into_rows
        and values.dtype == out.dtype
        and values.strides[-1] == out.strides[-1] == values.itemsize
    ):
        row = f"V{values.shape[-1] * values.itemsize}"  # As one item, a row costs a third less.
        out, values = out.view(row), values.view(row)
    out[...] = values
