"""The CPU back end: it hands one sample to the kernels, in blocks that stay in the cache."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import as_strided

from shardloader.augmentation import filters, kernels
from shardloader.augmentation.compiling import Kernel, compiled
from shardloader.augmentation.draws import Adjustments
from shardloader.augmentation.geometry import VoxelMap
from shardloader.augmentation.scratch import scratch
from shardloader.augmentation.steps import AugmentSteps
from shardloader.schema import Array

# Interpolated where they lie. Other types are first copied to float32.
_READ_IN_PLACE = ("uint8", "int8", "uint16", "int16", "float32")
_MOST_CELLS, _LONGEST_AXIS = 2**31 - 1, 2**20  # Indices are int32, and positions float32.
# A block is this many consecutive places in each of this many planes of the output.
_PLACES, _PLANES = 1024, 16
_PLANES_AHEAD = 3
_WIDEST_ITEM = 8  # Bytes.

_SIGNATURES: dict[Kernel, str] = {
    kernels.bend: "float32[2], float32[3], float32[2], uint64, uint64, float32[2]",
    kernels.locate: "float32[2], uint64, uint64, uint64, float32[2], int32[1], int32[1], bool, "
    "int32[1], float32[2]",
    kernels.pick: "in {bits}[1], int64, int32[1], {bits}[1], uint64, uint64, {bits}[2]",
    kernels.blend: "in {voxel}[1], int32[1], int64, int32[1], float32[2], float32, {pair}[1], "
    "{voxel}[1], uint64, uint64, float32[2]",
    kernels.apply_bands: "float32[3], float32[3], int64, float32[3], float32[2], float32[1]",
    kernels.add_noise: "float32[1], float32[1], float32, uint32, uint32",
    kernels.last_axis_first: "in {bits}[1], int64, int64, int64, int64, int64, {bits}[1], int64",
    kernels.moments: "float32[1]",
    kernels.power: "float32[1], float32, float32, float32",
}


@cache
def _kernel(function: Kernel, voxel: np.dtype[np.generic] | None = None) -> Kernel:
    bits = 8 * voxel.itemsize if voxel is not None else 0
    names = {"voxel": voxel, "bits": f"uint{bits}", "pair": f"uint{2 * bits}"}
    return compiled(function, _SIGNATURES[function].format(**names))


def prepare(steps: AugmentSteps, image_types: Iterable[str], mask_types: Iterable[str]) -> None:
    """Compile what these steps need for these stored types, and nothing else."""
    if steps.resamples:
        _kernel(kernels.locate)
        for name in image_types:
            _kernel(kernels.blend, _interpolated_type(np.dtype(name)))
        for name in mask_types:
            _kernel(kernels.pick, np.dtype(name))
    if steps.has("elastic"):
        _kernel(kernels.bend)
    if steps.has("blur", "low_resolution"):
        _kernel(kernels.apply_bands)
    if steps.has("noise"):
        _kernel(kernels.add_noise)
        filters.normal_table()
    if steps.has("contrast", "gamma", "inverted_gamma"):
        _kernel(kernels.moments)
    if steps.has("gamma", "inverted_gamma"):
        _kernel(kernels.power)


def sample_linear(source: Array, voxel_map: VoxelMap, fill: float, out: Array) -> None:
    """From (C, D, H, W) of any real type and strides, into contiguous float32 `out`."""
    voxel = _interpolated_type(source.dtype)
    blend, pair = _kernel(kernels.blend, voxel), np.dtype(f"u{2 * voxel.itemsize}")
    fetched = scratch("fetched", (4 * kernels.BURST,), pair)
    fetched[:] = 0  # What is left from another type could be a denormal float, which is slow.
    corners = fetched.view(voxel)
    for readable, planes in _readable(source, voxel, _as_planes(out)):
        strides = _strides(readable)
        flats = list(map(_flat, readable))
        ahead = _ahead(voxel_map, strides)
        for rows, first, count, cells, fractions in _blocks(voxel_map, source, strides, False):
            for flat, target in zip(flats, planes, strict=True):
                blend(
                    flat, strides, ahead, cells, fractions, fill, fetched, corners,
                    first, count, target[rows],
                )  # fmt: skip


def sample_nearest(source: Array, voxel_map: VoxelMap, fill: float, out: Array) -> None:
    """From (C, D, H, W) of any strides, into contiguous `out` of the same type."""
    pick, bits = _kernel(kernels.pick, out.dtype), f"u{out.itemsize}"
    outside = np.full(1, fill, out.dtype).view(bits)
    for readable, planes in _readable(source, out.dtype, _as_planes(out).view(bits)):
        flats = [_flat(channel).view(bits) for channel in readable]
        strides = _strides(readable)
        ahead = _ahead(voxel_map, strides)
        for rows, first, count, cells, _ in _blocks(voxel_map, source, strides, True):
            for flat, target in zip(flats, planes, strict=True):
                pick(flat, ahead, cells, outside, first, count, target[rows])


def prepare_slicing(types: Iterable[str]) -> None:
    for dtype in map(np.dtype, types):
        if dtype.itemsize <= _WIDEST_ITEM:
            _kernel(kernels.last_axis_first, dtype)


def last_axis_first(source: Array, out: Array) -> None:
    """From (H, W, slices) into (slices, H, W) of the same type, each slice contiguous."""
    size = source.itemsize
    if size > _WIDEST_ITEM or not _lies_in_rows(source):
        out[...] = source.transpose(2, 0, 1)
        return
    row_step, step, _ = (stride // size for stride in source.strides)
    flat, flat_out = (_flat(array).view(f"u{size}") for array in (source, out))
    transpose = _kernel(kernels.last_axis_first, source.dtype)
    transpose(flat, row_step, step, *out.shape, flat_out, out.strides[0] // size)


def _ahead(voxel_map: VoxelMap, strides: Array) -> int:
    return int(np.rint(_PLANES_AHEAD * voxel_map.matrix[:, 0]) @ strides)


def _lies_in_rows(array: Array) -> bool:
    is_regular = all(stride >= 0 and stride % array.itemsize == 0 for stride in array.strides)
    return is_regular and array.strides[-1] == array.itemsize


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
    in_rows = width > 1 and _lies_in_rows(source)
    if source.dtype == dtype and in_rows and _span(source[0]) <= _MOST_CELLS:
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


def _strides(source: Array) -> Array:
    """In voxels. An axis of length 1 has no next voxel, so its stride is 0."""
    axes = zip(source.shape[1:], source.strides[1:], strict=True)
    return np.array([stride // source.itemsize * (n > 1) for n, stride in axes], np.int32)


def _span(volume: Array) -> int:
    axes = zip(volume.shape, volume.strides, strict=True)
    return int(1 + sum((n - 1) * stride for n, stride in axes) // volume.itemsize)


def _flat(volume: Array) -> Array:
    """All memory from a volume's first voxel to its last."""
    return as_strided(volume, (_span(volume),), (volume.itemsize,))


