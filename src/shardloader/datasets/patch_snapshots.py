"""Where each patch lies, and how it is cut. Only a patch's own bytes are copied from the shards."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch

from shardloader.augmentation.augment import Augment
from shardloader.augmentation.draws import fresh_draws
from shardloader.datasets import spatial
from shardloader.datasets.augmented import Augmenter, affines_of
from shardloader.datasets.cuts import BoxCut, Cut, HeldSamples
from shardloader.datasets.fields import FieldReader, Sample
from shardloader.datasets.snapshot import Snapshot, Transform
from shardloader.datasets.tensors import NUMPY_TYPES, plain_tensor
from shardloader.sampling import boxes
from shardloader.sampling.order import uniform
from shardloader.schema import FOREGROUND, Array, Field
from shardloader.shards.samples import Samples, Shape, whole

# For the row of a located sample: its labelled voxels, as sorted rows of (class, flat index).
Labelled: TypeAlias = Callable[[int], Array]
# Each patch's first voxel, and by row the labelled voxels that patches were centred on.
Places: TypeAlias = tuple[Array, dict[int, list[int]]]


class PatchSnapshot(Snapshot):
    """Boxes of one size from the samples of `volumes`. A subclass says where they lie."""

    kind = "patches of shards"
    pads_samples = True

    def __init__(
        self,
        volumes: Snapshot,
        size: Shape,
        transform: Transform | None,
        augment: Augment | None = None,
    ) -> None:
        self.volumes, self.size, self._augment = volumes, size, augment
        self.is_augmented = self.does_real_work = augment is not None
        self.spatial = spatial.spatial_fields(volumes.shards, len(size))
        fields = self._patch_fields(volumes.fields, self.spatial)
        self._augmenter = self._fit_augment(fields, self.spatial)
        fields = self._augmenter.fields if self._augmenter else fields
        super().__init__(volumes.shards, volumes.presentation, fields, transform)

    @abstractmethod
    def volume_indices(self, indices: Array) -> Array:
        """For each patch, its volume's index in `volumes`."""

    @abstractmethod
    def places(
        self, indices: Array, draws: Array | None, extents: Array, labelled: Labelled
    ) -> Places:
        """Where the patches lie, given the extents of their volumes."""

    def rows(self, indices: Array) -> Array:
        return self.volumes.rows(self.volume_indices(indices))

    def cut(self, indices: Array, draws: Array | None) -> Cut:
        samples = self.shards.reader.select(self.rows(indices))
        labelled = partial(_indexed_voxels, samples, cache(partial(samples.shapes, FOREGROUND)))
        stored = self.shards.reader.fields
        return self._cut(samples, stored, self.spatial, self._augmenter, indices, draws, labelled)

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
        on_grid: frozenset[str],
        augmenter: Augmenter | None,
        indices: Array,
        draws: Array | None,
        labelled: Labelled,
    ) -> Cut:
        extents = spatial.extents_of(samples, on_grid, len(self.size))
        if draws is None and self.is_random:
            draws = fresh_draws(len(indices))
        origins, anchors = self.places(indices, draws, extents, labelled)
        cut = BoxCut(samples, self.presentation.padding, on_grid, self.size, origins)
        cut.computed["origin"] = origins
        affines = affines_of(samples, fields)
        if augmenter is not None:
            return augmenter.cut(cut, draws, affines, anchors)
        if affines is not None and len(self.size) <= 3:
            cut.computed["affine"] = spatial.moved_affines(affines, origins)
        return cut

    def _fit_augment(
        self, fields: Mapping[str, Field], on_grid: frozenset[str]
    ) -> Augmenter | None:
        if self._augment is None:
            return None
        return Augmenter(self._augment, fields, on_grid, len(self.size))

    def _cut_from_memory(self, volume: Sample, indices: Array, draws: Array | None) -> Sample:
        tensors = self._on_the_grid(volume)
        on_grid = frozenset(tensors)
        if "affine" in volume:
            tensors["affine"] = plain_tensor(volume["affine"])
        # NumPy has no bfloat16, so such a tensor is held as float32 and cast back.
        arrays = {
            name: (tensor if tensor.dtype in NUMPY_TYPES else tensor.float()).numpy(force=True)
            for name, tensor in tensors.items()
        }
        casts = {name: tensor.dtype for name, tensor in tensors.items()}
        roles = {name: field.role for name, field in self.fields.items()}
        held = {name: replace(Field.of(a), role=roles.get(name)) for name, a in arrays.items()}
        fields = self._patch_fields(held, on_grid)
        if augmenter := self._fit_augment(fields, on_grid):
            fields = augmenter.fields
            casts = {name: cast for name, cast in casts.items() if not augmenter.widens(name)}
        for name, cast in self.presentation.casts.items():
            if name in casts and not self.presentation.padding.fits(name, casts[name]):
                casts[name] = cast
        labelled = partial(_scanned_voxels, arrays)
        cut = self._cut(HeldSamples([arrays]), held, on_grid, augmenter, indices, draws, labelled)
        return {**volume, **FieldReader(fields).samples(cut, casts)[0]}

    def _on_the_grid(self, volume: Sample) -> dict[str, torch.Tensor]:
        """The spatial fields, with any that a transform added or renamed."""
        rank = len(self.size)
        tensors = {
            name: plain_tensor(value)
            for name, value in volume.items()
            if name != "affine" and getattr(value, "ndim", 0) >= rank
        }
        main = max(tensors, key=lambda name: (name in self.spatial, tensors[name].numel()))
        return {
            name: tensor
            for name, tensor in tensors.items()
            if name in self.spatial or tensor.shape[-rank:] == tensors[main].shape[-rank:]
        }

    def _patch_fields(
        self, fields: Mapping[str, Field], on_grid: frozenset[str]
    ) -> dict[str, Field]:
        rank, patch = len(self.size), dict(fields)
        for name in on_grid & fields.keys():
            shape, most = fields[name].shape[:-rank], fields[name].max_shape[:-rank]
            patch[name] = replace(fields[name], shape=shape + self.size, max_shape=most + self.size)
        return {**patch, "origin": Field("int64", (rank,), (rank,))}

    def _stored_id(self) -> bytes:
        return self.shards.stored_id + self.volumes.subset_bytes


