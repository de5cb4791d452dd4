"""What the steps share that filter each axis in turn, such as a blur."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from numpy import uint64
from torch import Tensor
from torch.nn import functional

from shardloader.augmentation.geometry import beside
from shardloader.augmentation.scratch import scratch
from shardloader.augmentation.step import IntensityParams, IntensityStep
from shardloader.augmentation.tensors import along, upload
from shardloader.kernels.compiling import kernel
from shardloader.schema import Array


@dataclass(frozen=True)
class Taps:
    """A filter along one axis: new[n] is the sum over t of weights[t, n] * old[sources[t, n]]."""

    sources: Array
    weights: Array

    @classmethod
    def unchanged(cls, length: int) -> Taps:
        return cls(np.arange(length)[np.newaxis], np.ones((1, length)))

    @property
    def radius(self) -> int:
        return int(np.abs(self.sources - np.arange(self.sources.shape[1])).max())

    def band(self, radius: int) -> Array:
        """The same filter as weights [d, n] for old[n + d - radius]."""
        places = np.arange(self.sources.shape[1])
        band = np.zeros((2 * radius + 1, len(places)), np.float32)
        for sources, weights in zip(self.sources, self.weights, strict=True):
            band[sources - places + radius, places] += weights
        return band


class FilterStep(IntensityStep):
    """Its draw gives one value for each of three axes, and `taps` makes a filter of each."""

    spares_thick_axis: ClassVar[bool] = False

    @abstractmethod
    def taps(self, length: int, value: float) -> Taps: ...

    def prepare(self) -> None:
        _apply_bands.compiled()

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        spared = beside(volumes, params.thick()) > 0 if self.spares_thick_axis else None
        for axis, length in enumerate(volumes.shape[1:]):
            if length == 1:
                continue
            taps = [self.taps(length, value) for value in params.values[:, axis].tolist()]
            radius = max(one.radius for one in taps)
            if radius == 0:
                continue
            bands = upload([one.band(radius) for one in taps], volumes.device)
            padded = functional.pad(volumes, (0, 0) * (2 - axis) + (radius, radius))
            filtered = torch.zeros_like(volumes)
            for d in range(2 * radius + 1):
                filtered.addcmul_(padded.narrow(1 + axis, d, length), along(bands[:, d], axis))
            if spared is not None:
                filtered = torch.where(spared[:, axis, None, None, None], volumes, filtered)
            volumes = filtered
        return volumes

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        spared = params.thick() if self.spares_thick_axis else None
        for number, (volume, values) in enumerate(params.each(volumes)):
            taps = [
                Taps.unchanged(length)
                if length == 1 or (spared is not None and spared[number, axis])
                else self.taps(length, values[axis])
                for axis, length in enumerate(volume.shape)
            ]
            _filter(volume, taps)


def _filter(volume: Array, taps: list[Taps]) -> None:
    _, height, width = volume.shape
    radii = [axis.radius for axis in taps]
    radius = max(radii)
    bands = np.zeros((3, 2 * radius + 1, max(volume.shape)), np.float32)
    for band, axis, length in zip(bands, taps, volume.shape, strict=True):
        band[:, :length] = axis.band(radius)
    kept = scratch("kept", (radii[0] + 1, height, width))
    plane, row = scratch("plane", (height, width)), np.zeros(width + 2 * radius, np.float32)
    _apply_bands(volume, bands, radius, kept, plane, row)


@kernel("float32[3], float32[3], int64, float32[3], float32[2], float32[1]")
def _apply_bands(
    values: Array, bands: Array, radius: int, kept: Array, plane: Array, row: Array
) -> None:
    """Filter a volume in place, along each axis in turn.

    new[n] is the sum over d of bands[axis, d, n] * old[n + d - radius]. `kept` holds the old values
    of the planes that are still needed, and `row` has `radius` zeros at each end.
    """
    depth, height, width = values.shape
    for i in range(depth):
        slot = i % len(kept)
        for j in range(height):
            for k in range(width):
                kept[slot, j, k] = values[i, j, k]
                plane[j, k] = 0
        for d in range(2 * radius + 1):
            weight, other = bands[0, d, i], i + d - radius
            if weight != 0:
                old = kept[other % len(kept)] if other <= i else values[other]
                for j in range(height):
                    for k in range(width):
                        plane[j, k] += weight * old[j, k]
        for j in range(height):
            for k in range(width):
                row[uint64(radius + k)] = 0
                values[i, j, k] = 0
            for d in range(2 * radius + 1):
                weight, other = bands[1, d, j], j + d - radius
                if weight != 0:
                    for k in range(width):
                        row[uint64(radius + k)] += weight * plane[other, k]
            for d in range(2 * radius + 1):
                for k in range(width):
                    values[i, j, k] += bands[2, d, k] * row[uint64(d + k)]
