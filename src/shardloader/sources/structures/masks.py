"""For --segments: give each case the files that its mask is built from."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from shardloader.errors import SourceError
from shardloader.roles.names import MASK
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case, Fields, Layout, SourceTree, paths, shared_start
from shardloader.sources.layouts.patterns import literal
from shardloader.sources.listing import some
from shardloader.sources.structures.names import Segments, class_names, matches, place_of, spelling
from shardloader.sources.structures.offers import count_names, find_offers, list_names

_NONE_FOUND = "No image there has a SEG, an RTSTRUCT, a .seg.nrrd or a file for an organ."


def with_segments(tree: SourceTree, layout_name: str, fields: Fields, segments: Segments) -> Layout:
    """Patterns for `mask` among the `fields` choose among the files of structures."""
    layout, offered = find_offers(tree, layout_name, fields)
    layout.structures, layout.mask_classes = count_names(offered), class_names(segments)
    if unknown := [p for p in segments if not any(matches(p, name) for name in layout.structures)]:
        found = f"There are {list_names(layout.structures, 200)}."
        raise SourceError(
            f"No structure in {tree.root} is called {some(map(repr, unknown))}. "
            + " ".join([found if layout.structures else _NONE_FOUND, *layout.warnings[-1:]])
        )
    cases, layout.cases = layout.cases, []
    for case in cases:
        layout.ignored += [(i.path, "not a named structure") for i in case.items.pop(MASK, ())]
        for item, names in offered.get(case.key, {}).items():
            if wanted := tuple(name for name in names if place_of(name, segments)):
                case.structures[item] = wanted
            else:
                layout.ignored.append((item.path, "holds none of the --segments"))
        case.structures = _current(case.structures)
        if conflict := _conflict(tree, case):
            layout.refuse(case.key, conflict)
            continue
        if case.structures:
            case.items[MASK] = list(case.structures)
        layout.cases.append(case)
    layout.warnings += _lacking(layout.cases, segments)
    return layout


def _current(by_file: Mapping[Item, tuple[str, ...]]) -> dict[Item, tuple[str, ...]]:
    """A stored file that is gone gives way to one with all its structures, as a new export is."""
    there = {spelling(name) for item, names in by_file.items() if item.files for name in names}
    return {
        item: names
        for item, names in by_file.items()
        if item.files or not there.issuperset(map(spelling, names))
    }


def _conflict(tree: SourceTree, case: Case) -> str | None:
    """Two files with one structure are two opinions of it, which must not be merged unasked."""
    owners: dict[str, Item] = {}
    for item, names in case.structures.items():
        for name in names:
            if (other := owners.setdefault(spelling(name), item)) != item:
                return (
                    f"{paths([other, item])} both hold {name!r} of case {case.key}. Move one out "
                    "of the source. Or, if the files are named alike in all cases, choose with "
                    f"{_flag_to_choose(tree.path_of(other), tree.path_of(item))}."
                )
    return None


def _flag_to_choose(path: str, rival: str) -> str:
    """By the first name in which the paths differ, and without its numbers if that will do."""
    parts, others = (literal(one).split("/") for one in (path, rival))
    depth = shared_start([parts[:-1], others[:-1]])
    name, other = (re.sub(r"\d+", "*", own[depth]) for own in (parts, others))
    name = parts[depth] if name == other else name
    if depth < len(parts) - 1:
        pattern = f"**/{name}/**/{{id}}"
    else:
        pattern = f"**/{{id}}/{name}" if depth else f"{{id}}{name[1:]}"  # {id} is never empty.
    return f"a pattern such as --field mask={shlex.quote(pattern)}"


def _lacking(cases: Sequence[Case], segments: Segments) -> list[str]:
    """A case that has none of them gets no mask, which is reported as for any layout."""
    names = {
        c.key: [n for own in c.structures.values() for n in own] for c in cases if c.structures
    }
    warnings = []
    for pattern, number in segments.items():
        keys = [key for key, own in names.items() if not any(matches(pattern, n) for n in own)]
        if keys and number:
            warnings.append(
                f"No structure is called {pattern!r} in {len(keys):,} of {len(names):,} cases, so "
                f"it is missing from their masks: {some(keys, 10)}."
            )
    return warnings
