"""Check each preprocessing option, and give it one spelling. All raise ValueError."""

from __future__ import annotations

import math
import re
from contextlib import suppress
from typing import Any

import numpy as np

from shardloader.schema import NUMBER_TYPES

MEDIAN = "median"
STANDARDISING = ("zscore", "zscore:nonzero", "ct")
AS_IT_IS = "none"


def orient(given: str) -> str:
    letters = given.upper()
    if sorted(letters.translate(str.maketrans("LPI", "RAS"))) != sorted("RAS"):
        raise ValueError(
            f"orient is {given!r}. Give one letter of each of R/L, A/P and S/I, as in RAS."
        )
    return letters


def spacing(given: Any) -> tuple[float, ...] | str:
    if isinstance(given, str) and given == MEDIAN:
        return MEDIAN
    sizes = _floats(given)
    if len(sizes) not in (1, 3) or not all(0 < mm < math.inf for mm in sizes):
        raise ValueError(
            f"spacing is {given!r}. Give one or three positive millimetres, or {MEDIAN}."
        )
    return sizes


def size(given: Any) -> tuple[int, ...] | str:
    if isinstance(given, str) and re.fullmatch(r"short:[1-9][0-9]*", given):
        return given
    sizes = tuple(np.array(given).ravel().tolist())
    if not (sizes and all(isinstance(n, int) and n > 0 for n in sizes)):
        raise ValueError(
            f"size is {given!r}. Give positive integers (one, or one per axis), or short:N."
        )
    return sizes


def clip(given: Any) -> tuple[float, ...]:
    bounds = _floats(given.split(",") if isinstance(given, str) else given)
    if len(bounds) != 2 or not 0 <= bounds[0] < bounds[1] <= 100:
        raise ValueError(
            f"clip is {given!r}. Give two rising percentiles from 0 to 100, as in 0.5,99.5. "
            "For fixed values, use --normalize window:LO,HI."
        )
    return bounds


def normalize(given: Any) -> str | tuple[str, ...]:
    methods = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not (methods and all(isinstance(method, str) for method in methods)):
        raise TypeError(
            f"normalize is {given!r}. Give one method, such as 'zscore', or a list with one for "
            "each channel."
        )
    for method in methods:
        window_of(method)
    return methods if len(methods) > 1 else methods[0]


def pad_value(given: Any) -> tuple[float, ...]:
    values = _floats(given)
    if not (values and all(map(math.isfinite, values))):
        raise ValueError(f"pad_value is {given!r}. Give a number, or one for each channel.")
    return values


def window_of(method: str) -> tuple[float, ...] | None:
    """The bounds of "window:LO,HI", or None for the other methods."""
    if method in (*STANDARDISING, "minmax", AS_IT_IS):
        return None
    name, _, text = method.partition(":")
    bounds = _floats(text.split(","))
    if name != "window" or len(bounds) != 2 or not -math.inf < bounds[0] < bounds[1] < math.inf:
        raise ValueError(
            f"normalize is {method!r}. Give {', '.join(STANDARDISING)}, minmax, {AS_IT_IS}, or "
            "window:LO,HI with LO below HI, as in window:-1000,400."
        )
    return bounds


def dtype(given: Any) -> str:
    name = str(given).removeprefix("torch.")
    with suppress(TypeError):
        name = np.dtype(name if name in NUMBER_TYPES else given).name
    if name not in NUMBER_TYPES:
        raise ValueError(f"dtype is {given!r}. Choose among {', '.join(NUMBER_TYPES)}.")
    return name


def interpolation(given: str) -> str | None:
    """The default is None, so that it is not recorded."""
    if given not in ("linear", "cubic"):
        raise ValueError(f"interpolation is {given!r}. Choose linear or cubic.")
    return None if given == "linear" else given


def _floats(given: Any) -> tuple[float, ...]:
    """Empty if it is not a number or a list of them."""
    try:
        return tuple(np.array(given, float).ravel().tolist())
    except (TypeError, ValueError):
        return ()


CHECKS = {
    check.__name__: check
    for check in (orient, spacing, size, pad_value, clip, normalize, dtype, interpolation)
}
