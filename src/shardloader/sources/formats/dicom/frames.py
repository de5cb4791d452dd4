"""The slices that one DICOM file holds: one, many frames, or the tiles of a mosaic."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats import volumes
from shardloader.sources.formats.dicom.files import frame_count
from shardloader.sources.formats.dicom.marks import Marks, marks_of
from shardloader.sources.formats.dicom.scaling import Scaling, scaling_of
from shardloader.sources.formats.dicom.tags import FrameTags, Private, items, values
from shardloader.sources.formats.item import Refusal

_MEASURES = "PixelMeasuresSequence/"
_PIXEL_SPACINGS = (
    _MEASURES + "PixelSpacing",
    "FramePixelDataPropertiesSequence/ImagerPixelSpacing",
    "NominalScannedPixelSpacing",
    "ImagePlanePixelSpacing",
)
_POSITIONS = (
    "PlanePositionSequence/ImagePositionPatient",
    "PlanePositionVolumeSequence/ImagePositionVolume",
)
_ORIENTATIONS = (
    "PlaneOrientationSequence/ImageOrientationPatient",
    "PlaneOrientationVolumeSequence/ImageOrientationVolume",
)
# In the order in which the standard nests them.
_SPECT_VECTORS = ("EnergyWindowVector", "RRIntervalVector", "TimeSlotVector", "SliceVector")
_CENTIMETRES = 3  # An ultrasound region's code for its units.
_PHILIPS_COPY = Private(0x2005, "Philips MR Imaging DD 005", 0x0F)
_UIH_TILES = Private(0x0065, "Image Private Header", 0x51)
_ONE_POSITION = "gives one position for all its frames, so its affine holds only the voxel size"
_BY_PROBE = "is placed relative to the ultrasound probe, so left, front and top are unknown"
_BY_PHILIPS_COPY = "has only Philips' private positions, which may be half a voxel off"
_KEEP_PRIVATE_TAGS = "Export it again with its private tags, or convert it with dcm2niix"


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice. Geometry is in DICOM's LPS millimetres."""

    path: Path
    index: int  # Among the file's frames, or its tiles.
    instance_number: float
    size: tuple[int, int]  # Columns, then rows.
    position: Array | None
    orientation: Array | None  # (2, 3): along a row, then down a column.
    spacing: tuple[float, float, float]  # Between columns, rows and, nominally, slices.
    scaling: Scaling
    marks: Marks
    warning: str | None = None  # What is doubtful about its geometry.


def frames_of(path: Path, dataset: Any) -> list[Frame]:
    count, tags = frame_count(dataset), FrameTags.of(dataset)
    if count > 1 and "TotalPixelMatrixRows" in dataset:
        raise Refusal(
            f"is a slide of {dataset.TotalPixelMatrixRows} x {dataset.TotalPixelMatrixColumns} "
            f"pixels in {count} tiles, which are no slices of a volume",
            "Export the regions that you need as TIFF or PNG",
        )
    if groups := items(dataset, "PerFrameFunctionalGroupsSequence"):
        if len(groups) != count:
            raise Refusal(f"has {count} frames but describes {len(groups)}")
        return [_frame(path, index, tags.with_groups(group)) for index, group in enumerate(groups)]
    first, image_type = _frame(path, 0, tags), values(dataset.get("ImageType"))
    if "MOSAIC" in image_type:
        return _siemens_tiles(first, dataset)
    if "VFRAME" in image_type:
        return _united_imaging_tiles(first, tags)
    if "SliceVector" in dataset or {"RECON TOMO", "RECON GATED TOMO"} & set(image_type):
        return _spect_slices(first, tags)
    if count == 1:
        return [first]
    if first.position is not None:
        first = replace(first, position=None, warning=_ONE_POSITION)
    return [replace(first, index=index) for index in range(count)]


def is_tiled(dataset: Any) -> bool:
    return bool({"MOSAIC", "VFRAME"} & set(values(dataset.get("ImageType"))))


def name_pair(one: Frame, other: Frame) -> str:
    if one.path == other.path:
        return f"frames {one.index + 1} and {other.index + 1} of {one.path.name}"
    return f"{one.path.name} and {other.path.name}"


def _frame(path: Path, index: int, tags: FrameTags) -> Frame:
    position, orientation = _placement(tags)
    warning = _BY_PROBE if position is not None and not tags.values(_POSITIONS[0]) else None
    if position is None and (copies := tags.private_items(_PHILIPS_COPY)):
        position, orientation = _placement(tags.with_item(copies[0]))
        warning = None if position is None else _BY_PHILIPS_COPY
    pitch = tags.numbers(*_PIXEL_SPACINGS) or _ultrasound_spacing(tags.dataset)
    pitch = [mm if mm > 0 else math.nan for mm in pitch] or [math.nan]
    return Frame(
        path,
        index,
        instance_number=(tags.hints("InstanceNumber") or [0.0])[0],
        size=(int(tags.dataset.Columns), int(tags.dataset.Rows)),
        position=position,
        orientation=orientation,
        spacing=(pitch[-1], pitch[0], abs(_slice_step(tags)) or 1.0),
        scaling=scaling_of(tags),
        marks=marks_of(tags),
        warning=warning,
    )


