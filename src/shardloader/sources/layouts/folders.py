"""Read splits and classes from the folders above each case."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from shardloader.sources.formats import Item
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import Case, Layout, folders_of, stem_of
from shardloader.sources.listing import some

_NUMBERED_SUBJECT = re.compile(r"(?:p|pt|s|id)[-_]?\d\d+", re.I)
_NUMBERED_CLASS = re.compile(r"\d{1,2}|n\d{8}|(?:class|label|grade|stage|type|group|c).?\d+", re.I)
# Only a lower-case pt: pT1 and pT2 are tumour stages.
_PART = re.compile(
    r"(?:^|[-_. ])(?:(?i:part|batch|chunk|dis[ck]|fold|subset)|pt)[-_ ]?\d+$|^images[-_]\d+$"
)


def one_case_per_item(items: Sequence[Item]) -> Layout:
    return Layout("files", [Case(item.name, {"image": [item]}, folders_of(item)) for item in items])


def name_splits(layout: Layout) -> None:
    """Find the level whose folders are train, val and test, and take it out of `folders`."""
    cases = [case for case in layout.cases if case.split is None]
    for depth in range(max((len(case.folders) for case in cases), default=0)):
        deep = [case for case in cases if len(case.folders) > depth]
        splits = _splits_among({case.folders[depth : depth + 2] for case in deep})
        if splits and 2 * len(deep) >= len(cases):
            for case in deep:
                case.split = splits[case.folders[depth]]
                case.folders = case.folders[:depth] + case.folders[depth + 1 :]
            return


def name_the_rest(layout: Layout) -> None:
    """Beside named splits, cases without one could not be asked for."""
    taken = {case.split for case in layout.cases}
    if None in taken and len(taken) > 1:
        name = "other" if "train" in {words.split_in(split or "") for split in taken} else "train"
        rest = [case for case in layout.cases if case.split is None]
        layout.warnings.append(
            f"Outside the split folders, and so put in the split {name!r}: "
            f"{some((case.first.path for case in rest), 3)}."
        )
        for case in rest:
            case.split = name


def _splits_among(chains: set[tuple[str, ...]]) -> dict[str, str]:
    """Each chain is a folder of this level, and one inside it if there is any."""
    names = Counter(chain[0] for chain in chains)
    exact = {name: name.lower() for name in names if words.is_split_word(name)}
    if len(exact) == len(names):
        return exact
    # One such name proves little, as train is also a vehicle, unless it is divided further.
    divided = len(names) <= 3 and any(names[name] > 1 for name in exact)
    mentioned = {name: split for name in names if (split := words.split_in(name))}
    if not divided and (len(set(mentioned.values())) < 2 or 2 * len(mentioned) < len(names)):
        return {}
    return {name: name for name in names} | mentioned | exact


def name_classes(layout: Layout, known: Sequence[str], *, insist: bool) -> None:
    """Label each case by the first folder level that tells the cases of its split apart."""
    if not insist:
        _pass_over_parts(layout)
    _pass_over_deliveries(layout.cases, set(known))
    splits = defaultdict(list)
    for case in layout.cases:
        splits[case.split].append(case)
    undivided = []
    classes = set(known)
    for cases in sorted(splits.values(), key=len, reverse=True):
        depth = _dividing_depth(cases, known)
        if depth is None:
            undivided += cases
            continue
        groups = defaultdict(list)
        for case in cases:
            if len(case.folders) > depth:
                groups[case.folders[depth]].append(case)
        # A small split is poor evidence, so it follows a larger one.
        settled = insist or classes.issuperset(groups)
        if not settled and (kind := _owners(groups)):
            layout.warnings.append(_no_labels(groups, kind))
            for name, members in groups.items():
                for case in members:
                    case.subjects.append(name)
        elif not settled and _are_modalities(groups):
            layout.warnings.append(
                f"{_no_labels(groups, 'modalities of the same cases')} Each file is a sample; "
                "to choose or stack modalities, pass --field."
            )
            for case in cases:
                case.subjects.append(_own_id(case))
        else:
            _label(groups, depth)
            classes.update(groups)
    classes.update(str(case.label) for case in layout.cases if case.label is not None)
    for case in undivided:  # A small split may hold only one of the classes.
        if named := [folder for folder in case.folders if folder in classes or insist]:
            case.label = named[-1]
    if not insist and 2 < len(classes) == sum(case.label is not None for case in layout.cases):
        layout.warnings.append(
            f"The folders {some(sorted(classes), 3)} became classes of one sample each. If they "
            "are subjects, pass --layout files."
        )
    if not insist and _hold_the_same_visits(layout.cases):
        layout.warnings.append(
            f"The folders {some(sorted(classes), 3)} became classes, but all hold the same names. "
            "If they are subjects, pass --field with {subject} in the pattern."
        )
    if not insist and (odd := sorted(filter(words.is_split_word, classes))):
        layout.warnings.append(
            f"The folder {odd[0]} is named like a split, but became a class. If it is a split, "
            "pass --field with {split} in the pattern."
        )


def _hold_the_same_visits(cases: Sequence[Case]) -> bool:
    """As Smith/pre, Smith/post, Jones/pre and so on do. A class would number its files."""
    inside = defaultdict(set)
    for case in cases:
        inside[case.label].add(case.key.partition(f"{case.label}/")[2])
    names, *others = {frozenset(own) for own in inside.values()} or {frozenset()}
    are_few = 1 < len(names) < len(inside)
    return are_few and not others and not any(re.search(r"\d", name) for name in names)


def _label(groups: dict[str, list[Case]], depth: int) -> None:
    for name, members in groups.items():
        for case in members:
            case.label = name
            below = words.role_of_folders(case.folders[depth + 1 :]).rest
            case.subjects += [f"{name}/{folder}" for folder in below[:1]]


def _no_labels(folders: Iterable[str], kind: str) -> str:
    return (
        f"The folders {some(sorted(folders), 3)} look like {kind}, so they did not become labels. "
        "Pass --layout classes if they are classes."
    )


def _pass_over_parts(layout: Layout) -> None:
    """Large downloads come in numbered parts, such as subset0 and subset1."""
    names = {name for case in layout.cases for name in case.folders}
    parts = {name for name in names if _PART.search(name)}
    if len(parts) > 1:
        layout.warnings.append(_no_labels(parts, "parts of one dataset"))
        for case in layout.cases:
            case.folders = tuple(name for name in case.folders if name not in parts)


def _pass_over_deliveries(cases: Sequence[Case], known: set[str]) -> None:
    """Folders above the stored classes, such as january/ and february/, are no new classes."""
    depths: dict[tuple[str, ...], int] = {}
    for chain in {case.folders for case in cases if not known.isdisjoint(case.folders)}:
        depths[chain] = next(depth for depth, name in enumerate(chain) if name in known)
    if not any(depths.values()):
        return
    above = {chain[:depth] for chain, depth in depths.items()}
    for case in cases:
        chain = case.folders
        # A new class lies in a folder that holds a stored one, or else as deep as those do.
        shared = max((len(one) for one in above if one == chain[: len(one)]), default=None)
        depth = depths.get(chain, min(depths.values()) if shared is None else shared)
        case.folders = chain[depth:]


def _dividing_depth(cases: Sequence[Case], known: Sequence[str]) -> int | None:
    chains = {case.folders for case in cases}
    for depth in range(max(map(len, chains))):
        names = {chain[depth] for chain in chains if len(chain) > depth}
        if len(names) > 1 or names.issubset(known):
            return depth
    return None


def _owners(groups: dict[str, list[Case]]) -> str | None:
    """What the folders stand for, if each seems to hold one person's scans."""
    if _are_subjects(groups):
        return "subjects"
    studies = _one_each(groups, lambda item: item.study)
    if len(studies) == 1:
        return "the series of one DICOM study"
    if all(len(cases) == 1 for cases in groups.values()):
        return None  # A small sample of a dataset with classes looks the same.
    if len(_one_each(groups, lambda item: item.subject)) == len(groups):
        return "subjects"
    # One patient id throughout may be an anonymiser's, but then a class holds several studies.
    return "DICOM studies" if studies else None


