"""Read every sample of a folder once, and gather all that the page and the CSV show."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from shardloader.errors import DamagedSample
from shardloader.report import drawing
from shardloader.report.classes import MaskClass, classes_of_masks
from shardloader.report.findings import GRAVEST_FIRST, Finding, MeasuredCase, find_problems
from shardloader.report.measures import Measures, measure
from shardloader.schema import Array, Field, is_internal
from shardloader.shards.folder import FolderReader, ShardFolder
from shardloader.shards.samples import whole
from shardloader.shards.table import STORED_ROW

MOST_LISTED = 10_000
THUMBNAIL_SIDE = 128
_SAMPLES_IN_FLIGHT = 256

_Thumbnail = list[bytes]  # The image as a JPEG file, then anything that lies over it as a PNG file.
_Examined = tuple[Measures, _Thumbnail | None]


@dataclass(frozen=True)
class Review:
    """`cases`, `findings` and each of `columns` have an entry for every row of the table.

    `listed` are the rows for the page, worst first. `thumbnails` has their pictures.
    """

    folder: ShardFolder
    columns: dict[str, list[Any]]
    cases: list[MeasuredCase]
    findings: list[list[Finding]]
    listed: list[int]
    thumbnails: dict[int, _Thumbnail]
    classes: list[MaskClass]

    @property
    def counts(self) -> dict[str, int]:
        """How many cases have each kind of finding, gravest first."""
        counts: Counter[str] = Counter()
        for findings in self.findings:
            counts.update({finding.kind for finding in findings})
        return {kind: counts[kind] for kind in GRAVEST_FIRST if kind in counts}

    @property
    def flagged(self) -> int:
        return sum(map(bool, self.findings))


def review(folder: ShardFolder, threads: int, advance: Callable[[int], object]) -> Review:
    """`advance` is told how many samples have been read."""
    table, examiner = folder.table, _Examiner(folder)
    count = table.num_rows
    columns = {n: table[n].to_pylist() for n in table.column_names if not is_internal(n)}
    keys = columns.pop("key", [None] * count)
    keys = [str(row if key is None else key) for row, key in enumerate(keys)]
    measures, thumbnails = [], {}
    with ThreadPoolExecutor(threads) as pool:
        for row, (found, thumbnail) in enumerate(_examine_all(examiner, count, pool)):
            measures.append(found)
            if thumbnail:
                thumbnails[row] = thumbnail
            advance(row + 1)
    subjects, splits = (columns.get(name, [None] * count) for name in ("subject", "split"))
    cases = [MeasuredCase(*parts) for parts in zip(keys, subjects, splits, measures, strict=True)]
    findings = find_problems(cases, folder.manifest.fields)
    listed = sorted(range(count), key=lambda row: _gravity(findings[row]))[:MOST_LISTED]
    for row in listed:
        if row >= MOST_LISTED and (thumbnail := examiner.examine(row, draw=True)[1]):
            thumbnails[row] = thumbnail
    classes = classes_of_masks(measures, folder.manifest.fields)
    return Review(folder, columns, cases, findings, listed, thumbnails, classes)


class _Examiner:
    """Reads every sample with all the fields that it has.

    A reader offers only the fields that its samples share, so each set of fields gets its own.
    """

    def __init__(self, folder: ShardFolder) -> None:
        reader, shards = folder.reader(), folder.manifest.shards
        self._fields = folder.manifest.fields
        field_sets = list(dict.fromkeys(frozenset(shard.extents) for shard in shards))
        by_shard = [field_sets.index(frozenset(shard.extents)) for shard in shards]
        by_stored_row = np.repeat(by_shard, [shard.samples for shard in shards])
        self._reader_of_row = by_stored_row[folder.table[STORED_ROW].to_numpy()]
        self._index_in_reader = np.empty(len(reader), np.int64)
        self._readers: list[FolderReader] = []
        for number in range(len(field_sets)):
            chosen = self._reader_of_row == number
            self._readers.append(reader.subset(chosen))
            self._index_in_reader[chosen] = np.arange(np.count_nonzero(chosen))

    def examine(self, row: int, *, draw: bool) -> _Examined:
        try:
            arrays = self._arrays(row)
        except DamagedSample as error:
            return Measures(damage=str(error)), None
        with np.errstate(all="ignore"):  # Wild values are what this looks for.
            thumbnail = _thumbnail(arrays, self._fields) if draw else None
            return measure(arrays, self._fields), thumbnail

    def _arrays(self, row: int) -> dict[str, Array]:
        reader = self._readers[self._reader_of_row[row]]
        samples = reader.select(self._index_in_reader[row : row + 1])
        arrays = {
            name: samples.read_box(name, 0, whole(samples.shapes(name)[0]))
            for name, field in reader.fields.items()
            if field.shape and not is_internal(name)
        }
        return {name: array for name, array in arrays.items() if array.size}


def _examine_all(examiner: _Examiner, count: int, pool: ThreadPoolExecutor) -> Iterator[_Examined]:
    def examine(row: int) -> _Examined:
        # Drawing now saves reading twice. Only a very large folder has rows left for later.
        return examiner.examine(row, draw=row < MOST_LISTED)

    for first in range(0, count, _SAMPLES_IN_FLIGHT):
        yield from pool.map(examine, range(first, min(first + _SAMPLES_IN_FLIGHT, count)))


def _thumbnail(sample: Mapping[str, Array], fields: Mapping[str, Field]) -> _Thumbnail | None:
    if (name := drawing.field_to_draw(sample, fields)) is None:
        return None
    picture, overlay = drawing.layers(sample, fields, name, THUMBNAIL_SIDE)
    side = min(max(*sample[name].shape, 32), THUMBNAIL_SIDE)  # The browser enlarges for free.
    picture = picture.resize((picture.width // picture.height * side, side), Image.Resampling.BOX)
    jpeg, png = io.BytesIO(), io.BytesIO()
    picture.save(jpeg, "JPEG", quality=70, optimize=True)
    if overlay.getbbox() is None:
        return [jpeg.getvalue()]
    overlay.save(png, "PNG")
    return [jpeg.getvalue(), png.getvalue()]


def _gravity(findings: list[Finding]) -> list[int]:
    """Sorts the gravest first, and of two alike the one that has more."""
    return [*(finding.rank for finding in findings), len(GRAVEST_FIRST)]
