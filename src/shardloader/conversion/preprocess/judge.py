"""Settle the fields of one sample at a time, by the rules that later settle the whole folder."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from shardloader.roles.coordinates import width_of
from shardloader.roles.grid import Grid
from shardloader.roles.guess import Hints, Origin, settled
from shardloader.schema import COORDINATE_ROLES, VOXEL_ROLES, Array, Field, as_value, is_internal
from shardloader.sources.formats.item import Kind

Shaped = tuple[tuple[int, ...], np.dtype[Any]]

_ORIGINS: dict[Kind | None, Origin] = {"array": "arrays", None: "python"}
_MOST_REMEMBERED = 1024
_WITHOUT_AXES = (str, bytes, int, float, np.generic)


class Judge:
    """`kind` is None for a sample from Python, or from a transform."""

    def __init__(self, hints: Hints) -> None:
        self.hints = hints
        self._verdicts: dict[object, dict[str, Field]] = {}  # Most samples are like another.

    def fields(self, arrays: Mapping[str, Shaped], kind: Kind | None) -> Mapping[str, Field]:
        """Raises ValueError if a stated role does not fit."""
        key = kind, *arrays.items()
        if key not in self._verdicts:
            if len(self._verdicts) >= _MOST_REMEMBERED:
                self._verdicts.clear()
            found = {name: Field.of_array(dtype, shape) for name, (shape, dtype) in arrays.items()}
            hints = replace(self.hints, origin=_ORIGINS.get(kind, "files"))
            self._verdicts[key] = settled(found, hints)
        return self._verdicts[key]

    def before_transform(self, sample: Mapping[str, Any], kind: Kind | None) -> Mapping[str, Field]:
        """Of the arrays with voxels. The transform may yet put the others right."""
        return self.fields(_shapes(self._without_rows(_arrays_in(sample))), kind)

    def conformed(
        self, sample: Mapping[str, Any], kind: Kind | None, *, skip_vectors: bool = False
    ) -> tuple[dict[str, Any], Mapping[str, Field]]:
        """With what stated roles ask for: channels first, and points or boxes as floats.

        `skip_vectors` spares judging a sample such as a text's tokens, each of another length.
        """
        arrays, changed = _arrays_in(sample), {}
        is_anything_stated = self.hints.roles or self.hints.ignore_label
        if skip_vectors and not is_anything_stated and all(a.ndim == 1 for a in arrays.values()):
            return dict(sample), {}
        if stated := {name: role for name, role in self.hints.roles.items() if name in sample}:
            for name in stated.keys() - arrays.keys():
                if stated[name] != "other":
                    raise ValueError(f"{name!r} is no array, so its role cannot be {stated[name]}.")
            fields = self.fields(_shapes(self._without_rows(arrays)), kind)
            for name, role in stated.items():
                if role in COORDINATE_ROLES:
                    grid = Grid.of(fields)
                    changed[name] = _as_rows(arrays[name], width_of(role, grid.rank if grid else 0))
                elif role in VOXEL_ROLES and fields[name].channel_axis == "last":
                    changed[name] = np.moveaxis(arrays[name], -1, 0)
                elif role in VOXEL_ROLES and hasattr(sample[name], "getbands"):  # PIL's.
                    changed[name] = np.moveaxis(np.atleast_3d(arrays[name]), -1, 0)
        return {**sample, **changed}, self.fields(_shapes(arrays | changed), kind)

    def _without_rows(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        roles = self.hints.roles
        return {
            name: one for name, one in arrays.items() if roles.get(name) not in COORDINATE_ROLES
        }


def array_in(sample: Mapping[str, Any], name: str) -> Array:
    return np.asarray(as_value(sample[name]))


def _arrays_in(sample: Mapping[str, Any]) -> dict[str, Array]:
    """The values with axes. What cannot be stored is left for the transform or the writer."""
    arrays = {}
    for name, value in sample.items():
        if isinstance(value, _WITHOUT_AXES) or not isinstance(name, str):
            continue
        with suppress(ValueError):
            if not is_internal(name) and (array := array_in(sample, name)).ndim:
                arrays[name] = array
    return arrays


def _shapes(arrays: Mapping[str, Array]) -> dict[str, Shaped]:
    return {name: (array.shape, array.dtype) for name, array in arrays.items()}


def _as_rows(values: Array, width: int) -> Array:
    """As floats, which NaN can pad. An empty list has neither a width nor a type of its own."""
    values = values.reshape(0, width) if values.shape == (0,) else values
    is_plain_float = values.dtype.kind == "f" and values.size
    return values if is_plain_float or values.dtype.kind in "bc" else values.astype(np.float32)