def _one_each(groups: dict[str, list[Case]], id_of: Callable[[Item], str | None]) -> set[object]:
    """The folders' ids, if each folder has exactly one. Otherwise empty."""
    ids = [{id_of(case.first) for case in cases} for cases in groups.values()]
    single = all(len(found) == 1 and None not in found for found in ids)
    return set().union(*ids) if single else set()


def _are_subjects(groups: dict[str, list[Case]]) -> bool:
    if all(words.subject_in(name) or _NUMBERED_SUBJECT.fullmatch(name) for name in groups):
        return True
    # Other subjects have numbers, but so do the classes 0 and 1, or grade2 and grade3.
    if not all(re.search(r"\d", words.role_of_file(name).case_id) for name in groups):
        return False
    if all(_NUMBERED_CLASS.fullmatch(name) for name in groups):
        return False
    if sum(map(len, groups.values())) < 2 * len(groups):  # About one scan in each.
        return True
    long_numbers = 2 * sum(bool(re.search(r"\d{3}", name)) for name in groups) > len(groups)
    if patients := _one_each(groups, lambda item: item.subject):
        return long_numbers or len(patients) == len(groups)
    if not long_numbers:
        return False
    if all(name in stem_of(case.first) for name, cases in groups.items() for case in cases):
        return True
    # The same few names in every folder, such as head and neck. A class would number its files.
    stems = {frozenset(stem_of(case.first) for case in cases) for cases in groups.values()}
    return len(stems) == 1 and not any(re.search(r"\d\d|^\d", stem) for stem in stems.pop())


def _own_id(case: Case) -> str:
    return words.without_suffixes(case.key.rpartition("/")[2])


def _are_modalities(groups: dict[str, list[Case]]) -> bool:
    """IXI-T1 and IXI-T2 hold the same cases. Folders of unrelated CT and PET scans are classes."""
    if 2 * sum(words.modality_of(name) is not None for name in groups) <= len(groups):
        return False
    uses = Counter(name for cases in groups.values() for name in set(map(_own_id, cases)))
    return 2 * sum(count > 1 for count in uses.values()) >= len(uses)
