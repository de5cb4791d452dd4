"""A cut says what to take from each of some located samples: all of it, or a box."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from shardloader.datasets.padding import Padding
from shardloader.schema import Array
from shardloader.shards.samples import ALL, Box, Samples, Shape, copy_array, whole


class Cut:
    """Takes every field whole. A subclass takes less, or resamples, for its `reshaped` fields.

    `computed` holds fields that are worked out and not read, such as `origin`: a row per sample.
    """

    reshaped: frozenset[str] = frozenset()

    def __init__(self, samples: Samples, padding: Padding) -> None:
        self.samples, self.padding = samples, padding
        self.computed: dict[str, Array] = {}
        self._stored_shapes: dict[str, list[Shape]] = {}

    def __len__(self) -> int:
        return len(self.samples)

    def stored_shapes(self, name: str) -> list[Shape]:
        if name not in self._stored_shapes:
            self._stored_shapes[name] = self.samples.shapes(name)
        return self._stored_shapes[name]

    def shapes(self, name: str) -> list[Shape]:
        """The shape that each sample comes out in."""
        return self.stored_shapes(name)

    def box(self, name: str, row: int) -> Box:
        """The part of the stored array that is read."""
        return whole(self.stored_shapes(name)[row])

    def copy(self, name: str, rows: range, out: Array) -> None:
        """Write these rows into `out`, cast to its type, and pad what they leave free."""
        boxes = {row: self.box(name, row) for row in rows}
        self.samples.expect(name, boxes)
        for place, (row, box) in enumerate(boxes.items()):
            shape = tuple(axis.stop - axis.start for axis in box)
            corner = self.padding.fill_beyond(name, out[place, ...], shape)
            self.samples.copy_box(name, row, box, corner)


class BoxCut(Cut):
    """Takes a box of `size` at each sample's origin, from the last axes of the `spatial` fields."""

    def __init__(
        self,
        samples: Samples,
        padding: Padding,
        spatial: frozenset[str],
        size: Shape,
        origins: Array,
    ) -> None:
        super().__init__(samples, padding)
        self.reshaped, self._size = spatial, size
        self._origins: list[list[int]] = origins.tolist()

    def shapes(self, name: str) -> list[Shape]:
        if name not in self.reshaped:
            return super().shapes(name)
        return [shape[: -len(self._size)] + self._size for shape in self.stored_shapes(name)]

    def box(self, name: str, row: int) -> Box:
        if name not in self.reshaped:
            return super().box(name, row)
        shape, rank = self.stored_shapes(name)[row], len(self._size)
        axes = zip(self._origins[row], self._size, shape[-rank:], strict=True)
        inside = [slice(first, min(first + width, extent)) for first, width, extent in axes]
        return (*whole(shape[:-rank]), *inside)


class HeldSamples:
    """Arrays in memory, seen as `Samples`, so that they are cut just like stored ones."""

    def __init__(self, samples: Sequence[Mapping[str, Array]]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def shapes(self, name: str) -> list[Shape]:
        return [sample[name].shape for sample in self._samples]

    def expect(self, name: str, boxes: dict[int, Box]) -> None:
        """Nothing needs fetching."""

    def copy_box(self, name: str, row: int, box: Box, out: Array) -> None:
        copy_array(out, self.read_box(name, row, box))

    def read_box(self, name: str, row: int, box: Box) -> Array:
        index: Any = (*box, ...)  # The ellipsis keeps an array without axes an array.
        part: Array = self._samples[row][name][index]
        return part

    def read_reduced(self, name: str, row: int, box: Box, at_least: tuple[int, int]) -> Array:
        return self.read_box(name, row, box)

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        return np.stack([sample[name] for sample in self._samples[span]], out=out)

    def texts(self, name: str, span: slice = ALL) -> list[str]:
        raise KeyError(f"Only arrays are held here, and {name!r} is none.")
