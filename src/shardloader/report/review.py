"""Read every sample of a folder once, and gather all that the page and the CSV show."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from shardloader.errors import DamagedSample
from shardloader.report import drawing
from shardloader.report.findings import GRAVEST_FIRST, Case, Finding, find_problems
from shardloader.report.measures import Measures, channels_first, measure
from shardloader.schema import Array, is_internal
from shardloader.shards.folder import FolderReader, ShardFolder
from shardloader.shards.quality import images_and_masks
from shardloader.shards.samples import whole
from shardloader.shards.table import STORED_ROW

MOST_LISTED = 10_000
THUMBNAIL_SIDE = 96
_SAMPLES_IN_FLIGHT = 256
_PRESENT = "modality_present"  # From --missing-modality zeros: which channels hold a scan.


@dataclass(frozen=True)
class Review:
    """`cases`, `findings` and each of `columns` have an entry for every row of the table.

    `listed` are the rows for the page, worst first. `thumbnails` has their JPEG files.
    """

    folder: ShardFolder
    columns: dict[str, list[Any]]
    cases: list[Case]
    findings: list[list[Finding]]
    listed: list[int]
    thumbnails: dict[int, bytes]

    @property
    def counts(self) -> dict[str, int]:
        """How many cases have each kind of finding, gravest first."""
        kinds = [kind for some in self.findings for kind in {finding.kind for finding in some}]
        return {kind: kinds.count(kind) for kind in GRAVEST_FIRST if kind in kinds}

    @property
    def flagged(self) -> int:
        return sum(map(bool, self.findings))


def review(folder: ShardFolder, threads: int, advance: Callable[[int], object]) -> Review:
    """`advance` is told how many samples have been read."""
    table, samples = folder.table, _Samples(folder)
    count = table.num_rows
    columns = {n: table[n].to_pylist() for n in table.column_names if not is_internal(n)}
    keys = columns.pop("key", [None] * count)
    keys = [str(row if key is None else key) for row, key in enumerate(keys)]
    measures, thumbnails = [], {}
    with ThreadPoolExecutor(threads) as pool:
        # Drawing now saves reading twice. Only a very large folder has rows left for later.
        for row, (found, thumbnail) in enumerate(_in_order(pool, samples.examine, count)):
            measures.append(found)
            if thumbnail:
                thumbnails[row] = thumbnail
            advance(row + 1)
    subjects, splits = (columns.get(name, [None] * count) for name in ("subject", "split"))
    cases = [Case(*parts) for parts in zip(keys, subjects, splits, measures, strict=True)]
    findings = find_problems(cases, _declared_classes(folder))
    listed = sorted(range(count), key=lambda row: _gravity(findings[row]))[:MOST_LISTED]
    for row in listed:
        if row >= MOST_LISTED and (thumbnail := samples.examine(row, draw=True)[1]):
            thumbnails[row] = thumbnail
    return Review(folder, columns, cases, findings, listed, thumbnails)


class _Samples:
    """Every sample with all the fields that it has, although shards may differ in theirs."""

    def __init__(self, folder: ShardFolder) -> None:
        reader, shards = folder.reader(), folder.manifest.shards
        numbers: dict[frozenset[str], int] = {}
        kinds = [numbers.setdefault(frozenset(shard.extents), len(numbers)) for shard in shards]
        stored = folder.table[STORED_ROW].to_numpy()
        self._kinds = np.repeat(kinds, [shard.samples for shard in shards])[stored]
        self._readers: list[FolderReader] = []
        self._indices = np.empty(len(reader), np.int64)
        for kind in range(len(numbers)):
            chosen = self._kinds == kind
            self._readers.append(reader.subset(chosen))
            self._indices[chosen] = np.arange(np.count_nonzero(chosen))

    def examine(self, row: int, draw: bool = False) -> tuple[Measures, bytes | None]:
        try:
            arrays = self._arrays(row)
        except DamagedSample as error:
            return Measures(damage=str(error)), None
        names = images_and_masks({name: array.ndim for name, array in arrays.items()})
        images, masks = ({name: arrays[name] for name in some} for some in names)
        affine = arrays.get("affine")
        absent = np.flatnonzero(arrays[_PRESENT] == 0).tolist() if _PRESENT in arrays else []
        with np.errstate(all="ignore"):  # Wild values are what this looks for.
            measures = measure(images, masks, affine, absent)
            if not (images or masks) or not (draw or row < MOST_LISTED):
                return measures, None
            image, mask = next(iter((images or masks).values())), next(iter(masks.values()), None)
            return measures, _thumbnail(image, mask, affine)

    def _arrays(self, row: int) -> dict[str, Array]:
        reader = self._readers[self._kinds[row]]
        samples = reader.select(self._indices[row : row + 1])
        arrays = {
            name: samples.read_box(name, 0, whole(samples.shapes(name)[0]))
            for name, field in reader.fields.items()
            if field.shape and not is_internal(name)
        }
        return {name: array for name, array in arrays.items() if array.size}


def _in_order(
    pool: ThreadPoolExecutor, work: Callable[[int], tuple[Measures, bytes | None]], count: int
) -> Iterator[tuple[Measures, bytes | None]]:
    for first in range(0, count, _SAMPLES_IN_FLIGHT):
        yield from pool.map(work, range(first, min(first + _SAMPLES_IN_FLIGHT, count)))


def _thumbnail(image: Array, mask: Array | None, affine: Array | None) -> bytes:
    if mask is not None and mask.shape[1:] == channels_first(image).shape[1:] and len(mask) > 1:
        mask = (mask.argmax(axis=0) + 1) * mask.any(axis=0)  # A channel for each class.
    side = min(max(*image.shape, 32), THUMBNAIL_SIDE)  # The browser enlarges for free.
    views = drawing.views(image, mask, affine, side)
    strip = Image.new("RGB", (side * len(views), side))
    for number, view in enumerate(views):
        strip.paste(view, (number * side + (side - view.width) // 2, (side - view.height) // 2))
    strip.save(file := io.BytesIO(), "JPEG", quality=70, optimize=True)
    return file.getvalue()


def _declared_classes(folder: ShardFolder) -> set[float]:
    with suppress(ValueError):
        return {float(value) for value in folder.manifest.source.get("mask_classes", ())}
    return set()


def _gravity(findings: list[Finding]) -> list[int]:
    """Sorts the gravest first, and of two alike the one that has more."""
    return [*(finding.rank for finding in findings), len(GRAVEST_FIRST)]
