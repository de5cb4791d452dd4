"""Figures about one sample. They mean little alone: findings.py compares them across a cohort."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from shardloader.report.extremes import Extremes, extremes_of
from shardloader.report.outline import OutlineFit, outline_fit
from shardloader.roles.labelled import classes_in
from shardloader.schema import MODALITY_PRESENT, Array, Field
from shardloader.shards.quality import digest_of, images_and_masks, is_constant

_VOXELS_FOR_PERCENTILES = 20_000
_VOXELS_FOR_EXTREMES = 2000
_PROBES = 256
_LEAST_DISTINCT_PROBES = 16
_CHANNELS_COMPARED = 8
_LARGEST_COUNTED_CLASS = 65535


@dataclass(frozen=True)
class Intensity:
    """The 1st, 50th and 99th percentile of a channel's finite values."""

    low: float
    median: float
    high: float


@dataclass(frozen=True)
class MaskMeasures:
    """`values` are those other than 0 and the ignore label.

    `sizes` has a row of class and voxels for each class of each channel, in their order. `fit` is
    None where the outline cannot be judged.
    """

    shape: tuple[int, ...]
    values: tuple[float, ...]
    voxels: int
    sizes: Array
    fit: OutlineFit | None


@dataclass
class Measures:
    """Shape, spacing, intensities and probes are those of the main image.

    `probes` are some voxels from fixed places, scaled so that the dot product of two samples'
    probes is their correlation. A constant image has neither probes nor a `digest`. `damage` is
    the error that kept the sample from being read. `extremes` go by the image or channel that they
    are in.
    """

    shape: tuple[int, ...] = ()
    spacing: tuple[float, ...] = ()
    voxel_ml: float = np.nan
    intensities: list[Intensity] = field(default_factory=list)
    constant: list[str] = field(default_factory=list)
    not_finite: int = 0
    extremes: dict[str, Extremes] = field(default_factory=dict)
    digest: int | None = None
    probes: Array | None = None
    masks: dict[str, MaskMeasures] = field(default_factory=dict)
    damage: str | None = None

    @property
    def main_intensity(self) -> Intensity | None:
        return next(iter(self.intensities), None)

    @property
    def main_mask(self) -> MaskMeasures | None:
        return next(iter(self.masks.values()), None)


def measure(arrays: Mapping[str, Array], fields: Mapping[str, Field]) -> Measures:
    images, masks = images_and_masks({name: fields[name] for name in arrays})
    found, main = Measures(), None
    absent = np.flatnonzero(arrays.get(MODALITY_PRESENT, np.ones(1)) == 0).tolist()
    for name in images:
        image = channels_first(arrays[name], fields[name])
        found.constant += _constant_parts(name, image, absent if main is None else ())
        found.extremes.update(_extreme_parts(name, image))
        if main is None:
            main = np.abs(image) if image.dtype.kind == "c" else image
    for name, values in arrays.items():
        if (name in images or fields[name].role == "target") and values.dtype.kind in "fc":
            found.not_finite += values.size - int(np.count_nonzero(np.isfinite(values)))
    if main is not None:
        found.shape = main.shape[1:]
        found.intensities = [_intensity(channel) for channel in main[:_CHANNELS_COMPARED]]
        if not is_constant(main):
            found.digest, found.probes = digest_of([arrays[name] for name in images]), _probes(main)
    if "affine" in arrays and arrays["affine"].shape == (4, 4):
        found.spacing = tuple(np.linalg.norm(arrays["affine"][:3, :3], axis=0).tolist())
        volume = abs(float(np.linalg.det(arrays["affine"][:3, :3].astype(np.float64)))) / 1000
        found.voxel_ml = volume if 0 < volume < np.inf else np.nan
    found.masks = {name: _measure_mask(arrays[name], fields[name], main) for name in masks}
    return found


def channels_first(array: Array, field: Field) -> Array:
    """As (channels, height, width) or (channels, x, y, z), however it was stored."""
    if field.channel_axis == "last":
        return np.moveaxis(array, -1, 0)
    return array.reshape(-1, *array.shape[-own_rank(array, field) :])


def own_rank(array: Array, field: Field) -> int:
    """From 2 to 3. A picture among volumes has an axis less than its field."""
    return min(max(field.rank - (len(field.shape) - array.ndim), 2), 3)


