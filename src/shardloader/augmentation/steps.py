"""Augment's keywords, checked and brought into one form."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

SPATIAL = ("rotate", "scale", "elastic", "resized_crop", "flip")
# In the order in which they run.
INTENSITY = (
    *("bias_field", "noise", "blur", "brightness", "contrast"),
    *("low_resolution", "inverted_gamma", "gamma"),
)


class _Limits(NamedTuple):
    neutral: float  # The value that changes nothing. A single number is a distance from it.
    lowest: float
    highest: float
    example: str


_RANGES = {
    "scale": _Limits(1, 0.01, 100, "(0.9, 1.1)"),
    "elastic": _Limits(0, 0, 1e4, "(0, 5)"),
    "bias_field": _Limits(0, 0, 10, "(0, 0.3)"),
    "noise": _Limits(0, 0, 1e30, "(0, 0.05)"),
    "blur": _Limits(0, 0, 50, "(0.5, 1)"),
    "brightness": _Limits(1, 0, 100, "(0.75, 1.25)"),
    "contrast": _Limits(1, 0, 100, "(0.75, 1.25)"),
    "low_resolution": _Limits(1, 0.01, 1, "(0.5, 1)"),
    "inverted_gamma": _Limits(1, 0.05, 20, "(0.7, 1.5)"),
    "gamma": _Limits(1, 0.05, 20, "(0.7, 1.5)"),
}


@dataclass(frozen=True)
class AugmentStep:
    """`values` is a range, or the angles, sizes or axes. No axes means all of them."""

    name: str
    values: tuple[Any, ...]
    chance: float
    channel_chance: float


@dataclass(frozen=True)
class AugmentSteps:
    """The steps that an Augment has."""

    given: tuple[AugmentStep, ...]
    keep_thick_slices: bool

    def __iter__(self) -> Iterator[AugmentStep]:
        return iter(self.given)

    def get(self, name: str) -> AugmentStep | None:
        return next((step for step in self.given if step.name == name), None)

    def has(self, *names: str) -> bool:
        return any(step.name in names for step in self.given)

    @property
    def resamples(self) -> bool:
        return self.has("rotate", "scale", "elastic", "resized_crop")

    def output_size(self, size: Sequence[int]) -> tuple[int, ...]:
        """What becomes of a sample or patch of this spatial size."""
        crop = self.get("resized_crop")
        if crop is None:
            return tuple(size)
        return crop.values * len(size) if len(crop.values) == 1 else crop.values

    def check_rank(self, rank: int, subject: str) -> None:
        """Raise ValueError unless the steps suit data with this many spatial axes."""
        if rank not in (2, 3):
            raise ValueError(f"Augment needs 2 or 3 spatial axes, but {subject} has {rank}.")
        for step in self.given:
            if step.name == "flip" and max(step.values, default=0) >= rank:
                way_out = "Give flip=(0,), flip=(1,) or both axes"
            elif step.name in ("rotate", "resized_crop") and len(step.values) not in (1, rank):
                way_out = f"Give one number, as in {step.name}={step.values[-1]}"
            else:
                continue
            raise ValueError(
                f"{step.name} is {step.values}, but {subject} has {rank} spatial axes. {way_out}."
            )

    def check_complex(self, field: str) -> None:
        """Raise ValueError unless the steps suit a complex image."""
        if names := [step.name for step in self.given if step.name in INTENSITY]:
            raise ValueError(
                f"Field {field!r} is complex, and {names[0]} has no meaning for that. Keep to the "
                "spatial steps, or store its magnitude."
            )

    def keywords(self) -> dict[str, Any]:
        """The keywords with which Augment makes these steps."""
        keywords: dict[str, Any] = {}
        for step in self.given:
            is_single = len(step.values) == 1 and step.name != "flip"
            keywords[step.name] = step.values[0] if is_single else step.values or True
        options = {
            "p": {step.name: step.chance for step in self if step.chance < 1},
            "p_channel": {s.name: s.channel_chance for s in self if s.channel_chance < 1},
            "keep_thick_slices": self.keep_thick_slices,
        }
        return keywords | {name: value for name, value in options.items() if value}


def checked_steps(
    keywords: Mapping[str, Any], p: object, p_channel: object, keep_thick_slices: object
) -> AugmentSteps:
    values = {}
    for name, value in keywords.items():
        if name not in SPATIAL + INTENSITY:
            raise TypeError(f"Augment has no step {name!r}. {_choices(name, SPATIAL + INTENSITY)}")
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if not is_left_out(name, value):
            values[name] = _PARSERS.get(name, _range)(name, value)
    if not isinstance(keep_thick_slices, bool):
        raise TypeError(f"keep_thick_slices is {keep_thick_slices!r}. Give True or False.")
    chances = _chances("p", p, list(values))
    per_channel = _chances("p_channel", p_channel, [name for name in values if name in INTENSITY])
    steps = (
        AugmentStep(n, values[n], chances.get(n, 1.0), per_channel.get(n, 1.0)) for n in values
    )
    return AugmentSteps(tuple(steps), keep_thick_slices)


def is_left_out(name: str, value: object) -> bool:
    has_no_axes = name == "flip" and isinstance(value, Sequence) and len(value) == 0
    return value is None or value is False or has_no_axes


def _numbers(name: str, value: Any, wanted: str, kind: type = Real) -> tuple[Any, ...]:
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    if not all(isinstance(item, kind) and not isinstance(item, bool) for item in items):
        raise TypeError(f"{name} is {value!r}. Give {wanted}.")
    if not all(map(math.isfinite, items)):
        raise ValueError(f"{name} is {value!r}. Give {wanted}.")
    return tuple(int(item) if isinstance(item, Integral) else float(item) for item in items)


def _range(name: str, value: Any) -> tuple[float, ...]:
    neutral, lowest, highest, example = _RANGES[name]
    wanted = f"a range (low, high) within {lowest:g} to {highest:g}, such as {name}={example}"
    numbers = _numbers(name, value, wanted)
    if isinstance(value, Real) and numbers[0] >= 0:
        if name == "low_resolution":
            numbers = (numbers[0], max(numbers[0], 1))
        else:
            numbers = (1 - numbers[0], 1 + numbers[0]) if neutral else (0, numbers[0])
        value = f"{value}, which stands for ({numbers[0]:g}, {numbers[1]:g})"
    if len(numbers) != 2 or min(numbers) < lowest or max(numbers) > highest:
        raise ValueError(f"{name} is {value}. Give {wanted}.")
    if numbers[0] > numbers[1]:
        raise ValueError(f"{name} is {value}, a reversed range. Give {name}={numbers[::-1]}.")
    return numbers


def _angles(name: str, value: Any) -> tuple[float, ...]:
    wanted = (
        "the largest angle in degrees, from 0 to 180. rotate=15 turns by -15 to 15 about every "
        "axis, and rotate=(0, 0, 15) about the last of three"
    )
    angles = _numbers(name, value, wanted)
    if len(angles) not in (1, 3) or min(angles) < 0 or max(angles) > 180:
        raise ValueError(f"rotate is {value}. Give {wanted}.")
    return angles


def _sizes(name: str, value: Any) -> tuple[int, ...]:
    wanted = "one positive int, or one for each spatial axis, such as resized_crop=224"
    sizes = _numbers(name, value, wanted, Integral)
    if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
        raise ValueError(f"resized_crop is {value}. Give {wanted}.")
    return sizes


def _axes(name: str, value: Any) -> tuple[int, ...]:
    if value is True:
        return ()
    wanted = "spatial axes from 0 to 2, each once, such as flip=(0,). flip=True means all"
    axes = _numbers(name, value, wanted, Integral)
    if not set(axes) <= {0, 1, 2} or len(set(axes)) < len(axes):
        raise ValueError(f"flip is {value}. Give {wanted}.")
    return tuple(sorted(axes))


_PARSERS = {"rotate": _angles, "resized_crop": _sizes, "flip": _axes}


def _chances(keyword: str, given: object, names: Sequence[str]) -> dict[str, float]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, _chance(keyword, given))
    for name in given:
        if name not in names:
            kind = "step" if keyword == "p" else "intensity step"
            raise ValueError(
                f"{keyword} names {name!r}, but this Augment has no such {kind}. "
                + (_choices(str(name), names) if names else "Add the step, or leave it out.")
            )
    return {name: _chance(f"{keyword}[{name!r}]", chance) for name, chance in given.items()}


def _chance(subject: str, chance: object) -> float:
    message = f"{subject} is {chance!r}. Give a chance from 0 to 1, such as 0.5."
    if not isinstance(chance, Real):
        raise TypeError(message)
    if not 0 <= float(chance) <= 1:
        raise ValueError(message)
    return float(chance)


def _choices(name: str, names: Sequence[str]) -> str:
    close = difflib.get_close_matches(name, names, 1)
    return (f"Did you mean {close[0]}? " if close else "") + f"Choose from {', '.join(names)}."
