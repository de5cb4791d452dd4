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

from shardloader.report.charts import histogram
from shardloader.report.review import THUMBNAIL_SIDE, Review
from shardloader.report.spreadsheet import case_columns

_MOST_CLASSES = 100


def write_page(review: Review, path: Path) -> None:
    script, total = _resource("page.js"), len(review.cases)
    omitted = f"The page lists the worst {len(review.listed):,}. The CSV has all."
    page = Template(_resource("page.html")).substitute(
        title=escape(PurePath(review.folder.path).name),
        verdict=f"{review.flagged:,} of {total:,} cases need a look.",
        findings=_findings(review),
        splits=_splits(review),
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
            "thumbnail": base64.b64encode(review.thumbnails.get(row, b"")).decode(),
        }
        for row in review.listed
    ]
    document = {"columns": list(columns), "kinds": list(review.counts), "cases": cases}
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
