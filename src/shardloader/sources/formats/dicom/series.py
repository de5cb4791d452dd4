"""Read a DICOM series as one volume."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.errors import SourceError
from shardloader.schema import Array, common_dtype
from shardloader.sources.formats import volumes
from shardloader.sources.formats.dicom import decoding, scaling
from shardloader.sources.formats.dicom.copies import CopyFinder
from shardloader.sources.formats.dicom.files import open_header, open_whole
from shardloader.sources.formats.dicom.frames import Frame, frames_of, is_tiled
from shardloader.sources.formats.dicom.stacking import Stack, stack
from shardloader.sources.formats.item import Colours, Header, Item, Refusal, digest_of
from shardloader.sources.formats.reading import explain
from shardloader.sources.listing import some


@dataclass(frozen=True)
class _Series:
    header: Header
    slices: list[list[Frame]]  # By position, then by volume.
    scales: dict[Frame, scaling.Scale]
    inverted: bool  # High values are dark.


def read_header(item: Item) -> Header:
    return _survey(item).header


def read(item: Item, colours: Colours) -> dict[str, Array]:
    series = _survey(item)
    image = series.header.arrays["image"]
    channels, columns, rows, depth = image.shape
    repeats = len(series.slices[0])
    voxels = np.empty((repeats, channels // repeats, depth, rows, columns), image.dtype)
    padding = np.zeros(voxels.shape, bool)  # Takes no memory until it is written to.
    padded = set()
    places: dict[Path, list[tuple[Frame, int, int]]] = defaultdict(list)
    for z, frames in enumerate(series.slices):
        for repeat, frame in enumerate(frames):
            places[frame.path].append((frame, repeat, z))
    faults = _Faults()
    for path, wanted in places.items():
        with faults.of(path):
            dataset = open_whole(path)
            planes = _planes(dataset, columns, rows)
            for frame, repeat, z in wanted:
                stored = np.moveaxis(planes[frame.index], -1, 0)
                voxels[repeat, :, z] = series.scales[frame].apply(stored)
                if (outside := scaling.padding_in(stored, dataset)) is not None:
                    padding[repeat, :, z] = outside
                    padded.add(repeat)
    faults.refuse()
    for repeat in padded:
        _darken(voxels[repeat], padding[repeat], series.inverted)
    return {"image": voxels.reshape(channels, depth, rows, columns).transpose(0, 3, 2, 1)}


def _survey(item: Item) -> _Series:
    stored_dtypes: dict[Frame, np.dtype[Any]] = {}
    channel_counts, series_uids, study_uids, inverted = set(), set(), set(), False
    faults = _Faults()
    for path in item.files:
        with faults.of(path):
            dataset, bytes_left = open_header(path)
            decoding.check_decodable(dataset, bytes_left)
            stored_dtypes |= dict.fromkeys(frames_of(path, dataset), decoding.dtype_of(dataset))
            channel_counts.add(decoding.channels_of(dataset))
            series_uids.add(str(dataset.get("SeriesInstanceUID")).strip())
            study_uids.add(str(dataset.get("StudyInstanceUID")))
            modality = str(dataset.get("Modality", ""))
            inverted |= dataset.get("PhotometricInterpretation") == "MONOCHROME1"
    faults.refuse()
    if len(channel_counts) > 1:
        raise Refusal("mixes colour and grey slices", "Move each kind into a folder of its own")
    frames = list(stored_dtypes)
    stacked = _stack_without_copies(frames)
    chosen, notes = scaling.choose_scales([frame.scaling for frame in frames])
    scales = dict(zip(frames, chosen, strict=True))
    dtypes = {
        dtype if scales[frame] == scaling.IDENTITY else volumes.scaled_dtype(dtype)
        for frame, dtype in stored_dtypes.items()
    }
    if inverted:
        notes.append("is MONOCHROME1 (high values are dark); values are not inverted")
    if len(series_uids) > 1:
        notes.append(
            "has another SeriesInstanceUID at each position; "
            "the slices are stacked because they share a series number"
        )
    elif len(study_uids) > 1:
        notes.append(
            "has another StudyInstanceUID at each position; "
            "the slices are stacked because they share a series"
        )
    shape = (*frames[0].size, len(stacked.slices), channel_counts.pop() * len(stacked.slices[0]))
    warnings = stacked.warnings + notes
    header = volumes.volume_header(shape, common_dtype(*dtypes), stacked.affine, warnings)
    header = replace(header, series=tuple(map(digest_of, sorted(series_uids))), modality=modality)
    return _Series(header, stacked.slices, scales, inverted)


def _stack_without_copies(frames: list[Frame]) -> Stack:
    finder = CopyFinder(_planes_in_file_of)
    copies = finder.among_frames(frames)
    stacked = stack([frame for frame in frames if frame not in copies])
    if renumbered := finder.among_volumes(stacked.slices):
        copies |= renumbered
        stacked = stack([frame for frame in frames if frame not in copies])
    if copies:
        names = sorted({frame.path.name for frame in copies})
        stacked.warnings.append(f"holds images twice; the copies are left out ({some(names, 3)})")
    return stacked


def _planes_in_file_of(frame: Frame) -> Array:
    faults = _Faults()
    with faults.of(frame.path):
        planes = _planes(open_whole(frame.path), *frame.size)
    faults.refuse()
    return planes


def _planes(dataset: Any, columns: int, rows: int) -> Array:
    """A file's slices of this size: its frames, or the tiles of its one sheet."""
    frames = decoding.decode(dataset)
    if not is_tiled(dataset) or len(frames) > 1:
        return frames
    sheet: Array = frames[0]
    down, across = sheet.shape[0] // rows, sheet.shape[1] // columns
    tiles = sheet.reshape(down, rows, across, columns, -1).swapaxes(1, 2)
    return tiles.reshape(down * across, rows, columns, -1)


def _darken(volume: Array, padding: Array, inverted: bool) -> None:
    """Give the padding the darkest value that was really measured."""
    if not padding.all():
        measured = volume[~padding]
        volume[padding] = np.nanmax(measured) if inverted else np.nanmin(measured)


class _Faults:
    """Collects a series' bad files, so that one message names them all."""

    def __init__(self) -> None:
        self._errors: dict[str, Exception] = {}

    @contextmanager
    def of(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (SourceError, MemoryError):
            raise
        except Exception as error:
            self._errors[path.name] = error.with_traceback(None)  # It would hold the pixels.

    def refuse(self) -> None:
        if self._errors:
            (name, error), *others = self._errors.items()
            cause, _, way_out = explain(error, "DICOM").rpartition(". ")
            also = f". Also unreadable: {some(dict(others))}" if others else ""
            raise Refusal(f"cannot be read, because {name} {cause}{also}", way_out) from error
