"""Signs that samples share a subject although nothing says so: a column, or how names start.

They only lead to warnings. To act on them would change the split that a seed gives.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from shardloader.sources.layouts import words
from shardloader.sources.listing import some

_FEWEST_GROUPS = 3
_FEWEST_WORDS = 5  # Fewer plain words before a number are classes or sites.
_END_OF_WORD = re.compile(r"[-_. ]|(?<=\d)(?=[A-Za-z]\d*$)")  # Also P01L, and p1s2.
_NO_PERSON = re.compile(
    r"(?<![a-z])((site|cent(er|re)|hospital|clinic|scanner|vendor|cohort|class|label|grade|stage"
    r"|type|group|batch|part|fold|subset)[-_. ]?(\d+|[a-z])|n\d{8})$",
    re.IGNORECASE,
)
_DATE = re.compile(r"(?<![^-_. ])(199|20[0-3])\d([-_.]?[01]\d([-_.]?[0-3]\d)?)?$")
_PIECE = re.compile(r"(slice|frame|visit|scan|view|patch|tile|[sz])[-_ ]?\d+", re.IGNORECASE)


class Cut(NamedTuple):
    """A key's parts. `separator` is "/" if `subject` is a folder."""

    subject: str
    separator: str
    rest: str


def in_columns(columns: Mapping[str, Sequence[object]], subjects: Sequence[str]) -> str | None:
    """Of these columns of persons, the one that joins the most of the samples' `subjects`."""
    joined = {}
    for name, cells in columns.items():
        pairs = {pair for pair in zip(cells, subjects, strict=True) if pair[0] not in (None, "")}
        if len(persons := {cell for cell, _ in pairs}) >= _FEWEST_GROUPS:
            joined[name] = len(pairs) - len(persons)
    return max((name for name in joined if joined[name]), key=joined.__getitem__, default=None)


def in_names(
    keys: Sequence[str], subjects: Sequence[str], labels: Sequence[object]
) -> dict[str, Cut]:
    """The keys, each cut after the shortest start that looks like a shared subject. Or nothing."""
    sizes = Counter(subjects)
    loose = [
        key
        for key, subject in zip(keys, subjects, strict=True)
        if sizes[subject] == 1 and not words.subject_in(key)
    ]
    if 4 * len(loose) < len(keys):
        return {}
    kinds = {label for label in labels if isinstance(label, str | int)}
    numbers = [kind for kind in kinds if isinstance(kind, int)]
    if max(numbers, default=0) > len(numbers):  # These are scores or ages, and number no classes.
        kinds = set()
    for cuts in _cuts(loose):
        if _are_subjects(list(cuts.values()), len(loose), kinds):
            return cuts
    return {}


def describe(cuts: Mapping[str, Cut]) -> str:
    commonest, _ = Counter(cut.subject for cut in cuts.values()).most_common(1)[0]
    examples = some((key for key, cut in cuts.items() if cut.subject == commonest), 3)
    return (
        f"No subjects were found for names such as {examples}, which look as if they shared "
        f"{commonest}. Each sample counts as a subject of its own, so they may be split up."
    )


def _cuts(keys: Sequence[str]) -> Iterator[dict[str, Cut]]:
    """At each folder from the top, and then after each word of the last name that differs."""
    chains = {key: key.split("/") for key in keys}
    while len({c[-1] for c in chains.values()}) == 1 and min(map(len, chains.values())) > 1:
        chains = {key: chain[:-1] for key, chain in chains.items()}
    for height in range(max(map(len, chains.values()), default=0), 1, -1):
        yield {k: Cut(c[-height], "/", c[-1]) for k, c in chains.items() if len(c) >= height}
    ends = {k: [m.span() for m in _END_OF_WORD.finditer(c[-1], 1)] for k, c in chains.items()}
    for word in count():
        cuts = {}
        for key, own in ends.items():
            if word < len(own):
                name, (start, stop) = chains[key][-1], own[word]
                cuts[key] = Cut(name[:start], name[start:stop], name[stop:])
        if not cuts:
            return
        yield cuts


def _are_subjects(cuts: Sequence[Cut], samples: int, labels: set[str | int]) -> bool:
    rests = defaultdict(list)
    for cut in cuts:
        rests[cut.subject].append(cut.rest)
    shared = [rest for own in rests.values() if len(own) > 1 for rest in own]
    if 4 * len(shared) < samples or 2 * sum(bool(_NO_PERSON.search(s)) for s in rests) > len(rests):
        return False
    last_words = {subject: re.split(r"[-_. ]", subject)[-1] for subject in rests}
    groups, classes = len(rests), sum(isinstance(label, str) for label in labels)
    if len(set(last_words.values())) < _FEWEST_GROUPS or groups <= classes:
        return False
    numbered = [
        s for s, word in last_words.items() if re.search(r"\d", word) and not _DATE.search(s)
    ]
    are_numbered = 10 * sum(len(rests[subject]) for subject in numbered) >= 9 * len(cuts)
    if are_numbered and not all(len(word) < 3 and word.isdigit() for word in last_words.values()):
        return True
    # A word or a small number may as well name a class or a site. Those make few, large groups.
    if groups <= len(labels) or groups < samples**0.5 / 4:
        return False
    recur = 2 * len(set(shared)) <= len(shared)
    are_counted = any(re.search(r"\d", rest) and not _PIECE.fullmatch(rest) for rest in shared)
    if recur and (are_numbered or not are_counted):  # As in anna_left, anna_slice3 and 7_12.
        return True
    size = len(cuts) / groups
    return groups >= max(_FEWEST_WORDS, size / 2 if recur else 2 * size)
