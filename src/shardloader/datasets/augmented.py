"""`augment=`: a cut that changes what another cut would take, in the same single copy."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch.utils.data import get_worker_info

from shardloader.augmentation import reading
from shardloader.augmentation.augment import Augment
from shardloader.augmentation.batch_fields import Known
from shardloader.augmentation.batches import augment_batch
from shardloader.augmentation.draws import fresh_draws
from shardloader.augmentation.geometry import Frames, SpatialParams, in_3d
from shardloader.augmentation.kinds import kind_of
from shardloader.augmentation.layout import Layout, Voxels
from shardloader.augmentation.plan import AugmentPlan
from shardloader.augmentation.regions import Regions
from shardloader.augmentation.step import Evidence
from shardloader.datasets import grids
from shardloader.datasets.cuts import Cut, GridCut, last_axes
from shardloader.datasets.snapshot import Presentation, Shards, Snapshot, Transform, WholeSamples
from shardloader.errors import FormatError
from shardloader.roles import coordinates, doubts
from shardloader.roles.grid import Grid
from shardloader.schema import Array, Field, Role
from shardloader.shards.samples import Box, Shape, first_value

_AFFINES_JUDGED = 8
_SAMPLES_TRIED = 3  # In search of one whose voxels are not blank.

# The warnings that each dataset has had, and the fields whose voxels were looked at.
_said: WeakKeyDictionary[Shards, set[str]] = WeakKeyDictionary()


def require_augment(augment: object) -> Augment:
    if not isinstance(augment, Augment):
        raise TypeError(
            f"augment is {augment!r}. Give an Augment, such as Augment.nnunet(), and pass "
            "functions of your own as transform=."
        )
    return augment


def augment_of(dataset: Any, base: type) -> Any:
    """Its `augment`, unless a subclass of `base` uses that name for a flag or method of its own."""
    is_ours = type(dataset) is base or isinstance(dataset.augment, Augment)
    return dataset.augment if is_ours else None


def for_batches_of(snapshot: Snapshot | None, device_transform: Any) -> Any:
    """Tell an Augment what a batch cannot: roles, padding values, and the names of a tuple's items.

    It may be inside a `functools.partial`, whose keywords then come first.
    """
    augment, given = device_transform, {}
    if type(device_transform) is partial and not device_transform.args:
        augment, given = device_transform.func, device_transform.keywords
    if snapshot is None or type(augment) is not Augment:
        return device_transform
    presentation, stored = snapshot.presentation, snapshot.shards.reader.fields
    tuple_names = presentation.names if presentation.as_tuple else ()
    known = Known(snapshot.fields, stored, snapshot.is_cut, tuple_names)
    is_reviewed = False
    _refuse_cast_pictures(augment, snapshot)

    def affines() -> Array:
        indices = np.arange(min(len(snapshot), _AFFINES_JUDGED))
        cut = snapshot.cut(indices, indices.astype(np.uint64))
        return cut.computed["affine"] if "affine" in cut.computed else cut.samples.gather("affine")

    def review(layout: Layout) -> None:
        nonlocal is_reviewed
        if not is_reviewed:
            is_reviewed = True
            _warn(layout, snapshot.shards, affines if "affine" in stored else None, snapshot.is_cut)

    options = {"pad": presentation.padding.values or 0, **given, "known": known, "review": review}
    return lambda batch: augment_batch(augment.recipe, batch, **options)


def _refuse_cast_pictures(augment: Augment, snapshot: Snapshot) -> None:
    """Once a picture has another type, nothing says that `normalize` counts in shares of 255."""
    for name, cast in snapshot.presentation.casts.items():
        field = snapshot.fields.get(name)
        is_picture = field and field.role == "image" and kind_of(field, field.rank) == "picture"
        if augment.recipe.normalize and is_picture and cast != torch.uint8:
            raise ValueError(
                f"dtype= casts {name!r} before the device_transform, so normalize would not know "
                "that it runs to 255. Leave it out of dtype=, since normalize gives float32."
            )


class Augmenter:
    """An Augment, fitted to the fields of one snapshot. Making it compiles what it needs.

    `fields` is what comes out of a plain cut. See Layout for the other arguments.
    """

    def __init__(
        self,
        augment: Augment,
        fields: Mapping[str, Field],
        grid: Grid,
        stored: Mapping[str, Field],
        alike: int = 1,
    ) -> None:
        self.layout = layout = Layout(require_augment(augment).recipe, fields, grid, stored, alike)
        self.fields = {**fields, **{name: self._output(one) for name, one in layout.voxels.items()}}
        if grid.has_affine and "affine" in fields and fields["affine"].dtype[0] in "iu":
            self.fields["affine"] = replace(fields["affine"], dtype="float64")
        reading.prepare(layout)

    def warn(self, shards: Shards, axes: Sequence[int] = (0, 1, 2), is_cut: bool = True) -> None:
        """About fields that may come out wrong. `axes` are the stored ones, in the cut's order."""

        def affines() -> Array:
            first = shards.reader.select(np.arange(min(len(shards.reader), _AFFINES_JUDGED)))
            return first.gather("affine")[:, :, axes]

        _warn(self.layout, shards, affines if self.layout.grid.has_affine else None, is_cut)

    def cut(
        self,
        plain: Cut,
        draws: Array | None,
        affines: Array | None,
        anchors: Mapping[int, Sequence[int]] | None = None,
        surroundings: tuple[Array, Array] | None = None,
    ) -> Cut:
        """`affines` are those of the whole samples. See Regions for the rest."""
        layout, rank = self.layout, self.layout.space.rank
        frames = self._frames(plain, layout.grid.main, rank, affines)
        plan = AugmentPlan(layout, fresh_draws(len(plain)) if draws is None else draws, frames)
        regions = Regions(plan.spatial, anchors or {}, surroundings)
        readers = {}
        for name, voxels in layout.voxels.items():
            own_regions = regions
            if not layout.recipe.spatial and name != layout.grid.main:  # Its extent may differ.
                unmoved = SpatialParams(self._frames(plain, name, voxels.rank, None), crops=False)
                own_regions = Regions(unmoved, {})
            shapes = plain.stored_shapes(name)
            readers[name] = reading.VoxelReader(plain.samples, shapes, voxels, plan, own_regions)
        cut = _AugmentedCut(plain, layout, regions, readers)
        if affines is not None and "affine" in self.fields:
            cut.computed["affine"] = regions.maps.moved(affines, layout.space.rank)
        return cut

    def widens(self, name: str) -> bool:
        """Whether a field comes as floats, even if it holds integers."""
        if name in self.layout.voxels:
            return self.layout.voxels[name].delivered_type is not None
        return name == "affine" and self.layout.grid.has_affine

    def _frames(self, plain: Cut, name: str, rank: int, affines: Array | None) -> Frames:
        starts, extents = plain.frames(name, rank)
        size = self.layout.size
        stored = last_axes(plain.stored_shapes(name), rank)
        sizes = last_axes([size] * len(plain) if size else plain.shapes(name), rank)
        extents, sizes, stored = in_3d(np.array([extents, sizes, stored]), 1)
        affines = None if affines is None else np.asarray(affines, np.float64)
        return Frames(self.layout.space, extents, sizes, in_3d(starts, 0), extents, stored, affines)

    def _output(self, voxels: Voxels) -> Field:
        field, rank, size = self.layout.fields[voxels.name], voxels.rank, self.layout.size
        field = replace(field, dtype=voxels.delivered_type or field.dtype)
        if size is None:
            return field
        shape, most = field.shape[:-rank], field.max_shape[:-rank]
        return replace(field, shape=shape + size[-rank:], max_shape=most + size[-rank:])


