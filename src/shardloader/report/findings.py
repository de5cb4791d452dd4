"""Compare the samples' measures, and say what is wrong with each, gravest first."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from shardloader.report.classes import class_names
from shardloader.report.measures import Measures
from shardloader.schema import Array, Field
from shardloader.shards import quality
from shardloader.sources.listing import some

DAMAGED = "unreadable"
SUBJECT_ACROSS_SPLITS = "subject across splits"
EXTREME_VOXELS = "extreme voxels"
STRAY_VALUES = "stray mask values"
DISPLACED = "displaced mask"
ODD_SPACING = "spacing outlier"
ODD_INTENSITY = "intensity outlier"
GRAVEST_FIRST = (
    DAMAGED,
    quality.DUPLICATE_ACROSS_SPLITS,
    SUBJECT_ACROSS_SPLITS,
    quality.NOT_FINITE,
    quality.CONSTANT,
    EXTREME_VOXELS,
    quality.EMPTY_MASK,
    STRAY_VALUES,
    DISPLACED,
    quality.DUPLICATE,
    ODD_SPACING,
    ODD_INTENSITY,
)

# Among more samples of one shape than this, only exact copies are looked for.
MOST_CORRELATED = 20_000
_SAME_SCAN_CORRELATION = 0.999
_CORRELATED_AT_ONCE = 512
_LEAST_TO_COMPARE = 5
_RARE_SHARE = 0.05
_OUTLIER_SIGMAS = 5
_SIGMAS_PER_MAD = 1.4826  # In a normal distribution. MAD is the median absolute deviation.
_LEAST_SPACING_FACTOR = 1.25
_LEAST_RANGE_FACTOR = 3
_LEAST_LEVEL_SHIFT = 1  # Of the median, in units of the image's own range.
# Masks that follow no edges, such as boxes, have a fit of 1, and nothing can be told from it.
_LEAST_COHORT_FIT = 1.15
_SHARE_OF_COHORT_FIT = 0.35
_GOOD_FIT = 1.3
_BEATEN_FIT = 0.8


@dataclass(frozen=True)
class Finding:
    """`kind` is one of GRAVEST_FIRST."""

    kind: str
    detail: str

    @property
    def rank(self) -> int:
        return GRAVEST_FIRST.index(self.kind)

    def __str__(self) -> str:
        return f"{self.kind}: {self.detail}"


@dataclass(frozen=True)
class MeasuredCase:
    """One sample: who it is, and what was measured."""

    key: str
    subject: object
    split: str | None
    measures: Measures


_RowFindings = Iterator[tuple[int, Finding]]


def find_problems(
    cases: Sequence[MeasuredCase], fields: Mapping[str, Field]
) -> list[list[Finding]]:
    """Each case's findings."""
    measures = [case.measures for case in cases]
    checks = [_alone(measures), _duplicates(cases), _leaking_subjects(cases)]
    checks += [_extreme_voxels(measures), _odd_spacing(measures), _odd_intensity(measures)]
    for name in dict.fromkeys(name for one in measures for name in one.masks):
        declared = class_names(measures, name, fields[name])
        checks += [_stray_values(measures, name, declared), _displaced(measures, name)]
    findings: list[list[Finding]] = [[] for _ in cases]
    with np.errstate(all="ignore"):  # The figures may be as wild as the images.
        for row, finding in chain(*checks):
            findings[row].append(finding)
    return [sorted(own, key=lambda finding: finding.rank) for own in findings]


def format_axes(sizes: Sequence[float]) -> str:
    """A shape or a spacing, as in 1x1x2.5."""
    return "x".join(f"{size:.4g}" if isinstance(size, float) else str(size) for size in sizes)


def _alone(measures: Sequence[Measures]) -> _RowFindings:
    for row, one in enumerate(measures):
        if one.damage:
            yield row, Finding(DAMAGED, one.damage)
        if one.constant:
            yield row, Finding(quality.CONSTANT, some(one.constant, 5))
        if one.not_finite:
            yield row, Finding(quality.NOT_FINITE, f"in {one.not_finite:,} of the image's values")
        if one.masks and not any(mask.voxels for mask in one.masks.values()):
            yield row, Finding(quality.EMPTY_MASK, "no voxel has a class")
        if not all(0 < size < np.inf for size in one.spacing):
            yield row, Finding(ODD_SPACING, f"{format_axes(one.spacing)} mm is not possible")


