"""Which of a folder's DICOM files belong together, and what to call each series."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydicom.uid import UID

from shardloader.sources.formats.dicom.files import frame_count, open_header
from shardloader.sources.formats.dicom.frames import frames_of, is_tiled
from shardloader.sources.formats.dicom.stacking import is_turned
from shardloader.sources.formats.dicom.tags import FrameTags, values
from shardloader.sources.formats.item import Found, Item, Refusal, digest_of, name_under
from shardloader.sources.formats.reading import explain
from shardloader.sources.formats.signatures import extension_of, placeholder

_SERIES_TAGS = ("PatientID", "StudyInstanceUID", "SeriesInstanceUID", "SeriesNumber")
_PLACE_TAGS = ("ImagePositionPatient", "PerFrameFunctionalGroupsSequence")
_KIND_TAGS = ("ImageType", "SeriesDescription", "ProtocolName")
_GRID_TAGS = ("Rows", "Columns", "ImageOrientationPatient")
_OTHER_TAGS = ("SOPClassUID", "Modality", "NumberOfFrames", "BitsAllocated")
_TAGS = (*_SERIES_TAGS, *_PLACE_TAGS, *_KIND_TAGS, *_GRID_TAGS, *_OTHER_TAGS)
# MR scanners seldom put LOCALIZER in ImageType, and each vendor has its own word.
_OVERVIEW = re.compile(
    r"locali[sz]|scout|survey|pilot|projection|(?:3|three|tri).?pl|(?<![a-z])(?:loc|mip)(?![a-z])",
    re.IGNORECASE,
)
_SLICED_MODALITIES = ("CT", "MR", "PT")
_STRUCTURE_SETS = {"SEG": "seg", "RTSTRUCT": "rtstruct"}  # The format, by modality.


class _SeriesId(NamedTuple):
    """The values of _SERIES_TAGS."""

    patient: str
    study: str
    uid: str
    number: str


@dataclass(frozen=True)
class _File:
    path: Path
    series: _SeriesId
    stacks: bool  # False for radiographs, clips and screenshots, which each stand alone.
    localizer: bool
    named_overview: bool
    position: tuple[float, ...]  # Empty unless the file is a single slice.
    grid: tuple[object, ...]  # What the slices of one volume have in common.


def group_series(root: Path, paths: Sequence[Path]) -> Found:
    found = Found()
    series: dict[_SeriesId, list[_File]] = defaultdict(list)
    for path in paths:
        try:
            file = _identify(root, path)
        except Exception as error:  # pydicom raises every kind there is.
            found.problems.append((path, explain(error, "DICOM") + "."))
            continue
        if isinstance(file, str):
            found.ignored.append((path, file))
        elif isinstance(file, Item):
            found.structure_sets.append(file)
        else:
            series[file.series].append(file)

    groups: list[list[_File]] = []
    for files in _join_split_series(list(series.values())):
        stack = [file for file in files if file.stacks]
        scan = [file for file in stack if not file.localizer]
        if _is_overview(scan):
            scan = []
        aside = [file for file in stack if file.localizer or not scan]
        found.localizers += [_item(root, [file], Counter(), alone=False) for file in aside]
        groups += [[file] for file in files if not file.stacks] + ([scan] if scan else [])

    numbers = Counter(group[0].series.number for group in groups if len(group) > 1)
    # One sound file among broken ones does not stand for its folder.
    alone = len(groups) == 1 and not (found.problems and len(groups[0]) == 1)
    found.items = [_item(root, group, numbers, alone=alone) for group in groups]
    found.warnings += _about_loose_slices([group[0] for group in groups if len(group) == 1])
    return found


def _about_loose_slices(files: Sequence[_File]) -> Iterator[str]:
    """Slices that share no id may be of several people, so they are not joined. But say so."""
    positions = defaultdict(list)
    for file in files:
        if len(file.position) == 3:
            positions[file.grid].append(file.position)
    for own in positions.values():
        along = np.array(own)[np.argsort(np.array(own)[:, np.ptp(own, axis=0).argmax()])]
        steps = np.diff(along, axis=0)
        if len(own) > 2 and np.ptp(steps, axis=0).max() < np.abs(steps[0]).max() / 10:
            yield (
                f"{files[0].path.parent} holds {len(own)} slices that line up like one volume, but "
                "share no patient and series or study, so each is a sample. If they are one scan, "
                "give them one PatientID and one SeriesInstanceUID."
            )


def _join_split_series(series: list[list[_File]]) -> list[list[_File]]:
    """Some scanners and anonymisers give each slice a series UID of its own, and ITK a study UID.

    Slices that share the other one are joined.
    """
    by_study = _joined(series, lambda ids: (ids.patient, ids.study, ids.number))
    return _joined(by_study, lambda ids: (ids.patient, ids.uid) if ids.uid else ids)


def _joined(series: list[list[_File]], common: Callable[[_SeriesId], object]) -> list[list[_File]]:
    whole = []
    pieces: dict[object, list[list[_File]]] = defaultdict(list)
    for files in series:
        first = files[0]
        if first.position and all(file.position == first.position for file in files):
            pieces[common(first.series), first.grid].append(files)
        else:
            whole.append(files)
    for alike in pieces.values():
        if len({files[0].position for files in alike}) > 1:
            shared = min(files[0].series for files in alike)
            whole.append([replace(file, series=shared) for files in alike for file in files])
        else:
            whole += alike
    return whole


def _is_overview(files: Sequence[_File]) -> bool:
    """A name alone proves little, so the slices must also face several ways."""
    if not all(file.named_overview for file in files):
        return False
    try:
        frames = [one for file in files for one in frames_of(file.path, open_header(file.path)[0])]
    except Exception:  # Reading the series will report it.
        return False
    return any(is_turned(frame, frames[0]) for frame in frames)


def _identify(root: Path, path: Path) -> _File | Item | str:
    """The file's place in a series, the structure set that it is, or why it is not an image."""
    if cause := placeholder(path):
        raise Refusal(cause)
    dataset, bytes_left = open_header(path, _TAGS)
    sop_class = dataset.get("SOPClassUID") or dataset.file_meta.get("MediaStorageSOPClassUID")
    modality = str(dataset.get("Modality", ""))
    if modality in _STRUCTURE_SETS:
        # With its extension, so that it never has the name of a scan.
        return Item(_STRUCTURE_SETS[modality], name_under(root, path), path, (path,))
    if modality == "RTDOSE":  # It has pixels, but would be misread as a scan.
        return "a DICOM dose grid"
    if not dataset.get("Rows"):
        if not sop_class:
            raise Refusal("is truncated, or is not DICOM: it does not say what it holds")
        if "Image Storage" in UID(sop_class).name:
            raise Refusal("is truncated: it ends before its image is described")
        return "DICOM without an image"
    if not bytes_left and sop_class and not _needs_pixels(UID(sop_class), dataset):
        return "DICOM without an image"
    one_frame = frame_count(dataset) == 1
    placed = "PerFrameFunctionalGroupsSequence" in dataset or (
        one_frame and bool(dataset.get("ImagePositionPatient"))
    )
    screenshot = bool(sop_class) and "Secondary Capture" in UID(sop_class).name
    tags = FrameTags.of(dataset)
    one_slice = one_frame and not is_tiled(dataset)
    cosines = [round(cosine, 2) for cosine in tags.hints("ImageOrientationPatient")]
    description = str(dataset.get("SeriesDescription", ""))
    return _File(
        path,
        _SeriesId(*(str(dataset.get(tag) or "").strip() for tag in _SERIES_TAGS)),
        stacks=placed or (one_frame and modality in _SLICED_MODALITIES and not screenshot),
        localizer="LOCALIZER" in values(dataset.get("ImageType")),
        named_overview=any(_OVERVIEW.search(str(dataset.get(tag, ""))) for tag in _KIND_TAGS),
        position=tuple(tags.hints("ImagePositionPatient")) if one_slice else (),
        grid=(dataset.Rows, dataset.get("Columns"), *cosines, description),
    )


