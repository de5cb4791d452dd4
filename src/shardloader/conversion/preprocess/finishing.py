"""From a loaded sample to a stored one: preprocess, transform, and add the internal fields."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from shardloader.conversion.c_order import in_c_order
from shardloader.conversion.preprocess import masks
from shardloader.conversion.preprocess.steps import Preprocess
from shardloader.conversion.run.task import Transform
from shardloader.errors import SourceError
from shardloader.mask_names import MASK
from shardloader.schema import FOREGROUND, SOURCE_AFFINE, SOURCE_SHAPE, Array, as_value
from shardloader.sources.formats.item import Kind


def finish(
    loaded: Any, kind: Kind | None, preprocess: Preprocess | None, transform: Transform | None
) -> dict[str, Any]:
    """`kind` is None for a sample from Python. Raises SourceError, without naming the sample."""
    stored_grid = {}
    if isinstance(loaded, dict) and SOURCE_AFFINE in loaded:  # It comes from other shards.
        stored_grid = {name: loaded[name] for name in (SOURCE_AFFINE, SOURCE_SHAPE)}
        loaded = {name: value for name, value in loaded.items() if name not in stored_grid}
    may_move = transform is not None or (preprocess is not None and preprocess.changes_grid)
    source_grid = _grid(loaded) if may_move else {}
    had_affine = may_move and bool(source_grid or _grid(loaded, any_rank=True))
    if preprocess:
        try:
            loaded = preprocess.apply(*as_arrays(loaded, kind, preprocess))
        except ValueError as error:
            raise SourceError(str(error)) from None
    if transform is not None:
        try:
            loaded = transform(loaded)
        except Exception as error:
            raise SourceError(f"The transform raised {describe(error)}") from error
    sample = {
        name: in_c_order(value) if type(value) is np.ndarray else value
        for name, value in _as_dict(loaded).items()
    }
    mask, image = _array(sample, MASK), _array(sample, "image")
    image_shape = () if image is None else image.shape
    if mask is not None and masks.is_indexable(mask.dtype, mask.shape, image_shape, kind):
        sample[FOREGROUND] = masks.foreground(mask)
    if had_affine and "affine" in sample:
        # A picture among volumes has no grid to go back to, but needs the fields that they have.
        sample |= source_grid or _grid(sample, any_rank=True)
    return sample | stored_grid if "affine" in sample else sample


def as_arrays(
    loaded: Any, kind: Kind | None, preprocess: Preprocess
) -> tuple[dict[str, Any], Kind]:
    """A sample as `Preprocess` takes it. Raises SourceError or ValueError."""
    values = _as_dict(loaded)
    for name, value in values.items():
        with suppress(ValueError):  # The transform may yet make it storable.
            values[name] = as_value(value)
    if kind is not None:
        return values, kind
    kind = _kind_of(values)
    if kind == "picture" and values.get("affine") is not None and preprocess.changes_grid:
        raise ValueError("it has an affine, but its image is not (C, X, Y, Z). Add the C axis.")
    return values, kind


def form_of(sample: Mapping[str, Any]) -> dict[str, str]:
    """What must be alike in all samples of a split, whichever shards they fall into."""
    return {name: _form(value) for name, value in sample.items()}


def _form(value: object) -> str:
    if isinstance(value, str):
        return "text"
    return "bytes" if isinstance(value, bytes) else "numbers"


def check_form(sample: Mapping[str, Any], form: Mapping[str, str] | None) -> None:
    if form and (found := form_of(sample)) != form:
        raise SourceError(
            f"It has the fields {found}, but the first sample has {form}. Give every sample the "
            "same fields."
        )


def describe(error: Exception) -> str:
    """An exception from the user's code, and where it was raised, as one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})."


def _as_dict(sample: object) -> dict[str, Any]:
    if isinstance(sample, Mapping):
        return dict(sample)
    if isinstance(sample, tuple) and hasattr(sample, "_asdict"):
        return dict(sample._asdict())
    if isinstance(sample, tuple) and len(sample) == 2:
        return {"image": sample[0], "label": sample[1]}
    raise SourceError(
        f"It is a {type(sample).__name__}, not a dict or an (image, label) pair. "
        "Pass a transform that returns a dict."
    )


def _array(sample: Mapping[str, Any], name: str) -> Array | None:
    with suppress(KeyError, ValueError):
        if isinstance(value := as_value(sample[name]), np.ndarray):
            return value
    return None


def _grid(sample: object, *, any_rank: bool = False) -> dict[str, Array]:
    """The sample's affine and the extent of its volume, if it has both."""
    if not isinstance(sample, Mapping):
        return {}
    affine = _array(sample, "affine")
    if affine is None or affine.shape != (4, 4):
        return {}
    arrays = (_array(sample, name) for name in ("image", MASK, *sample))
    shapes = [array.shape for array in arrays if array is not None]
    extent: tuple[int, ...] | None = next((shape[1:] for shape in shapes if len(shape) == 4), None)
    if any_rank:
        extent = extent or (*shapes[0][-3:], 1, 1, 1)[:3]
    if extent is None:
        return {}
    return {SOURCE_AFFINE: affine.astype(np.float64), SOURCE_SHAPE: np.array(extent, np.int64)}


def _kind_of(sample: Mapping[str, Any]) -> Kind:
    kinds: dict[int, Kind] = {3: "picture", 4: "volume"}
    return kinds.get(np.ndim(sample.get("image", 0)), "array")
