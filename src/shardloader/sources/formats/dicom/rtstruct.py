"""DICOM RTSTRUCT: each structure is a set of polygons on the slices of a scan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats import volumes
from shardloader.sources.formats.dicom.files import open_header
from shardloader.sources.formats.dicom.tags import items
from shardloader.sources.formats.item import Header, Item, Piece, Refusal, digest_of

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")  # Points and lines enclose nothing.
_FLAT_VOXELS = 0.25  # How far a contour may leave its plane.
_MARGIN = 2  # So many voxels beside the scan are filled too, to show that a contour leaves it.


class _Structure(NamedTuple):
    name: str
    closed_contours: list[Any]
    has_open_ones: bool


def read_header(item: Item) -> Header:
    dataset, _ = open_header(item.path)
    series = [
        str(one.get("SeriesInstanceUID", "")).strip()
        for frame in items(dataset, "ReferencedFrameOfReferenceSequence")
        for study in items(frame, "RTReferencedStudySequence")
        for one in items(study, "RTReferencedSeriesSequence")
    ]
    structures = list(_structures(dataset))
    warnings = tuple(
        f"has open contours of {one.name!r}, which fill nothing. Close them"
        for one in structures
        if one.has_open_ones
    )
    names = tuple(dict.fromkeys(one.name for one in structures))
    return Header(
        "volume", {}, None, warnings, structures=names, series=tuple(map(digest_of, series))
    )


def read_structures(item: Item, names: Collection[str], scan: Header) -> Iterator[Piece]:
    """A piece for each slice of `scan` that one of the structures `names` is drawn on."""
    assert scan.affine is not None
    to_voxels = np.linalg.inv(scan.affine) @ volumes.LPS_TO_RAS
    for name, contours, _ in _structures(open_header(item.path)[0]):
        if name in names:
            points = [_points(name, contour) for contour in contours]
            polygons = [(one @ to_voxels[:3, :3].T + to_voxels[:3, 3]).round(3) for one in points]
            yield from _pieces(name, polygons, scan)


def _structures(dataset: Any) -> Iterator[_Structure]:
    """Those that have a closed contour."""
    if "ROIContourSequence" not in dataset:
        raise Refusal("is truncated: it has no contours")
    names = {
        int(one.ROINumber): str(one.get("ROIName") or "").strip()
        for one in items(dataset, "StructureSetROISequence")
    }
    for roi in items(dataset, "ROIContourSequence"):
        contours, number = items(roi, "ContourSequence"), int(roi.ReferencedROINumber)
        if closed := [one for one in contours if one.get("ContourGeometricType") in _CLOSED]:
            has_open = any(one.get("ContourGeometricType") == "OPEN_PLANAR" for one in contours)
            yield _Structure(names.get(number) or f"ROI {number}", closed, has_open)


def _points(name: str, contour: Any) -> Array:
    """(N, 3) millimetres. pydicom would make an object of each number, which is far slower."""
    points = np.array(contour.get_item("ContourData").value.strip(b"\0 ").split(b"\\"), np.float64)
    count = int(contour.get("NumberOfContourPoints") or len(points) // 3)
    if len(points) != 3 * count or not np.isfinite(points).all():
        raise Refusal(
            f"is damaged: a contour of {name!r} has {len(points)} numbers for {count} points"
        )
    return points.reshape(-1, 3)


def _pieces(name: str, polygons: Sequence[Array], scan: Header) -> Iterator[Piece]:
    assert scan.affine is not None
    spreads = np.max([np.ptp(polygon, axis=0) for polygon in polygons], axis=0)
    across = 2 if spreads[2] <= _FLAT_VOXELS else int(spreads.argmin())
    if spreads[across] > _FLAT_VOXELS:
        raise Refusal(
            f"has contours of {name!r} that do not lie in the slices of its image",
            "Give it the series that they were drawn on",
        )
    in_plane = [axis for axis in range(3) if axis != across]
    extent = np.array(scan.arrays["image"].shape[1:])[in_plane]
    for number, drawn in _by_slice(polygons, across).items():
        flat = [polygon[:, in_plane] for polygon in drawn]
        low = np.clip(np.floor(np.vstack(flat).min(axis=0)), -_MARGIN, extent).astype(int)
        high = np.clip(np.ceil(np.vstack(flat).max(axis=0)), low, extent + _MARGIN).astype(int)
        inside = fill([polygon - low for polygon in flat], tuple(high - low + 1))
        shift = np.eye(4)
        shift[:3, 3] = np.insert(low, across, number)
        yield Piece(name, np.expand_dims(inside, across), scan.affine @ shift, across)


def _by_slice(polygons: Sequence[Array], across: int) -> dict[int, list[Array]]:
    """Where contours lie closer than the slices do, a slice takes those of the nearest plane.

    A polygon that is given twice counts once. It would otherwise be its own hole.
    """
    slices = defaultdict(list)
    for polygon in {polygon.tobytes(): polygon for polygon in polygons}.values():
        height = float(polygon[:, across].mean())
        slices[round(height)].append((height, polygon))
    chosen = {}
    for number, drawn in slices.items():
        nearest = min((height for height, _ in drawn), key=lambda height: abs(height - number))
        chosen[number] = [one for height, one in drawn if abs(height - nearest) < _FLAT_VOXELS / 2]
    return chosen


def fill(polygons: Sequence[Array], shape: tuple[int, ...]) -> Array:
    """The voxels whose centres lie in an odd number of the polygons: an inner one is a hole.

    Each edge flips all that lies past it, in the rows that it crosses.
    """
    starts = np.vstack(polygons)
    ends = np.vstack([np.roll(polygon, -1, axis=0) for polygon in polygons])
    first, last = np.sort(np.ceil([starts[:, 0], ends[:, 0]]).clip(0, shape[0]).astype(int), axis=0)
    counts = last - first
    edges = np.repeat(np.arange(len(starts)), counts)
    rows = first[edges] + np.arange(len(edges)) - (counts.cumsum() - counts)[edges]
    start, step = starts[edges], (ends - starts)[edges]
    crossings = start[:, 1] + (rows - start[:, 0]) * step[:, 1] / step[:, 0]
    flips = np.zeros((shape[0], shape[1] + 1), np.uint8)
    np.add.at(flips, (rows, np.ceil(crossings.round(6)).clip(0, shape[1]).astype(int)), 1)
    return np.asarray(flips.cumsum(axis=1, dtype=np.uint8)[:, :-1] % 2 == 1)
