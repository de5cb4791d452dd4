"""The report's page: one file that needs no network.

Users' text reaches it in two ways only: escaped by `html.escape`, or as JSON that page.js shows
through `textContent`.
"""

from __future__ import annotations

import base64
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib import resources
from pathlib import Path, PurePath
from string import Template

import numpy as np

from shardloader.report.charts import histogram
from shardloader.report.classes import MOST_UNNAMED, MaskClass
from shardloader.report.drawing import colour_of
from shardloader.report.review import THUMBNAIL_SIDE, Review
from shardloader.report.spreadsheet import case_columns
from shardloader.sources.listing import some

_MOST_CLASSES = 100


def write_page(review: Review, path: Path) -> None:
    script, total = _resource("page.js"), len(review.cases)
    omitted = f"The page lists the worst {len(review.listed):,}. The CSV has all."
    page = Template(_resource("page.html")).substitute(
        title=escape(PurePath(review.folder.path).name),
        verdict=f"{review.flagged:,} of {total:,} cases need a look.",
        findings=_findings(review),
        splits=_splits(review),
        classes=_classes(review),
        charts="".join(_charts(review)),
        omitted=omitted if len(review.listed) < total else "",
        side=THUMBNAIL_SIDE,
        cases=_cases(review),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    path.write_bytes(page.encode(errors="backslashreplace"))


def _resource(name: str) -> str:
    return (resources.files(__package__) / name).read_text(encoding="utf-8")


def _findings(review: Review) -> str:
    if not review.counts:
        return "<p>Nothing was found.</p>"
    return _table(["finding", "cases"], review.counts.items())


def _splits(review: Review) -> str:
    splits = list(review.folder.manifest.splits)
    samples = Counter(case.split for case in review.cases)
    rows: list[Sequence[object]] = [["samples", *(samples[split] for split in splits)]]
    if "subject" in review.columns:
        pairs = {(case.split, case.subject) for case in review.cases if case.subject is not None}
        subjects = Counter(split for split, _ in pairs)
        rows.append(["subjects", *(subjects[split] for split in splits)])
    for name in ("label", "fold"):
        cells = review.columns.get(name, [])
        counted = Counter(
            (case.split, cell)
            for case, cell in zip(review.cases, cells, strict=False)
            if isinstance(cell, str | int)
        )
        values = sorted({cell for _, cell in counted})
        title = "class" if name == "label" else name
        for value in values[:_MOST_CLASSES]:
            rows.append([f"{title} {value}", *(counted[split, value] for split in splits)])
        if len(values) > _MOST_CLASSES:
            rows.append([f"and {len(values) - _MOST_CLASSES:,} more", *[""] * len(splits)])
    names = [split or ("no split" if len(splits) > 1 else "all") for split in splits]
    return _table(["", *names], rows)


def _classes(review: Review) -> str:
    """page.js adds the colours."""
    if not review.classes:
        return ""
    rows = []
    for one in review.classes:
        pairs = zip(review.cases, one.volumes, strict=True)
        lacking = [case.key for case, volume in pairs if volume == 0]
        masks = len(one.volumes) - one.volumes.count(None)
        known = [volume for volume in one.volumes if volume and volume > 0]
        sizes = [_volume(np.percentile(known, q), one.unit) if known else "" for q in (0, 50, 100)]
        presence = f"{masks - len(lacking):,} of {masks:,}"
        rows.append([_title(one, review), presence, *sizes, some(lacking, 3)])
    table = _table(["class", "cases", "smallest", "median", "largest", "lacking in"], rows)
    note = "Click a class to sort the cases by its volume, with those that lack it first."
    if MOST_UNNAMED in Counter(one.mask for one in review.classes if not one.name).values():
        note += f" Of the values that have no name, the {MOST_UNNAMED} commonest are listed."
    return f'<h2>Classes</h2><p>{note}</p><div class="scrolls" id="classes">{table}</div>'


def _title(one: MaskClass, review: Review) -> str:
    has_one_mask = review.classes[0].mask == review.classes[-1].mask
    return f"{'' if has_one_mask and one.name else one.mask} {one.value} {one.name}".strip()


def _volume(volume: float, unit: str) -> str:
    return f"{volume:,.0f} {unit}" if volume >= 100 else f"{volume:.3g} {unit}"


def _charts(review: Review) -> Iterator[str]:
    measures = [case.measures for case in review.cases]
    for axis in range(3):
        spacings = [one.spacing[axis] for one in measures if one.spacing]
        yield histogram(f"Spacing on axis {axis} (mm)", spacings)
    for axis in range(3):
        sizes = [one.shape[axis] for one in measures if axis < len(one.shape)]
        yield histogram(f"Shape on axis {axis}", sizes)
    intensities = [one.main_intensity for one in measures if one.main_intensity]
    yield histogram("Median intensity", [found.median for found in intensities])
    yield histogram("Intensity range", [found.high - found.low for found in intensities])
    yield histogram("Mask voxels", [one.main_mask.voxels for one in measures if one.main_mask])
    labels = review.columns.get("label", [])
    yield histogram("Label", [label for label in labels if isinstance(label, float)])


def _cases(review: Review) -> str:
    columns = case_columns(review)
    del columns["problems"]
    cases = [
        {
            "cells": [_cell(cells[row]) for cells in columns.values()],
            "problems": [[finding.kind, finding.detail] for finding in review.findings[row]],
            "thumbnail": [base64.b64encode(f).decode() for f in review.thumbnails.get(row, ())],
        }
        for row in review.listed
    ]
    # The classes have the last columns. Only the main mask is drawn.
    names = list(columns)[: len(columns) - len(review.classes)]
    names += [f"{_title(one, review)} ({one.unit})" for one in review.classes]
    colours = [
        colour_of(c.value) if c.mask == review.classes[0].mask else "" for c in review.classes
    ]
    document = {"columns": names, "colours": colours, "kinds": list(review.counts), "cases": cases}
    # Without a "<", no text can end the script element that holds this.
    return json.dumps(document, separators=(",", ":")).replace("<", "\\u003c")


def _cell(value: object) -> str | float | None:
    """What JavaScript can hold exactly stays a number."""
    if type(value) is int and abs(value) < 2**53:
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(f"{value:.6g}")
    return None if value is None else str(value)


def _table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Iterable[object]) -> str:
        texts = (f"{cell:,}" if isinstance(cell, int) else escape(str(cell)) for cell in cells)
        return f"<tr>{''.join(f'<{tag}>{text}</{tag}>' for text in texts)}</tr>"

    body = "".join(line("td", row) for row in rows)
    return f'<table class="counts">{line("th", head)}{body}</table>'