def _placement(tags: FrameTags) -> tuple[Array | None, Array | None]:
    """The position and the orientation. A position is of no use alone."""
    position, cosines = tags.numbers(*_POSITIONS), tags.numbers(*_ORIENTATIONS)
    orientation = np.reshape(cosines, (2, 3)) if len(cosines) == 6 else None
    # Anonymisers write zeros.
    if orientation is None or np.linalg.norm(np.cross(*orientation)) < 0.5:
        return None, None
    return (np.array(position) if len(position) == 3 else None), orientation


def _slice_step(tags: FrameTags) -> float:
    """Negative if the slices run against their normal, and 0 if the file does not say."""
    spacing = tags.hints(_MEASURES + "SpacingBetweenSlices")
    thickness = tags.hints(_MEASURES + "SliceThickness")
    return next(filter(None, spacing + thickness), 0.0)


def _ultrasound_spacing(dataset: Any) -> list[float]:
    """Between rows and columns, if all regions of the screen that show tissue have one scale."""
    scales = {
        (abs(region.get("PhysicalDeltaY") or 0), abs(region.get("PhysicalDeltaX") or 0))
        for region in items(dataset, "SequenceOfUltrasoundRegions")
        if region.get("PhysicalUnitsXDirection") == _CENTIMETRES
        and region.get("PhysicalUnitsYDirection") == _CENTIMETRES
    }
    return [10 * centimetres for centimetres in scales.pop()] if len(scales) == 1 else []


def _spect_slices(first: Frame, tags: FrameTags) -> list[Frame]:
    """Only the first slice is placed. Vectors give each frame's slice, time slot and so on."""
    count = frame_count(tags.dataset)
    vectors = {name: found for name in _SPECT_VECTORS if (found := tags.numbers(name))}
    if odd := [name for name, vector in vectors.items() if len(vector) != count]:
        raise Refusal(f"has {count} frames, but its {odd[0]} describes {len(vectors[odd[0]])}")
    slice_numbers = vectors.pop("SliceVector", range(1, count + 1))

    detectors = tags.values("DetectorInformationSequence")
    origin, orientation = _placement(tags.with_item(detectors[0]) if detectors else tags)
    step, warning = _slice_step(tags), None
    if origin is None or orientation is None:
        # These axes leave only the voxel size in the affine.
        origin, orientation = np.zeros(3), volumes.LPS_TO_RAS[:2, :3]
        step, warning = abs(step), volumes.NO_GEOMETRY
    if not step:
        step, warning = 1.0, warning or "has no slice spacing, so 1 mm is assumed"
    normal = np.cross(*orientation)
    return [
        replace(
            first,
            index=index,
            position=origin + (number - 1) * step * normal,
            orientation=orientation,
            marks={"dimension index": tuple(vector[index] for vector in vectors.values())},
            warning=warning,
        )
        for index, number in enumerate(slice_numbers)
    ]


def _united_imaging_tiles(sheet: Frame, tags: FrameTags) -> list[Frame]:
    """A private sequence places each tile. Unlike Siemens' sheets, these may not be square."""
    tiles = tags.private_items(_UIH_TILES)
    frames = [_frame(sheet.path, index, tags.with_item(tile)) for index, tile in enumerate(tiles)]
    across = _tiles_across(len(tiles))
    down = math.ceil(len(tiles) / across) if tiles else 0
    if (
        not tiles
        or any(frame.position is None for frame in frames)
        or frame_count(tags.dataset) != 1
        or sheet.size[0] % across
        or sheet.size[1] % down
    ):
        raise Refusal(
            "is a United Imaging mosaic without the tags that say how to unpack it",
            _KEEP_PRIVATE_TAGS,
        )
    size = (sheet.size[0] // across, sheet.size[1] // down)
    return [replace(frame, size=size) for frame in frames]


def _siemens_tiles(sheet: Frame, dataset: Any) -> list[Frame]:
    """Siemens tiles a volume's slices into one sheet, and places the sheet by its centre."""
    from nibabel.nicom import csareader

    try:
        private = csareader.get_csa_header(dataset)
        count, normal = csareader.get_n_mosaic(private), csareader.get_slice_normal(private)
    except Exception:  # Missing or scrambled by an anonymiser, in any number of ways.
        count = normal = None
    gap = float(dataset.get("SpacingBetweenSlices") or 0)
    across = _tiles_across(count or 0)
    if (
        sheet.position is None
        or sheet.orientation is None
        or normal is None
        or not (across and gap > 0 and frame_count(dataset) == 1)
        or any(side % across for side in sheet.size)
    ):
        raise Refusal(
            "is a Siemens mosaic without the header that says how to unpack it", _KEEP_PRIVATE_TAGS
        )
    size = (sheet.size[0] // across, sheet.size[1] // across)
    margin = (np.subtract(sheet.size, size) / 2 * sheet.spacing[:2]) @ sheet.orientation
    return [
        replace(
            sheet, index=index, size=size, position=sheet.position + margin + index * gap * normal
        )
        for index in range(count)
    ]


def _tiles_across(count: int) -> int:
    return math.isqrt(count - 1) + 1 if count > 0 else 0
