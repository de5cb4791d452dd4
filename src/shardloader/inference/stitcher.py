"""Blend the predictions for GridPatches back into whole volumes."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np
import torch

from shardloader.datasets.patch_sources import GridPatchSource
from shardloader.datasets.patches import GridPatches

_SIGMA = 1 / 8  # Of the patch size, as in nnU-Net.


@dataclass
class _Volume:
    total: torch.Tensor
    weight: torch.Tensor
    missing: set[tuple[int, ...]]  # The origins of the patches still to come.


class Stitcher:
    """Holds only the volumes in progress, on the predictions' device.

    Args:
        patches: The dataset whose patches are being predicted. Its samples need a `key`.
        weights: "gaussian" trusts a patch's centre most; "uniform" averages plainly.
    """

    def __init__(
        self, patches: GridPatches, weights: Literal["gaussian", "uniform"] = "gaussian"
    ) -> None:
        if not isinstance(patches, GridPatches):
            raise TypeError(
                f"patches is a {type(patches).__name__}. Give GridPatches; for some of the "
                "volumes, make them from a Subset."
            )
        if weights not in ("gaussian", "uniform"):
            raise ValueError(f"weights is {weights!r}. Give 'gaussian' or 'uniform'.")
        source = patches.snapshot()
        assert isinstance(source, GridPatchSource)
        keys = source.shards.keys(source.volumes.rows(np.arange(len(source.volumes))))
        if keys is None or len(set(keys)) != len(keys):
            raise ValueError("Stitching needs a unique string field 'key' in every volume.")
        plans = zip(source.extents.tolist(), source.counts.tolist(), strict=True)
        self._plans = dict(zip(keys, plans, strict=True))
        self._size, self._grid = source.size, source.grid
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
        """Add (N, C, *size) predictions. Returns each finished volume's key and (C, *extent)."""
        if "key" not in batch or "origin" not in batch:
            raise ValueError("The batch needs 'key' and 'origin'. Keep 'key' among the fields.")
        keys, shape = batch["key"], tuple(predictions.shape)
        if (shape[0], *shape[2:]) != (len(keys), *self._size):
            raise ValueError(
                f"The predictions have the shape {shape}, but {len(keys)} patches of size "
                f"{self._size} need (N, C, *size). Add a channel axis, or pad the output."
            )
        if not predictions.is_floating_point():
            raise TypeError(
                f"The predictions are {predictions.dtype}, and blending labels would invent "
                "classes. Stitch the scores, then take the argmax; or pass .float()."
            )
        self._window = self._window.to(predictions.device)
        finished = []
        patches = zip(keys, batch["origin"].tolist(), predictions.detach().float(), strict=True)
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

    def _begin(self, key: str, prediction: torch.Tensor) -> _Volume:
        if key not in self._plans:
            raise KeyError(f"The GridPatches given to this Stitcher have no volume {key!r}.")
        if self._volumes and not self._warned:
            self._warned = True
            warnings.warn(
                f"{key!r} begins while {self.pending[0]!r} still lacks patches, and a volume is "
                "returned only once it has all. Do not shuffle or skip patches; with several "
                "ranks, give each a Subset of the volumes and pass distributed=False.",
                RuntimeWarning,
                stacklevel=3,
            )
        extent, count = self._plans[key]
        self._volumes[key] = _Volume(
            prediction.new_zeros((len(prediction), *extent)),
            prediction.new_zeros(extent),
            {tuple(self._grid.origin(np.array(extent), number)) for number in range(count)},
        )
        return self._volumes[key]

    def _blend(self, volume: _Volume, origin: tuple[int, ...], prediction: torch.Tensor) -> None:
        volume.missing.remove(origin)
        box = tuple(slice(at, at + width) for at, width in zip(origin, self._size, strict=True))
        unpadded = tuple(slice(0, width) for width in volume.weight[box].shape)
        volume.weight[box] += self._window[unpadded]
        volume.total[(slice(None), *box)] += (prediction * self._window)[(slice(None), *unpadded)]


def _gaussian(size: tuple[int, ...]) -> torch.Tensor:
    axes = [((torch.arange(width) - (width - 1) / 2) / (_SIGMA * width)) for width in size]
    return reduce(lambda grid, axis: grid[..., None] * axis, (torch.exp(-(a**2) / 2) for a in axes))
