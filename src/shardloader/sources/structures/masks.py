"""Give each case the files that its mask is built from. Without --segments, say what there is."""

from __future__ import annotations

import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from shardloader.errors import SourceError
from shardloader.roles.names import MASK
from shardloader.sources.formats import STRUCTURE_SETS, Item
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import Case, Layout, SourceTree, paths, shared_start
from shardloader.sources.listing import some
from shardloader.sources.structures import files
from shardloader.sources.structures.names import (
    Segments,
    class_names,
    flag_for,
    matches,
    place_of,
    spelling,
)
from shardloader.sources.structures.pairing import Pairing, case_folders, organ_name

Fields: TypeAlias = Mapping[str, Sequence[str]]
Arrange: TypeAlias = Callable[[SourceTree, Fields], Layout]
# For the key of a case: its files, and the names of the structures in each.
Offered: TypeAlias = dict[str, dict[Item, tuple[str, ...]]]

_NONE_FOUND = "No image there has a SEG, an RTSTRUCT, a .seg.nrrd or a file for an organ."


def with_segments(tree: SourceTree, arrange: Arrange, fields: Fields, segments: Segments) -> Layout:
    """Patterns for `mask` among the `fields` choose among the files of structures."""
    layout, offered = _arrange_without_structures(tree, arrange, fields)
    layout.structures, layout.mask_classes = _counted(offered), class_names(segments)
    if unknown := [p for p in segments if not any(matches(p, name) for name in layout.structures)]:
        found = f"There are {_listed(layout.structures, 200)}."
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


def without_segments(tree: SourceTree, arrange: Arrange, fields: Fields) -> Layout:
    """SEG and RTSTRUCT are left out. Any other file is whatever the layout takes it for."""
    sets = [item for item in tree.items if item.format in STRUCTURE_SETS]
    slicer_files = set(files.self_describing(tree)).difference(sets)
    try:
        layout = _arranged(tree, sets, arrange, fields)
    except SourceError as error:
        raise SourceError(" ".join([str(error), *_hint_at_organs(tree, arrange, fields)])) from None
    layout.ignored += [(item.path, "structures, which need --segments") for item in sets]
    offered = _paired(tree, layout, sets, is_chosen=False) if sets else {}
    slicer_masks = [
        (case, item)
        for case in (layout.cases if slicer_files else ())
        for item in slicer_files.intersection(case.all_items)
    ]
    for case, item in slicer_masks:
        offered.setdefault(case.key, {})[item] = tree.headers[item].structures
    layout.structures = _counted(offered)
    if sets and layout.structures:
        layout.warnings.append(
            f"No mask is made from {some((item.path for item in sets), 3)}. {_advice(layout)}"
        )
    elif clash := _numbered_differently(tree, [item for _, item in slicer_masks]):
        layout.warnings.append(f"{clash} {_advice(layout)}")
    elif layout.problems:
        layout.warnings += _hint_at_organs(tree, arrange, fields)
    return layout


def _arrange_without_structures(
    tree: SourceTree, arrange: Arrange, fields: Fields
) -> tuple[Layout, Offered]:
    found = files.structure_files(tree, fields)
    layout = _arranged(tree, found, arrange, {n: own for n, own in fields.items() if n != MASK})
    chosen = files.matching(tree, found, fields[MASK]) if MASK in fields else found
    if MASK in fields and not chosen:
        examples = some(map(tree.path_of, found or tree.items), 3)
        raise SourceError(
            f"--field mask={fields[MASK][0]!r} matches nothing in {tree.root}. Patterns cover the "
            f"whole path under it, such as {examples}."
        )
    passed_over = sorted(set(found).difference(chosen), key=lambda item: item.name)
    layout.ignored += [(item.path, "matches no --field") for item in passed_over]
    return layout, _paired(tree, layout, chosen, is_chosen=MASK in fields)


def without(tree: SourceTree, structure_files: Sequence[Item]) -> SourceTree:
    """The tree as a layout is to see it."""
    left_out = set(structure_files)
    images = [item for item in tree.items if item not in left_out]
    by_path = [item for item in structure_files if item.format not in STRUCTURE_SETS]
    return replace(tree, items=images, masked_folders=case_folders(images, by_path))


def _arranged(tree: SourceTree, set_aside: list[Item], arrange: Arrange, fields: Fields) -> Layout:
    if len(set_aside) == len(tree.items):
        raise SourceError(f"{tree.root} holds structures, but no image to lay them on. Add those.")
    return replace(arrange(without(tree, set_aside), fields), structure_files=set_aside)


def _paired(tree: SourceTree, layout: Layout, items: Sequence[Item], *, is_chosen: bool) -> Offered:
    """A SEG or RTSTRUCT goes by its path only if its series is missing and it `is_chosen`."""
    pairing = Pairing(tree, layout)
    cases = {item: pairing.by_reference(item) for item in items if item in tree.headers}
    loose = (item for item, case in cases.items() if case is None)
    cases |= pairing.by_paths([i for i in loose if is_chosen or i.format not in STRUCTURE_SETS])
    offered: Offered = defaultdict(dict)
    for item, case in cases.items():
        if case:
            names = tree.headers[item].structures
            is_organ = not names and item.format not in STRUCTURE_SETS
            offered[case.key][item] = (organ_name(item, case),) if is_organ else names
    if strays := [item for item, case in cases.items() if case is None]:
        layout.ignored += [(item.path, "structures without an image") for item in strays]
        layout.warnings.append(
            f"The structures in {some((item.path for item in strays), 3)} are left out, since "
            "their scan is missing, left out or not certain. If it is there, put each file in its "
            "case's folder, and name it with --field mask=PATTERN beside --segments."
        )
    return offered


def _counted(offered: Offered) -> dict[str, int]:
    """In how many cases each name occurs. The commonest come first."""
    counts: Counter[str] = Counter()
    first_spellings: dict[str, str] = {}
    for by_file in offered.values():
        names = [name for own in by_file.values() for name in own]
        counts.update(dict.fromkeys((first_spellings.setdefault(spelling(n), n) for n in names), 1))
    return dict(counts.most_common())


def _listed(structures: Mapping[str, int], most: int) -> str:
    return some((f"{name!r} ({count:,})" for name, count in structures.items()), most)


def _advice(layout: Layout) -> str:
    # A file that is only called seg or labels is likely to hold all the others.
    names = [name for name in layout.structures if words.role_of_file(name) != ("", MASK)]
    return (
        f"To build the masks by name, pass a flag such as {flag_for(names or layout.structures)}."
    )


def _hint_at_organs(tree: SourceTree, arrange: Arrange, fields: Fields) -> list[str]:
    """For a tree that cannot be converted as it is, but could be with --segments."""
    try:
        layout, offered = _arrange_without_structures(tree, arrange, fields)
    except SourceError:
        return []
    layout.structures = _counted(offered)
    has_several = any(sum(map(len, by_file.values())) > 1 for by_file in offered.values())
    if layout.problems or not has_several:
        return []
    return [f"The cases have the structures {_listed(layout.structures, 20)}. {_advice(layout)}"]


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
    parts, others = (re.sub(r"[{}*]", "?", one).split("/") for one in (path, rival))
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
