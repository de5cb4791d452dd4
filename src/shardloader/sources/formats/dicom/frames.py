"""The slices that one DICOM file holds: one, many frames, or the tiles of a mosaic."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats.dicom.files import values
from shardloader.sources.formats.item import Refusal


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice. Geometry is in DICOM's LPS millimetres."""

    path: Path
    index: int  # Among the file's frames, or its tiles.
    instance: str
    size: tuple[int, int]  # Columns, then rows.
    position: Array | None
    orientation: Array | None  # (2, 3): along a row, then down a column.
    spacing: tuple[float, float, float]  # Between columns, rows and, nominally, slices.
    slope: float
    intercept: float
    contrast: tuple[str, ...]  # Magnitude, phase and the like.
    when: tuple[float, ...]  # Orders the frames that share a position.


def frames_of(path: Path, dataset: Any) -> list[Frame]:
    count = frame_count(dataset)
    shared = values_of_sequence(dataset, "SharedFunctionalGroupsSequence")[:1]
    own = values_of_sequence(dataset, "PerFrameFunctionalGroupsSequence")
    if own and len(own) != count:
        raise Refusal(f"has {count} frames but describes {len(own)}")
    if own:
        return [_frame(path, i, _Tags(dataset, [own[i], *shared])) for i in range(count)]
    first = _frame(path, 0, _Tags(dataset, shared))
    if is_mosaic(dataset):
        return _tiles(first, dataset)
    if count == 1:
        return [first]
    return [replace(first, index=index, position=None) for index in range(count)]


def frame_count(dataset: Any) -> int:
    return max(int(dataset.get("NumberOfFrames") or 1), 1)


def values_of_sequence(dataset: Any, keyword: str) -> list[Any]:
    return list(dataset.get(keyword) or ())


def is_mosaic(dataset: Any) -> bool:
    return "MOSAIC" in values(dataset.get("ImageType"))


@dataclass(frozen=True)
class _Tags:
    """A frame's tags: from its own functional groups, the shared ones, or the file's top level."""

    dataset: Any
    groups: list[Any]

    def values(self, sequence: str, keyword: str) -> list[Any]:
        for group in self.groups:
            for entry in values_of_sequence(group, sequence)[:1]:
                if found := values(entry.get(keyword)):
                    return found
        return values(self.dataset.get(keyword))

    def numbers(self, sequence: str, keyword: str) -> list[float]:
        numbers = [float(value) for value in self.values(sequence, keyword)]
        if not all(map(math.isfinite, numbers)):
            raise Refusal(f"has {keyword} {numbers}, which is not a number")
        return numbers

    def rank(self, sequence: str, keyword: str) -> float:
        """For sorting only, so a malformed value does no harm."""
        try:
            return (self.numbers(sequence, keyword) or [0.0])[0]
        except (ValueError, Refusal):
            return 0.0


def _frame(path: Path, index: int, tags: _Tags) -> Frame:
    dataset, measures, content = tags.dataset, "PixelMeasuresSequence", "FrameContentSequence"
    position = tags.numbers("PlanePositionSequence", "ImagePositionPatient")
    cosines = tags.numbers("PlaneOrientationSequence", "ImageOrientationPatient")
    orientation = np.reshape(cosines, (2, 3)) if len(cosines) == 6 else None
    if orientation is not None and np.linalg.norm(np.cross(*orientation)) < 0.5:
        orientation = None  # Anonymisers write zeros.
    pitch = tags.numbers(measures, "PixelSpacing") or tags.numbers(measures, "ImagerPixelSpacing")
    pitch = [mm if mm > 0 else math.nan for mm in pitch] or [math.nan]
    gap = tags.rank(measures, "SpacingBetweenSlices") or tags.rank(measures, "SliceThickness")
    rescale = "PixelValueTransformationSequence"
    kind = tags.values("MRImageFrameTypeSequence", "ComplexImageComponent")
    return Frame(
        path,
        index,
        instance=str(dataset.get("SOPInstanceUID") or ""),
        size=(int(dataset.Columns), int(dataset.Rows)),
        position=np.array(position) if len(position) == 3 and orientation is not None else None,
        orientation=orientation,
        spacing=(pitch[-1], pitch[0], abs(gap) or 1.0),
        slope=(tags.numbers(rescale, "RescaleSlope") or [1.0])[0] or 1.0,
        intercept=(tags.numbers(rescale, "RescaleIntercept") or [0.0])[0],
        contrast=tuple(map(str, kind or values(dataset.get("ImageType"))[2:])),
        when=(
            tags.rank(content, "TemporalPositionIndex"),
            tags.rank(content, "TemporalPositionIdentifier"),
            tags.rank("MREchoSequence", "EffectiveEchoTime") or tags.rank(content, "EchoTime"),
            tags.rank(content, "InstanceNumber"),
            tags.rank(content, "AcquisitionNumber"),
            tags.rank(content, "TriggerTime"),
            *tags.numbers(content, "DimensionIndexValues"),
        ),
    )


def _tiles(sheet: Frame, dataset: Any) -> list[Frame]:
    """Siemens tiles a volume's slices into one sheet, and places the sheet by its centre."""
    from nibabel.nicom import csareader

    try:
        private = csareader.get_csa_header(dataset)
        count, normal = csareader.get_n_mosaic(private), csareader.get_slice_normal(private)
    except Exception:  # Missing or scrambled by an anonymiser, in any number of ways.
        count = normal = None
    gap = float(dataset.get("SpacingBetweenSlices") or 0)
    across = math.isqrt(count - 1) + 1 if count and count > 0 else 0
    if (
        sheet.position is None
        or sheet.orientation is None
        or normal is None
        or not (across and gap > 0 and frame_count(dataset) == 1)
        or any(side % across for side in sheet.size)
    ):
        raise Refusal(
            "is a Siemens mosaic without the header that says how to unpack it",
            "Export it again with its private tags, or convert it with dcm2niix",
        )
    size = (sheet.size[0] // across, sheet.size[1] // across)
    margin = (np.subtract(sheet.size, size) / 2 * sheet.spacing[:2]) @ sheet.orientation
    return [
        replace(
            sheet, index=index, size=size, position=sheet.position + margin + index * gap * normal
        )
        for index in range(count)
    ]
