"""Find the images that a series holds twice, because it was sent or exported twice.

A copy may have new UIDs, a new instance number and a new content time. Its place, its other marks
and its pixels are the original's. Pixels are decoded only where all the rest agrees.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from shardloader.schema import Array
from shardloader.sources.formats.dicom.frames import Frame
from shardloader.sources.formats.dicom.scaling import LookupTable


class _Pixels(NamedTuple):
    checksum: bytes
    is_blank: bool


class CopyFinder:
    """`decode` gives all the slices in a frame's file, as (slices, rows, columns, channels)."""

    def __init__(self, decode: Callable[[Frame], Array]) -> None:
        self._decode = decode
        self._files: dict[Path, _Pixels] = {}

    def among_frames(self, frames: Sequence[Frame]) -> set[Frame]:
        """Copies that kept their instance numbers. They may cover only a part of the series."""
        alike = defaultdict(list)
        for frame in frames:
            alike[frame.instance_number, _geometry(frame), _description(frame)].append(frame)
        copies = set()
        for twins in alike.values():
            if len(twins) > 1:
                originals = {self._pixels(frame): frame for frame in reversed(twins)}
                copies |= set(twins) - set(originals.values())
        return copies

    def among_volumes(self, slices: Sequence[Sequence[Frame]]) -> set[Frame]:
        """Renumbered copies. Only whole volumes count, since single slices can be alike."""
        originals: dict[Hashable, list[Sequence[Frame]]] = defaultdict(list)
        copies: set[Frame] = set()
        for volume in zip(*slices, strict=True):
            rivals = originals[tuple(map(_description, volume))]
            if any(self._is_copy(volume, rival) for rival in rivals):
                copies.update(volume)
            else:
                rivals.append(volume)
        return copies

    def _is_copy(self, volume: Sequence[Frame], original: Sequence[Frame]) -> bool:
        pairs = zip(volume, original, strict=True)
        if any(self._pixels(one) != self._pixels(other) for one, other in pairs):
            return False
        # Blank volumes are alike by nature.
        return not all(self._pixels(frame).is_blank for frame in volume)

    def _pixels(self, frame: Frame) -> _Pixels:
        """Those of the frame's whole file."""
        if frame.path not in self._files:
            planes = np.ascontiguousarray(self._decode(frame))
            is_blank = bool((planes == planes[:, :1, :1]).all())
            self._files[frame.path] = _Pixels(xxhash.xxh3_128_digest(planes.data), is_blank)
        return self._files[frame.path]


def _description(frame: Frame) -> Hashable:
    """All that a copy keeps, apart from its geometry and its pixels."""
    marks = tuple(mark for mark in frame.marks.items() if mark[0] != "content time")
    scales = tuple(
        (scale.first, scale.entries.tobytes()) if isinstance(scale, LookupTable) else scale
        for scale in (frame.scaling.rescale, *frame.scaling.mappings)
    )
    return frame.index, marks, scales


def _geometry(frame: Frame) -> Hashable:
    vectors = (frame.position, frame.orientation, np.nan_to_num(frame.spacing))
    return frame.size, *(tuple(vector.flat) for vector in vectors if vector is not None)
