"""Blend the predictions for GridPatches back into whole volumes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

import numpy as np
import torch

from shardloader.loading.patches import GridPatches

_SIGMA = 1 / 8  # Of the patch size, as in nnU-Net.


@dataclass
class _Volume:
    total: torch.Tensor
    weight: torch.Tensor
    origins: set[tuple[int, ...]] = field(default_factory=set)


class Stitcher:
    """Holds only the volumes in progress, on the predictions' device.

    Args:
        patches: The dataset whose patches are being predicted. Its samples need a `key`.
        weights: "gaussian" trusts a patch's centre most; "uniform" averages plainly.
    """

    def __init__(
        self, patches: GridPatches, weights: Literal["gaussian", "uniform"] = "gaussian"
    ) -> None:
        if weights not in ("gaussian", "uniform"):
            raise ValueError(f"weights is {weights!r}. Give 'gaussian' or 'uniform'.")
        keys = patches._shards._keys(patches._rows(patches._firsts[:-1]))
        if keys is None or len(set(keys)) != len(keys):
            raise ValueError("Stitching needs a unique string field 'key' in every volume.")
        plans = zip(
            patches._volume_extents.tolist(), np.diff(patches._firsts).tolist(), strict=True
        )
        self._plans = dict(zip(keys, plans, strict=True))
        self._size = patches.size
        self._window = _gaussian(self._size) if weights == "gaussian" else torch.ones(self._size)
        self._volumes: dict[str, _Volume] = {}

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
        self._window = self._window.to(predictions.device)
        finished = []
        patches = zip(keys, batch["origin"].tolist(), predictions.detach().float(), strict=True)
        for key, origin, prediction in patches:
            volume = self._blend(key, tuple(origin), prediction)
            if len(volume.origins) == self._plans[key][1]:
                finished.append((key, self._volumes.pop(key).total.div_(volume.weight)))
        return finished

    def _blend(self, key: str, origin: tuple[int, ...], prediction: torch.Tensor) -> _Volume:
        extent = self._plans[key][0]
        if key not in self._volumes:
            total = prediction.new_zeros((len(prediction), *extent))
            self._volumes[key] = _Volume(total, prediction.new_zeros(extent))
        volume = self._volumes[key]
        if origin not in volume.origins:
            volume.origins.add(origin)
            box = tuple(slice(at, at + width) for at, width in zip(origin, self._size, strict=True))
            unpadded = tuple(slice(0, width) for width in volume.weight[box].shape)
            volume.weight[box] += self._window[unpadded]
            channels = (slice(None),)
            volume.total[channels + box] += (prediction * self._window)[channels + unpadded]
        return volume


def _gaussian(size: tuple[int, ...]) -> torch.Tensor:
    axes = [((torch.arange(width) - (width - 1) / 2) / (_SIGMA * width)) for width in size]
    return reduce(lambda grid, axis: grid[..., None] * axis, (torch.exp(-(a**2) / 2) for a in axes))
