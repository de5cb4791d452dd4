"""Blend the predictions for GridPatches or Slices back into whole volumes."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from shardloader.datasets.patch_snapshots import GridPatchSnapshot
from shardloader.datasets.patches import GridPatches
from shardloader.datasets.slices import Slices, SliceSnapshot
from shardloader.inference.blending import Blend
from shardloader.inference.classes import SourceClasses, class_type, classes_of
from shardloader.inference.nifti import write_nifti
from shardloader.inference.placing import Placing
from shardloader.sampling.boxes import Tiling

_SIGMA = 1 / 8  # Of the patch size, as in nnU-Net.
_TYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass
class _Volume:
    blend: Blend
    channels: int
    classes: torch.Tensor | None  # With argmax.
    in_source: SourceClasses | None  # With save_to.


class Stitcher:
    """Puts the predictions for grid patches or slices back together.

    Args:
        patches: The GridPatches or Slices that are being predicted. Their samples need a `key`.
        weights: "gaussian" trusts a patch's centre most; "uniform" averages plainly. Slices do
            not overlap, so it makes no difference to them.
        dtype: That of the scores: float32, or float16 or bfloat16 for half the memory.
        device: Where volumes are held and returned. Default: the predictions' device.
        argmax: Return each voxel's best class in place of the scores. A voxel's scores are then
            dropped as soon as its last patch has come, which takes far less memory.
        save_to: With `argmax`, a folder in which to write each volume's classes as `KEY.nii.gz`,
            just as `save_nifti(scores, ..., argmax=True)` would.
    """

    def __init__(
        self,
        patches: GridPatches | Slices,
        weights: Literal["gaussian", "uniform"] = "gaussian",
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | int | None = None,
        argmax: bool = False,
        save_to: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(patches, GridPatches | Slices):
            raise TypeError(
                f"patches is a {type(patches).__name__}. Give GridPatches or Slices; for some of "
                "the volumes, make them from a Subset."
            )
        if weights not in ("gaussian", "uniform"):
            raise ValueError(f"weights is {weights!r}. Give 'gaussian' or 'uniform'.")
        if dtype not in _TYPES:
            raise ValueError(f"dtype is {dtype!r}. Give one of {_TYPES}.")
        if save_to is not None and not argmax:
            raise ValueError("save_to writes classes. Add argmax=True, or use save_nifti.")
        self._dtype, self._argmax, self._folder = dtype, argmax, save_to
        self._device = None if device is None else torch.device(device)
        self._snapshot = snapshot = patches.snapshot()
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
        if save_to is not None and len(self._size) != 3:
            raise ValueError(f"save_to writes volumes, but the patches' size is {self._size}.")
        self._windows = [_window(width, weights) for width in self._size]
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
            For each volume that this completes, its key and its scores (C, *extent). With
            `argmax`, its classes (*extent) instead: uint8, or int32 for over 256 classes.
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
        finished = []
        origins = batch[place].tolist()
        if (axis := self._slice_axis) is not None:
            origins = [[number if a == axis else 0 for a in range(3)] for number in origins]
            predictions = predictions.unsqueeze(2 + axis)
        patches = zip(keys, origins, predictions.detach(), strict=True)
        for key, origin, prediction in patches:
            volume = self._volumes.get(key) or self._begin(key, prediction)
            if tuple(origin) not in volume.blend.missing:
                raise ValueError(
                    f"The patch of {key!r} at {origin} was added before, or is from another grid. "
                    "Make a Stitcher for each pass, and average an ensemble before adding."
                )
            if len(prediction) != volume.channels:
                raise ValueError(
                    f"The patch of {key!r} at {origin} has {len(prediction)} channels, but earlier "
                    f"ones had {volume.channels}. Make a Stitcher for each kind of prediction."
                )
            if (result := self._blend(key, tuple(origin), prediction)) is not None:
                finished.append((key, result))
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
        device = self._device or prediction.device
        starts, channels = self._tiling.starts(np.array(extent)), len(prediction)
        classes = in_source = None
        if self._argmax:
            classes = torch.empty(extent, dtype=class_type(channels), device=device)
        if self._folder is not None:
            in_source = SourceClasses(Placing(self._snapshot, key), channels)
        shared = 1 if in_source and in_source.placing.interpolates else 0
        blend = Blend(extent, starts, self._windows, self._dtype, device, self._argmax, shared)
        volume = _Volume(blend, channels, classes, in_source)
        self._volumes[key] = volume
        return volume

    def _blend(
        self, key: str, origin: tuple[int, ...], prediction: torch.Tensor
    ) -> torch.Tensor | None:
        """The volume's scores or classes, if this patch was its last."""
        volume = self._volumes[key]
        result = volume.classes
        for box, scores in volume.blend.add(origin, prediction):
            if volume.classes is None:
                result = scores  # Without argmax, the only block is the whole volume.
                continue
            volume.classes[box] = classes_of(scores)
            if volume.in_source is not None:
                volume.in_source.add(scores, volume.classes[box], [side.start for side in box])
        if not volume.blend.is_complete:
            return None
        if volume.in_source is not None:
            path = Path(self._folder or "", f"{key.lstrip('/')}.nii.gz")
            write_nifti(volume.in_source.finished(), volume.in_source.placing, path)
        del self._volumes[key]
        return result


def _window(width: int, weights: str) -> torch.Tensor:
    offsets = torch.arange(width, dtype=torch.float32) - (width - 1) / 2
    if weights == "uniform":
        return torch.ones_like(offsets)
    return torch.exp(-((offsets / (_SIGMA * width)) ** 2) / 2)