def _needs_pixels(sop_class: UID, dataset: Any) -> bool:
    """Spectra, raw data and private files such as Philips' XX_* have rows but are no images."""
    if sop_class.is_private or "Spectroscopy" in sop_class.name or "Raw Data" in sop_class.name:
        return False
    return "Image Storage" in sop_class.name or "BitsAllocated" in dataset


def _item(root: Path, group: list[_File], numbers: Counter[str], *, alone: bool) -> Item:
    """A series that is `alone` takes its folder's name. `numbers` counts the folder's series."""
    first, folder = group[0], group[0].path.parent
    path, name = folder, name_under(root, folder)
    if not alone and len(group) == 1:
        path, name = first.path, name_under(root, first.path, extension_of(first.path))
    elif not alone:
        number = first.series.number
        # Never the UID itself, which can be traced back to the patient.
        suffix = (
            number if number.isdigit() and numbers[number] == 1 else digest_of(*first.series)[:8]
        )
        name = name_under(root, folder / f"series-{suffix}")
    patient, study, series, _ = first.series
    return Item(
        "dicom",
        name,
        path,
        tuple(file.path for file in group),
        subject=digest_of(patient) if patient else None,
        study=digest_of(patient, study) if study else None,
        series=digest_of(*first.series) if series and first.stacks else None,
    )
