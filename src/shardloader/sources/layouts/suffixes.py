"""Cases whose files are told apart by a word: a_t1, a_t2 and a_seg, or images/a and masks/a."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from shardloader.sources.formats import Item
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import (
    Case,
    Layout,
    OnOneGrid,
    folders_of,
    paths,
    shorten_keys,
    some,
    stem_of,
)
from shardloader.sources.layouts.words import IMAGE, MASK

Folders: TypeAlias = tuple[str, ...]
Roles: TypeAlias = dict[str, list[Item]]
# Keyed by folder and case id. An empty id means that the folder itself is the case.
Groups: TypeAlias = dict[tuple[Folders, str], Roles]

_WAY_OUT = "Name the files with --field, or pass --layout files to make each a sample."


def guess(items: Sequence[Item], on_one_grid: OnOneGrid) -> tuple[Layout | None, list[str]]:
    """The layout, if the names show that files belong together; else None, and any doubts."""
    parallel = _has_mask_folders(items)
    groups = _group(items, parallel)
    masked = [roles for roles in groups.values() if MASK in roles]
    paired = sum(len(roles) > 1 for roles in masked)
    if parallel or (paired and 2 * paired >= len(masked)):
        return _build(groups), []
    doubts = []
    stacks = [_flat(roles) for roles in groups.values() if len(roles) > 1 and "" not in roles]
    if not masked and 2 * sum(map(len, stacks)) >= len(items):
        if 2 * sum(map(on_one_grid, stacks)) >= len(stacks):
            return _build(groups), []
        doubts.append(
            f"{paths(stacks[0])} and others look like modalities of one case but lie on different "
            "grids, so each is a sample of its own. Choose among them with --field."
        )
    if masked:
        doubts.append(
            f"Named like masks but read as images, since few or none have an image of the same "
            f"name: {some((roles[MASK][0].path for roles in masked), 3)}. Pair masks with --field."
        )
    return None, doubts


def pairs(items: Sequence[Item]) -> Layout:
    return _build(_group(items, _has_mask_folders(items)))


def subjects(items: Sequence[Item]) -> Layout:
    """Every folder is one case, whatever its files are called."""
    by_folder = defaultdict(list)
    for item in items:
        by_folder[folders_of(item)].append(item)
    return _build({(folder, ""): _as_one_case(files) for folder, files in by_folder.items()})


def _flat(roles: Roles) -> list[Item]:
    return [item for items in roles.values() for item in items]


def _has_mask_folders(items: Sequence[Item]) -> bool:
    ids: dict[str, set[tuple[Folders, str]]] = {MASK: set(), IMAGE: set(), "": set()}
    roles = {folders: words.role_of_folders(folders) for folders in map(folders_of, items)}
    masks = {folder for folder, role in roles.values() if role == MASK}
    if not masks:
        return False
    if masks & {folder for folder, role in roles.values() if role == IMAGE}:
        return True
    for item in items:
        folder, role = roles[folders_of(item)]
        ids[role].add((folder, words.role_of_file(stem_of(item))[0]))
    return 2 * len(ids[MASK] & ids[""]) >= len(ids[MASK])


def _group(items: Sequence[Item], parallel: bool) -> Groups:
    by_folder: dict[Folders, dict[str, Roles]] = defaultdict(dict)
    for item in items:
        folder = folders_of(item)
        case_id, role = words.role_of_file(stem_of(item))
        if parallel:
            folder, folder_role = words.role_of_folders(folder)
            role = MASK if folder_role == MASK else role
        by_folder[folder].setdefault(case_id, {}).setdefault(role, []).append(item)
    groups: Groups = {}
    for folder, cases in by_folder.items():
        own_id = words.role_of_file(folder[-1])[0] if folder else ""
        if not parallel and _is_one_case(own_id, cases):
            groups[folder, ""] = _as_one_case([i for roles in cases.values() for i in _flat(roles)])
        else:
            for case_id, roles in cases.items():
                is_folder = len(cases) == 1 and case_id == own_id
                groups[folder, "" if is_folder else case_id] = roles
    return groups


def _is_one_case(own_id: str, cases: dict[str, Roles]) -> bool:
    """Whether a folder is a subject's: it has a seg.nii or FOLDER_t1.nii, and no second case."""
    own = [roles for case_id, roles in cases.items() if case_id in ("", own_id)]
    others = [roles for case_id, roles in cases.items() if case_id not in ("", own_id)]
    telling = any(role not in ("", IMAGE) for roles in own for role in roles)
    return telling and len(others) <= 8 and all(len(roles) == 1 for roles in others)


def _as_one_case(items: Sequence[Item]) -> Roles:
    images = [stem_of(item) for item in items if words.role_of_file(stem_of(item))[1] != MASK]
    shared = os.path.commonprefix(images)
    start = max(map(shared.rfind, "-_. ")) + 1
    roles: Roles = {}
    for item in items:
        role = words.role_of_file(stem_of(item))[1]
        if role != MASK:
            tail = stem_of(item)[start:].lower()
            known = role not in ("", IMAGE) and tail.endswith(role) and start == 0
            role = role if known and words.role_of_file(tail)[0] else tail
        roles.setdefault(role, []).append(item)
    return roles


def _build(groups: Groups) -> Layout:
    in_folders = all(folder and not case_id for folder, case_id in groups)
    layout = Layout("subjects" if in_folders else "pairs")
    images = [[role for role in roles if role != MASK] for roles in groups.values()]
    if any(len(roles) > 1 for roles in images):
        counts = Counter(role for roles in images for role in roles)
        most = max(counts.values())
        layout.channels = sorted(role for role, count in counts.items() if 2 * count >= most)
    for (folder, case_id), roles in groups.items():
        key = "/".join((*folder, case_id)).strip("/") or _flat(roles)[0].name
        if case := _case(layout, key, roles):
            case.folders = folder if case_id else folder[:-1]
            layout.cases.append(case)
    if in_folders:
        shorten_keys(layout.cases)
    return layout


def _case(layout: Layout, key: str, roles: Roles) -> Case | None:
    present = [role for role in roles if role != MASK]
    wanted = layout.channels or present
    if not present:
        layout.refuse(key, f"{paths(roles[MASK])} is a mask without an image. {_WAY_OUT}")
    elif missing := [role or "unnamed" for role in wanted if role not in roles]:
        layout.refuse(
            key, f"Case {key} has no {some(missing)} file, only {paths(_flat(roles))}. {_WAY_OUT}"
        )
    elif rivals := [role for role, items in roles.items() if len(items) > 1]:
        layout.refuse(
            key,
            f"{paths(roles[rivals[0]])} could each be the {rivals[0] or IMAGE} of case {key}. "
            + _WAY_OUT,
        )
    else:
        for role in sorted(set(present) - set(wanted)):
            layout.warnings.append(f"{paths(roles[role])} is left out: few cases have its like.")
            layout.ignored.append((roles[role][0].path, "modality that few cases have"))
        case = Case(key, {IMAGE: [roles[role][0] for role in wanted]})
        if MASK in roles:
            case.items[MASK] = roles[MASK]
        return case
    return None