def _blocks(
    voxel_map: VoxelMap, source: Array, strides: Array, nearest: bool
) -> Iterator[tuple[slice, int, int, Array, Array]]:
    """For each block: its planes, its first place, its number of places and where they lie."""
    depth, height, width = voxel_map.size
    matrix, places = voxel_map.matrix[:, :, np.newaxis], height * width
    plane = scratch("plane", (3, height, width))
    down, across = matrix[:, 1] * np.arange(height), matrix[:, 2] * np.arange(width)
    np.add(down[:, :, np.newaxis], across[:, np.newaxis], out=plane, dtype=np.float32)
    plane = plane.reshape(3, places)
    shifts = np.asarray((matrix[:, 0] * np.arange(depth)).T + voxel_map.offset, np.float32, "C")
    extent, locate = np.array(source.shape[1:], np.int32), _kernel(kernels.locate)
    cells = scratch("cells", (_PLACES * _PLANES,), np.int32)
    fractions = scratch("fractions", (3, len(cells)))
    if (knots := voxel_map.knots) is not None:
        bends = filters.spread_over_planes(knots, height, width).reshape(3, -1, places)
        weights, bent = filters.spline(depth, knots.shape[1]), scratch("bent", fractions.shape)
    run = len(cells) // min(depth, _PLANES)
    for first in range(0, places, run):
        count = min(run, places - first)
        for start in range(0, depth, _PLANES):
            rows, where = slice(start, start + _PLANES), (plane, first, 0)
            if knots is not None:
                _kernel(kernels.bend)(plane, bends, weights[rows], first, count, bent)
                where = (bent, 0, count)
            locate(*where, count, shifts[rows], extent, strides, nearest, cells, fractions)
            yield rows, first, count, cells, fractions


