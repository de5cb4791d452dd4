"""Hand one sample to the resampling kernels, in blocks that stay in the cache. It needs Numba."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import numpy as np

from shardloader.augmentation.geometry import VoxelMap, spline
from shardloader.augmentation.scratch import scratch
from shardloader.kernels import loops, separable
from shardloader.kernels.strides import flat, lies_in_rows, span
from shardloader.schema import Array

# Interpolated where they lie. Other types are first copied to float32.
_READ_IN_PLACE = ("uint8", "int8", "uint16", "int16", "float32")
_MOST_CELLS, _LONGEST_AXIS = 2**31 - 1, 2**20  # Indices are int32, and positions float32.
# A block is this many consecutive places in each of this many planes of the output.
_PLACES, _PLANES = 1024, 16
_PLANES_AHEAD = 3


def prepare(image_types: Iterable[str], mask_types: Iterable[str]) -> None:
    """Compile what these stored types need, and nothing else."""
    loops.locate.compiled()
    for name in image_types:
        loops.blend.compiled(_interpolated_type(np.dtype(name)))
    for name in mask_types:
        loops.pick.compiled(np.dtype(name))


def prepare_taps(types: Iterable[str]) -> None:
    for name in types:
        separable.weigh.compiled(_interpolated_type(np.dtype(name)))


def sample_taps(source: Array, taps: Sequence[Array], out: Array) -> None:
    """Like `sample_linear`, but by indices and weights along each axis in turn."""
    voxel = _interpolated_type(source.dtype)
    weigh = separable.weigh.compiled(voxel)
    plane, row = scratch("plane", source.shape[2:]), scratch("row", source.shape[3:])
    for readable, targets in _readable(source, voxel, out):
        for voxels, target in zip(_flat_channels(readable), targets, strict=True):
            weigh(voxels, _strides(readable), *taps, plane, row, target)


def sample_linear(source: Array, voxel_map: VoxelMap, fill: float, out: Array) -> None:
    """From (C, D, H, W) of any real type and strides, into contiguous float32 `out`."""
    voxel = _interpolated_type(source.dtype)
    blend, pair = loops.blend.compiled(voxel), np.dtype(f"u{2 * voxel.itemsize}")
    fetched = scratch("fetched", (4 * loops.BURST,), pair)
    fetched[:] = 0  # What is left from another type could be a denormal float, which is slow.
    corners = fetched.view(voxel)
    for readable, planes in _readable(source, voxel, _as_planes(out)):
        strides = _strides(readable)
        flats = _flat_channels(readable)
        ahead = _ahead(voxel_map, strides)
        for rows, first, count, cells, fractions in _blocks(voxel_map, source, strides, out, False):
            for voxels, target in zip(flats, planes, strict=True):
                blend(
                    voxels, strides, ahead, cells, fractions, fill, fetched, corners,
                    first, count, target[rows],
                )  # fmt: skip


def sample_nearest(source: Array, voxel_map: VoxelMap, fill: float, out: Array) -> None:
    """From (C, D, H, W) of any strides, into contiguous `out` of the same type."""
    pick, bits = loops.pick.compiled(out.dtype), f"u{out.itemsize}"
    outside = np.full(1, fill, out.dtype).view(bits)
    for readable, planes in _readable(source, out.dtype, _as_planes(out).view(bits)):
        flats = _flat_channels(readable.view(bits))
        strides = _strides(readable)
        ahead = _ahead(voxel_map, strides)
        for rows, first, count, cells, _ in _blocks(voxel_map, source, strides, out, True):
            for voxels, target in zip(flats, planes, strict=True):
                pick(voxels, ahead, cells, outside, first, count, target[rows])


def _ahead(voxel_map: VoxelMap, strides: Array) -> int:
    steps = zip(voxel_map.matrix[:, 0].tolist(), strides.tolist(), strict=True)
    return int(sum(round(_PLANES_AHEAD * step) * stride for step, stride in steps))


@cache
def _interpolated_type(stored: np.dtype[np.generic]) -> np.dtype[np.generic]:
    return np.dtype(stored.name if stored.name in _READ_IN_PLACE else "float32")


def _as_planes(out: Array) -> Array:
    return out.reshape(*out.shape[:2], -1)


def _readable(
    source: Array, dtype: np.dtype[np.generic], out: Array
) -> Iterator[tuple[Array, Array]]:
    """Channels that the kernels can read, with their outputs: all in place, or a copy of each."""
    _, depth, height, width = source.shape
    if max(depth, height, width) > _LONGEST_AXIS:
        raise _too_large(source)
    in_rows = width > 1 and lies_in_rows(source)
    if source.dtype == dtype and in_rows and span(source[0]) <= _MOST_CELLS:
        yield source, out
        return
    shape = (1, depth, height, max(width, 2))  # Voxels are fetched in pairs.
    if math.prod(shape) > _MOST_CELLS:
        raise _too_large(source)
    copy = scratch("source", shape, dtype)
    for channel in range(len(source)):
        copy[0] = source[channel]
        yield copy, out[channel : channel + 1]


def _too_large(source: Array) -> ValueError:
    return ValueError(
        f"Augment would read a box of {source.shape[1:]}, but takes at most {_MOST_CELLS:,} voxels "
        f"at once, and {_LONGEST_AXIS:,} along an axis. Augment patches, with RandomPatches."
    )


def _flat_channels(source: Array) -> list[Array]:
    """For each channel, all memory from its first voxel on."""
    memory, apart = flat(source), source.strides[0] // source.itemsize
    return [memory[channel * apart :] for channel in range(len(source))]


def _strides(source: Array) -> Array:
    """In voxels. An axis of length 1 has no next voxel, so its stride is 0."""
    axes = zip(source.shape[1:], source.strides[1:], strict=True)
    return np.array([stride // source.itemsize * (n > 1) for n, stride in axes], np.int32)


def _blocks(
    voxel_map: VoxelMap, source: Array, strides: Array, out: Array, nearest: bool
) -> Iterator[tuple[slice, int, int, Array, Array]]:
    """For each block: its planes, its first place, its number of places and where they lie."""
    _, depth, height, width = out.shape
    # How far each step along an axis of the output leads, along each axis of the source.
    reach = voxel_map.matrix[:, :, np.newaxis] * np.arange(max(depth, height, width))
    shifts = np.asarray(reach[:, 0, :depth].T + voxel_map.offset, np.float32, "C")
    reach, places = reach.astype(np.float32), height * width
    plane = scratch("plane", (3, height, width))
    np.add(reach[:, 1, :height, np.newaxis], reach[:, 2, np.newaxis, :width], out=plane)
    plane = plane.reshape(3, places)
    extent, locate = np.array(source.shape[1:], np.int32), loops.locate.compiled()
    cells = scratch("cells", (_PLACES * _PLANES,), np.int32)
    fractions = scratch("fractions", (3, len(cells)))
    if (knots := voxel_map.knots) is not None:
        by_row, by_column = spline(height, knots.shape[2]), spline(width, knots.shape[3])
        bends = (by_row @ knots.astype(np.float32) @ by_column.T).reshape(3, -1, places)
        weights, bent = spline(depth, knots.shape[1]), scratch("bent", fractions.shape)
    run = len(cells) // min(depth, _PLANES)
    for first in range(0, places, run):
        count = min(run, places - first)
        for start in range(0, depth, _PLANES):
            rows, where = slice(start, start + _PLANES), (plane, first, 0)
            if knots is not None:
                loops.bend(plane, bends, weights[rows], first, count, bent)
                where = (bent, 0, count)
            locate(*where, count, shifts[rows], extent, strides, nearest, cells, fractions)
            yield rows, first, count, cells, fractions
