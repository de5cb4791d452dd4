"""`augment=`: a cut that changes what another cut would take, in the same single copy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from shardloader.augmentation.augment import Augment
from shardloader.augmentation.draws import fresh_draws
from shardloader.augmentation.reading import StoredArray, Treatment, Variation, back_end
from shardloader.datasets import grids
from shardloader.datasets.cuts import Cut
from shardloader.datasets.snapshot import Presentation, Shards, Snapshot, Transform, WholeSamples
from shardloader.roles import doubts
from shardloader.roles.grid import Grid
from shardloader.schema import Array, Field
from shardloader.shards.samples import Box, Shape

_DELIVERED_TYPES = {"image": "float32", "complex": "complex64"}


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
    """Tell an Augment what a batch cannot: the padding values, and the names of a tuple's items."""
    if snapshot is None or type(device_transform) is not Augment:
        return device_transform
    presentation = snapshot.presentation
    names, pad = presentation.names, presentation.padding.values or 0

    def augment(batch: Any) -> Any:
        if presentation.as_tuple and type(batch) in (tuple, list) and len(batch) == len(names):
            named = dict(zip(names, batch, strict=True))
            return type(batch)(device_transform(named, pad).values())
        return device_transform(batch, pad)

    return augment


class Augmenter:
    """An Augment, fitted to the fields of one snapshot. Making it compiles what it needs.

    Args:
        augment: What to do.
        fields: What comes out of a plain cut.
        grid: The fields that are augmented.
        alike: How many channels in a row are one image, as a slice and its neighbours are.
    """

    def __init__(
        self,
        augment: Augment,
        fields: Mapping[str, Field],
        grid: Grid,
        alike: int = 1,
    ) -> None:
        require_augment(augment)
        on_grid, rank = frozenset(grid.voxels), grid.rank
        self.steps, self.on_grid, self.rank, self.alike = augment.steps, on_grid, rank, alike
        names = [name for name in fields if name in on_grid]
        if not names:
            raise ValueError(f"augment= needs an image or a mask, but fields is {list(fields)}.")
        self.steps.check_rank(rank, f"field {names[0]!r}, {fields[names[0]]},")
        self.treatments = {name: self._treatment(name, fields[name]) for name in names}
        self.fields = {**fields, **{name: self._output(name, fields[name]) for name in names}}
        if _has_affine(fields) and np.dtype(fields["affine"].dtype).kind in "iu":
            self.fields["affine"] = replace(fields["affine"], dtype="float64")
        masks = {name for name in names if self.treatments[name] == "mask"}
        images = set(names) - masks
        back_end().prepare(
            self.steps, [fields[n].dtype for n in images], [fields[n].dtype for n in masks]
        )

    def cut(
        self,
        plain: Cut,
        draws: Array | None,
        affines: Array | None,
        anchors: Mapping[int, Sequence[int]] | None = None,
    ) -> Cut:
        """`affines` are those of the whole samples. `anchors` holds voxels to keep in, by row."""
        name, rank = next(iter(self.treatments)), self.rank
        draws = fresh_draws(len(plain)) if draws is None else draws
        variations = [
            Variation(
                self.steps,
                draw,
                plain.box(name, row)[-rank:],
                shape[-rank:],
                None if affines is None else affines[row],
                (anchors or {}).get(row),
            )
            for row, (shape, draw) in enumerate(
                zip(plain.shapes(name), draws.tolist(), strict=True)
            )
        ]
        cut = _AugmentedCut(plain, self, variations)
        if affines is not None and "affine" in self.fields:
            pairs = zip(variations, affines, strict=True)
            cut.computed["affine"] = np.array([one.map.moved(affine) for one, affine in pairs])
        return cut

    def widens(self, name: str) -> bool:
        """Whether a field comes as floats, even if it holds integers."""
        return name == "affine" or self.treatments.get(name) in _DELIVERED_TYPES

    def _treatment(self, name: str, field: Field) -> Treatment:
        if field.dtype.startswith("complex"):
            self.steps.check_complex(name)
            return "complex"
        if field.role == "mask" or field.dtype == "bool":
            return "mask"
        return "picture" if field.dtype == "uint8" and self.rank == 2 else "image"

    def _output(self, name: str, field: Field) -> Field:
        field = replace(field, dtype=_DELIVERED_TYPES.get(self.treatments[name], field.dtype))
        if not self.steps.has("resized_crop"):
            return field
        size = self.steps.output_size(field.max_shape[-self.rank :])
        shape, most = field.shape[: -self.rank], field.max_shape[: -self.rank]
        return replace(field, shape=shape + size, max_shape=most + size)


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
        if (main := shards.reader.fields[self._grid.main]).channel_axis == "last":
            raise ValueError(doubts.about_channels_last(self._grid.main, main))
        self._augmenter = Augmenter(augment, fields, self._grid)
        fields = self._augmenter.fields
        super().__init__(shards, presentation.of(fields), fields, transform)

    def cut(self, indices: Array, draws: Array | None) -> Cut:
        plain, augmenter = super().cut(indices, draws), self._augmenter
        grids.extents_of(plain.samples, self._grid)  # Refuses mixed grids.
        return augmenter.cut(plain, draws, grids.affines_of(plain.samples, self._grid))


class _AugmentedCut(Cut):
    def __init__(self, plain: Cut, augmenter: Augmenter, variations: Sequence[Variation]) -> None:
        super().__init__(plain.samples, plain.padding)
        self.reshaped, self.computed = augmenter.on_grid, dict(plain.computed)
        self._augmenter, self._variations = augmenter, variations

    def shapes(self, name: str) -> list[Shape]:
        if name not in self.reshaped:
            return super().shapes(name)
        pairs = zip(self.stored_shapes(name), self._variations, strict=True)
        return [shape[: -self._augmenter.rank] + one.map.size for shape, one in pairs]

    def box(self, name: str, row: int) -> Box:
        if name not in self.reshaped:
            return super().box(name, row)
        return self._variations[row].box(self._stored_array(name, row))

    def copy(self, name: str, rows: range, out: Array) -> None:
        if name not in self.reshaped:
            super().copy(name, rows, out)
            return
        shapes, arrays = self.shapes(name), {row: self._stored_array(name, row) for row in rows}
        boxes = {row: self._variations[row].box(array) for row, array in arrays.items()}
        self.samples.expect(name, boxes)
        fill = self.padding.value(name, out.dtype)
        for place, row in enumerate(rows):
            corner = self.padding.fill_beyond(name, out[place], shapes[row])
            self._variations[row].write(arrays[row], boxes[row], fill, corner)

    def _stored_array(self, name: str, row: int) -> StoredArray:
        treatment, alike = self._augmenter.treatments[name], self._augmenter.alike
        return StoredArray(self.samples, name, row, self.stored_shapes(name)[row], treatment, alike)


def _has_affine(fields: Mapping[str, Field]) -> bool:
    return "affine" in fields and fields["affine"].shape == (4, 4)
