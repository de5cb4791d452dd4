"""The report's CSV: one row for each sample, in the table's order."""

import csv
from pathlib import Path
from typing import Any

from shardloader.report.findings import format_axes
from shardloader.report.review import Review

_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")


def case_columns(review: Review) -> dict[str, list[Any]]:
    """The key, the problems, the table's columns, the measures that any sample has, the classes."""
    measures = [case.measures for case in review.cases]
    intensities = [one.main_intensity for one in measures]
    masks = [one.main_mask for one in measures]
    ours: dict[str, list[Any]] = {
        "shape": [format_axes(one.shape) or None for one in measures],
        "spacing": [format_axes(one.spacing) or None for one in measures],
        "intensity_p1": [found and found.low for found in intensities],
        "intensity_median": [found and found.median for found in intensities],
        "intensity_p99": [found and found.high for found in intensities],
        "mask_voxels": [mask and mask.voxels for mask in masks],
        "mask_fit": [mask and mask.fit and round(mask.fit.over_typical, 3) for mask in masks],
    }
    ours = {name: cells for name, cells in ours.items() if cells.count(None) < len(cells)}
    columns: dict[str, list[Any]] = {
        "key": [case.key for case in review.cases],
        "problems": ["; ".join(map(str, findings)) for findings in review.findings],
    }
    for name, cells in review.columns.items():
        while name in columns or name in ours:
            name += "_column"
        columns[name] = cells
    columns |= ours
    for one in review.classes:
        name = "_".join(filter(None, [one.mask, str(one.value), one.name, one.unit]))
        while name in columns:
            name += "_measured"
        columns[name] = one.volumes
    return columns


def write_csv(review: Review, path: Path) -> None:
    columns = case_columns(review)
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        # Quoted, so that a spreadsheet that splits at semicolons or tabs starts no new cell.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_inert, columns))
        writer.writerows(map(_inert, row) for row in zip(*columns.values(), strict=True))


def _inert(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\0", "\\x00")  # Python 3.10's csv cannot write it.
    risky = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r", "\n"))
    return "'" + text if risky else text
