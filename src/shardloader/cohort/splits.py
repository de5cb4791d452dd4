"""Seeded splits and folds that keep a subject's scans together and each class in proportion."""

from __future__ import annotations

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardloader.cohort.subjects import connect
from shardloader.errors import OVERWRITE, SourceError
from shardloader.sources.layouts.words import is_training_split
from shardloader.sources.listing import some

# --stratify cuts a column of more distinct numbers than this into as many equal groups.
_MOST_LEVELS = 10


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


@dataclass(slots=True)
class Member:
    """A sample as splitting sees it. `assign` sets its `split` and `fold`.

    It comes with the split that the source gives it, and with the places that it was dealt before.
    One that is not `counted` is no longer stored, and only shows where its subject belongs.
    """

    name: str
    subject_ids: Sequence[str] = ()
    stratum: str = ""
    split: str | None = None
    dealt_split: str | None = None
    dealt_fold: str | None = None
    fold: int | None = None
    counted: bool = True


@dataclass(frozen=True)
class SplitRules:
    """With `mend`, a subject that was dealt to several places is dealt again as a whole."""

    shares: Mapping[str, float] | None
    folds: int | None
    seed: int
    mend: bool = False


def assign(members: Sequence[Member], rules: SplitRules) -> list[str]:
    """Divide the training samples into splits, and those left for training into folds.

    Returns warnings.
    """
    subjects = [[members[i] for i in group] for group in connect([m.subject_ids for m in members])]
    warnings = _stated_leaks(subjects)
    if rules.shares:
        _assign_splits(subjects, rules.shares, rules, warnings)
    if rules.folds:
        _assign_folds(subjects, rules.folds, rules, warnings)
    return warnings


def _stated_leaks(subjects: Sequence[Sequence[Member]]) -> list[str]:
    """The source's own splits are never overruled, even where they divide a subject."""
    leaks = []
    for subject in subjects:
        examples = {
            "train" if is_training_split(member.split) else member.split: member.name
            for member in subject
            if member.counted
        }
        if len(examples) > 1:
            leaks.append(" and ".join(f"{name} ({split})" for split, name in examples.items()))
    if not leaks:
        return []
    return [
        f"The source puts scans of one subject into different splits: {some(leaks, 3)}. They stay "
        "there, so a model may be tested on someone it was trained on."
    ]


def _assign_splits(
    subjects: Sequence[Sequence[Member]],
    shares: Mapping[str, float],
    rules: SplitRules,
    warnings: list[str],
) -> None:
    present = {member.split for subject in subjects for member in subject if member.counted}
    divisible = set(filter(is_training_split, present))
    kept = {str(split) for split in present - divisible}
    if not divisible or kept & shares.keys():
        raise SourceError(
            f"The source has its own splits ({some(sorted(kept))}), and --split divides only "
            "the training cases. Name splits that it lacks, as in train=0.8,holdout=0.2."
        )
    groups = [
        [(m, m.dealt_split) for m in subject if is_training_split(m.split)] for subject in subjects
    ]
    placed = _place(groups, shares, rules, "--split", warnings)
    for member, split in placed:
        member.split = split
    counts = Counter(split for member, split in placed if member.counted)
    total = sum(counts.values())
    if empty := [name for name in shares if not counts[name]]:
        warnings.append(f"No sample is left in {some(empty)}. Stored subjects keep their splits.")
    elif any(abs(counts[name] - share * total) > 1 + total / 10 for name, share in shares.items()):
        largest = max(groups, key=len)
        cause = f"{largest[0][0].name} and {len(largest) - 1} more samples count as one subject"
        if any(member.dealt_split for member, _ in placed):
            cause = "stored subjects keep their splits"
        warnings.append(f"The splits are far from their shares, because {cause}.")


def _assign_folds(
    subjects: Sequence[Sequence[Member]], folds: int, rules: SplitRules, warnings: list[str]
) -> None:
    present = {member.split for subject in subjects for member in subject if member.counted}
    training = set(filter(is_training_split, present))
    if not training and rules.shares:  # None is called train, so the first one stands for it.
        training = {next(iter(rules.shares))}
    if not training:
        raise SourceError(
            "--folds divides the training cases, but the splits are "
            f"{some(sorted(map(str, present)))}. Name one of them train."
        )
    groups = [[(m, m.dealt_fold) for m in subject if m.split in training] for subject in subjects]
    if all(fold is None for group in groups for _, fold in group):  # Before they are all listed.
        names = (next((m.name for m, _ in group if m.counted), None) for group in groups)
        _require_subjects([name for name in names if name is not None], folds, "--folds")
    shares = {str(fold): 1 / folds for fold in range(folds)}
    for member, fold in _place(groups, shares, rules, "--folds", warnings):
        member.fold = int(fold)


