"""DICOM segmentations: binary, fractional, or a label map. Each frame says where it lies."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats import volumes
from shardloader.sources.formats.dicom import decoding
from shardloader.sources.formats.dicom.files import frame_count, open_header, open_whole
from shardloader.sources.formats.dicom.frames import Frame, frames_of
from shardloader.sources.formats.dicom.tags import FrameTags, items
from shardloader.sources.formats.item import ArrayInfo, Header, Item, Piece, Refusal, digest_of

_SEGMENT_OF_FRAME = "SegmentIdentificationSequence/ReferencedSegmentNumber"
_SPACING = "PixelMeasuresSequence/SpacingBetweenSlices"
_SAME_PLACE_MM = 0.01
_IN_PLANE = 2e-3  # The cosine between a frame's normal and an axis that lies in its plane.


def read_header(item: Item) -> Header:
    dataset, bytes_left = open_header(item.path)
    decoding.check_decodable(dataset, bytes_left)
    if not dataset.file_meta.TransferSyntaxUID.is_little_endian:  # Its bits' order is ambiguous.
        raise Refusal("is a big-endian segmentation", "Export it again as little-endian")
    frame = ArrayInfo.of((1, dataset.Columns, dataset.Rows, 1), np.uint8)
    series = (one.get("SeriesInstanceUID") for one in items(dataset, "ReferencedSeriesSequence"))
    return Header(
        "volume",
        {"image": frame},  # No more is held at once.
        structures=tuple(dict.fromkeys(_names(dataset).values())),
        series=tuple(digest_of(str(uid).strip()) for uid in series if uid),
    )


def read_structures(item: Item, names: Collection[str], scan: Header) -> Iterator[Piece]:
    """A piece for each frame that shows one of the structures `names`."""
    dataset = open_whole(item.path)
    wanted = {number: name for number, name in _names(dataset).items() if name in names}
    frames, shared = frames_of(item.path, dataset), FrameTags.of(dataset)
    groups = items(dataset, "PerFrameFunctionalGroupsSequence")
    if len(groups) != frame_count(dataset) or any(frame.position is None for frame in frames):
        raise Refusal("does not say where its frames lie in the patient", "Export it as NIfTI")
    is_label_map = dataset.get("SegmentationType") == "LABELMAP"
    half = int(dataset.get("MaximumFractionalValue") or 1) / 2
    thickness = _thickness(frames, scan, has_spacing=bool(shared.hints(_SPACING)))
    for frame, group in zip(frames, groups, strict=True):
        own = wanted if is_label_map else shared.with_groups(group).numbers(_SEGMENT_OF_FRAME)
        if not (numbers := [int(number) for number in own if number in wanted]):
            continue
        pixels = decoding.decode_frame(dataset, frame.index).T[..., np.newaxis]
        for number in numbers:
            if (inside := pixels == number if is_label_map else pixels >= half).any():
                yield Piece(wanted[number], inside, _affine(frame, thickness), across=2)


def _names(dataset: Any) -> dict[int, str]:
    """By number. A label map's background is none."""
    background = (0, dataset.get("PixelPaddingValue"))
    return {
        int(segment.SegmentNumber): str(segment.get("SegmentLabel") or "").strip()
        or f"Segment {segment.SegmentNumber}"
        for segment in items(dataset, "SegmentSequence")
        if segment.SegmentNumber not in background
    }


def _affine(frame: Frame, thickness: float) -> Array:
    assert frame.orientation is not None and frame.position is not None
    if np.isnan(frame.spacing[:2]).any():
        raise Refusal("has no pixel spacing", "Export it again")
    in_plane = frame.orientation * np.array(frame.spacing[:2])[:, np.newaxis]
    affine = volumes.LPS_TO_RAS @ volumes.affine_from_axes(in_plane, frame.position)
    affine[:3, 2] *= thickness
    return affine


def _thickness(frames: Sequence[Frame], scan: Header, *, has_spacing: bool) -> float:
    """Blank frames are left out, so the gaps say only how thick a frame is at most.

    A frame that is parallel to the scan's slices fills at least one of them.
    """
    assert scan.affine is not None
    affines = [_affine(frame, 1) for frame in frames]
    normal, axes = affines[0][:3, 2], scan.affine[:3, :3]
    gaps = np.diff(np.sort([normal @ affine[:3, 3] for affine in affines]))
    steps = np.abs(normal @ axes)
    is_parallel = np.count_nonzero(steps > _IN_PLANE * np.linalg.norm(axes, axis=0)) == 1
    stated, gaps = frames[0].spacing[2], gaps[gaps > _SAME_PLACE_MM]
    if not is_parallel:
        return float(min([stated, *gaps]))
    # Slices may overlap, so a mere thickness counts only if two frames lie that close.
    is_shown = gaps.size and (has_spacing or gaps.min() < stated + _SAME_PLACE_MM)
    return float(max(steps.max(), min([stated, *gaps]) if is_shown else 0))