class RandomPatchSnapshot(PatchSnapshot):
    is_random = True

    def __init__(
        self,
        volumes: Snapshot,
        size: Shape,
        transform: Transform | None,
        per_volume: int,
        foreground: float,
        augment: Augment | None,
    ) -> None:
        super().__init__(volumes, size, transform, augment)
        self._per_volume, self._foreground = per_volume, foreground

    def __len__(self) -> int:
        return len(self.volumes) * self._per_volume

    @property
    def options(self) -> str:
        return f"size {self.size}, foreground {self._foreground:g}"

    def volume_indices(self, indices: Array) -> Array:
        return indices // self._per_volume

    def places(
        self, indices: Array, draws: Array | None, extents: Array, labelled: Labelled
    ) -> Places:
        assert draws is not None
        # For each patch: whether it is a foreground one, its class, its voxel, and then its place.
        chances = uniform(np.arange(3 + len(self.size)), draws[:, np.newaxis])
        origins = boxes.anywhere(extents, self.size, chances[:, 3:])
        anchors = {}
        for row in np.flatnonzero(chances[:, 0] < self._foreground).tolist():
            if len(voxels := labelled(row)):
                extent = extents[row].tolist()
                flat = boxes.labelled_voxel(voxels, *chances[row, 1:3])
                voxel = np.unravel_index(flat % math.prod(extent), extent)  # Drops channel axes.
                anchors[row] = [int(at) for at in voxel]
                origins[row] = boxes.around(anchors[row], extent, self.size)
        return origins, anchors


class GridPatchSnapshot(PatchSnapshot):
    def __init__(
        self, volumes: Snapshot, size: Shape, transform: Transform | None, overlap: Sequence[float]
    ) -> None:
        super().__init__(volumes, size, transform)
        self.grid = boxes.Grid(size, overlap)
        self._overlap = tuple(overlap)
        rows = volumes.rows(np.arange(len(volumes)))
        self.extents = spatial.extents_of_rows(self.shards, rows, self.spatial, len(size))
        self.counts = self.grid.counts(self.extents).prod(axis=1)
        self._firsts = np.concatenate([[0], np.cumsum(self.counts)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    @property
    def options(self) -> str:
        return f"size {self.size}, overlap {self._overlap}"

    def volume_indices(self, indices: Array) -> Array:
        return np.asarray(self._firsts.searchsorted(indices, "right") - 1)

    def places(
        self, indices: Array, draws: Array | None, extents: Array, labelled: Labelled
    ) -> Places:
        volumes = self.volume_indices(indices)
        if not np.array_equal(extents, self.extents[volumes]):
            raise ValueError(
                f"The dataset's transform turned the extent {self.extents[volumes[0]].tolist()} "
                f"into {extents[0].tolist()}, so the grid no longer covers it. Change shapes when "
                "converting."
            )
        places = zip(extents, indices - self._firsts[volumes], strict=True)
        origins = [self.grid.origin(extent, number) for extent, number in places]
        return np.array(origins, np.int64), {}


def _indexed_voxels(samples: Samples, shapes: Callable[[], list[Shape]], row: int) -> Array:
    """`shapes` is called only if a patch asks for foreground, and remembers its answer."""
    box = whole(shapes()[row])
    samples.expect(FOREGROUND, {row: box})
    return samples.read_box(FOREGROUND, row, box)


def _scanned_voxels(arrays: Mapping[str, Any], row: int) -> Array:
    if "mask" not in arrays:
        raise ValueError(
            f"foreground needs 'mask', but the dataset's transform gives only {sorted(arrays)}. "
            "Keep the mask in fields= and in what the transform returns."
        )
    flat = arrays["mask"].reshape(-1)
    voxels = np.flatnonzero(flat > 0)
    voxels = voxels[flat[voxels].argsort(kind="stable")]
    return np.stack([flat[voxels].astype(np.int64), voxels], axis=1)
