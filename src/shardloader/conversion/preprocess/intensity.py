"""Normalise and cast an image's values."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardloader.conversion.preprocess.figures import Foreground
from shardloader.conversion.preprocess.options import window_of
from shardloader.schema import Array, exact_cast


def rescale(
    values: Array,
    method: str | None,
    clip: Sequence[float] | None = None,
    foreground: Foreground | None = None,
) -> Array:
    """One channel, clipped to its `clip` percentiles and normalised by `method`, as float32.

    `foreground` is what "ct" goes by. Under any method, a constant image gives zeros, and so does
    a value that is not a number.
    """
    if values.dtype.kind == "c":
        raise ValueError("complex values cannot be normalised. Take their magnitude first.")
    if method == "zscore:nonzero":
        result, inside = np.zeros(values.shape, np.float32), values != 0
        result[inside] = rescale(values[inside], "zscore", clip)
        return result
    exact = values.astype(np.float64)
    if clip and not foreground and (known := _finite(exact)).size:
        np.clip(exact, *np.percentile(known, clip), out=exact)
    if method is None:
        return exact.astype(np.float32)
    if foreground:
        centre, spread = foreground.mean, foreground.std
        np.clip(exact, foreground.low, foreground.high, out=exact)
    elif window := window_of(method):
        centre, spread = window[0], window[1] - window[0]
        np.clip(exact, *window, out=exact)
    else:
        centre, spread = _own_centre_and_spread(_finite(exact), method)
    if not spread:
        return np.zeros(values.shape, np.float32)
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
