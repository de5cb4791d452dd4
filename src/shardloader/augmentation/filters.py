"""What the steps share that filter each axis in turn, such as a blur."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar, NamedTuple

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


class Taps(NamedTuple):
    """Filters along one axis, as (volumes, taps, voxels).

    In volume m, new[n] is the sum over t of weights[m, t, n] * old[sources[m, t, n]].
    """

    sources: Array
    weights: Array


class FilterStep(IntensityStep):
    """Its draw gives one value for each of three axes, and `taps` makes a filter of each."""

    spares_thick_axis: ClassVar[bool] = False

    @abstractmethod
    def taps(self, length: int, values: Array) -> Taps: ...

    def prepare(self) -> None:
        _apply_bands.compiled()

    def in_torch(self, volumes: Tensor, params: IntensityParams) -> Tensor:
        spared = beside(volumes, params.thick()) > 0 if self.spares_thick_axis else None
        for axis, length in enumerate(volumes.shape[1:]):
            bands, radii = self._bands(length, params.values[:, axis])
            if (radius := int(radii.max())) == 0:
                continue
            weights = upload(bands, volumes.device)
            padded = functional.pad(volumes, (0, 0) * (2 - axis) + (radius, radius))
            filtered = torch.zeros_like(volumes)
            for d in range(2 * radius + 1):
                filtered.addcmul_(padded.narrow(1 + axis, d, length), along(weights[:, d], axis))
            if spared is not None:
                filtered = torch.where(spared[:, axis, None, None, None], volumes, filtered)
            volumes = filtered
        return volumes

    def with_kernels(self, volumes: Array, params: IntensityParams) -> None:
        _, _, height, width = volumes.shape
        by_axis = map(self._bands, volumes.shape[1:], params.values.T)
        bands, radii = zip(*by_axis, strict=True)
        reach = np.array(radii)
        for axis, spared in enumerate(params.thick().T if self.spares_thick_axis else ()):
            bands[axis][spared], reach[axis, spared] = 0, 0
            bands[axis][spared, bands[axis].shape[1] // 2] = 1
        kept = scratch("kept", (int(reach[0].max()) + 1, height, width))
        row = np.zeros(width + bands[2].shape[1] - 1, np.float32)
        plane = scratch("plane", (height, width))
        _apply_bands(volumes, params.places, *bands, reach, kept, plane, row)

    def _bands(self, length: int, values: Array) -> tuple[Array, Array]:
        """The filters as weights [m, d, n] for old[n + d - the largest radius], and their radii."""
        count = len(values)
        if length == 1:
            return np.ones((count, 1, 1), np.float32), np.zeros(count, np.int64)
        (sources, weights), voxels = self.taps(length, values), np.arange(length)
        offsets = np.where(weights == 0, 0, sources - voxels)
        radii = abs(offsets).max((1, 2))
        rows = 2 * int(radii.max()) + 1
        cells = (offsets + rows // 2 + rows * np.arange(count)[:, None, None]) * length + voxels
        bands = np.bincount(cells.ravel(), weights.ravel(), count * rows * length)
        return bands.astype(np.float32).reshape(count, rows, length), radii


@kernel(
    "float32[4], int64[1], float32[3], float32[3], float32[3], int64[2], float32[3], float32[2], "
    "float32[1]"
)
def _apply_bands(
    volumes: Array,
    places: Array,
    by_plane: Array,
    by_row: Array,
    by_column: Array,
    radii: Array,
    kept: Array,
    plane: Array,
    row: Array,
) -> None:
    """Filter volumes in place, along each axis in turn.

    `kept` holds the old values of the planes that are still needed. `row` has zeros at each end,
    as many as the largest radius.
    """
    _, depth, height, width = volumes.shape
    margin = by_column.shape[1] // 2
    for m in range(len(places)):
        values = volumes[places[m]]
        for i in range(depth):
            slot = i % len(kept)
            for j in range(height):
                for k in range(width):
                    kept[slot, j, k] = values[i, j, k]
                    plane[j, k] = 0
            for d in range(-radii[0, m], radii[0, m] + 1):
                weight = by_plane[m, by_plane.shape[1] // 2 + d, i]
                if weight != 0:
                    old = kept[(i + d) % len(kept)] if d <= 0 else values[i + d]
                    for j in range(height):
                        for k in range(width):
                            plane[j, k] += weight * old[j, k]
            for j in range(height):
                for k in range(width):
                    row[uint64(margin + k)] = 0
                    values[i, j, k] = 0
                for d in range(-radii[1, m], radii[1, m] + 1):
                    weight = by_row[m, by_row.shape[1] // 2 + d, j]
                    if weight != 0:
                        for k in range(width):
                            row[uint64(margin + k)] += weight * plane[uint64(j + d), k]
                for d in range(margin - radii[2, m], margin + radii[2, m] + 1):
                    for k in range(width):
                        values[i, j, k] += by_column[m, uint64(d), k] * row[uint64(d + k)]
