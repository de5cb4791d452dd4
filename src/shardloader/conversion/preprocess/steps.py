"""The optional steps between reading a sample and storing it.

They run in one order: orient, spacing, crop to the foreground, crop or resize to `size`, clip,
normalise, pad to `size`, cast. Every array on the image's grid moves with it, and the affine,
points and boxes follow.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardloader.conversion.preprocess import options, resample, side_effects
from shardloader.conversion.preprocess.figures import Figures
from shardloader.conversion.preprocess.judge import Shaped
from shardloader.conversion.preprocess.side_effects import Notes
from shardloader.conversion.preprocess.spatial import Spatial, foreground_box, reorientation
from shardloader.conversion.preprocess.values import ValueSteps, require_one_for_each
from shardloader.roles import doubts
from shardloader.roles.grid import Grid
from shardloader.roles.guess import how_to_state, regridded, same_in_most
from shardloader.roles.labelled import labelled
from shardloader.roles.names import MASK
from shardloader.roles.spacing import grid_for_spacing
from shardloader.schema import MAIN_GRID, Array, Field
from shardloader.sources.formats.item import Kind


@dataclass(frozen=True)
class Preprocess:
    """The options of `convert`, under their keywords, and the `figures` that some of them need.

    `earlier` are stages that come first, for scans that are to be like a folder made from another.
    """

    orient: str | None = None
    spacing: tuple[float, ...] | str | None = None
    crop_foreground: bool = False
    size: tuple[int, ...] | str | None = None
    normalize: str | tuple[str, ...] | None = None
    dtype: str | None = None
    clip: tuple[float, ...] | None = None
    interpolation: str | None = None
    pad_value: tuple[float, ...] | None = None
    figures: Figures | None = None
    earlier: tuple[Preprocess, ...] = ()

    def __post_init__(self) -> None:
        for name, check in options.CHECKS.items():
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, check(given))
        if self.interpolation and not (self.spacing or self.size):
            raise ValueError("Nothing is resampled. Give --interpolation with --spacing or --size.")
        if self.pad_value and not isinstance(self.size, tuple):
            raise ValueError("Nothing is padded. Give --pad-value with --size N.")
        for method in self.methods:
            is_unbounded = method in (*options.STANDARDISING, options.AS_IT_IS)
            fitting = () if is_unbounded else ("uint8", "uint16")
            if self.dtype and np.dtype(self.dtype).kind != "f" and self.dtype not in fitting:
                raise ValueError(
                    f"--normalize {method} gives fractions, which {self.dtype} would round away. "
                    f"Choose {' or '.join(('float16', 'float32', *fitting))}."
                )

    def keywords(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("figures", "earlier")
        }

    @property
    def methods(self) -> tuple[str, ...]:
        """Those of `normalize`: one for all channels, or one for each."""
        return (self.normalize,) if isinstance(self.normalize, str) else self.normalize or ()

    @property
    def needs_figures(self) -> bool:
        return self.figures is None and (self.spacing == options.MEDIAN or "ct" in self.methods)

    @property
    def shapes_depend_on_voxels(self) -> bool:
        """Whether `predict` can only estimate."""
        is_cropped = any(stage.crop_foreground for stage in (*self.earlier, self))
        return is_cropped and not isinstance(self.size, tuple)

    @property
    def changes_grid(self) -> bool:
        own = self.orient or self.spacing or self.crop_foreground or self.size
        return bool(own) or any(stage.changes_grid for stage in self.earlier)

    def predict(
        self, fields: Mapping[str, Field], affine: Array | None, kind: Kind
    ) -> dict[str, Shaped]:
        """The shapes and types that `apply` changes; as if crop_foreground cut nothing."""
        shaped: dict[str, Shaped] = {}
        for stage in (*self.earlier, self):
            shaped, affine = stage._predict(_reshaped(fields, shaped), affine, kind)
        return shaped

    def _predict(
        self, fields: Mapping[str, Field], affine: Array | None, kind: Kind
    ) -> tuple[dict[str, Shaped], Array | None]:
        self._check_geometry(affine, kind)
        fields, grid = self._grid(fields, kind)
        images = {n: fields[n].max_shape for n in grid.voxels if fields[n].role == "image"}
        channels = {n: own[0] if len(own) > grid.rank else 1 for n, own in images.items()}
        require_one_for_each("--normalize", self.methods, channels)
        require_one_for_each("--pad-value", self.pad_value or (), channels)
        shape = fields[grid.main].max_shape[-grid.rank :]
        if affine is not None and self.orient:
            order, _, to_old = reorientation(shape, affine, self.orient)
            shape, affine = tuple(shape[axis] for axis in order), affine @ to_old
        # A plan predicts once more when it has measured the median.
        is_unmeasured = self.spacing == options.MEDIAN and self.figures is None
        if affine is not None and self.spacing and not is_unmeasured:
            had_voxels = max(shape) > 1
            shape, to_old = grid_for_spacing(shape, affine, self._millimetres())
            if had_voxels and max(shape) == 1:
                sizes = " x ".join(f"{mm:g}" for mm in np.linalg.norm(affine[:3, :3], axis=0))
                raise ValueError(
                    f"its voxels are {sizes} mm, so --spacing would leave only one. "
                    "Give a smaller spacing, in millimetres."
                )
            affine = affine @ to_old
        if self.size:
            shape = self._target_size(shape, kind, _flat_axis(shape, kind))
        return {
            name: ((*fields[name].max_shape[: -grid.rank], *shape), self._type_of(fields[name]))
            for name in grid.voxels
        }, affine

    def apply(
        self, sample: dict[str, Any], fields: Mapping[str, Field], kind: Kind | None, notes: Notes
    ) -> dict[str, Any]:
        """A new sample. Raises ValueError with the cause; the caller knows the sample's name."""
        for stage in self.earlier:
            sample = stage.apply(sample, fields, kind, notes)
            fields = _reshaped(fields, {n: (sample[n].shape, sample[n].dtype) for n in fields})
        if not (self.changes_grid or self.normalize or self.clip or self.dtype):
            return sample
        if kind is None:
            kind = kind_of(fields)
            if kind == "picture" and self.changes_grid and "affine" in fields:
                raise ValueError(
                    "it has an affine, but its image is not (C, X, Y, Z). Add the C axis."
                )
        self._check_geometry(sample.get("affine"), kind)
        grid, cubic = self._spatial_part(sample, fields, kind), self.interpolation == "cubic"
        if self.orient:
            grid.reorient(self.orient)
        if self.spacing:
            with side_effects.watching_classes(grid, "--spacing", notes):
                grid.respace(self._millimetres(), cubic)
        flat_axis = _flat_axis(grid.shape, kind)
        if self.crop_foreground:
            grid.crop(foreground_box(grid))
        size = self._target_size(grid.shape, kind, flat_axis) if self.size else grid.shape
        if self.size:
            with side_effects.watching_classes(grid, "--size", notes):
                if kind == "picture" or self._resizes_slice(flat_axis):
                    grid.resize(size, flat_axis, cubic)
                else:
                    grid.crop(_middle(grid.shape, size))
        pads_with_zero = size != grid.shape and not self.pad_value
        backgrounds = side_effects.backgrounds(grid) if pads_with_zero else []
        paddings = self._value_steps().apply(grid, sample, kind)
        if pads_with_zero:
            notes.doubts.extend(side_effects.unlike_padding(backgrounds, grid))
        grid.pad(size, paddings)  # Last, so that padding has no say in the statistics.
        result = sample | grid.arrays | grid.coordinates
        if grid.affine is not None:
            result["affine"] = grid.affine
        return result

    def _resizes_slice(self, flat_axis: int | None) -> bool:
        """A one-slice volume is resized like a picture, unless its voxel size is asked for."""
        has_three_sizes = isinstance(self.size, tuple) and len(self.size) == 3
        return flat_axis is not None and bool(self.size) and not (self.spacing or has_three_sizes)

    def voxel_size(self, affine: Array | None, kind: str) -> Array:
        """Millimetres along each axis, after `orient`. Raises ValueError if there are none."""
        self._check_geometry(affine, kind)
        assert affine is not None
        order = reorientation((1, 1, 1), affine, self.orient)[0] if self.orient else [0, 1, 2]
        sizes: Array = np.linalg.norm(affine[:3, :3], axis=0)[order]
        return sizes

    def labelled_values(
        self, sample: dict[str, Any], fields: Mapping[str, Field], kind: Kind
    ) -> dict[str, list[Array]]:
        """For each image field, the values under the mask: an array for each of its parts."""
        grid = self._spatial_part(sample, fields, kind)
        masks = [name for name in grid.arrays if grid.fields[name].role == "mask"]
        inside = np.zeros(grid.shape, bool)
        for name in [MASK] if MASK in masks else masks:
            inside |= labelled(grid.arrays[name], grid.fields[name])
        return {
            image.name: [image.voxels[at][..., inside] for at in image.parts]
            for image in self._value_steps().images(grid, sample, kind)
        }

    def _type_of(self, field: Field) -> np.dtype[Any]:
        if field.role == "image" and (self.dtype or self.normalize or self.clip):
            return np.dtype(self.dtype or np.float32)
        if field.role != "mask" and self.spacing:
            return resample.interpolated_dtype(field.dtype)
        return np.dtype(field.dtype)

    def _millimetres(self) -> tuple[float, ...]:
        if isinstance(self.spacing, tuple):
            return _per_axis(self.spacing, 3)
        if not (self.figures and self.figures.spacing):
            raise ValueError("no median spacing is recorded. Convert the training data again.")
        return self.figures.spacing

    def _target_size(
        self, shape: tuple[int, ...], kind: Kind, flat_axis: int | None
    ) -> tuple[int, ...]:
        given = len(self.size) if isinstance(self.size, tuple) else 1
        if flat_axis is not None and given < 3:
            before, after = shape[:flat_axis], shape[flat_axis + 1 :]
            plane = self._target_size(before + after, "volume" if self.spacing else "picture", None)
            return (*plane[:flat_axis], 1, *plane[flat_axis:])
        if given not in (1, len(shape)):
            raise ValueError(
                f"--size has {given} numbers, but this {kind} has {len(shape)} spatial axes."
            )
        if not isinstance(self.size, str):
            return _per_axis(self.size or shape, len(shape))
        if kind != "picture":
            raise ValueError(f"--size {self.size} is for pictures. Give {kind}s a plain --size.")
        return resample.with_short_side(shape, int(self.size.partition(":")[2]))

    def _value_steps(self) -> ValueSteps:
        return ValueSteps(self.methods, self.clip, self.dtype, self.pad_value or (), self.figures)

    def _check_geometry(self, affine: Array | None, kind: str) -> None:
        if not (self.orient or self.spacing):
            return
        option = "--orient" if self.orient else "--spacing"
        if affine is None or kind != "volume":
            raise ValueError(f"{option} needs a volume with an affine, and {kind}s have none.")
        if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
            raise ValueError(f"its affine is singular. Repair its header, or leave out {option}.")

    def _grid(self, fields: Mapping[str, Field], kind: Kind) -> tuple[Mapping[str, Field], Grid]:
        """The fields that are preprocessed. A plain array's axes are as many as --size has."""
        if (grid := Grid.of(fields)) is None:
            raise ValueError("it has no image to preprocess.")
        rank = self._array_rank(grid.main, fields[grid.main]) if kind == "array" else grid.rank
        if rank != grid.rank:
            shapes = {name: field.max_shape for name, field in fields.items()}
            fields = regridded(fields, grid, rank, same_in_most([shapes]))
            grid = Grid.of(fields) or grid
        shape = fields[grid.main].max_shape
        misfits = [n for n in grid.voxels if fields[n].max_shape[-rank:] != shape[-rank:]]
        for name, field in fields.items():
            # Left as it is, it would no longer fit the image or the affine.
            is_stranded = field.has_voxels and name not in grid and len(field.shape) >= grid.rank
            is_sure_mask = field.role == "mask" and (
                name == MASK or field.is_stated or name in grid
            )
            matters = self.changes_grid and (kind == "volume" or is_sure_mask)
            if matters and (name in misfits or is_stranded):
                raise ValueError(
                    f"its {name!r} is {field.max_shape}, but its image is {shape}. Put them on one "
                    f"grid first, or say {how_to_state(name, 'other')}."
                )
        return fields, replace(grid, voxels=tuple(n for n in grid.voxels if n not in misfits))

    def _array_rank(self, name: str, field: Field) -> int:
        shape, given = field.max_shape, len(self.size) if isinstance(self.size, tuple) else 0
        if field.channel_axis == "last":
            if self.size and given != len(shape):
                raise ValueError(doubts.about_channels_last(name, field))
            return len(shape)
        is_picture = field.is_stated and field.rank == 2
        if given == 1 and len(shape) >= 3 and min(shape[-3], shape[-1]) <= 4 and not is_picture:
            raise ValueError(
                f"its shape {shape} may include channels. Give --size one number per axis."
            )
        return min(given, len(shape)) if given > 1 else min(field.rank, 3)

    def _spatial_part(
        self, sample: dict[str, Any], fields: Mapping[str, Field], kind: Kind
    ) -> Spatial:
        fields, grid = self._grid(fields, kind)
        return Spatial(
            {name: sample[name] for name in grid.voxels},
            {name: sample[name] for name in grid.coordinates},
            fields,
            sample["affine"] if grid.rank == 3 and grid.has_affine else None,
            grid.rank,
        )


