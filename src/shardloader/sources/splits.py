"""Seeded splits that keep a subject's scans together and each class in proportion."""

from __future__ import annotations

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence

from shardloader.errors import SourceError
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import Case, Layout
from shardloader.sources.listing import some


def check_split_name(name: object) -> None:
    if not isinstance(name, str) or name == "all" or not re.fullmatch(r"\w[\w.+-]*", name):
        raise ValueError(
            f"{name!r} cannot name a split. Use letters, digits, - and _, and not 'all', "
            "which reads every split."
        )


def parse_shares(split: str | Mapping[str, float]) -> dict[str, float]:
    """Read "train=0.8,val=0.2", or check a mapping. Raises ValueError."""
    example = "Give shares above 0 that add up to 1, as in train=0.8,val=0.2."
    try:
        pairs = split.items() if isinstance(split, Mapping) else _pairs(split)
        shares = [(name, float(share)) for name, share in pairs]
    except (TypeError, ValueError):
        raise ValueError(f"{split!r} is not a split. {example}") from None
    for name, _ in shares:
        check_split_name(name)
    total = sum(dict(shares).values())
    if not all(share > 0 for _, share in shares) or not math.isclose(total, 1, abs_tol=0.011):
        raise ValueError(f"The shares in {split!r} add up to {total:g}. {example}")
    return {name: share / total for name, share in shares}


def _pairs(text: str) -> list[tuple[str, str]]:
    return [(name.strip(), share) for name, share in (p.split("=") for p in text.split(","))]


def deal(
    groups: Mapping[str, tuple[Hashable, int]], shares: Mapping[str, float], seed: int
) -> dict[str, str]:
    """Give each group, described by its class and its size, to a split.

    Classes are dealt one after another, each in a seeded order, and every group goes to the split
    that is furthest behind its share. Counts are thus as exact as the groups allow.
    """
    if len(groups) < len(shares):
        raise SourceError(
            f"--split asks for {len(shares)} splits, but there are only {len(groups)} subjects "
            f"({some(groups)}), and a subject's scans stay together."
        )

    def place(name: str) -> tuple[str, bytes]:
        return str(groups[name][0]), hashlib.blake2b(f"{seed}/{name}".encode()).digest()

    members: dict[str, list[str]] = {split: [] for split in shares}
    counts, dealt = dict.fromkeys(shares, 0), 0
    for name in sorted(groups, key=place):
        dealt += groups[name][1]
        _, split = max((shares[split] * dealt - counts[split], split) for split in shares)
        members[split].append(name)
        counts[split] += groups[name][1]
    for names in members.values():
        if not names:
            names.append(max(members.values(), key=len).pop())
    return {name: split for split, names in members.items() for name in names}


def split_cases(layout: Layout, shares: Mapping[str, float], seed: int) -> None:
    """Divide the training cases, or all if there are no splits yet. Other splits stay."""
    divisible = {case.split for case in layout.cases if _is_training(case.split)}
    kept = {str(case.split) for case in layout.cases if case.split not in divisible}
    if not divisible or kept & shares.keys():
        raise SourceError(
            f"The source has its own splits ({some(sorted(kept))}), and --split divides only "
            "the training cases. Name splits that it lacks, as in train=0.8,holdout=0.2."
        )
    groups = _subject_groups(layout, [case for case in layout.cases if case.split in divisible])
    described = {name: (cases[0].label, len(cases)) for name, cases in groups.items()}
    for name, split in deal(described, shares, seed).items():
        for case in groups[name]:
            case.split = split
    counts = Counter(case.split for cases in groups.values() for case in cases)
    total = sum(counts.values())
    if any(abs(counts[name] - share * total) > 1 + total / 10 for name, share in shares.items()):
        largest = max(groups.values(), key=len)
        layout.warnings.append(
            f"The splits are far from their shares, because {largest[0].first.path} and "
            f"{len(largest) - 1} more samples count as one subject."
        )


def _is_training(split: str | None) -> bool:
    return split is None or (words.is_split_word(split) and words.split_in(split) == "train")


def _subject_groups(layout: Layout, cases: Sequence[Case]) -> dict[str, list[Case]]:
    """Connect cases that share a subject by any evidence: name, folder, table or DICOM patient."""
    patients = {case.first.subject for case in cases}
    one_patient = len(cases) > 1 and len(patients) == 1 and None not in patients
    if one_patient:
        layout.warnings.append(
            f"{cases[0].first.path} and all other series name the same patient, as anonymised "
            "data often does. Subjects were told apart by their folders and the table instead."
        )
    leaders = list(range(len(cases)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    first_with: dict[str, int] = {}
    for index, case in enumerate(cases):
        patient = None if one_patient else case.first.subject
        for subject in filter(None, (*case.subjects, words.subject_in(case.key), patient)):
            other = first_with.setdefault(subject, index)
            low, high = sorted((leader(other), leader(index)))
            leaders[high] = low
    groups = defaultdict(list)
    for index, case in enumerate(cases):
        groups[cases[leader(index)].key].append(case)
    return groups
