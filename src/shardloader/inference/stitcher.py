"""Blend the predictions for GridPatches or Slices back into whole volumes."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np
import torch

from shardloader.datasets.patch_snapshots import GridPatchSnapshot
from shardloader.datasets.patches import GridPatches
from shardloader.datasets.slices import Slices, SliceSnapshot
from shardloader.sampling.boxes import Tiling

_SIGMA = 1 / 8  # Of the patch size, as in nnU-Net.


@dataclass
class _Volume:
    total: torch.Tensor
    weight: torch.Tensor
    missing: set[tuple[int, ...]]  # The origins of the patches still to come.


class Stitcher:
    """Holds only the volumes in progress, on the predictions' device.

    Args:
        patches: The GridPatches or Slices that are being predicted. Their samples need a `key`.
        weights: "gaussian" trusts a patch's centre most; "uniform" averages plainly. Slices do
            not overlap, so it makes no difference to them.
    """

    def __init__(
        self, patches: GridPatches | Slices, weights: Literal["gaussian", "uniform"] = "gaussian"
    ) -> None:
        if not isinstance(patches, GridPatches | Slices):
            raise TypeError(
                f"patches is a {type(patches).__name__}. Give GridPatches or Slices; for some of "
                "the volumes, make them from a Subset."
            )
        if weights not in ("gaussian", "uniform"):
            raise ValueError(f"weights is {weights!r}. Give 'gaussian' or 'uniform'.")
        snapshot = patches.snapshot()
        assert isinstance(snapshot, GridPatchSnapshot | SliceSnapshot)
        if snapshot.is_augmented:
            raise ValueError("Augmented slices do not line up. Leave augment= out to stitch them.")
        keys = snapshot.shards.keys(snapshot.volumes.rows(np.arange(len(snapshot.volumes))))
        if keys is None or len(set(keys)) != len(keys):
            raise ValueError("Stitching needs a unique string field 'key' in every volume.")
        self._extents: dict[str, list[int]] = dict(
            zip(keys, snapshot.extents.tolist(), strict=True)
        )
        self._slice_axis: int | None = None
        if isinstance(snapshot, SliceSnapshot):  # A slice is a patch that is one voxel thick.
            size = snapshot.extents.max(axis=0, initial=1).tolist()
            size[snapshot.axis] = 1
            self._size, self._tiling = tuple(size), Tiling(size, [0] * 3)
            self._slice_axis, weights = snapshot.axis, "uniform"
        else:
            self._size, self._tiling = snapshot.size, snapshot.tiling
        self._window = _gaussian(self._size) if weights == "gaussian" else torch.ones(self._size)
        self._volumes: dict[str, _Volume] = {}
        self._warned = False

    @property
    def pending(self) -> list[str]:
        """The keys of the volumes that still lack patches."""
        return list(self._volumes)

    def add(
        self, batch: Mapping[str, Any], predictions: torch.Tensor
    ) -> list[tuple[str, torch.Tensor]]:
        """Add the predictions for a batch.

        Args:
            batch: As the loader gave it.
            predictions: Floating-point scores of the shape (N, C, *size).

        Returns:
            For each volume that this completes, its key and its scores as float32 (C, *extent).
        """
        place = "origin" if self._slice_axis is None else "slice"
        if "key" not in batch or place not in batch:
            raise ValueError(f"The batch needs 'key' and {place!r}. Keep 'key' among the fields.")
        keys, shape = batch["key"], tuple(predictions.shape)
        size = self._size_in_batch(keys)
        if (shape[0], *shape[2:]) != (len(keys), *size):
            raise ValueError(
                f"The predictions have the shape {shape}, but {len(keys)} samples of size {size} "
                "need (N, C, *size). Add a channel axis, or crop or pad the output."
            )
        if not predictions.is_floating_point():
            raise TypeError(
                f"The predictions are {predictions.dtype}, and blending labels would invent "
                "classes. Stitch the scores, then take the argmax; or pass .float()."
            )
        self._window = self._window.to(predictions.device)
        finished = []
        origins = batch[place].tolist()
        if (axis := self._slice_axis) is not None:
            origins = [[number * (a == axis) for a in range(3)] for number in origins]
            predictions = predictions.unsqueeze(2 + axis)
        patches = zip(keys, origins, predictions.detach().float(), strict=True)
        for key, origin, prediction in patches:
            volume = self._volumes.get(key) or self._begin(key, prediction)
            if tuple(origin) not in volume.missing:
                raise ValueError(
                    f"The patch of {key!r} at {origin} was added before, or is from another grid. "
                    "Make a Stitcher for each pass, and average an ensemble before adding."
                )
            self._blend(volume, tuple(origin), prediction)
            if not volume.missing:
                finished.append((key, self._volumes.pop(key).total.div_(volume.weight)))
        return finished

    def _extent(self, key: str) -> list[int]:
        if key not in self._extents:
            raise KeyError(f"The dataset given to this Stitcher has no volume {key!r}.")
        return self._extents[key]

    def _size_in_batch(self, keys: Sequence[str]) -> tuple[int, ...]:
        """Patches have one size, but slices are padded to the largest in their batch."""
        if self._slice_axis is None:
            return self._size
        largest = np.max([self._extent(key) for key in keys], axis=0)
        return tuple(np.delete(largest, self._slice_axis).tolist())

    def _begin(self, key: str, prediction: torch.Tensor) -> _Volume:
        extent = self._extent(key)
        if self._volumes and not self._warned:
            self._warned = True
            warnings.warn(
                f"{key!r} begins while {self.pending[0]!r} still lacks patches, and a volume is "
                "returned only once it has all. Do not shuffle or skip patches; with several "
                "ranks, give each a Subset of the volumes and pass distributed=False.",
                RuntimeWarning,
                stacklevel=3,
            )
        count = self._tiling.counts(np.array(extent)).prod()
        self._volumes[key] = _Volume(
            prediction.new_zeros((len(prediction), *extent)),
            prediction.new_zeros(extent),
            {tuple(self._tiling.origin(np.array(extent), number)) for number in range(count)},
        )
        return self._volumes[key]

    def _blend(self, volume: _Volume, origin: tuple[int, ...], prediction: torch.Tensor) -> None:
        volume.missing.remove(origin)
        box = tuple(slice(at, at + width) for at, width in zip(origin, self._size, strict=True))
        unpadded = tuple(slice(0, width) for width in volume.weight[box].shape)
        window = self._window[unpadded]
        volume.weight[box] += window
        volume.total[(slice(None), *box)] += prediction[(slice(None), *unpadded)] * window


def _gaussian(size: tuple[int, ...]) -> torch.Tensor:
    axes = [((torch.arange(width) - (width - 1) / 2) / (_SIGMA * width)) for width in size]
    return reduce(lambda grid, axis: grid[..., None] * axis, (torch.exp(-(a**2) / 2) for a in axes))
