"""Which samples belong to one subject, and what that subject is called.

A sample has subject ids: strings that stand for a person. Samples that share one are one subject.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence

from shardloader.cohort.cells import SUBJECT_IDS, Row
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import STATED_SUBJECT, TABLE_ROW, Case


def subject_ids_of_cases(cases: Sequence[Case], warnings: list[str]) -> list[list[str]]:
    """From names, folders, the table and the DICOM patient. The most telling come first."""
    patients = [case.first.subject for case in cases if case.first.format != "gone"]
    one_patient = len(patients) > 1 and len(set(patients)) == 1 and None not in patients
    if one_patient:
        warnings.append(
            f"{cases[0].first.path} and all other series name the same patient, as anonymised "
            "data often does. Subjects were told apart by their folders and the table instead."
        )
    subject_ids = []
    for case in cases:
        rows = [subject_id for subject_id in case.subjects if subject_id.startswith(TABLE_ROW)]
        others = [subject_id for subject_id in case.subjects if subject_id not in rows]
        stated = subject_ids_of_sample(None, case.columns.get("subject"))
        patient = None if one_patient else case.first.subject
        found = (*stated, *others, words.subject_in(case.key), *rows, patient)
        subject_ids.append(list(dict.fromkeys(filter(None, found))))
    return subject_ids


def subject_ids_of_sample(key: object, subject: object) -> list[str]:
    """A sample's own field `subject` if it has one, or else what its key says."""
    if subject is not None and str(subject) not in ("", "nan"):
        return [f"{STATED_SUBJECT}{subject}"]
    in_key = isinstance(key, str) and words.subject_in(key)
    return [in_key] if in_key else []


def subject_ids_of(row: Row) -> list[str]:
    """Those of a stored sample."""
    if SUBJECT_IDS in row:
        return [one for one in row[SUBJECT_IDS].split("\n") if one]
    stated = subject_ids_of_sample(row.get("key"), row.get("subject"))
    in_key = subject_ids_of_sample(row.get("key"), None)
    # The column may have been filled in from the key.
    return list(dict.fromkeys(stated + in_key)) if in_key == [row.get("subject")] else stated


def renewed_subject_ids(recorded: Sequence[str], found: Sequence[str], is_whole: bool) -> list[str]:
    """For a sample whose files are gone. What the table says now replaces what it said before.

    `is_whole` says whether `found` has all that its files and folders tell.
    """
    kinds = (STATED_SUBJECT, TABLE_ROW)
    replaced = tuple(kind for kind in kinds if any(one.startswith(kind) for one in found))
    kept = [one for one in recorded if one.startswith(kinds) or not is_whole]
    still_true = [one for one in kept if one in found or not one.startswith(replaced)]
    return list(dict.fromkeys([*found, *still_true] if is_whole else [*still_true, *found]))


def connect(subject_ids: Sequence[Sequence[str]]) -> list[list[int]]:
    """The positions of each subject's samples, in order."""
    leaders = list(range(len(subject_ids)))

    def leader(index: int) -> int:
        while leaders[index] != index:
            leaders[index] = leaders[leaders[index]]
            index = leaders[index]
        return index

    first_with: dict[str, int] = {}
    for index, own in enumerate(subject_ids):
        for subject_id in own:
            low, high = sorted((leader(first_with.setdefault(subject_id, index)), leader(index)))
            leaders[high] = low
    groups = defaultdict(list)
    for index in range(len(subject_ids)):
        groups[leader(index)].append(index)
    return list(groups.values())


def name_subjects(subject_ids: Sequence[Sequence[str]], keys: Sequence[str]) -> list[str]:
    """Each sample's subject, by a name that no other subject has."""
    groups = connect(subject_ids)
    choices = [
        _possible_names(
            [subject_id for index in group for subject_id in subject_ids[index]], keys[group[0]]
        )
        for group in groups
    ]
    uses = Counter(name for names in choices for name in set(names))
    subjects = list(keys)
    for group, names in zip(groups, choices, strict=True):
        name = next((name for name in names if uses[name] == 1), names[-1])
        for index in group:
            subjects[index] = name
    return subjects


def _possible_names(subject_ids: Sequence[str], first_key: str) -> list[str]:
    """From the plainest to the most surely unique."""
    if not subject_ids:
        return [first_key]
    stated = [subject_id for subject_id in subject_ids if subject_id.startswith(STATED_SUBJECT)]
    subject_id = Counter(stated or subject_ids).most_common(1)[0][0]
    if subject_id.startswith((STATED_SUBJECT, TABLE_ROW)):
        return [subject_id.partition(" ")[2], subject_id, first_key]
    folder = subject_id.rpartition("/")[2]
    return [words.subject_in(folder) or folder, subject_id, first_key]
