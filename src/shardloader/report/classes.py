"""The classes of a folder's masks: their names, and their volume in each case."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardloader.report.measures import Measures
from shardloader.schema import Array, Field
from shardloader.shards.quality import images_and_masks

MOST_UNNAMED = 200  # More than an atlas of the body has. Instance masks have thousands of values.


@dataclass(frozen=True)
class MaskClass:
    """`volumes` has an entry for each case: 0 if it lacks the class, None if it has no such mask.

    NaN is an unknown volume: the affine is unusable, or the case is a picture among volumes.
    """

    mask: str
    value: int
    name: str
    unit: str
    volumes: list[float | None]


def classes_of_masks(measures: Sequence[Measures], fields: Mapping[str, Field]) -> list[MaskClass]:
    """Those of the main mask come first."""
    masks = [n for n in images_and_masks(fields)[1] if any(n in one.masks for one in measures)]
    return [one for mask in masks for one in _classes(measures, mask, fields[mask])]


def class_names(measures: Sequence[Measures], mask: str, field: Field) -> Mapping[int, str]:
    """By the values that `classes_in` gives."""
    if field.classes or len(field.channels) < 2:
        return field.classes
    for values in (one.masks[mask].sizes[:, 0] for one in measures if mask in one.masks):
        if (np.diff(values) <= 0).any() or (values > len(field.channels)).any():
            return {}  # The channels are no classes, but raters, for example.
    names = [name for name in field.channels if name.lower() != "background"]
    return {value: name for value, name in enumerate(names, 1) if value != field.ignore}


def _classes(measures: Sequence[Measures], mask: str, field: Field) -> list[MaskClass]:
    """All that have a name, though no case may have them, and the commonest of the others."""
    names = class_names(measures, mask, field)
    sizes = {row: one.masks[mask].sizes for row, one in enumerate(measures) if mask in one.masks}
    found, counts = np.unique(np.concatenate([s[:, 0] for s in sizes.values()]), return_counts=True)
    unnamed = [v for v in found[np.argsort(-counts, kind="stable")].tolist() if v not in names]
    values = np.array(sorted([*(v for v in names if v > 0), *unnamed[:MOST_UNNAMED]]), np.int64)
    unit = "pixels" if field.rank == 2 else "ml" if field.has_affine else "voxels"
    volumes = np.full((len(measures), len(values)), None)
    for row, own in sizes.items():
        voxels = _voxels(values, own)
        voxel_ml = measures[row].voxel_ml if len(measures[row].masks[mask].shape) == 3 else np.nan
        ml = np.where(voxels > 0, voxels * voxel_ml, 0).round(9)
        volumes[row] = ml if unit == "ml" else voxels
    return [
        MaskClass(mask, value, names.get(value, ""), unit, column)
        for value, column in zip(values.tolist(), volumes.T.tolist(), strict=True)
    ]


def _voxels(values: Array, sizes: Array) -> Array:
    """For each of the sorted values. Of a class that is in several channels, the largest counts."""
    voxels, listed = np.zeros(len(values), np.int64), sizes[np.isin(sizes[:, 0], values)]
    np.maximum.at(voxels, values.searchsorted(listed[:, 0]), listed[:, 1])
    return voxels
