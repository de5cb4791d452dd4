"""Normalise and cast an image's values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardloader.conversion.preprocess.figures import Foreground
from shardloader.conversion.preprocess.options import AS_IT_IS, window_of
from shardloader.schema import Array, exact_cast


def rescale(
    values: Array,
    padding: Array,
    method: str,
    clip: Sequence[float] | None,
    foreground: Foreground | None,
) -> tuple[Array, Array]:
    """One channel, clipped to its `clip` percentiles and normalised by `method`, as float32.

    `padding` is changed alike, but has no say in the statistics. `foreground` is what "ct" goes by.
    Under any method, a constant image gives zeros, and so does a value that is not a number.
    """
    if values.dtype.kind == "c":
        raise ValueError("complex values cannot be normalised. Take their magnitude first.")
    if method == "zscore:nonzero":
        result, inside = np.zeros(values.shape, np.float32), values != 0
        result[inside], scaled = rescale(values[inside], padding, "zscore", clip, None)
        return result, np.where(padding != 0, scaled, 0)
    exact, padding = values.astype(np.float64), padding.astype(np.float64)

    def limit(low: float, high: float) -> None:
        for array in (exact, padding):
            np.clip(array, low, high, out=array)

    if clip and method != "ct" and (known := _finite(exact)).size:
        limit(*np.percentile(known, clip))
    if method == AS_IT_IS:
        return exact.astype(np.float32), padding.astype(np.float32)
    if method == "ct" and foreground:
        centre, spread = foreground.mean, foreground.std
        limit(foreground.low, foreground.high)
    elif window := window_of(method):
        centre, spread = window[0], window[1] - window[0]
        limit(*window)
    else:
        centre, spread = _own_centre_and_spread(_finite(exact), method)
    return _standardised(exact, centre, spread), _standardised(padding, centre, spread)


def _standardised(exact: Array, centre: float, spread: float) -> Array:
    if not spread:
        return np.zeros(exact.shape, np.float32)
    exact -= centre
    exact /= spread
    return np.nan_to_num(exact.astype(np.float32), copy=False, posinf=0, neginf=0)


def _finite(values: Array) -> Array:
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]


def _own_centre_and_spread(known: Array, method: str) -> tuple[float, float]:
    if not known.size or (low := known.min()) == (high := known.max()):
        return 0, 0
    return (known.mean(), known.std()) if method == "zscore" else (low, high - low)


def cast(image: Array, dtype: str) -> Array:
    """Round to `dtype`. A value out of its range raises ValueError; it never wraps around."""
    target = np.dtype(dtype)
    if image.dtype.kind == "c" and target.kind != "c":
        raise ValueError(f"complex values do not fit {dtype}. Choose complex64.")
    if image.dtype.kind == "f" and target.kind in "iu":
        image = np.rint(image)
    try:
        return exact_cast(image, target)
    except ValueError as error:
        raise ValueError(f"{error}. Choose a wider --dtype, or --normalize first.") from None
