"""Where patches lie. An origin is a patch's first voxel."""

from collections.abc import Sequence

import numpy as np

from shardloader.schema import Array


def anywhere(extents: Array, size: Sequence[int], chances: Array) -> Array:
    """A uniform origin for each row of `extents`, from one number in [0, 1) per axis."""
    places = np.maximum(extents - np.array(size), 0) + 1
    return np.asarray(chances * places).astype(np.int64)


def around(voxel: Sequence[int], extent: Sequence[int], size: Sequence[int]) -> list[int]:
    """Centre a patch on a voxel, sliding it inward at the edges."""
    axes = zip(voxel, extent, size, strict=True)
    return [max(min(int(at) - width // 2, length - width), 0) for at, length, width in axes]


def nnunet_origins(
    extents: Array, size: Sequence[int], first_cut: Sequence[int]
) -> tuple[Array, Array]:
    """The lowest and highest origins that nnU-Net gives a patch that may lie anywhere.

    It pads the volume on both sides, places a box of the size `first_cut`, and keeps its middle.
    """
    patch, box = np.array(size), np.array(first_cut)
    margin = (np.maximum(box - patch, box - extents) + 1) // 2
    inset = box // 2 - patch // 2
    return inset - margin, inset + extents + margin - box


def labelled_voxel(index: Array, class_chance: float, voxel_chance: float) -> int:
    """From sorted rows of (class, voxel): a class, chosen evenly, then one of its voxels."""
    classes = index[:, 0]
    bounds = [0, *(np.flatnonzero(classes[1:] != classes[:-1]) + 1).tolist(), len(index)]
    chosen = int(class_chance * (len(bounds) - 1))
    first, end = bounds[chosen : chosen + 2]
    return int(index[first + int(voxel_chance * (end - first)), 1])


class Tiling:
    """Patches that cover a volume, the last on each axis flush with its far edge."""

    def __init__(self, size: Sequence[int], overlap: Sequence[float]) -> None:
        self._size = np.array(size, np.int64)
        shared = np.round(self._size * np.array(overlap)).astype(np.int64)
        self._stride = np.maximum(self._size - shared, 1)

    def counts(self, extents: Array) -> Array:
        """Patches along each axis, for one extent or a row each of several."""
        return np.asarray(-(-self._room(extents) // self._stride) + 1)

    def starts(self, extent: Array) -> list[list[int]]:
        """For each axis, where the patches begin."""
        axes = zip(self.counts(extent), self._stride, self._room(extent), strict=True)
        return [np.minimum(np.arange(count) * step, last).tolist() for count, step, last in axes]

    def origin(self, extent: Array, number: int) -> list[int]:
        cell = np.array(np.unravel_index(number, tuple(self.counts(extent))))
        origin: list[int] = np.minimum(cell * self._stride, self._room(extent)).tolist()
        return origin

    def _room(self, extents: Array) -> Array:
        return np.asarray(np.maximum(extents - self._size, 0))
