"""Decide which files form each sample, and what their folders mean."""

from __future__ import annotations

from collections import defaultdict

from shardloader.errors import SourceError
from shardloader.sources.layouts import bids, decathlon, folders, patterns, stray_masks, suffixes
from shardloader.sources.layouts.cases import Fields, Layout, SourceTree, paths

LAYOUTS = ("auto", "files", "classes", "pairs", "subjects", "decathlon", "bids")


def arrange(tree: SourceTree, name: str = "auto", fields: Fields | None = None) -> Layout:
    """Group the files into cases, sorted by key, as the layout `name` or the patterns say."""
    layout = patterns.arrange(tree, fields) if fields else _group(tree, name)
    if name != "files":
        folders.name_splits(layout)
        folders.name_classes(layout, tree.settled.classes, insist=name == "classes")
    folders.name_the_rest(layout)
    for case in layout.cases:  # To the loader, "all" means every split.
        case.split = "all-cases" if case.split == "all" else case.split
    labelled = any(case.label is not None for case in layout.cases)
    if name == "classes" and not labelled:
        raise SourceError(f"{tree.root} has no class folders. Put each class's files in its own.")
    if layout.name == "files" and labelled:
        layout.name = "classes"
    _refuse_duplicates(layout)
    return layout


def _group(tree: SourceTree, name: str) -> Layout:
    guessing = name == "auto"
    if name == "decathlon" or (guessing and decathlon.matches(tree.items)):
        return decathlon.arrange(tree)
    if name == "bids" or (guessing and bids.matches(tree.items)):
        return bids.arrange(tree)
    if name in ("files", "classes"):
        return folders.one_case_per_item(tree.items)
    by_words = {"auto": suffixes.guess, "pairs": suffixes.pairs, "subjects": suffixes.subjects}
    return stray_masks.keep_out(tree, by_words[name])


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