STEP_KEYWORDS = tuple(Preprocess().keywords())


def kind_of(fields: Mapping[str, Field]) -> Kind:
    """What a sample from Python is preprocessed as."""
    main = next((one for one in fields.values() if one.is_main and one.grid == MAIN_GRID), None)
    if main and main.rank == 3 and (main.channel_axis == "first" or main.has_affine):
        return "volume"
    is_picture = main and main.rank == 2 and main.channel_axis == "first"
    return "picture" if main and is_picture and not main.dtype.startswith("complex") else "array"


def _reshaped(fields: Mapping[str, Field], shaped: Mapping[str, Shaped]) -> dict[str, Field]:
    new = {name: Field.of_array(dtype, shape) for name, (shape, dtype) in shaped.items()}
    return {name: new.get(name, one).meaning_as(one) for name, one in fields.items()}


def _flat_axis(shape: tuple[int, ...], kind: Kind) -> int | None:
    """The axis across a volume that is a single slice, such as a radiograph."""
    return shape.index(1) if kind == "volume" and shape.count(1) == 1 else None


def _middle(shape: tuple[int, ...], size: tuple[int, ...]) -> list[slice]:
    starts = [max(have - want, 0) // 2 for have, want in zip(shape, size, strict=True)]
    return [slice(start, start + n) for start, n in zip(starts, size, strict=True)]


def _per_axis(values: tuple[Any, ...], rank: int) -> tuple[Any, ...]:
    return tuple(values) * rank if len(values) == 1 else tuple(values)
