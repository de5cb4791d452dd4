"""Augment's keywords, checked and made into steps."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from shardloader.augmentation.draws import Streams, key_of, mixed
from shardloader.augmentation.step import IntensityStep, SpatialStep, Step
from shardloader.augmentation.steps import STEPS
from shardloader.augmentation.steps.normalize import Normalize
from shardloader.augmentation.steps.resized_crop import CropArea, ResizedCrop
from shardloader.schema import Array


@dataclass(frozen=True)
class Recipe:
    """The steps that an Augment has, in the order in which they run."""

    steps: tuple[Step, ...]
    keep_thick_slices: bool

    @classmethod
    def of(
        cls, keywords: Mapping[str, Any], p: object, p_channel: object, keep_thick_slices: object
    ) -> Recipe:
        """Raises TypeError or ValueError with what to type."""
        kinds = {kind.name: kind for kind in STEPS} | {CropArea.name: CropArea}
        parsed = {}
        for name, value in keywords.items():
            if name not in kinds:
                raise TypeError(f"Augment has no step {name!r}. {_choices(name, list(kinds))}")
            if isinstance(value, np.ndarray | np.generic):
                value = value.tolist()
            if not is_left_out(value) and (values := kinds[name].parse(value)) is not None:
                parsed[name] = values
        _check_sizes(parsed)
        if not isinstance(keep_thick_slices, bool):
            raise TypeError(f"keep_thick_slices is {keep_thick_slices!r}. Give True or False.")
        areas = parsed.pop(CropArea.name, None)
        by_chance = [name for name in parsed if kinds[name].is_random]
        by_channel = [name for name in parsed if issubclass(kinds[name], IntensityStep)]
        chances = _chances("p", p, by_chance, "random step")
        channel_chances = _chances("p_channel", p_channel, by_channel, "intensity step")
        steps = {
            name: kinds[name](values, chances.get(name, 1.0), channel_chances.get(name, 1.0))
            for name, values in parsed.items()
        }
        if areas and isinstance(crop := steps[ResizedCrop.name], ResizedCrop):
            steps[crop.name] = replace(crop, areas=areas)
        return cls(tuple(steps.values()), keep_thick_slices)

    @cached_property
    def spatial(self) -> list[SpatialStep]:
        return [step for step in self.steps if isinstance(step, SpatialStep)]

    @cached_property
    def intensity(self) -> list[IntensityStep]:
        return [step for step in self.steps if isinstance(step, IntensityStep)]

    @cached_property
    def normalize(self) -> Normalize | None:
        return next((step for step in self.steps if isinstance(step, Normalize)), None)

    def keywords(self) -> dict[str, Any]:
        """Those with which Augment makes this recipe."""
        options = {
            "p": {step.name: step.chance for step in self.steps if step.chance < 1},
            "p_channel": {s.name: s.channel_chance for s in self.steps if s.channel_chance < 1},
            "keep_thick_slices": self.keep_thick_slices,
        }
        arguments = {name: value for step in self.steps for name, value in step.keywords().items()}
        return arguments | {name: value for name, value in options.items() if value}

    @cached_property
    def _keys_and_chances(self) -> tuple[Array, Array]:
        keys = np.array([key_of(step.name) for step in self.steps], np.uint64)
        return keys[:, np.newaxis], np.array([step.chance for step in self.steps])[:, np.newaxis]

    def drawn(self, draws: Array) -> tuple[Streams, Array]:
        """Each step's stream for each draw, and whether the step is taken: both (steps, N)."""
        keys, chances = self._keys_and_chances
        keys = mixed(mixed(draws) ^ keys)
        count = 1 + max((step.numbers for step in self.spatial), default=0)
        streams = Streams.of(keys, count, keys)
        return streams, streams.shares[..., 0] < chances

    def taken(self, draw: int) -> list[str]:
        """The names of the steps that a sample with this draw gets."""
        _, taken = self.drawn(np.array([draw], np.uint64))
        return [step.name for step, is_taken in zip(self.steps, taken, strict=True) if is_taken]


def is_left_out(value: object) -> bool:
    return value is None or value is False


def _check_sizes(parsed: Mapping[str, object]) -> None:
    if "crop_area" in parsed and "resized_crop" not in parsed:
        raise ValueError("crop_area says how much resized_crop takes. Add resized_crop=224.")
    for name in ("resize", "center_crop"):
        if name in parsed and "resized_crop" in parsed:
            raise ValueError(
                f"resized_crop and {name} both set the output's size. Train with resized_crop, "
                "and evaluate with a second Augment that has resize and center_crop."
            )


def _chances(keyword: str, given: object, names: Sequence[str], kind: str) -> dict[str, float]:
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, _chance(keyword, given))
    for name in given:
        if name not in names:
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
