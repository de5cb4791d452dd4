"""The voxels that foreground patches are centred on: a mask's labelled ones, or points."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from shardloader.datasets.snapshot import Snapshot
from shardloader.roles.grid import Grid
from shardloader.roles.labelled import foreground_index
from shardloader.roles.names import MASK
from shardloader.sampling import boxes
from shardloader.schema import Array, Field, foreground_key
from shardloader.shards.samples import Samples, whole

# In search of an annotated voxel, so many random ones are tried in turn, and only then all.
_TRIES = (16, 256, 4096)
_log = logging.getLogger("shardloader")


@dataclass(frozen=True)
class Foreground:
    """RandomPatches' `foreground` and `around`, checked against the fields.

    Attributes:
        share: Of all patches.
        field: The mask or the points. None if there is no need for any.
        by_class: Each class's part of `share`. Empty if the classes of a case share it evenly.
    """

    share: float
    field: str | None
    by_class: Mapping[int, float]

    @classmethod
    def of(
        cls, given: Any, around: str | None, fields: Mapping[str, Field], grid: Grid, path: str
    ) -> Foreground:
        shares = list(given.values()) if isinstance(given, Mapping) else [given]
        message = (
            f"foreground is {given!r}. Give a share from 0 to 1, or shares by class that add up "
            "to 1 at most, such as {1: 0.1, 3: 0.4}."
        )
        if not all(hasattr(share, "__float__") for share in shares):
            raise TypeError(message)
        total = math.fsum(map(float, shares))
        if not (all(share >= 0 for share in shares) and total <= 1 + 1e-9):
            raise ValueError(message)
        if not (total or around):
            return cls(0.0, None, {})
        name = _field_to_follow(fields, grid, around, path)
        if not isinstance(given, Mapping):
            return cls(total, name, {})
        by_class: dict[int, float] = {}
        for key, share in given.items():
            number = _class_number(key, name, fields[name])
            by_class[number] = by_class.get(number, 0) + float(share)
        return cls(min(total, 1), name, dict(sorted(by_class.items())))

    def __str__(self) -> str:
        """For saved states, so it must not change between releases."""
        around = "" if self.field in (None, MASK) else f" around {self.field}"
        return f"foreground {self.by_class or format(self.share, 'g')}{around}"

    def voxel(
        self,
        samples: Samples,
        fields: Mapping[str, Field],
        row: int,
        extent: list[int],
        chances: Array,
    ) -> list[int] | None:
        """One for a sample, from two numbers in [0, 1). None if it has none of those wanted."""
        if self.field is None or self.field not in fields:
            raise ValueError(
                f"foreground needs {self.field!r}, but the dataset's transform gives only "
                f"{sorted(fields)}. Keep it in fields= and in what the transform returns."
            )
        if fields[self.field].role == "points":
            return _point(read_whole(samples, self.field, row), extent, chances[1])
        voxels = labelled_voxels(samples, fields, self.field, row)
        if self.by_class:
            bounds = np.cumsum(list(self.by_class.values()))
            chosen = list(self.by_class)[bounds.searchsorted(chances[0] * bounds[-1], "right")]
            voxels = voxels[voxels[:, 0] == chosen]
        return unravelled(boxes.labelled_voxel(voxels, *chances), extent) if len(voxels) else None

    def warn_of_absent_classes(self, volumes: Snapshot) -> None:
        """It reads the cases' lists of voxels, but only until it has seen each class."""
        absent, reader = set(self.by_class), volumes.shards.reader
        if not (self.field and is_indexed(reader.fields, self.field)) or volumes.transform:
            return
        for index in range(len(volumes)):
            if not absent:
                return
            case = reader.select(volumes.rows(np.array([index])))
            absent -= set(labelled_voxels(case, reader.fields, self.field, 0)[:, 0].tolist())
        if absent and get_worker_info() is None:
            _log.warning(
                "foreground names the classes %s, which no %r of these cases has. Their share of "
                "the patches falls anywhere.",
                sorted(absent),
                self.field,
            )