def adjust(volumes: Array, adjustments: Sequence[Adjustments]) -> None:
    """Change contiguous float32 (C, D, H, W) in place."""
    for volume, steps in zip(volumes, adjustments, strict=True):
        for name, value in steps.items():
            _STEPS[name](volume, value)


def _shade(volume: Array, knots: Array) -> None:
    depth, height, width = volume.shape
    rows, columns = (filters.spline(length, len(knots)) for length in (height, width))
    factors = scratch("plane", (height, width))
    for plane, weights in zip(volume, filters.spline(depth, len(knots)), strict=True):
        np.matmul(rows, np.float32(knots.T @ weights).T @ columns.T, out=factors)
        plane *= np.exp(factors, out=factors)


def _add_noise(volume: Array, noise: filters.Noise) -> None:
    table = filters.normal_table()
    _kernel(kernels.add_noise)(volume.reshape(-1), table, noise.deviation, noise.step, noise.start)


def _filter(volume: Array, taps: Sequence[filters.Taps]) -> None:
    _, height, width = volume.shape
    radius = max(axis.radius for axis in taps)
    bands = np.zeros((3, 2 * radius + 1, max(volume.shape)), np.float32)
    for band, axis, length in zip(bands, taps, volume.shape, strict=True):
        band[:, :length] = axis.band(radius)
    kept = scratch("kept", (taps[0].radius + 1, height, width))
    plane, row = scratch("plane", (height, width)), np.zeros(width + 2 * radius, np.float32)
    _kernel(kernels.apply_bands)(volume, bands, radius, kept, plane, row)


def _blur(volume: Array, sigmas: Sequence[float]) -> None:
    _filter(volume, list(map(filters.gaussian, volume.shape, sigmas)))


def _coarsen(volume: Array, shares: Sequence[float]) -> None:
    _filter(volume, list(map(filters.coarsened, volume.shape, shares)))


def _brighten(volume: Array, factor: float) -> None:
    volume *= np.float32(factor)


def _contrast(volume: Array, factor: float) -> None:
    mean, _ = _kernel(kernels.moments)(volume.reshape(-1))
    limits = (volume.min(), volume.max()) if factor > 1 else None  # Less contrast stays inside.
    volume *= np.float32(factor)
    volume += np.float32(mean * (1 - factor))
    if limits:
        np.clip(volume, *limits, out=volume)


def _gamma(volume: Array, exponent: float, inverted: bool = False) -> None:
    values, moments = volume.reshape(-1), _kernel(kernels.moments)
    mean, deviation = moments(values)
    low, high = float(values.min()), float(values.max())
    zero, sign = (high, -1) if inverted else (low, 1)
    _kernel(kernels.power)(values, zero, sign / max(high - low, filters.TINY), exponent)
    new_mean, new_deviation = moments(values)
    factor = sign * deviation / max(new_deviation, filters.TINY)
    values *= np.float32(factor)
    values += np.float32(mean - new_mean * factor)


_STEPS: dict[str, Callable[..., None]] = {
    "bias_field": _shade,
    "noise": _add_noise,
    "blur": _blur,
    "brightness": _brighten,
    "contrast": _contrast,
    "low_resolution": _coarsen,
    "inverted_gamma": lambda volume, exponent: _gamma(volume, exponent, inverted=True),
    "gamma": _gamma,
}