def _duplicates(cases: Sequence[MeasuredCase]) -> _RowFindings:
    """Equal images, and images that are equal but for their scale or type."""
    firsts: dict[int | None, int] = {}
    originals = {
        row: firsts.setdefault(case.measures.digest, row)
        for row, case in enumerate(cases)
        if case.measures.digest is not None
    }
    by_shape = defaultdict(list)
    for row in firsts.values():
        if (probes := cases[row].measures.probes) is not None:
            by_shape[cases[row].measures.shape].append((row, probes))
    for members in by_shape.values():
        if 1 < len(members) <= MOST_CORRELATED:
            rows, all_probes = zip(*members, strict=True)
            for row, match in zip(rows, _first_match(np.array(all_probes)), strict=True):
                originals[row] = originals[rows[match]]
    groups = defaultdict(list)
    for row, original in originals.items():
        groups[originals[original]].append(row)
    for group in groups.values():
        if len(group) > 1:
            yield from _describe_copies(cases, group)


def _first_match(probes: Array) -> list[int]:
    """For each row, the first that correlates with it, which may be itself."""
    matches: list[int] = []
    for first in range(0, len(probes), _CORRELATED_AT_ONCE):
        end = first + _CORRELATED_AT_ONCE
        correlations = probes[first:end] @ probes[:end].T
        matches += (correlations > _SAME_SCAN_CORRELATION).argmax(axis=1).tolist()
    return matches


def _describe_copies(cases: Sequence[MeasuredCase], group: list[int]) -> _RowFindings:
    one_of_each_split = {cases[row].split: row for row in reversed(group)}
    leaks = len(one_of_each_split) > 1
    kind = quality.DUPLICATE_ACROSS_SPLITS if leaks else quality.DUPLICATE
    for row in group:
        if leaks:
            other = next(r for split, r in one_of_each_split.items() if split != cases[row].split)
        else:
            other = group[1] if row == group[0] else group[0]
        exact = cases[row].measures.digest == cases[other].measures.digest
        detail = f"{'the same' if exact else 'nearly the same'} image as {cases[other].key}"
        if leaks:
            detail += f" in {cases[other].split}"
        if len(group) > 2:
            detail += f" and {len(group) - 2:,} more"
        yield row, Finding(kind, detail)


def _leaking_subjects(cases: Sequence[MeasuredCase]) -> _RowFindings:
    splits = defaultdict(set)
    for case in cases:
        splits[case.subject].add(str(case.split))
    for row, case in enumerate(cases):
        if case.subject not in (None, "") and len(splits[case.subject]) > 1:
            names = " and ".join(sorted(splits[case.subject]))
            yield row, Finding(SUBJECT_ACROSS_SPLITS, f"{case.subject} is in {names}")


def _extreme_voxels(measures: Sequence[Measures]) -> _RowFindings:
    sparse = Counter(
        part for one in measures for part, found in one.extremes.items() if found.may_be_sparse
    )
    meant_sparse = {part for part, count in sparse.items() if count > max(len(measures) / 2, 1)}
    for row, one in enumerate(measures):
        details = [
            f"{found.count:,} in {part}, as far out as {found.value:.4g}, "
            f"where the others are from {found.low:.4g} to {found.high:.4g}"
            for part, found in one.extremes.items()
            if found.count and not (found.may_be_sparse and part in meant_sparse)
        ]
        if details:
            yield row, Finding(EXTREME_VOXELS, some(details, 3))


def _odd_spacing(measures: Sequence[Measures]) -> _RowFindings:
    # Sorted, so that a sagittal scan is like an axial one.
    spacings = np.array([sorted(one.spacing) or [np.nan] * 3 for one in measures])
    logs = _logarithm(spacings)
    odd = np.any([_outliers(axis, np.log(_LEAST_SPACING_FACTOR)) for axis in logs.T], axis=0)
    if odd.any():
        typical = format_axes(np.nanmedian(spacings, axis=0).tolist())
        for row in np.flatnonzero(odd).tolist():
            detail = f"{format_axes(measures[row].spacing)} mm, where {typical} is typical"
            yield row, Finding(ODD_SPACING, detail)


