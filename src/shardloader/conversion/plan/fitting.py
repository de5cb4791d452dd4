"""Measure the training split for --spacing median and --normalize ct, or take recorded figures."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from shardloader.conversion.messages import progress_bar, warn
from shardloader.conversion.plan.plan import FileSamples, UnreadSamples
from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.preprocess.figures import Figures, Foreground, Sketch, pool_sketches
from shardloader.conversion.preprocess.finishing import Finisher
from shardloader.conversion.preprocess.options import MEDIAN
from shardloader.conversion.preprocess.steps import Preprocess, kind_of
from shardloader.conversion.run.task import Attempt, TaskRunner
from shardloader.errors import SourceError
from shardloader.schema import Array
from shardloader.sources.layouts import words
from shardloader.sources.listing import some

Member = TypeVar("Member")

_CT_PERCENTILES = (0.5, 99.5)
# The quantiles kept of each scan: as many as fit the total, within these bounds.
_QUANTILES_IN_ALL, _FEWEST_QUANTILES, _MOST_QUANTILES = 10_000_000, 200, 100_000
_TASKS = 256


def training_members(by_split: Mapping[str | None, Sequence[Member]]) -> list[Member]:
    training = [split for split in by_split if words.is_training_split(split)]
    if not training:
        raise SourceError(
            "--spacing median and --normalize ct take their figures from the training split, but "
            f"the splits are {some(by_split)}. Name one train, or pass --preprocess-like."
        )
    return [member for split in training for member in by_split[split]]


def fit_to_files(
    steps: Preprocess, finisher: Finisher, training: Sequence[Recipe], runner: TaskRunner | None
) -> Preprocess:
    """Without a `runner`, as in a dry run, only what headers tell is measured."""
    found = _Measurements()
    if steps.spacing == MEDIAN:
        for recipe in training:
            found.add_grid(steps, recipe.constants.get("affine"), recipe.kind)
    if "ct" in steps.methods and runner:
        found.sketches = _read_all(steps, finisher, training, FileSamples, runner).sketches
    return replace(steps, figures=found.figures(steps, has_voxels=runner is not None))


def fit_to_samples(
    steps: Preprocess,
    finisher: Finisher,
    training: Sequence[Member],
    unread: Callable[[Sequence[Member]], UnreadSamples],
    runner: TaskRunner,
) -> Preprocess:
    """For a source without headers, whose training samples must all be read."""
    return replace(
        steps, figures=_read_all(steps, finisher, training, unread, runner).figures(steps)
    )


@dataclass
class _Measurements:
    """`sketches` has a list for each image field and channel."""

    voxel_sizes: list[Array] = field(default_factory=list)
    axis_orders: set[tuple[int, ...]] = field(default_factory=set)
    sketches: dict[tuple[str, int], list[Sketch]] = field(default_factory=dict)

    def add_grid(self, steps: Preprocess, affine: Any, kind: str) -> None:
        self.voxel_sizes.append(steps.voxel_size(affine, kind))
        self.axis_orders.add(tuple(np.abs(affine[:3, :3]).argmax(axis=0)))

    def add(self, other: _Measurements) -> None:
        self.voxel_sizes += other.voxel_sizes
        self.axis_orders |= other.axis_orders
        for channel, sketches in other.sketches.items():
            self.sketches.setdefault(channel, []).extend(sketches)

    def figures(self, steps: Preprocess, *, has_voxels: bool = True) -> Figures:
        spacing = self._median(steps) if steps.spacing == MEDIAN else None
        wanted = "ct" in steps.methods and has_voxels
        return Figures(spacing, self._foreground(steps) if wanted else {})

    def _median(self, steps: Preprocess) -> tuple[float, ...]:
        if not self.voxel_sizes:
            raise SourceError("--spacing median needs training volumes that have an affine.")
        if len(self.axis_orders) > 1 and not steps.orient:
            mixed = "The training scans order their axes differently, so --spacing median mixes"
            warn([f"{mixed} unlike directions. Add --orient RAS."])
        # Six digits: headers keep single precision, and 0.8 reads better than 0.800000011.
        return tuple(float(f"{mm:.6g}") for mm in np.median(self.voxel_sizes, axis=0))

    def _foreground(self, steps: Preprocess) -> dict[str, list[Foreground]]:
        if not self.sketches or not all(self.sketches.values()):
            raise SourceError(
                "--normalize ct measures each channel under the training masks, and found no "
                "labelled voxel there. Without masks, use --normalize window:LO,HI, or --clip "
                "0.5,99.5 --normalize zscore. For new scans, pass --preprocess-like."
            )
        foreground = defaultdict(list)
        for (name, _), sketches in sorted(self.sketches.items()):
            foreground[name].append(pool_sketches(sketches, steps.clip or _CT_PERCENTILES))
        return dict(foreground)


@dataclass(frozen=True)
class _Measure:
    """A sample that cannot be read has no say. It is reported when it is converted."""

    preprocess: Preprocess
    finisher: Finisher
    samples: UnreadSamples
    quantiles: int

    @property
    def steps(self) -> int:
        return len(self.samples)

    def __call__(self, attempt: Attempt) -> _Measurements:
        found = _Measurements()
        for step in attempt.steps_that_never_crashed(self.steps):
            with suppress(SourceError, ValueError):
                loaded, kind = self.samples.load(step, attempt.user)
                loaded = self.finisher.file_reader().read_early(loaded, attempt.user.transform)
                found.add(self._one(loaded, kind))
        return found

    def _one(self, loaded: Any, kind: Any) -> _Measurements:
        found, steps = _Measurements(), self.preprocess
        sample, fields = self.finisher.arrays(loaded, kind)
        kind = kind or kind_of(fields)
        if steps.spacing == MEDIAN:
            found.add_grid(steps, sample.get("affine"), kind)
        if "ct" in steps.methods:
            for name, channels in steps.labelled_values(sample, fields, kind).items():
                for index, values in enumerate(channels):
                    sketch = Sketch.of(values.real, self.quantiles)
                    found.sketches[name, index] = [sketch] if sketch else []
        return found


def _read_all(
    steps: Preprocess,
    finisher: Finisher,
    training: Sequence[Member],
    unread: Callable[[Sequence[Member]], UnreadSamples],
    runner: TaskRunner,
) -> _Measurements:
    count = len(training)
    quantiles = min(max(_QUANTILES_IN_ALL // (count or 1), _FEWEST_QUANTILES), _MOST_QUANTILES)
    size = math.ceil(count / _TASKS) or 1
    starts = range(0, count, size)
    tasks = [
        _Measure(steps, finisher, unread(training[at : at + size]), quantiles) for at in starts
    ]
    found = _Measurements()
    with progress_bar("measuring", count, "samples") as advance:
        for part in runner.run(tasks, advance):
            found.add(part)
    return found
