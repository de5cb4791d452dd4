"""Read a DICOM series as one volume."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.errors import SourceError
from shardloader.schema import Array, common_dtype
from shardloader.sources.formats import volumes
from shardloader.sources.formats.dicom import decoding
from shardloader.sources.formats.dicom.files import open_header, open_whole
from shardloader.sources.formats.dicom.frames import Frame, frames_of, is_mosaic
from shardloader.sources.formats.dicom.stacking import Stack, stack
from shardloader.sources.formats.item import Colours, Header, Item, Refusal
from shardloader.sources.formats.reading import explain
from shardloader.sources.listing import some


def read_header(item: Item) -> Header:
    return _survey(item)[0]


def read(item: Item, colours: Colours) -> dict[str, Array]:
    header, stacked = _survey(item)
    channels, columns, rows, depth = header.arrays["image"].shape
    repeats = len(stacked.slices[0])
    shape = (repeats, channels // repeats, depth, rows, columns)
    volume = np.empty(shape, header.arrays["image"].dtype)
    places: dict[Path, list[tuple[Frame, int, int]]] = defaultdict(list)
    for z, frames in enumerate(stacked.slices):
        for repeat, frame in enumerate(frames):
            places[frame.path].append((frame, repeat, z))
    faults = _Faults()
    for path, wanted in places.items():
        with faults.of(path):
            dataset = open_whole(path)
            planes = decoding.decode(dataset)
            if is_mosaic(dataset) and len(planes) == 1:
                planes = _untile(planes[0], rows, columns)
            rescalable = not dataset.get("ModalityLUTSequence")
            for frame, repeat, z in wanted:
                plane = planes[frame.index]
                if rescalable and _is_rescaled(frame):
                    plane = plane.astype(np.float64) * frame.slope + frame.intercept
                volume[repeat, :, z] = np.moveaxis(plane, -1, 0)
    faults.refuse()
    return {"image": volume.reshape(channels, depth, rows, columns).transpose(0, 3, 2, 1)}


def _survey(item: Item) -> tuple[Header, Stack]:
    frames: list[Frame] = []
    dtypes: set[np.dtype[Any]] = set()
    colours, inverted = set(), False
    faults = _Faults()
    for path in item.files:
        with faults.of(path):
            dataset, bytes_left = open_header(path)
            decoding.check_decodable(dataset, bytes_left)
            own = frames_of(path, dataset)
            dtype = decoding.dtype_of(dataset)
            dtypes.add(volumes.scaled_dtype(dtype) if any(map(_is_rescaled, own)) else dtype)
            colours.add(decoding.channels_of(dataset))
            inverted |= dataset.get("PhotometricInterpretation") == "MONOCHROME1"
            frames += own
    faults.refuse()
    if len(colours) > 1:
        raise Refusal("mixes colour and grey slices", "Move each kind into a folder of its own")
    stacked = stack(frames)
    notes = ["is MONOCHROME1 (high values are dark); values are not inverted"] if inverted else []
    shape = (*frames[0].size, len(stacked.slices), colours.pop() * len(stacked.slices[0]))
    warnings = stacked.warnings + notes
    return volumes.volume_header(shape, common_dtype(*dtypes), stacked.affine, warnings), stacked


def _is_rescaled(frame: Frame) -> bool:
    return (frame.slope, frame.intercept) != (1, 0)


def _untile(sheet: Array, rows: int, columns: int) -> Array:
    across = len(sheet) // rows
    tiles = sheet.reshape(across, rows, across, columns, -1).swapaxes(1, 2)
    return tiles.reshape(across * across, rows, columns, -1)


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
