"""Read splits and classes from the folders above each case."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence

from shardloader.sources.formats import Item
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import Case, Layout, folders_of, some, stem_of

_NUMBERED_SUBJECT = re.compile(r"(?:p|pt|s|id)[-_]?\d\d+", re.I)
_NUMBERED_CLASS = re.compile(r"\d{1,2}|n\d{8}|(?:class|label|grade|stage|type|group|c).?\d+", re.I)


def one_case_per_item(items: Sequence[Item]) -> Layout:
    return Layout("files", [Case(item.name, {"image": [item]}, folders_of(item)) for item in items])


def name_splits(layout: Layout) -> None:
    """Find the level whose folders are train, val and test, and take it out of `folders`."""
    cases = [case for case in layout.cases if case.split is None]
    for depth in range(max((len(case.folders) for case in cases), default=0)):
        deep = [case for case in cases if len(case.folders) > depth]
        splits = _splits_among({case.folders[depth] for case in deep})
        if splits and 2 * len(deep) >= len(cases):
            for case in deep:
                case.split = splits[case.folders[depth]]
                case.folders = case.folders[:depth] + case.folders[depth + 1 :]
            return


def _splits_among(names: set[str]) -> dict[str, str]:
    exact = {name: name.lower() for name in names if words.is_split_word(name)}
    if len(exact) == len(names):
        return exact
    # One such name proves nothing: train is also a vehicle.
    mentioned = {name: split for name in names if (split := words.split_in(name))}
    if len(set(mentioned.values())) < 2 or 2 * len(mentioned) < len(names):
        return {}
    return {name: name for name in names} | mentioned | exact


def name_classes(layout: Layout, *, insist: bool) -> None:
    """Label each case by the first folder level that tells the cases of its split apart."""
    splits = defaultdict(list)
    for case in layout.cases:
        splits[case.split].append(case)
    undivided = []
    for cases in splits.values():
        depth = _dividing_depth(cases)
        if depth is None:
            undivided += cases
            continue
        groups = defaultdict(list)
        for case in cases:
            if len(case.folders) > depth:
                groups[case.folders[depth]].append(case)
        of_subjects = not insist and _are_subjects(groups)
        if of_subjects:
            layout.warnings.append(
                f"The folders {some(sorted(groups), 3)} look like subjects, so they did not "
                "become labels. Pass --layout classes if they are classes."
            )
        for name, members in groups.items():
            for case in members:
                if of_subjects:
                    case.subjects.append(name)
                    continue
                case.label = name
                below = words.role_of_folders(case.folders[depth + 1 :])[0]
                case.subjects += [f"{name}/{folder}" for folder in below[:1]]
    classes = {case.label for case in layout.cases}
    for case in undivided:  # A small split may hold only one of the classes.
        if named := [folder for folder in case.folders if folder in classes or insist]:
            case.label = named[-1]


def _dividing_depth(cases: Sequence[Case]) -> int | None:
    chains = {case.folders for case in cases}
    for depth in range(max(map(len, chains))):
        if len({chain[depth] for chain in chains if len(chain) > depth}) > 1:
            return depth
    return None


def _are_subjects(groups: dict[str, list[Case]]) -> bool:
    if all(words.subject_in(name) or _NUMBERED_SUBJECT.fullmatch(name) for name in groups):
        return True
    if not all(re.search(r"\d", words.role_of_file(name)[0]) for name in groups):
        return False
    if all(_NUMBERED_CLASS.fullmatch(name) for name in groups):
        return False
    if all(len(cases) == 1 for cases in groups.values()):
        return True
    if not all(re.search(r"\d{3}", name) for name in groups):
        return False
    patients = [{case.first.subject for case in cases} for cases in groups.values()]
    if all(len(patient) == 1 and None not in patient for patient in patients):
        return True
    stems = {frozenset(stem_of(case.first) for case in cases) for cases in groups.values()}
    return len(stems) == 1 and not any(re.search(r"\d\d|^\d", stem) for stem in stems.pop())
