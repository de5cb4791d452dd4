"""Arrange a series' frames on one regular grid, or say why they do not lie on one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats import volumes
from shardloader.sources.formats.dicom.frames import Frame
from shardloader.sources.formats.item import Refusal

_SAME_PLACE_MM = 0.01
_SAME_DIRECTION = 2e-3
_SEPARATE = "Move each stack into a folder of its own"


@dataclass(frozen=True)
class Stack:
    slices: list[list[Frame]]  # By position, then by time or echo.
    affine: Array
    warnings: list[str]


def stack(frames: Sequence[Frame]) -> Stack:
    _check_alike(frames)
    first = frames[0]
    unplaced = [frame for frame in frames if frame.position is None]
    if len(unplaced) == len(frames):
        return _by_number(frames)
    if unplaced:
        raise Refusal(f"has slices without a position, such as {unplaced[0].path.name}", _SEPARATE)
    assert first.orientation is not None
    normal = np.cross(*first.orientation)
    normal /= np.linalg.norm(normal)
    slices = _by_position(frames, normal)
    origins = np.array([repeats[0].position for repeats in slices])
    warnings = _check_repeats(slices)
    step = normal * first.spacing[2]
    if len(slices) > 1:
        step = (origins[-1] - origins[0]) / (len(slices) - 1)
        warnings += _check_even(slices, origins, step, normal)
    if any(map(math.isnan, first.spacing)):
        warnings.append("has no pixel spacing, so 1 mm is assumed")
    in_plane = first.orientation * np.nan_to_num(first.spacing[:2], nan=1.0)[:, None]
    affine = volumes.affine_from_axes(np.vstack([in_plane, step]), origins[0])
    return Stack(slices, volumes.LPS_TO_RAS @ affine, warnings)


def is_turned(one: Frame, other: Frame) -> bool:
    if one.orientation is None or other.orientation is None:
        return False
    return bool(np.abs(one.orientation - other.orientation).max() > _SAME_DIRECTION)


def _check_alike(frames: Sequence[Frame]) -> None:
    first = frames[0]
    for frame in frames:
        difference = "orientations" if is_turned(frame, first) else None
        if frame.size != first.size:
            difference = "sizes"
        elif frame.spacing[:2] != first.spacing[:2] and not np.allclose(
            frame.spacing[:2], first.spacing[:2], rtol=1e-3, equal_nan=True
        ):
            difference = difference or "pixel spacings"
        if difference:
            raise Refusal(
                f"is not one volume: slices have different {difference} ({_pair(first, frame)})",
                _SEPARATE,
            )


def _by_number(frames: Sequence[Frame]) -> Stack:
    warnings = [volumes.NO_GEOMETRY]
    ordered = sorted(frames, key=lambda frame: (frame.when, frame.index))
    if len({frame.path for frame in frames}) > 1:
        if len({(frame.when, frame.index) for frame in frames}) < len(frames):
            raise Refusal("has neither positions nor distinct instance numbers to order its slices")
        warnings.append("is stacked by instance number, and missing slices would go unnoticed")
    return Stack(
        [[frame] for frame in ordered], volumes.spacing_affine(frames[0].spacing), warnings
    )


def _by_position(frames: Sequence[Frame], normal: Array) -> list[list[Frame]]:
    positions = np.array([frame.position for frame in frames])
    heights = positions @ normal
    slices: list[list[Frame]] = []
    previous = None
    for at in np.argsort(heights, kind="stable"):
        if previous is None or heights[at] - heights[previous] > _SAME_PLACE_MM:
            slices.append([])
        elif np.abs(positions[at] - positions[previous]).max() > 10 * _SAME_PLACE_MM:
            pair = _pair(frames[previous], frames[at])
            raise Refusal(f"is not one volume: slices lie side by side ({pair})", _SEPARATE)
        slices[-1].append(frames[at])
        previous = at
    for repeats in slices:
        repeats.sort(key=lambda frame: (frame.contrast, frame.when, frame.index))
    return slices


def _check_repeats(slices: list[list[Frame]]) -> list[str]:
    """Every position must have been scanned equally often, and no file may be there twice."""
    for repeats in slices:
        seen: dict[object, Frame] = {}
        for frame in repeats:
            twin = seen.setdefault((frame.instance, frame.when, frame.index), frame)
            if twin is not frame:
                raise Refusal(
                    f"holds the same image twice ({_pair(twin, frame)})", "Remove the copy"
                )
    fewest, most = min(slices, key=len), max(slices, key=len)
    if len(fewest) != len(most):
        raise Refusal(
            f"is incomplete or mixes stacks: it has {len(most)} images at the position of "
            f"{most[0].path.name}, but {len(fewest)} at that of {fewest[0].path.name}",
            "Export the whole series again, or remove the extra images",
        )
    contrasts = dict.fromkeys("/".join(frame.contrast) for frame in most)
    if len(contrasts) > 1:
        return [f"has several image types, stored as channels in the order {', '.join(contrasts)}"]
    return []


def _check_even(slices: list[list[Frame]], origins: Array, step: Array, normal: Array) -> list[str]:
    gap = float(step @ normal)
    regular = origins[0] + np.arange(len(origins))[:, None] * step
    error = float(np.linalg.norm(origins - regular, axis=1).max())
    # Scanners round positions, some to a tenth of a millimetre.
    if error > min(0.2 * gap, max(0.11, 0.02 * gap)):
        gaps = np.diff(origins @ normal)
        at = int(np.abs(gaps - np.median(gaps)).argmax())
        if np.ptp(gaps) < _SAME_PLACE_MM:
            raise Refusal("is not one volume: its slices are shifted against each other", _SEPARATE)
        raise Refusal(
            f"has uneven slice gaps, from {gaps.min():.3g} to {gaps.max():.3g} mm "
            f"({gaps[at]:.3g} mm between {_pair(slices[at][0], slices[at + 1][0])})",
            "Add the missing slices, or resample the series to NIfTI first",
        )
    warnings = []
    if error > max(0.011, 0.02 * gap):
        warnings.append(f"has slices up to {error:.2g} mm off an even spacing, taken for rounding")
    tilt = math.degrees(math.acos(min(gap / float(np.linalg.norm(step)), 1)))
    if tilt > 0.5:
        warnings.append(f"has a gantry tilt of {tilt:.1f} degrees, kept as a shear in its affine")
    return warnings


def _pair(one: Frame, other: Frame) -> str:
    if one.path == other.path:
        return f"frames {one.index + 1} and {other.index + 1} of {one.path.name}"
    return f"{one.path.name} and {other.path.name}"
