"""Decide which files form each sample, and what their folders mean."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from shardloader.errors import SourceError
from shardloader.sources.formats import Item
from shardloader.sources.layouts import bids, decathlon, folders, patterns, suffixes
from shardloader.sources.layouts.cases import Layout, OnOneGrid, paths

LAYOUTS = ("auto", "files", "classes", "pairs", "subjects", "decathlon", "bids")


def arrange(
    root: Path,
    items: Sequence[Item],
    on_one_grid: OnOneGrid,
    name: str = "auto",
    fields: Mapping[str, Sequence[str]] | None = None,
) -> Layout:
    """Group `items` into cases, sorted by key, as the layout `name` or the patterns say."""
    if fields:
        layout = patterns.arrange(root, items, fields)
    else:
        layout = _group(root, items, on_one_grid, name)
    if name != "files":
        folders.name_splits(layout)
        folders.name_classes(layout, insist=name == "classes")
    folders.name_the_rest(layout)
    for case in layout.cases:  # To the loader, "all" means every split.
        case.split = "all-cases" if case.split == "all" else case.split
    labelled = any(case.label is not None for case in layout.cases)
    if name == "classes" and not labelled:
        raise SourceError(f"{root} has no class folders. Put each class's files in its own.")
    if layout.name == "files" and labelled:
        layout.name = "classes"
    _refuse_duplicates(layout)
    return layout


def _group(root: Path, items: Sequence[Item], on_one_grid: OnOneGrid, name: str) -> Layout:
    guessing = name == "auto"
    if name == "decathlon" or (guessing and decathlon.matches(items)):
        return decathlon.arrange(root, items)
    if name == "bids" or (guessing and bids.matches(items)):
        return bids.arrange(root, items, on_one_grid)
    if name == "pairs":
        return suffixes.pairs(items)
    if name == "subjects":
        return suffixes.subjects(items)
    layout, doubts = suffixes.guess(items, on_one_grid) if guessing else (None, [])
    layout = layout or folders.one_case_per_item(items)
    layout.warnings += doubts
    return layout


def _refuse_duplicates(layout: Layout) -> None:
    by_key = defaultdict(list)
    for case in layout.cases:
        # A name that is not UTF-8 must still make a key that can be stored.
        case.key = case.key.encode(errors="backslashreplace").decode()
        by_key[case.key].append(case)
    layout.cases = []
    for key, cases in sorted(by_key.items()):
        if len(cases) == 1:
            layout.cases += cases
        else:
            layout.refuse(
                key,
                f"{paths(case.first for case in cases)} give the duplicate key {key!r}. "
                "Rename or remove all but one.",
            )
