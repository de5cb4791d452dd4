"""Hand samples to the resampling kernels, in blocks that stay in the cache. It needs Numba."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import TypeAlias

import numpy as np

from shardloader.augmentation.geometry import VoxelMaps, spline
from shardloader.augmentation.scratch import scratch
from shardloader.kernels import pictures, planes, separable, volumes
from shardloader.kernels.intrinsics import LANES
from shardloader.kernels.strides import flat, lies_in_rows, span
from shardloader.schema import Array

# Interpolated where they lie. Other types are first copied to float32.
_READ_IN_PLACE = ("uint8", "int8", "uint16", "int16", "float32")
_MOST_CELLS, _LONGEST_AXIS = 2**31 - 1, 2**20  # Indices are int32, and positions float32.
# A block is this many consecutive places in each of this many planes of the output.
_PLACES, _PLANES = 4096, 16
_PLANES_AHEAD = 2
_FEWEST_ROWS = 8  # Of each 2D sample in a block.


# Some planes of a volume or some 2D samples, the first place in each, their number, and for those
# places the cells and fractions of `locate`.
_Block: TypeAlias = tuple[slice, int, int, Array, Array]


def prepare(stored: np.dtype[np.generic], nearest: bool, is_3d: bool, bends: bool) -> None:
    """Compile what `resample` needs for this type, and nothing else."""
    kernels = volumes if is_3d else planes
    kernels.locate.compiled()
    if nearest:
        volumes.pick.compiled(np.dtype(f"u{stored.itemsize}"))
    else:
        kernels.blend.compiled(_interpolated_type(stored))
    if is_3d and bends:
        volumes.bend.compiled()


def prepare_resize() -> None:
    pictures.resize.compiled()


def prepare_taps(types: Iterable[str]) -> None:
    for name in types:
        separable.weigh.compiled(_interpolated_type(np.dtype(name)))


def sample_taps(source: Array, taps: Sequence[Array], out: Array) -> None:
    """From (C, D, H, W) into contiguous float32, by indices and weights along each axis."""
    voxel = _interpolated_type(source.dtype)
    weigh = separable.weigh.compiled(voxel)
    plane, row = scratch("plane", source.shape[2:]), scratch("row", source.shape[3:])
    for readable, channels in _readable(source, voxel):
        for voxels, target in zip(_flat_channels(readable), out[channels], strict=True):
            weigh(voxels, _strides(readable), *taps, plane, row, target)


def resample(
    sources: Array, maps: VoxelMaps, fill: float, out: Array, nearest: bool, is_3d: bool
) -> None:
    """See `sampling.resample`. Volumes go one by one, and 2D samples as the planes of one."""
    places = math.prod(out.shape[3:])
    if not is_3d:
        by_sample = out.reshape(len(out), -1)
        targets = [(by_sample, channel * places) for channel in range(out.shape[1])]
        _sample(sources[:, :, 0].swapaxes(0, 1), maps, fill, targets, out.shape[2:], nearest, False)
        return
    for n, source in enumerate(sources):
        targets = [(channel.reshape(-1, places), 0) for channel in out[n]]
        _sample(source, maps[n : n + 1], fill, targets, out.shape[2:], nearest, True)


def resize(
    sources: Array, boxes: Array, windows: Array, is_mirrored: Array, fill: float, out: Array
) -> None:
    """See `sampling.resize`."""
    channels, (_, apart, pitch, step), size = sources.shape[1], sources.strides, out.shape[2:]
    is_interleaved = apart == 1 and step == channels and pitch > 0
    if not (is_interleaved or lies_in_rows(sources)):
        sources = np.array(sources, order="C")
    strides = np.array([*sources.strides[:3], channels if is_interleaved else 1])
    steps = ((windows[:, 1] - windows[:, 0]) / size).max(0).tolist()
    taps = []
    for length, widest in zip(size, steps, strict=True):
        taps += [np.empty((length, 2), np.int64), np.empty((length, 2 * int(widest) + 4), "f4")]
    longest = (max(sources.shape[3] * int(strides[3]), size[1]) // LANES + 1) * LANES
    lines, turned = (
        scratch("lines", (LANES, longest)),
        scratch("turned", (LANES * (longest + LANES),)),
    )
    lines[:] = 0  # What is left from other work could be a denormal float, which is slow.
    windows = np.where(is_mirrored[:, np.newaxis], windows[:, ::-1], windows)
    boxes, windows = np.ascontiguousarray(boxes), np.ascontiguousarray(windows, np.float64)
    pictures.resize(flat(sources), strides, boxes, windows, fill, out, *taps, lines, turned)


def _sample(
    source: Array,
    maps: VoxelMaps,
    fill: float,
    targets: Sequence[tuple[Array, int]],
    size: tuple[int, ...],
    nearest: bool,
    is_3d: bool,
) -> None:
    """From (C, planes, H, W). Each channel has a target (planes, places), and a first place."""
    if nearest:
        voxel = targets[0][0].dtype
        bits = np.dtype(f"u{voxel.itemsize}")
        pick = volumes.pick.compiled(bits)
        outside = np.full(1, fill, voxel).view(bits)
        targets = [(target.view(bits), start) for target, start in targets]
    else:
        voxel = bits = _interpolated_type(source.dtype)
        blend = (volumes if is_3d else planes).blend.compiled(voxel)
    extent, blocks = np.array(source.shape[1:], np.int32), _blocks if is_3d else _bands
    for readable, channels in _readable(source, voxel):
        strides, flats = _strides(readable), _flat_channels(readable.view(bits))
        ahead = _ahead(maps, strides) if is_3d else 0
        for rows, first, count, cells, fractions in blocks(maps, extent, strides, size, nearest):
            for voxels, (target, start) in zip(flats, targets[channels], strict=True):
                at = start + first
                if nearest:
                    pick(voxels, ahead, cells, outside, at, count, target[rows])
                else:
                    blend(voxels, strides, ahead, cells, fractions, fill, at, count, target[rows])


def _ahead(maps: VoxelMaps, strides: Array) -> int:
    steps = zip(maps.matrices[0, :, 0].tolist(), strides.tolist(), strict=True)
    return int(sum(round(_PLANES_AHEAD * step) * stride for step, stride in steps))


@cache
def _interpolated_type(stored: np.dtype[np.generic]) -> np.dtype[np.generic]:
    return np.dtype(stored.name if stored.name in _READ_IN_PLACE else "float32")


def _readable(source: Array, dtype: np.dtype[np.generic]) -> Iterator[tuple[Array, slice]]:
    """Channels that the kernels can read, with their numbers: all in place, or a copy of each."""
    _, depth, height, width = source.shape
    if max(depth, height, width) > _LONGEST_AXIS:
        raise _too_large(source)
    in_rows = width > 1 and lies_in_rows(source)
    if source.dtype == dtype and in_rows and span(source[0]) <= _MOST_CELLS:
        yield source, slice(None)
        return
    shape = (1, depth, height, max(width, 2))  # Voxels are fetched in pairs.
    if math.prod(shape) > _MOST_CELLS:
        raise _too_large(source)
    copy = scratch("source", shape, dtype)
    for channel in range(len(source)):
        copy[0] = source[channel]
        yield copy, slice(channel, channel + 1)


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
    maps: VoxelMaps, extent: Array, strides: Array, size: tuple[int, ...], nearest: bool
) -> Iterator[_Block]:
    """Of one volume."""
    depth, height, width = size
    # How far each step along an axis of the output leads, along each axis of the source.
    reach = maps.matrices[0, :, :, np.newaxis] * np.arange(max(size))
    shifts = np.asarray(reach[:, 0, :depth].T + maps.offsets[0], np.float32, "C")
    reach, places = reach.astype(np.float32), height * width
    plane = scratch("plane", (3, height, width))
    np.add(reach[:, 1, :height, np.newaxis], reach[:, 2, np.newaxis, :width], out=plane)
    plane, locate = plane.reshape(3, places), volumes.locate.compiled()
    cells = scratch("cells", (_PLACES * _PLANES + LANES,), np.int32)
    fractions = scratch("fractions", (3, len(cells)))
    knots = None if maps.knots is None or not maps.knots.any() else maps.knots[0]
    if knots is not None:
        by_row, by_column = spline(height, knots.shape[2]), spline(width, knots.shape[3])
        bends = (by_row @ knots.astype(np.float32) @ by_column.T).reshape(3, -1, places)
        weights, bent = spline(depth, knots.shape[1]), scratch("bent", fractions.shape)
    run = _PLACES * _PLANES // min(depth, _PLANES)
    for first in range(0, places, run):
        count = min(run, places - first)
        for start in range(0, depth, _PLANES):
            rows, where = slice(start, start + _PLANES), (plane, first, 0)
            if knots is not None:
                volumes.bend(plane, bends, weights[rows], first, count, bent)
                where = (bent, 0, count)
            locate(*where, count, shifts[rows], extent, strides, nearest, cells, fractions)
            yield rows, first, count, cells, fractions


def _bands(
    maps: VoxelMaps, extent: Array, strides: Array, size: tuple[int, ...], nearest: bool
) -> Iterator[_Block]:
    """Of 2D samples: the same rows of each."""
    (_, height, width), count = size, len(maps.matrices)
    by_row, by_column = (
        (maps.matrices[:, 1:, axis, np.newaxis] * np.arange(size[axis])).astype(np.float32)
        for axis in (1, 2)
    )
    shifts = np.asarray(maps.offsets[:, 1:], np.float32, "C")
    bends, weights = np.empty((count, 2, height, 0), np.float32), np.empty((0, width), np.float32)
    if maps.knots is not None:
        knots = maps.knots[:, 1:, 0].astype(np.float32)
        bends, weights = spline(height, knots.shape[2]) @ knots, spline(width, knots.shape[3]).T
    weights, line = np.ascontiguousarray(weights), scratch("row", (2, width))
    run = min(max(_PLACES * _PLANES // (count * width), _FEWEST_ROWS), height)
    cells = scratch("cells", (count * run * width + LANES,), np.int32)
    fractions = scratch("fractions", (3, len(cells)))
    for top in range(0, height, run):
        starts, bent = (np.ascontiguousarray(a[:, :, top : top + run]) for a in (by_row, bends))
        planes.locate(
            starts, by_column, shifts, bent, weights, extent, strides, nearest,
            cells, fractions, line,
        )  # fmt: skip
        yield slice(None), top * width, starts.shape[2] * width, cells, fractions
