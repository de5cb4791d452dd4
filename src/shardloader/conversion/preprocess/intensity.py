"""Normalise and cast an image's values."""

from __future__ import annotations

import math

import numpy as np

from shardloader.schema import Array, exact_cast

# One flag for each channel of `image`. A channel that was filled in with zeros stays zeros.
MODALITY_PRESENT = "modality_present"


def parse_window(method: str) -> tuple[float, float] | None:
    """The bounds of "window:LO,HI", or None for the other methods. Raises ValueError."""
    if method in ("zscore", "minmax"):
        return None
    name, _, bounds = method.partition(":")
    try:
        low, high = map(float, bounds.split(","))
    except ValueError:
        low = high = math.nan
    if name != "window" or not -math.inf < low < high < math.inf:
        raise ValueError(
            f"normalize is {method!r}. Give zscore, minmax or window:LO,HI with LO below HI, "
            "as in window:-1000,400."
        )
    return low, high


def normalize(image: Array, method: str, per_channel: bool) -> Array:
    """As float32. A constant image gives zeros, and so does a value that is not a number."""
    if image.dtype.kind == "c":
        raise ValueError("complex values cannot be normalised. Take their magnitude first.")
    if not per_channel:
        return _normalize(image, method)
    result = np.empty_like(image, np.float32)
    for index, channel in enumerate(image):
        result[index] = _normalize(channel, method)
    return result


def _normalize(image: Array, method: str) -> Array:
    values = image.astype(np.float64)
    if window := parse_window(method):
        centre, spread = window[0], window[1] - window[0]
        np.clip(values, *window, out=values)
    else:
        finite = np.isfinite(values)
        known = values if finite.all() else values[finite]
        if not known.size or (low := known.min()) == (high := known.max()):
            return np.zeros(image.shape, np.float32)
        centre, spread = (known.mean(), known.std()) if method == "zscore" else (low, high - low)
    values -= centre
    values /= spread
    return np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)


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