class AugmentedSamples(WholeSamples):
    """Each stored sample, whole and augmented."""

    is_random = is_augmented = does_real_work = pads_samples = True

    def __init__(
        self,
        shards: Shards,
        presentation: Presentation,
        fields: Mapping[str, Field],
        transform: Transform | None,
        augment: Augment,
    ) -> None:
        self._grid = grids.grid_of(shards, fields)
        self._augmenter = Augmenter(augment, fields, self._grid, shards.reader.fields)
        self._augmenter.warn(shards, is_cut=False)
        fields = self._augmenter.fields
        super().__init__(shards, presentation.of(fields), fields, transform)

    def cut(self, indices: Array, draws: Array | None) -> Cut:
        plain, augmenter = super().cut(indices, draws), self._augmenter
        if augmenter.layout.recipe.spatial:
            grids.extents_of(plain.samples, self._grid)  # Refuses mixed grids.
        return augmenter.cut(plain, draws, grids.affines_of(plain.samples, self._grid))


class _AugmentedCut(GridCut):
    def __init__(
        self, plain: Cut, layout: Layout, regions: Regions, readers: dict[str, reading.VoxelReader]
    ) -> None:
        super().__init__(plain.samples, plain.padding, layout.grid)
        self.computed = dict(plain.computed)
        self._plain, self._layout, self._regions, self._readers = plain, layout, regions, readers

    def moved(self, values: Array, role: Role, row: int) -> Array:
        maps = self._regions.maps[row : row + 1]
        if not self._regions.params.bends[row]:
            maps = replace(maps, knots=None)
        size = maps.sizes[0, -self.grid.rank :].tolist()
        return coordinates.moved(values, role, lambda p: maps.found(p[None])[0], size, maps.probes)

    def shapes(self, name: str) -> list[Shape]:
        shapes, size = self._plain.shapes(name), self._layout.size
        if size is None or name not in self._layout.voxels:
            return shapes
        rank = self._layout.voxels[name].rank
        return [shape[:-rank] + size[-rank:] for shape in shapes]

    def box(self, name: str, row: int) -> Box:
        return self._readers[name].box(row) if name in self._readers else self._plain.box(name, row)

    def copy(self, name: str, rows: range, out: Array) -> None:
        if name in self._layout.voxels:
            self._copy_voxels(name, rows, out)
        elif self._layout.recipe.spatial:
            super().copy(name, rows, out)
        else:
            self._plain.copy(name, rows, out)

    def _copy_voxels(self, name: str, rows: range, out: Array) -> None:
        reader, shapes = self._readers[name], self.shapes(name)
        fill = self.padding.value(name, out.dtype)
        reader.expect(rows)
        if set(shapes[rows.start : rows.stop]) == {out.shape[1:]}:
            reader.write(rows, fill, out)
            return
        for row, target in zip(rows, out, strict=True):
            corner = self.padding.fill_beyond(name, target, shapes[row])
            reader.write(range(row, row + 1), fill, corner[np.newaxis])