def classes_of(mask: Array, field: Field) -> Array:
    """As `classes_in`, with the axes of `channels_first`."""
    return classes_in(mask, replace(field, rank=own_rank(mask, field)))


def _constant_parts(name: str, image: Array, absent: Sequence[int]) -> list[str]:
    if is_constant(image):
        return [f"every value of {name} is {image.item(0):g}"]
    if image.ndim < 4:  # A picture may well have a constant channel, such as its alpha.
        return []
    return [
        f"every value in channel {number} of {name} is {channel.item(0):g}"
        for number, channel in enumerate(image)
        if number not in absent and is_constant(channel)
    ]


def _extreme_parts(name: str, image: Array) -> Iterator[tuple[str, Extremes]]:
    if image.itemsize == 1:  # Eight bits hold no wild values, and a dark photo may have stars.
        return
    for number, channel in enumerate(np.abs(image) if image.dtype.kind == "c" else image):
        usual = _intensity(channel, _VOXELS_FOR_EXTREMES)
        if found := extremes_of(channel, usual.low, usual.median, usual.high):
            yield f"channel {number} of {name}" if len(image) > 1 else name, found


def _scattered(array: Array, count: int) -> Array:
    """Values from places that depend only on the array's size, as float64."""
    if array.size <= count:
        return array.reshape(-1).astype(np.float64)
    return array[_places(array.shape, count)].astype(np.float64)


@lru_cache(maxsize=16)  # Channels share a shape, and often samples do.
def _places(shape: tuple[int, ...], count: int) -> tuple[Array, ...]:
    places = np.random.default_rng(0).integers(math.prod(shape), size=count)
    return np.unravel_index(np.sort(places), shape)


def _intensity(channel: Array, voxels: int = _VOXELS_FOR_PERCENTILES) -> Intensity:
    values = _scattered(channel, voxels)
    values = np.sort(values[np.isfinite(values)])
    if not values.size:
        return Intensity(np.nan, np.nan, np.nan)
    return Intensity(*(float(values[round(q * (len(values) - 1))]) for q in (0.01, 0.5, 0.99)))


def _probes(image: Array) -> Array | None:
    values = _scattered(image, _PROBES)
    plain = len(np.unique(values)) < _LEAST_DISTINCT_PROBES
    if plain or len(values) < _PROBES or not np.isfinite(values).all():
        return None
    values /= np.abs(values).max()
    values -= values.mean()
    return np.asarray(values / np.linalg.norm(values), np.float32)


def _measure_mask(stored: Array, field: Field, image: Array | None) -> MaskMeasures:
    classes = classes_of(stored, field)
    inside = np.asarray(classes.any(axis=0))
    # What is no class, such as -1 or 1.5, may be there by mistake.
    values = stored.real if len(classes) == 1 else classes
    values = values[(values != 0) & (values != (field.ignore or 0))]
    fit = None
    if image is not None and inside.shape == image.shape[1:] and inside.any():
        fit = outline_fit(inside, image[:_CHANNELS_COMPARED])
    sizes = np.concatenate([_sizes(channel[channel != 0]) for channel in classes])
    return MaskMeasures(
        inside.shape, _distinct_values(values), int(np.count_nonzero(inside)), sizes, fit
    )


def _sizes(classes: Array) -> Array:
    if classes.max(initial=0) > _LARGEST_COUNTED_CLASS:
        return np.stack(np.unique(classes.astype(np.int64), return_counts=True), axis=1)
    counts = np.bincount(classes.astype(np.intp))
    return np.stack([np.flatnonzero(counts), counts[counts > 0]], axis=1)


def _distinct_values(values: Array) -> tuple[float, ...]:
    """Fractions are probabilities, and no classes."""
    if values.dtype.kind == "f":
        values = values[~((values > 0) & (values < 1))]
    elif values.size and values.min() > 0 and values.max() <= _LARGEST_COUNTED_CLASS:
        return tuple(np.flatnonzero(np.bincount(values.astype(np.intp))).tolist())
    return tuple(np.unique(values)[:_LARGEST_COUNTED_CLASS].astype(np.float64).tolist())
