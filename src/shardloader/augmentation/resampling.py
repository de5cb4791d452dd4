"""Hand samples to the resampling kernels, in blocks that stay in the cache. It needs Numba."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeAlias

import numpy as np

from shardloader.augmentation.geometry import VoxelMaps, spline
from shardloader.augmentation.scratch import scratch
from shardloader.kernels import pictures, planes, separable, upright, volumes
from shardloader.kernels.intrinsics import LANES
from shardloader.kernels.strides import bits_of, flat, lies_in_rows, span
from shardloader.schema import Array

# Interpolated where they lie. Other types are first copied to float32.
_READ_IN_PLACE = ("uint8", "int8", "uint16", "int16", "float32")
_MOST_CELLS, _LONGEST_AXIS = 2**31 - 1, 2**20  # Indices are int32, and positions float32.
# A block is this many consecutive places in each of this many planes of the output.
_PLACES, _PLANES = 4096, 16
_PLANES_AHEAD = 2
_FEWEST_ROWS = 8  # Of each 2D sample in a block.
_OFF_DIAGONAL = 1 - np.eye(3)

# Some planes of a volume or some 2D samples, the first place in each, their number, and for those
# places the cells and fractions of `locate`.
_Block: TypeAlias = tuple[slice, int, int, Array, Array]


def prepare(stored: np.dtype[np.generic], nearest: bool, is_3d: bool, bends: bool) -> None:
    """Compile what `resample` needs for this type, and nothing else."""
    (volumes if is_3d else planes).locate.compiled()
    if nearest:
        for kernel in (volumes.pick, upright.pick) if is_3d else (volumes.pick,):
            kernel.compiled(bits_of(stored))
    else:
        for kernel in (volumes.blend, upright.blend) if is_3d else (planes.blend,):
            kernel.compiled(_interpolated_type(stored))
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


def resize(sources: Array, boxes: Array, windows: Array, fill: float, out: Array) -> None:
    """See `cpu.resize`."""
    (_, channels, _, width), (_, apart, pitch, step) = sources.shape, sources.strides
    together = channels if apart == 1 and step == channels and pitch > 0 else 1  # As in a JPEG.
    if together == 1 and not lies_in_rows(sources):
        sources = np.array(sources, order="C")
    size, shown = out.shape[2:], abs(windows[:, 1] - windows[:, 0]).max(0).tolist()
    working = []
    for length, longest_window in zip(size, shown, strict=True):
        taps = 2 * int(longest_window / length) + 4
        working += [np.empty((length, 2), np.int64), np.empty((length, taps), np.float32)]
    longest = (max(width * together, size[1]) // LANES + 1) * LANES
    lines = scratch("lines", (LANES, longest))
    lines.fill(0)  # What is left from other work could be a denormal float, which is slow.
    working += [lines, scratch("turned", (LANES * (longest + LANES),))]
    strides = np.array([*sources.strides[:3], together])
    pictures.resize(flat(sources), strides, boxes, windows, fill, out, *working)


def resample(
    sources: Array, maps: VoxelMaps, fill: float, out: Array, nearest: bool, is_3d: bool
) -> None:
    """See `cpu.resample`. Volumes go one by one, and 2D samples as the planes of one."""
    size, places = out.shape[2:], math.prod(out.shape[3:])
    if not is_3d:
        targets = [(out.reshape(len(out), -1), channel * places) for channel in range(out.shape[1])]
        _in_blocks(sources[:, :, 0].swapaxes(0, 1), maps, fill, targets, size, nearest, False)
        return
    for n, source in enumerate(sources):
        one = maps[n : n + 1]
        if one.knots is not None and not one.knots.any():
            one = replace(one, knots=None)
        if one.knots is None and not (one.matrices * _OFF_DIAGONAL).any():
            _upright(source, one, fill, out[n], nearest)
        else:
            targets = [(channel.reshape(-1, places), 0) for channel in out[n]]
            _in_blocks(source, one, fill, targets, size, nearest, True)


def _upright(source: Array, maps: VoxelMaps, fill: float, out: Array, nearest: bool) -> None:
    """One volume (C, D, H, W) whose axes stay apart, so that each is located alone."""
    reach = maps.matrices[0].diagonal()[:, np.newaxis] * np.arange(max(out.shape[1:]) + LANES)
    shifts, rounding = maps.offsets.T.repeat(reach.shape[1], 1), np.float32(0.5 * nearest)
    shifts[0], reach[0] = shifts[0] + reach[0], 0
    # Summed as `locate` does, so that a position midway between two voxels picks the same one.
    at = reach.astype(np.float32) + (shifts.astype(np.float32) + rounding)
    ends = np.array(source.shape[1:])[:, np.newaxis] - 1
    is_inside, at = (at >= rounding - 0.5) & (at < ends + rounding + 0.5), at.clip(0, ends)
    before = np.floor(at if nearest else np.minimum(at, np.maximum(ends - 1, 0)))
    fractions = (at - before).astype(np.float32)
    voxel = out.dtype if nearest else _interpolated_type(source.dtype)
    for readable, channels in _readable(source, voxel):
        strides, line = _strides(readable), scratch("row", readable.shape[3:])
        cells = np.where(is_inside, before * strides[:, np.newaxis], -1).astype(np.int32)
        for voxels, target in zip(_flat_channels(readable), out[channels], strict=True):
            if nearest:
                bits = bits_of(voxel)
                outside = np.full(1, fill, voxel).view(bits)
                upright.pick.compiled(bits)(voxels.view(bits), cells, outside, target.view(bits))
            else:
                upright.blend.compiled(voxel)(voxels, strides, cells, fractions, fill, line, target)


def _in_blocks(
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
        seen_as = bits_of(voxel)
        pick, outside = volumes.pick.compiled(seen_as), np.full(1, fill, voxel).view(seen_as)
        targets = [(target.view(seen_as), start) for target, start in targets]
    else:
        voxel = seen_as = _interpolated_type(source.dtype)
        blend = (volumes if is_3d else planes).blend.compiled(voxel)
    extent, blocks = np.array(source.shape[1:], np.int32), _blocks if is_3d else _bands
    for readable, channels in _readable(source, voxel):
        strides, flats = _strides(readable), _flat_channels(readable.view(seen_as))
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
    knots = None if maps.knots is None else maps.knots[0]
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