def _odd_intensity(measures: Sequence[Measures]) -> _RowFindings:
    channels = max(len(one.intensities) for one in measures)
    for channel in range(channels):
        figures = np.full((len(measures), 3), np.nan)
        for row, one in enumerate(measures):
            if channel < len(one.intensities):
                found = one.intensities[channel]
                if found.low < found.high:  # A constant channel has a finding of its own.
                    figures[row] = found.low, found.median, found.high
        if np.isnan(figures).all():
            continue
        low, _, high = np.nanmedian(figures, axis=0)
        ranges = figures[:, 2] - figures[:, 0]
        odd = _outliers(_logarithm(ranges), np.log(_LEAST_RANGE_FACTOR))
        odd |= _outliers(figures[:, 1] / ranges, _LEAST_LEVEL_SHIFT)
        for row in np.flatnonzero(odd).tolist():
            detail = f"channel {channel} has " if channels > 1 else ""
            detail += f"values from {figures[row, 0]:.4g} to {figures[row, 2]:.4g}"
            yield row, Finding(ODD_INTENSITY, f"{detail}, where {low:.4g} to {high:.4g} is typical")


def _stray_values(
    measures: Sequence[Measures], name: str, declared: Collection[float]
) -> _RowFindings:
    masks = {row: one.masks[name] for row, one in enumerate(measures) if name in one.masks}
    known, reason = set(declared), "not among the dataset's mask classes"
    if not declared:
        counts = Counter(value for mask in masks.values() for value in mask.values)
        labelled = sum(bool(mask.values) for mask in masks.values())
        rare = max(_RARE_SHARE * labelled, 1) if labelled >= _LEAST_TO_COMPARE else 0
        known = {value for value, count in counts.items() if count > rare}
        reason = "rare in the other masks"
    for row, mask in masks.items():
        if stray := [f"{value:g}" for value in mask.values if value not in known]:
            yield row, Finding(STRAY_VALUES, f"{name} has {some(stray, 5)} ({reason})")


def _displaced(measures: Sequence[Measures], name: str) -> _RowFindings:
    both = {row: one for row, one in enumerate(measures) if name in one.masks and one.shape}
    off_grid = [row for row, one in both.items() if one.masks[name].shape != one.shape]
    if 2 * len(off_grid) < len(both):  # Otherwise this mask is meant to have a grid of its own.
        for row in off_grid:
            mask, image = format_axes(both[row].masks[name].shape), format_axes(both[row].shape)
            yield row, Finding(DISPLACED, f"{name} is {mask}, but the image {image}")
    not_constant = {row: one for row, one in both.items() if one.digest is not None}
    fits = {row: fit for row, one in not_constant.items() if (fit := one.masks[name].fit)}
    if len(fits) < _LEAST_TO_COMPARE:
        return
    typical = float(np.median([fit.over_typical for fit in fits.values()]))
    if typical < _LEAST_COHORT_FIT:
        return
    least = min(1 + _SHARE_OF_COHORT_FIT * (typical - 1), _GOOD_FIT)
    for row, fit in fits.items():
        if fit.over_best < _BEATEN_FIT:
            yield row, Finding(DISPLACED, f"{name} fits the image better when {fit.best_move}")
        elif fit.over_typical < least:
            detail = f"fit {fit.over_typical:.2f}, where {typical:.2f} is typical"
            yield row, Finding(DISPLACED, f"{name} does not follow the image's edges ({detail})")


def _outliers(values: Array, least_gap: float) -> Array:
    """Far from the median, and nearly alone there: a second scanner is no outlier. NaN is none."""
    known = np.sort(values[np.isfinite(values)])
    if len(known) < _LEAST_TO_COMPARE:
        return np.zeros(len(values), bool)
    median = np.median(known)
    sigma = _SIGMAS_PER_MAD * np.median(np.abs(known - median))
    far = np.abs(values - median) > max(least_gap, _OUTLIER_SIGMAS * sigma)
    reach = least_gap / 2
    company = known.searchsorted(values + reach, "right") - known.searchsorted(values - reach)
    odd: Array = far & (company <= max(_RARE_SHARE * len(known), 2))
    return odd


def _logarithm(values: Array) -> Array:
    logs: Array = np.log(np.where((values > 0) & (values < np.inf), values, np.nan))
    return logs