def _warn(
    layout: Layout, shards: Shards, affines: Callable[[], Array] | None, is_cut: bool
) -> None:
    """Raise each step's doubts, once for a dataset.

    If it `is_cut`, its patches or slices have said already what stays behind when the image moves.
    """
    if get_worker_info() is not None or not len(shards.reader):
        return
    recipe, fields, grid = layout.recipe, layout.fields, layout.grid
    said = _said.setdefault(shards, set())
    found = list(doubts.when_moved(fields, grid)) if recipe.spatial and not is_cut else []
    for step in recipe.steps:
        with suppress(FormatError):  # A damaged sample speaks when its turn comes.
            found += step.doubts(Evidence(fields, grid, affines))
    new = [doubt for doubt in dict.fromkeys(found) if doubt not in said]
    said.update(new)
    grids.warn(new)
    if any(step.blends for step in recipe.steps):
        warn_of_blended_masks(shards, fields, layout.voxels)


def warn_of_blended_masks(
    shards: Shards, fields: Mapping[str, Field], names: Iterable[str]
) -> None:
    """About those of `names` that count as images, but hold what looks like classes."""
    if get_worker_info() is not None:
        return
    said = _said.setdefault(shards, set())
    for name in sorted((shards.reader.fields.keys() & names) - said):
        if doubts.may_be_mask(name, fields[name]):
            said.add(name)
            grids.warn(_about_values(shards, name))


def _about_values(shards: Shards, name: str) -> Iterator[str]:
    """Judged by the first sample that is neither blank nor damaged."""
    for row in range(min(len(shards.reader), _SAMPLES_TRIED)):
        with suppress(FormatError):
            sample = shards.reader.select(np.array([row]))
            values = np.asarray(first_value(sample, name, shards.reader.fields[name]))
            if values.size and values.min() != values.max():
                yield from doubts.about_values(name, values)
                return