def _place(
    groups: Sequence[Sequence[tuple[Member, str | None]]],
    shares: Mapping[str, float],
    rules: SplitRules,
    option: str,
    warnings: list[str],
) -> list[tuple[Member, str]]:
    """Each group is a subject's samples, with the split or fold that each had before."""
    by_name: dict[str, Sequence[tuple[Member, str | None]]] = {}
    described: dict[str, tuple[Hashable, int]] = {}
    settled: dict[str, str] = {}  # The subjects that keep their place.
    torn: dict[str, list[str]] = {}  # Those whose samples lie in several places.
    for group in groups:
        if not (counted := [member for member, _ in group if member.counted]):
            continue
        name = counted[0].name
        by_name[name], described[name] = group, (counted[0].stratum, len(counted))
        before = [place for _, place in group if place is not None and place in shares]
        places = dict.fromkeys(before)
        if len(places) > 1:
            torn[name] = sorted(places)
        if before and not (rules.mend and name in torn):
            settled[name] = max(places, key=before.count)
    if torn:
        warnings.append(_describe_torn(torn, option, rules.mend))
    if settled:
        dealt = fill_up(described, settled, shares, rules.seed)
    else:
        _require_subjects(described, len(shares), option)
        dealt = deal(described, shares, rules.seed)
    placed = []
    for name, group in by_name.items():
        for member, place in group:
            if rules.mend or place is None or place not in shares:
                place = dealt[name]
            placed.append((member, place))
    return placed


def _require_subjects(subjects: Collection[str], parts: int, option: str) -> None:
    if len(subjects) < parts:
        raise SourceError(
            f"{option} asks for {parts} parts, but there are only {len(subjects)} subjects "
            f"({some(subjects)}), and a subject's scans stay together."
        )


def _describe_torn(torn: Mapping[str, Sequence[str]], option: str, mend: bool) -> str:
    name, places = next(iter(torn.items()))
    others = f", and so do {len(torn) - 1:,} more" if len(torn) > 1 else ""
    outcome = (
        "They were dealt again, so train again before you test."
        if mend
        else f"Stored samples stay where they are. To deal them again, pass {OVERWRITE}."
    )
    return (
        f"The subject of {name} lies in several parts of {option} ({some(places)}){others}. "
        + outcome
    )


def deal(
    groups: Mapping[str, tuple[Hashable, int]], shares: Mapping[str, float], seed: int
) -> dict[str, str]:
    """Give each group, described by its class and its size, to a split. None stays empty.

    Classes are dealt one after another, each in a seeded order, and every group goes to the split
    that is furthest behind its share. Counts are thus as exact as the groups allow. A seed must
    give the same result in every release.
    """
    members: dict[str, list[str]] = {split: [] for split in shares}
    counts, dealt = dict.fromkeys(shares, 0), 0
    for name in sorted(groups, key=lambda name: (str(groups[name][0]), _shuffle_key(name, seed))):
        dealt += groups[name][1]
        _, split = max((shares[split] * dealt - counts[split], split) for split in shares)
        members[split].append(name)
        counts[split] += groups[name][1]
    for names in members.values():
        if not names:
            names.append(max(members.values(), key=len).pop())
    return {name: split for split, names in members.items() for name in names}


def fill_up(
    groups: Mapping[str, tuple[Hashable, int]],
    settled: Mapping[str, str],
    shares: Mapping[str, float],
    seed: int,
) -> dict[str, str]:
    """As `deal`, but the `settled` groups stay where they are.

    Each other group goes to the split that is furthest behind, overall and in the group's class.
    """
    overall: Counter[str] = Counter()
    by_class: dict[Hashable, Counter[str]] = defaultdict(Counter)
    places = dict(settled)
    for name in sorted(groups, key=lambda name: (name not in settled, _shuffle_key(name, seed))):
        stratum, size = groups[name]
        tallies = (overall, by_class[stratum])
        if name not in settled:
            behind = {
                split: sum(share * (tally.total() + size) - tally[split] for tally in tallies)
                for split, share in shares.items()
            }
            places[name] = max(behind, key=behind.__getitem__)
        for tally in tallies:
            tally[places[name]] += size
    return places


def _shuffle_key(name: str, seed: int) -> bytes:
    return hashlib.blake2b(f"{seed}/{name}".encode()).digest()


def strata(labels: Sequence[object], columns: Sequence[Sequence[Any]]) -> list[str]:
    """Each sample's stratum. Dealing follows their order, so columns count before the label."""
    levels = [_levels(column) for column in columns]
    return ["\0".join(map(str, values)) for values in zip(*levels, labels, strict=True)]


def _levels(column: Sequence[Any]) -> Sequence[object]:
    """Many different numbers as the equal groups that they fall into. NaN is no number."""
    numbers = sorted(v for v in column if v is not None and not isinstance(v, str) and v == v)
    if len(set(numbers)) <= _MOST_LEVELS:
        return column
    levels = {value: _MOST_LEVELS * rank // len(numbers) for rank, value in enumerate(numbers)}
    return [levels.get(value, "unknown") for value in column]