def masks_on(fields: Mapping[str, Field], grid: Grid) -> list[str]:
    return [name for name in grid.voxels if fields[name].role == "mask"]


def _field_to_follow(fields: Mapping[str, Field], grid: Grid, around: str | None, path: str) -> str:
    """`around`, or else the mask called `mask`, or else the only one."""
    masks = masks_on(fields, grid)
    points = [name for name, role in grid.coordinates.items() if role == "points"]
    name = around or (masks[0] if len(masks) == 1 else MASK)
    if name in points:
        return name
    if name not in masks:
        if not (masks or points):
            raise ValueError(
                f"foreground needs a field 'mask' of class numbers on the grid of {grid.main!r}, "
                f"but this part of {path} has none. Convert with masks, name one with "
                'roles={NAME: "mask"}, or leave it at 0.'
            )
        subject = f"around is {around!r}" if around else "foreground needs one mask"
        there_are = f"the masks are {masks}" + (f" and the points {points}" if points else "")
        raise ValueError(f"{subject}, but {there_are}. Pass around={[*masks, *points][0]!r}.")
    if not is_indexed(fields, name) and get_worker_info() is None:
        _log.warning(
            "%s has no list of the labelled voxels of %r, so each foreground patch reads all of "
            "that mask, which is slow. Converting again makes one. The source may be this "
            "ShardDataset.",
            path,
            name,
        )
    return name


def _class_number(key: Any, name: str, field: Field) -> int:
    if field.role != "mask":
        raise ValueError(f"The points {name!r} have no classes. Give foreground as one share.")
    number = {text: number for number, text in field.classes.items()}.get(key, key)
    if not isinstance(number, Integral) or int(number) < 1 or number == field.ignore:
        names = f", or its name from {list(field.classes.values())}" if field.classes else ""
        raise ValueError(
            f"foreground names {key!r}, which is no class of {name!r}. Give a class's number{names}"
            ". The background and the ignore label are no classes."
        )
    return int(number)


def _point(points: Array, extent: list[int], chance: float) -> list[int] | None:
    """The voxel of one of the points that lie in the volume. NaN lies nowhere."""
    voxels = np.floor(points.reshape(-1, len(extent)) + 0.5)
    inside = voxels[((voxels >= 0) & (voxels < extent)).all(axis=1)]
    return [int(at) for at in inside[int(chance * len(inside))]] if len(inside) else None


def annotated_voxel(
    samples: Samples, fields: Mapping[str, Field], mask: str, row: int, extent: list[int], seed: int
) -> list[int] | None:
    """Any that does not hold the ignore label, each with the same chance."""
    values, generator = read_whole(samples, mask, row).reshape(-1), np.random.default_rng(seed)
    for count in _TRIES:
        tried = generator.integers(len(values), size=count)
        if len(found := tried[values[tried] != fields[mask].ignore]):
            return unravelled(found[0], extent)
    found = np.flatnonzero(values != fields[mask].ignore)
    return unravelled(generator.choice(found), extent) if len(found) else None


def unravelled(flat: int, extent: list[int]) -> list[int]:
    """The voxel at a flat index, whichever channel that lies in."""
    return [int(at) for at in np.unravel_index(flat % math.prod(extent), extent)]


def is_indexed(fields: Mapping[str, Field], mask: str) -> bool:
    return fields[mask].is_indexed and foreground_key(mask) in fields


def labelled_voxels(samples: Samples, fields: Mapping[str, Field], mask: str, row: int) -> Array:
    """Rows of (class, flat index), with those of each class together."""
    name = foreground_key(mask) if is_indexed(fields, mask) else mask
    values, ignore = read_whole(samples, name, row), fields[mask].ignore
    if name == mask:
        return foreground_index(values, fields[mask])
    return values if ignore is None else values[values[:, 0] != ignore]  # Older lists have it.


def read_whole(samples: Samples, name: str, row: int) -> Array:
    box = whole(samples.shapes(name)[row])
    samples.expect(name, {row: box})
    return samples.read_box(name, row, box)
