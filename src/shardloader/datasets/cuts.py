"""A cut says what to take from each of some located samples: all of it, or a box."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from shardloader.datasets.padding import Padding
from shardloader.roles.coordinates import moved
from shardloader.roles.grid import Grid
from shardloader.schema import Array, Role
from shardloader.shards.samples import Box, Samples, Shape, box_of, whole, within


def last_axes(shapes: Sequence[Shape], rank: int) -> Array:
    """Their lengths, as (N, rank)."""
    if shapes.count(shapes[0]) == len(shapes):
        return np.array([shapes[0][-rank:]], np.int64).repeat(len(shapes), 0)
    return np.array([shape[-rank:] for shape in shapes], np.int64)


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

    def frames(self, name: str, rank: int) -> tuple[Array, Array]:
        """What `Augment` mirrors and turns: its starts and lengths (N, rank) on the last axes.

        It may reach past the array.
        """
        lengths = last_axes(self.stored_shapes(name), rank)
        return np.zeros_like(lengths), lengths

    def copy(self, name: str, rows: range, out: Array) -> None:
        """Write these rows into `out`, cast to its type, and pad what they leave free."""
        boxes = {row: self.box(name, row) for row in rows}
        self.samples.expect(name, boxes)
        for place, (row, box) in enumerate(boxes.items()):
            shape = tuple(axis.stop - axis.start for axis in box)
            corner = self.padding.fill_beyond(name, out[place, ...], shape)
            self.samples.copy_box(name, row, box, corner)


class GridCut(Cut):
    """Gives each sample a new grid. Its points and boxes follow."""

    def __init__(self, samples: Samples, padding: Padding, grid: Grid) -> None:
        super().__init__(samples, padding)
        self.grid, self.reshaped = grid, frozenset([*grid.voxels, *grid.coordinates])

    @abstractmethod
    def moved(self, values: Array, role: Role, row: int) -> Array:
        """A sample's points or boxes, on its new grid."""

    def copy(self, name: str, rows: range, out: Array) -> None:
        if name not in self.grid.coordinates:
            super().copy(name, rows, out)
            return
        self.samples.expect(name, {row: self.box(name, row) for row in rows})
        for place, row in enumerate(rows):
            stored = self.samples.read_box(name, row, self.box(name, row))
            corner = self.padding.fill_beyond(name, out[place], stored.shape)
            corner[...] = self.moved(stored, self.grid.coordinates[name], row)


class BoxCut(GridCut):
    """Takes a box of `size` at each sample's origin, which may be negative if it `overhangs`."""

    def __init__(
        self,
        samples: Samples,
        padding: Padding,
        grid: Grid,
        size: Shape,
        origins: Array,
        overhangs: bool = False,
    ) -> None:
        super().__init__(samples, padding, grid)
        self._size, self.overhangs = size, overhangs
        self._origins: list[list[int]] = origins.tolist()

    def moved(self, values: Array, role: Role, row: int) -> Array:
        return moved(values, role, lambda points: points - self._origins[row], self._size)

    def shapes(self, name: str) -> list[Shape]:
        if name not in self.grid.voxels:
            return super().shapes(name)
        return [shape[: -len(self._size)] + self._size for shape in self.stored_shapes(name)]

    def box(self, name: str, row: int) -> Box:
        if name not in self.grid.voxels:
            return super().box(name, row)
        shape, rank = self.stored_shapes(name)[row], len(self._size)
        axes = zip(self._origins[row], self._size, shape[-rank:], strict=True)
        inside = [slice(max(at, 0), min(max(at + width, 0), extent)) for at, width, extent in axes]
        return (*whole(shape[:-rank]), *inside)

    def frames(self, name: str, rank: int) -> tuple[Array, Array]:
        starts, lengths = super().frames(name, rank)
        axes = slice(-len(self._size), None)
        low = np.array(self._origins)
        high = low + self._size
        if not self.overhangs:
            low, high = np.maximum(low, 0), np.minimum(np.maximum(high, 0), lengths[:, axes])
        starts[:, axes], lengths[:, axes] = low, high - low
        return starts, lengths

    def copy(self, name: str, rows: range, out: Array) -> None:
        if not (self.overhangs and name in self.grid.voxels):
            super().copy(name, rows, out)
            return
        self.samples.expect(name, {row: self.box(name, row) for row in rows})
        for target, row in zip(out, rows, strict=True):
            box = self.box(name, row)
            frame = tuple(slice(at, None) for at in self._origins[row])
            inside = target[(..., *within(frame, box[-len(frame) :]))]
            if inside.shape != target.shape:
                target[...] = self.padding.value(name, out.dtype)
            if inside.size:
                self.samples.copy_box(name, row, box, inside)


class HeldSamples(Samples):
    """Arrays in memory, seen as `Samples`, so that they are cut just like stored ones."""

    def __init__(self, samples: Sequence[Mapping[str, Array]]) -> None:
        self._samples = samples

    def __len__(self) -> int:
        return len(self._samples)

    def shapes(self, name: str) -> list[Shape]:
        return [sample[name].shape for sample in self._samples]

    def read_box(self, name: str, row: int, box: Box) -> Array:
        return box_of(self._samples[row][name], box)
