"""Where each patch lies, and how it is cut. Only a patch's own bytes are copied from the shards."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch

from shardloader.augmentation.augment import Augment
from shardloader.augmentation.draws import fresh_draws
from shardloader.datasets import grids, respacing
from shardloader.datasets.augmented import Augmenter, warn_of_blended_masks
from shardloader.datasets.cuts import BoxCut, Cut, HeldSamples
from shardloader.datasets.fields import FieldReader, Sample
from shardloader.datasets.foreground import Foreground
from shardloader.datasets.respacing import Respaced, Spacing
from shardloader.datasets.snapshot import Snapshot, Transform, VolumeParts
from shardloader.datasets.tensors import NUMPY_TYPES, plain_tensor
from shardloader.roles import doubts
from shardloader.roles.grid import Grid
from shardloader.roles.guess import regridded, same_in_most
from shardloader.sampling import boxes
from shardloader.sampling.order import uniform
from shardloader.schema import Array, Field
from shardloader.shards.samples import Samples, Shape

# Each patch's first voxel, and by row the labelled voxels that patches were centred on.
Places: TypeAlias = tuple[Array, dict[int, list[int]]]

_ORIGIN_IS_TAKEN = (
    "A patch's `origin` is its first voxel, and takes the place of the stored field 'origin'. To "
    "keep that one, give it another name when converting. If not, leave it out of fields=."
)


class PatchSnapshot(VolumeParts):
    """Boxes of one size from the samples of `volumes`. A subclass says where they lie."""

    kind = "patches of shards"
    pads_samples = True
    overhangs = False  # Whether the padding is part of the patch, on whichever side it lies.

    def __init__(
        self,
        volumes: Snapshot,
        size: Shape,
        transform: Transform | None,
        augment: Augment | None = None,
        spacing: Spacing | None = None,
    ) -> None:
        self.volumes, self.size, self._augment, self.spacing = volumes, size, augment, spacing
        self.is_augmented = augment is not None
        self.does_real_work = self.is_augmented or spacing is not None
        shards = volumes.shards
        stored, self.grid = grids.with_rank(shards, volumes.fields, len(size))
        self.stored_fields = {**shards.reader.fields, **stored}
        chosen = {name: stored[name] for name in volumes.fields}
        if volumes.transform is None:
            grids.warn(doubts.when_moved(chosen, self.grid))
        if "origin" in chosen:
            grids.warn([_ORIGIN_IS_TAKEN])
        fields = self._patch_fields(chosen, self.grid)
        if spacing:
            warn_of_blended_masks(shards, chosen, chosen.keys() & self.grid.voxels)
        whole = shards.reader.fields
        if volumes.transform is not None:  # It may give the axes another meaning.
            whole = {name: field.unsettled for name, field in whole.items()}
        self._augmenter = self._fit_augment(fields, self.grid, whole)
        if self._augmenter:
            self._augmenter.warn(shards)
        fields = self._augmenter.fields if self._augmenter else fields
        super().__init__(shards, volumes.presentation, fields, transform)

    @abstractmethod
    def places(
        self,
        indices: Array,
        draws: Array | None,
        extents: Array,
        samples: Samples,
        fields: Mapping[str, Field],
    ) -> Places:
        """Where the patches lie, given the extents of their volumes."""

    @property
    def options(self) -> str:
        spacing = f", spacing {self.spacing}" if self.spacing else ""
        return f"size {self.size}{spacing}"

    def affines(self, samples: Samples, grid: Grid) -> Array | None:
        return grids.affines_of(samples, grid)

    def surroundings(self, origins: Array) -> tuple[Array, Array] | None:
        """The starts and stops of all that a turned or zoomed patch may show. None: the volume."""
        return None

    def cut(self, indices: Array, draws: Array | None) -> Cut:
        samples = self.shards.reader.select(self.rows(indices))
        return self._cut(samples, self.stored_fields, self.grid, self._augmenter, indices, draws)

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None or self.volumes.runs_user_code

    @property
    def samples_at_once(self) -> int:
        return 1 if self.volumes.runs_user_code else super().samples_at_once

    def read_samples(self, indices: Array, draws: Array | None) -> list[Sample]:
        if self.volumes.transform is None:
            return super().read_samples(indices, draws)
        # The volume's own transform needs all of it, so here the whole volume is read.
        (volume,) = self.volumes.read_samples(self.volume_indices(indices), None)
        volume = dict(self.volumes.transform(volume))
        if monai := self.presentation.monai:
            patch = self._cut_from_memory(monai.with_current_affine(volume), indices, draws)
            return [monai.wrap(patch)]
        return [self._cut_from_memory(volume, indices, draws)]

    def _cut(
        self,
        samples: Samples,
        fields: Mapping[str, Field],
        grid: Grid,
        augmenter: Augmenter | None,
        indices: Array,
        draws: Array | None,
    ) -> Cut:
        if self.spacing:
            samples = Respaced(samples, fields, grid, self.spacing)
        extents = grids.extents_of(samples, grid)
        if draws is None and self.is_random:
            draws = self.alone(fresh_draws(len(indices)))
        origins, anchors = self.places(indices, draws, extents, samples, fields)
        cut = BoxCut(samples, self.presentation.padding, grid, self.size, origins, self.overhangs)
        cut.computed["origin"] = origins
        affines = self.affines(samples, grid)
        if augmenter is not None:
            return augmenter.cut(cut, draws, affines, anchors, self.surroundings(origins))
        if affines is not None and len(self.size) <= 3:
            cut.computed["affine"] = grids.moved_affines(affines, origins)
        return cut

    def _fit_augment(
        self, fields: Mapping[str, Field], grid: Grid, whole: Mapping[str, Field]
    ) -> Augmenter | None:
        return None if self._augment is None else Augmenter(self._augment, fields, grid, whole)

    def _cut_from_memory(self, volume: Sample, indices: Array, draws: Array | None) -> Sample:
        """The transform may have added fields, or changed their shapes and types."""
        tensors = {
            name: plain_tensor(value)
            for name, value in volume.items()
            if getattr(value, "ndim", 0) >= min(len(self.size), 2)
        }
        held = {name: self._held_field(name, tensor) for name, tensor in tensors.items()}
        shapes = {name: field.max_shape for name, field in held.items()}
        held = regridded(held, self.grid, len(self.size), same_in_most([shapes]))
        if (grid := Grid.of(held)) is None:
            raise ValueError(f"The dataset's transform gives no image to cut, only {list(volume)}.")
        held = {name: field for name, field in held.items() if name in grid or name == "affine"}
        # NumPy has no bfloat16, so such a tensor is held as float32 and cast back.
        arrays = {name: _storable(tensors[name]).numpy(force=True) for name in held}
        casts = {name: tensors[name].dtype for name in held if name not in grid.coordinates}
        fields = self._patch_fields(held, grid)
        if self.spacing:
            casts = {n: cast for n, cast in casts.items() if not respacing.widens(n, held[n], grid)}
        if augmenter := self._fit_augment(fields, grid, held):
            fields = augmenter.fields
            casts = {name: cast for name, cast in casts.items() if not augmenter.widens(name)}
        for name, cast in self.presentation.casts.items():
            if name in casts and not self.presentation.padding.fits(name, casts[name]):
                casts[name] = cast
        cut = self._cut(HeldSamples([arrays]), held, grid, augmenter, indices, draws)
        return {**volume, **FieldReader(fields).samples(cut, casts)[0]}

    def _held_field(self, name: str, tensor: torch.Tensor) -> Field:
        dtype = NUMPY_TYPES.get(tensor.dtype, np.dtype(np.float32))
        field = Field.of_array(dtype, tuple(tensor.shape))
        return field.meaning_as(self.stored_fields.get(name, field))

    def _patch_fields(self, fields: Mapping[str, Field], grid: Grid) -> dict[str, Field]:
        rank = len(self.size)
        patch = respacing.resampled_fields(fields, grid) if self.spacing else dict(fields)
        for name in fields.keys() & grid.voxels:
            shape, most = fields[name].shape[:-rank], fields[name].max_shape[:-rank]
            patch[name] = replace(patch[name], shape=shape + self.size, max_shape=most + self.size)
        return {**patch, "origin": Field("int64", (rank,), (rank,))}


class RandomPatchSnapshot(PatchSnapshot):
    is_random = True

    def __init__(
        self,
        volumes: Snapshot,
        size: Shape,
        transform: Transform | None,
        per_volume: int,
        foreground: float | Mapping[Any, float],
        around: str | None,
        augment: Augment | None,
        spacing: Spacing | None = None,
    ) -> None:
        super().__init__(volumes, size, transform, augment, spacing)
        self._per_volume = per_volume
        path = self.shards.path
        self.foreground = Foreground.of(foreground, around, self.stored_fields, self.grid, path)
        self.foreground.warn_of_absent_classes(volumes)

    def __len__(self) -> int:
        return len(self.volumes) * self._per_volume

    @property
    def options(self) -> str:
        return f"{super().options}, {self.foreground}"

    def volume_indices(self, indices: Array) -> Array:
        return indices // self._per_volume

    def places(
        self,
        indices: Array,
        draws: Array | None,
        extents: Array,
        samples: Samples,
        fields: Mapping[str, Field],
    ) -> Places:
        assert draws is not None
        # For each patch: whether it is a foreground one, its class, its voxel, and then its place.
        chances = uniform(np.arange(3 + len(self.size)), draws[:, np.newaxis])
        origins = boxes.anywhere(extents, self.size, chances[:, 3:])
        anchors = {}
        stored, stored_extents = respacing.as_stored(samples, extents)
        for row in np.flatnonzero(chances[:, 0] < self.foreground.share).tolist():
            extent = stored_extents[row].tolist()
            if voxel := self.foreground.voxel(stored, fields, row, extent, chances[row, 1:3]):
                anchors[row] = respacing.aimed_at(samples, row, voxel)
                origins[row] = boxes.around(anchors[row], extents[row].tolist(), self.size)
        return origins, anchors


class GridPatchSnapshot(PatchSnapshot):
    def __init__(
        self,
        volumes: Snapshot,
        size: Shape,
        transform: Transform | None,
        overlap: Sequence[float],
        spacing: Spacing | None = None,
    ) -> None:
        super().__init__(volumes, size, transform, None, spacing)
        self.tiling = boxes.Tiling(size, overlap)
        self._overlap = tuple(overlap)
        rows = volumes.rows(np.arange(len(volumes)))
        if spacing:
            self.extents = respacing.extents_of_rows(self.shards, rows, self.grid, spacing)
        else:
            self.extents = grids.extents_of_rows(self.shards, rows, self.grid)
        self.counts = self.tiling.counts(self.extents).prod(axis=1)
        self._firsts = np.concatenate([[0], np.cumsum(self.counts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def options(self) -> str:
        return f"{super().options}, overlap {self._overlap}"

    def volume_indices(self, indices: Array) -> Array:
        return np.asarray(self._firsts.searchsorted(indices, "right") - 1)

    def places(
        self,
        indices: Array,
        draws: Array | None,
        extents: Array,
        samples: Samples,
        fields: Mapping[str, Field],
    ) -> Places:
        volumes = self.volume_indices(indices)
        if not np.array_equal(extents, self.extents[volumes]):
            raise ValueError(
                f"The dataset's transform turned the extent {self.extents[volumes[0]].tolist()} "
                f"into {extents[0].tolist()}, so the grid no longer covers it. Change shapes when "
                "converting."
            )
        places = zip(extents, indices - self._firsts[volumes], strict=True)
        origins = [self.tiling.origin(extent, number) for extent, number in places]
        return np.array(origins, np.int64), {}


def _storable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype in NUMPY_TYPES else tensor.float()
