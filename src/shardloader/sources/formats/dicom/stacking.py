"""Arrange a series' frames on one regular grid, or say why they do not lie on one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats import volumes
from shardloader.sources.formats.dicom.frames import Frame, name_pair
from shardloader.sources.formats.dicom.repeats import sort_repeats, sort_unplaced
from shardloader.sources.formats.item import Refusal

_SAME_PLACE_MM = 0.01
_SAME_DIRECTION = 2e-3


@dataclass(frozen=True)
class Stack:
    slices: list[list[Frame]]  # By position, then by volume.
    affine: Array
    warnings: list[str]


def stack(frames: Sequence[Frame]) -> Stack:
    _check_alike(frames)
    unplaced = [frame for frame in frames if frame.position is None]
    if unplaced and len(unplaced) < len(frames):
        raise Refusal(
            f"has slices without a position, such as {unplaced[0].path.name}", _separate(frames)
        )
    stacked = _by_number(frames) if unplaced else _on_a_grid(frames)
    stacked.warnings.extend(dict.fromkeys(frame.warning for frame in frames if frame.warning))
    if any(map(math.isnan, frames[0].spacing)):
        stacked.warnings.append("has no pixel spacing, so 1 mm is assumed")
    return stacked


def _on_a_grid(frames: Sequence[Frame]) -> Stack:
    first = frames[0]
    assert first.orientation is not None
    normal = np.cross(*first.orientation)
    normal /= np.linalg.norm(normal)
    slices = sort_repeats(_by_position(frames, normal))
    origins = np.array([repeats[0].position for repeats in slices])
    warnings = _image_types(slices[0])
    step = normal * first.spacing[2]
    if len(slices) > 1:
        step = (origins[-1] - origins[0]) / (len(slices) - 1)
        warnings += _check_even(slices, origins, step, normal)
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
        if difference := _difference(first, frame):
            pair = name_pair(first, frame)
            raise Refusal(
                f"is not one volume: slices have different {difference} ({pair})",
                _separate(frames),
            )


def _difference(first: Frame, frame: Frame) -> str | None:
    if frame.size != first.size:
        return "sizes"
    if is_turned(frame, first):
        return "orientations"
    one, other = frame.spacing[:2], first.spacing[:2]
    if one != other and not np.allclose(one, other, rtol=1e-3, equal_nan=True):
        return "pixel spacings"
    return None


def _by_number(frames: Sequence[Frame]) -> Stack:
    warnings = [] if frames[0].warning else [volumes.NO_GEOMETRY]
    if len({frame.path for frame in frames}) > 1:
        warnings.append("is stacked by instance number, and missing slices would go unnoticed")
    slices = [[frame] for frame in sort_unplaced(frames)]
    return Stack(slices, volumes.spacing_affine(frames[0].spacing), warnings)


def _by_position(frames: Sequence[Frame], normal: Array) -> list[list[Frame]]:
    positions = np.array([frame.position for frame in frames])
    heights = positions @ normal
    slices: list[list[Frame]] = []
    previous = None
    for at in np.argsort(heights, kind="stable"):
        if previous is None or heights[at] - heights[previous] > _SAME_PLACE_MM:
            slices.append([])
        elif np.abs(positions[at] - positions[previous]).max() > 10 * _SAME_PLACE_MM:
            pair = name_pair(frames[previous], frames[at])
            raise Refusal(f"is not one volume: slices lie side by side ({pair})", _separate(frames))
        slices[-1].append(frames[at])
        previous = at
    return slices


def _image_types(repeats: list[Frame]) -> list[str]:
    kinds = dict.fromkeys("/".join(frame.marks.get("image type", ())) for frame in repeats)
    if len(kinds) > 1:
        return [f"has several image types, stored as channels in the order {', '.join(kinds)}"]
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
            raise Refusal(
                "is not one volume: its slices are shifted against each other",
                _separate([repeats[0] for repeats in slices]),
            )
        raise Refusal(
            f"has uneven slice gaps, from {gaps.min():.3g} to {gaps.max():.3g} mm "
            f"({gaps[at]:.3g} mm between {name_pair(slices[at][0], slices[at + 1][0])})",
            "Add the missing slices, or resample the series to NIfTI first",
        )
    warnings = []
    if error > max(0.011, 0.02 * gap):
        warnings.append(f"has slices up to {error:.2g} mm off an even spacing, taken for rounding")
    tilt = math.degrees(math.acos(min(gap / float(np.linalg.norm(step)), 1)))
    if tilt > 0.5:
        warnings.append(f"has a gantry tilt of {tilt:.1f} degrees, kept as a shear in its affine")
    return warnings


def _separate(frames: Sequence[Frame]) -> str:
    """The way out for a series that holds several stacks."""
    if len({frame.path for frame in frames}) == len(frames):
        return "Move each stack into a folder of its own"
    return "Convert it with dcm2niix, which can split the stacks within a file"
