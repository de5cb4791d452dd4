"""What the words in file and folder names say: image, mask, modality, split or subject."""

from __future__ import annotations

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from shardloader.roles.names import IMAGE, MASK, MASK_WORDS

WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")  # Also each of TrainingData or CTScan.

_IMAGE = r"images?|imgs?|imaging|volumes?|vol|scans?|raw|data|mri?"
_MODALITY = r"t1[wcn]?|t1ce|t1gd|t2[wf]?|t1wce|flair|pdw?|adc|dwi|hbv|swi|mra|ct|pet|suv"
_ROLE = rf"(?P<mask>{MASK_WORDS})|(?P<image>{_IMAGE})"
_SUFFIX = re.compile(rf"(?:^|[-_. ])(?:{_ROLE}|(?P<modality>{_MODALITY}))$", re.IGNORECASE)
_NUMBERED_MASK = re.compile(rf"(?<=[\d)])[-_. ](?:{MASK_WORDS})[-_]?\d$", re.IGNORECASE)
_PREFIX = re.compile(rf"(?:{_ROLE})(?:[-_. ]|(?=\d))", re.IGNORECASE)
_FOLDER = re.compile(rf"(?:^|[-_. ])(?:{_ROLE})(?=$|[-_. ])", re.IGNORECASE)

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SUBJECT = re.compile(
    r"(?<![a-z\d])(?:sub-[a-z\d]+|BraTS-[a-z]+-\d+|\d{3}_S_\d{4,}|IXI\d{3}|OAS\d_?\d{4}"
    r"|(?:sub|subj|subject|patient|pat|participant|case)[-_ ]?\d+)",
    re.IGNORECASE,
)
_BEFORE_VISIT = re.compile(
    r"(?<![^/])[^/]*?\d(?=[-_](?:ses|session|visit|run|tp|frame|slice|scan)[-_]?\d)", re.IGNORECASE
)


class FileRole(NamedTuple):
    case_id: str
    role: str  # MASK, IMAGE, a modality, or "" where the name says nothing.


class FolderRole(NamedTuple):
    rest: tuple[str, ...]  # The folders without the word that gave the role.
    role: str


def role_of_file(stem: str, own: Collection[str] = ()) -> FileRole:
    """Split a name such as b1_t2 into the case's id and the file's role.

    `own` are further roles, which the user has named with --role.
    """
    for name in sorted(own, key=len, reverse=True):
        if match := re.search(rf"(?:^|[-_. ]){re.escape(name)}$", stem, re.IGNORECASE):
            return FileRole(role_of_file(stem[: match.start()]).case_id, name)
    if match := _NUMBERED_MASK.search(stem):
        return FileRole(role_of_file(stem[: match.start()]).case_id, MASK)
    if match := _SUFFIX.search(stem):
        rest = stem[: match.start()]
        role = match["modality"].lower() if match["modality"] else str(match.lastgroup)
    elif match := _PREFIX.match(stem):
        rest, role = stem[match.end() :], str(match.lastgroup)
    else:
        return FileRole(stem, "")
    inner = role_of_file(rest)  # scan_01_mask belongs to scan_01.
    return FileRole(inner.case_id, MASK if inner.role == MASK else role)


def modality_of(name: str) -> str | None:
    """The modality that a name such as IXI-T1 ends in."""
    role = role_of_file(name).role
    return None if role in ("", IMAGE, MASK) else role


def without_suffixes(stem: str) -> str:
    while match := _SUFFIX.search(stem):
        stem = stem[: match.start()]
    return stem


def without_numbers(name: str) -> str:
    return re.sub(r"\d+", "", name)


@lru_cache(maxsize=4096)
def role_of_folders(folders: tuple[str, ...]) -> FolderRole:
    """Remove the deepest word for images or masks: train_masks/a becomes train/a, and MASK."""
    for depth in reversed(range(len(folders))):
        name = folders[depth]
        if matches := list(_FOLDER.finditer(name)):
            match = next((match for match in matches if match["mask"]), matches[-1])
            rest = (name[: match.start()] + name[match.end() :]).strip("-_. ")
            kept = (*folders[:depth], *([rest] if rest else []), *folders[depth + 1 :])
            return FolderRole(kept, str(match.lastgroup))
    return FolderRole(folders, "")


def only_says_mask(name: str) -> bool:
    """True of seg and labels, but not of a1_seg."""
    return role_of_file(name) == FileRole(case_id="", role=MASK)


def suggests_masks(folder: str) -> bool:
    """True of masks and SegmentationClass, but not of the class with_mask."""
    return only_says_mask(folder) or "segmentation" in folder.lower()


def is_split_word(name: str) -> bool:
    return name.lower() in _SPLITS


def split_in(name: str) -> str | None:
    """The split that a name such as multicoil_val or BraTS2020_TrainingData mentions."""
    found = {_SPLITS.get(word.lower().removesuffix("set")) for word in WORD.findall(name)} - {None}
    return found.pop() if len(found) == 1 else None


def subject_in(name: str) -> str | None:
    """The subject's id, where the name follows a well-known scheme."""
    match = _SUBJECT.search(name) or _BEFORE_VISIT.search(name)
    return match[0] if match else None


def words_of(path: str) -> set[str]:
    return set(re.split(r"[-_. /]", path))


def is_training_split(split: str | None) -> bool:
    """A dataset without splits is all for training."""
    return split is None or _SPLITS.get(split.lower()) == "train"
