"""Arrange a tree without --segments, and say which structures that flag could take."""

from __future__ import annotations

from collections.abc import Sequence

from shardloader.errors import SourceError
from shardloader.sources.formats import STRUCTURE_SETS, Item
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import Fields, Layout, SourceTree, paths
from shardloader.sources.structures import files
from shardloader.sources.structures.names import flag_for, spelling
from shardloader.sources.structures.offers import (
    arrange_without,
    count_names,
    find_offers,
    list_names,
    pair,
)


def without_segments(tree: SourceTree, layout_name: str, fields: Fields) -> Layout:
    """SEG and RTSTRUCT are left out. Any other file is whatever the layout takes it for."""
    sets = [item for item in tree.items if item.format in STRUCTURE_SETS]
    slicer_files = set(files.self_describing(tree)).difference(sets)
    try:
        layout = arrange_without(tree, sets, layout_name, fields)
    except SourceError as error:
        raise SourceError(
            " ".join([str(error), *_hint_at_organs(tree, layout_name, fields)])
        ) from None
    layout.ignored += [(item.path, "structures, which need --segments") for item in sets]
    offered = pair(tree, layout, sets, is_chosen=False) if sets else {}
    slicer_masks = [
        (case, item)
        for case in (layout.cases if slicer_files else ())
        for item in slicer_files.intersection(case.all_items)
    ]
    for case, item in slicer_masks:
        offered.setdefault(case.key, {})[item] = tree.headers[item].structures
    layout.structures = count_names(offered)
    if sets and layout.structures:
        layout.warnings.append(f"No mask is made from {paths(sets, 3)}. {_advice(layout)}")
    elif clash := _numbered_differently(tree, [item for _, item in slicer_masks]):
        layout.warnings.append(f"{clash} {_advice(layout)}")
    elif layout.problems:
        layout.warnings += _hint_at_organs(tree, layout_name, fields)
    return layout


def _advice(layout: Layout) -> str:
    # A file that is only called seg or labels is likely to hold all the others.
    names = [name for name in layout.structures if not words.only_says_mask(name)]
    return (
        f"To build the masks by name, pass a flag such as {flag_for(names or layout.structures)}."
    )


def _hint_at_organs(tree: SourceTree, layout_name: str, fields: Fields) -> list[str]:
    """For a tree that cannot be converted as it is, but could be with --segments."""
    try:
        layout, offered = find_offers(tree, layout_name, fields)
    except SourceError:
        return []
    layout.structures = count_names(offered)
    has_several = any(sum(map(len, by_file.values())) > 1 for by_file in offered.values())
    if layout.problems or not has_several:
        return []
    return [f"The cases have the structures {list_names(layout.structures, 20)}. {_advice(layout)}"]


def _numbered_differently(tree: SourceTree, items: Sequence[Item]) -> str | None:
    """Slicer numbers segments in the order in which they were drawn."""
    numbers: dict[str, tuple[int, Item]] = {}
    names: dict[int, tuple[str, Item]] = {}
    for item in items:
        header = tree.headers[item]
        for name, value in zip(header.structures, header.structure_values, strict=True):
            other_value, other = numbers.setdefault(spelling(name), (value, item))
            if other_value != value and other != item:
                return f"{name!r} is {other_value} in {other.path}, but {value} in {item.path}."
            other_name, other = names.setdefault(value, (name, item))
            if spelling(other_name) != spelling(name) and other != item:
                return f"{value} is {other_name!r} in {other.path}, but {name!r} in {item.path}."
    return None
