"""nnU-Net's batches: its cases, its places, and its targets."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from shardloader.augmentation.augment import Augment
from shardloader.datasets.foreground import read_whole, unravelled
from shardloader.datasets.nnunet_patches import NnUnetPatchSnapshot
from shardloader.datasets.snapshot import Snapshot
from shardloader.frameworks.nnunet.cases import ANNOTATED, DATA, LOCATIONS, SEG
from shardloader.ring.allocator import HEAP
from shardloader.roles.grid import Grid
from shardloader.sampling import boxes
from shardloader.schema import Array, Field
from shardloader.shards.samples import Samples, Shape

_THICK_SLICES = np.diag([10.0, 1, 1, 1])


class TrainerPatches(NnUnetPatchSnapshot):
    """`sampling="nnunet"` with what only the trainer knows: its lists of voxels, its first cut.

    nnU-Net turns in voxels. With `in_plane`, it turns each slice across the first axis on its own.
    """

    def __init__(
        self,
        volumes: Snapshot,
        size: Shape,
        first_cut: Shape,
        foreground: float,
        augment: Augment | None,
        *,
        in_plane: bool = False,
    ) -> None:
        super().__init__(volumes, size, None, 1, foreground, SEG, augment)
        self._first_cut, self._in_plane = first_cut, in_plane

    @property
    def first_cut(self) -> Shape:
        return self._first_cut

    def surroundings(self, origins: Array) -> tuple[Array, Array]:
        starts = origins + np.array(self.size) // 2 - np.array(self._first_cut) // 2
        return starts, starts + self._first_cut

    def affines(self, samples: Samples, grid: Grid) -> Array | None:
        return np.tile(_THICK_SLICES, (len(samples), 1, 1)) if self._in_plane else None

    def foreground_voxel(
        self,
        samples: Samples,
        fields: Mapping[str, Field],
        row: int,
        extent: list[int],
        chances: Array,
    ) -> list[int] | None:
        locations = read_whole(samples, LOCATIONS, row)
        labelled = locations[_count_annotated(locations) :]
        if not len(labelled):
            return None
        return unravelled(boxes.labelled_voxel(labelled, *chances), extent)

    def annotated_voxel(
        self, samples: Samples, fields: Mapping[str, Field], row: int, extent: list[int], draw: int
    ) -> list[int] | None:
        locations = read_whole(samples, LOCATIONS, row)
        count = _count_annotated(locations)
        return unravelled(locations[(draw >> 1) % count, 1], extent) if count else None


def _count_annotated(locations: Array) -> int:
    """They come first."""
    if not len(locations) or locations[0, 0] != ANNOTATED:
        return 0
    return int(np.count_nonzero(locations[:, 0] == ANNOTATED))


@dataclass(frozen=True)
class Targets:
    """The end of nnU-Net's transforms, for a whole batch.

    Attributes:
        masked_channels: Those that are set to 0 outside the case's nonzero mask.
        previous_labels: In a cascade, each becomes a further channel of the data.
        spoil_previous: nnU-Net's own transforms of those channels.
        regions: The labels of each channel of the target. None keeps the labels.
        scales: Of each target under deep supervision, or None for a single target.
    """

    masked_channels: Sequence[int]
    previous_labels: Sequence[int]
    spoil_previous: Sequence[Any]
    regions: Sequence[Sequence[int]] | None
    scales: Sequence[Any] | None

    def __call__(self, data: Array, seg: Array) -> tuple[torch.Tensor, Any]:
        labels = seg[:, :1]
        if self.masked_channels:
            outside = labels[:, 0] < 0
            for channel in self.masked_channels:
                np.copyto(data[:, channel], 0, where=outside)
        torch.from_numpy(labels).clamp_(min=0)  # Several times quicker than NumPy.
        inputs = self._with_previous(data, seg[:, 1]) if self.previous_labels else data
        target = np.ascontiguousarray(labels) if self.regions is None else self._regions(labels)
        if self.scales is None:
            return torch.from_numpy(inputs), torch.from_numpy(target)
        targets = [torch.from_numpy(_shrunk(target, scale)) for scale in self.scales]
        return torch.from_numpy(inputs), targets

    def _with_previous(self, data: Array, previous: Array) -> Array:
        one_hot = [(previous == label)[:, np.newaxis] for label in self.previous_labels]
        inputs = np.concatenate([data, *one_hot], axis=1, dtype=np.float32)
        for sample in torch.from_numpy(inputs):
            for transform in self.spoil_previous:
                sample.copy_(transform(image=sample)["image"])
        return inputs

    def _regions(self, labels: Array) -> Array:
        assert self.regions is not None
        target = np.zeros((len(labels), len(self.regions), *labels.shape[2:]), bool)
        for channel, region in enumerate(self.regions):
            for label in region:
                target[:, channel] |= labels[:, 0] == label
        return target


def _shrunk(target: Array, scale: Any) -> Array:
    """The voxels that torch's "nearest-exact" takes."""
    for axis, factor in enumerate(np.broadcast_to(scale, target.ndim - 2).tolist(), 2):
        length = target.shape[axis]
        if (kept := round(length * factor)) == length:
            continue
        if length % kept:
            target = target.take((2 * np.arange(kept) + 1) * length // (2 * kept), axis)
        else:
            step = length // kept
            target = target[(slice(None),) * axis + (slice(step // 2, None, step),)]
    return np.ascontiguousarray(target)


@dataclass(frozen=True)
class Batches:
    """An endless map-style dataset of whole batches, drawn from NumPy's global generator.

    ShardLoader seeds that anew for each.
    """

    patches: TrainerPatches
    batch_size: int
    by_chance: bool  # Whether foreground patches come by chance, and not by place in the batch.
    is_2d: bool
    targets: Targets

    def __len__(self) -> int:
        return 2**48

    def __getitem__(self, _: int) -> dict[str, Any]:
        patches, count = self.patches, self.batch_size
        cases = np.random.randint(len(patches), size=count)
        draws = np.random.randint(2**64, size=count, dtype=np.uint64)
        if self.by_chance:
            draws = patches.alone(draws)
        else:
            draws = patches.in_batch(draws, np.arange(count), count)
        batch = patches.read_batch(patches.cut(cases, draws), HEAP, {SEG: torch.int16})
        arrays = [batch[name].numpy() for name in (DATA, SEG)]
        data, target = self.targets(*(array[:, :, 0] if self.is_2d else array for array in arrays))
        return {"data": data, "target": target, "keys": np.array(batch["key"])}
