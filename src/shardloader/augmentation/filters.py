"""What the steps share that filter each axis in turn, such as a blur."""

from __future__ import annotations

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from numpy import float32, uint64
from torch import Tensor
from torch.nn import functional

from shardloader.augmentation.geometry import beside
from shardloader.augmentation.scratch import scratch
from shardloader.augmentation.step import IntensityParams, IntensityStep
from shardloader.augmentation.tensors import along, upload
from shardloader.kernels.compiling import inlined, kernel
from shardloader.schema import Array


class Filters(NamedTuple):
    """One for each volume, along one axis: (volumes, taps, voxels).

    In volume m, new[n] is the sum over t of weights[m, t, n] * old[sources[m, t, n]].
    """

    sources: Array
    weights: Array


class FilterStep(IntensityStep):
    """Its draw gives one value for each of three axes, and `filters` makes a filter of each."""

    spares_thick_axis: ClassVar[bool] = False

    @abstractmethod
    def filters(self, length: int, values: Array) -> Filters: ...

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
        count, depth, height, width = volumes.shape
        by_axis = map(self._bands, volumes.shape[1:], params.values.T)
        bands, radii = zip(*by_axis, strict=True)
        reach = np.array(radii)
        if self.spares_thick_axis:  # There, each voxel takes only itself.
            for axis, spared in enumerate(params.thick().T):
                bands[axis][spared], reach[axis, spared] = 0, 0
                bands[axis][spared, bands[axis].shape[1] // 2] = 1
        kept = scratch("kept", (int(reach[0].max()) + 1, height * width))
        plane = scratch("plane", (height * width,))
        margin = bands[2].shape[1] // 2
        padded = np.zeros(width + 2 * margin, np.float32)
        flat, row = volumes.reshape(count, depth, -1), padded[margin : margin + width]
        _apply_bands(flat, params.places, *bands, reach, kept, plane, padded, row)

    def _bands(self, length: int, values: Array) -> tuple[Array, Array]:
        """The filters as weights [m, d, n] for old[n + d - the largest radius], and their radii."""
        count = len(values)
        if length == 1:
            return np.ones((count, 1, 1), np.float32), np.zeros(count, np.int64)
        sources, weights = self.filters(length, values)
        voxels = np.arange(length)
        offsets = np.where(weights == 0, 0, sources - voxels)
        radii = abs(offsets).max((1, 2))
        rows = 2 * int(radii.max()) + 1
        cells = (offsets + rows // 2 + rows * np.arange(count)[:, None, None]) * length + voxels
        bands = np.bincount(cells.ravel(), weights.ravel(), count * rows * length)
        return bands.astype(np.float32).reshape(count, rows, length), radii


@inlined
def _add(total: Array, weight: float32, values: Array, start: int, is_first: bool) -> None:
    for k in range(len(total)):
        value = weight * values[uint64(start + k)]
        total[k] = value if is_first else total[k] + value


@kernel(
    "float32[3], int64[1], float32[3], float32[3], float32[3], int64[2], float32[2], float32[1], "
    "float32[1], float32[1]"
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
    padded: Array,
    row: Array,
) -> None:
    """Filter (M, D, H * W) in place, along each axis in turn.

    `kept` holds the old values of the planes that are still needed. `row` is the middle of
    `padded`, which has zeros at each end.
    """
    width, margin = len(row), by_column.shape[1] // 2
    for m in range(len(places)):
        values = volumes[places[m]]
        for i in range(len(values)):
            is_first, new = True, values[i]
            old = kept[i % len(kept)]
            for k in range(len(new)):
                old[k] = new[k]
            for d in range(-radii[0, m], radii[0, m] + 1):
                weight = by_plane[m, by_plane.shape[1] // 2 + d, i]
                if weight != 0:
                    olds, place = (kept, (i + d) % len(kept)) if d <= 0 else (values, i + d)
                    _add(plane, weight, olds[place], 0, is_first)
                    is_first = False
            for j in range(by_row.shape[2]):
                is_first, start = True, uint64(j * width)
                for d in range(-radii[1, m], radii[1, m] + 1):
                    weight = by_row[m, by_row.shape[1] // 2 + d, j]
                    if weight != 0:
                        _add(row, weight, plane, (j + d) * width, is_first)
                        is_first = False
                first = margin - radii[2, m]
                for d in range(first, margin + radii[2, m] + 1):
                    for k in range(uint64(width)):
                        value = by_column[m, uint64(d), k] * padded[uint64(d) + k]
                        new[start + k] = value if d == first else new[start + k] + value
