"""Cases whose files are told apart by a word: a_t1, a_t2 and a_seg, or images/a and masks/a."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from shardloader.roles.names import IMAGE, MASK
from shardloader.sources.formats import Item
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import (
    ZEROS_HINT,
    Case,
    Folders,
    Layout,
    SourceTree,
    folders_of,
    paths,
    shared_start,
    shorten_keys,
    stem_of,
    wrapper_depth,
)
from shardloader.sources.layouts.folders import one_case_per_item
from shardloader.sources.layouts.studies import by_study
from shardloader.sources.listing import some

Roles: TypeAlias = dict[str, list[Item]]
# Keyed by folder and case id. An empty id means that the folder itself is the case.
Groups: TypeAlias = dict[tuple[Folders, str], Roles]


class Place(NamedTuple):
    folder: Folders
    case_id: str
    role: str  # What the file's folders say it is.


_WAY_OUT = "Name the files with --field, or pass --layout files to make each a sample."


def guess(tree: SourceTree) -> Layout:
    """Group files if their names show that they belong together. Else each is a case."""
    parallel, own = _parallel(tree.items), _own_fields(tree)
    groups = _group(tree.items, parallel, own, tree.masked_folders)
    masked = [roles for roles in groups.values() if roles.keys() & {MASK, *own}]
    paired = sum(len(roles) > 1 for roles in masked)
    with_segments = any((folder, "") in groups for folder in tree.masked_folders)
    if parallel or with_segments or (paired and 2 * paired >= len(masked)):
        return _build(tree, groups)
    layout = one_case_per_item(tree.items)
    named = (roles for place, roles in groups.items() if any(place))
    stacks = [_flat(roles) for roles in named if len(roles) > 1 and "" not in roles]
    common = 2 * sum(map(len, stacks)) >= len(tree.items)
    if stacks and not masked and (common or tree.allow_missing_modality):
        if tree.resamples or 2 * sum(map(tree.on_one_grid, stacks)) >= len(stacks):
            return _build(tree, groups)
        layout.warnings.append(
            f"{paths(stacks[0])} and others look like modalities of one case but lie on different "
            "grids, so each is a sample of its own. Stack them with --resample-to image, or choose "
            "among them with --field."
        )
    elif (studies := by_study(tree)) and tree.resamples:
        layout = _build(tree, studies)
        used = {item for roles in studies.values() for item in _flat(roles)}
        others = [item for item in tree.items if item not in used and item in tree.headers]
        layout.ignored += [(item.path, "no series of a DICOM study") for item in others]
    elif mixed := next((roles for roles in studies.values() if {"ct", "pet"} <= set(roles)), None):
        layout.warnings.append(
            f"{paths(_flat(mixed))} are the CT and PET of one study, and each is a sample of its "
            "own. To stack them as channels, pass --resample-to ct or --resample-to pet."
        )
    return layout


def pairs(tree: SourceTree) -> Layout:
    return _build(tree, _group(tree.items, _parallel(tree.items), _own_fields(tree)))


def subjects(tree: SourceTree) -> Layout:
    """Every folder is one case, whatever its files are called."""
    by_folder = defaultdict(list)
    for item in tree.items:
        by_folder[folders_of(item)].append(item)
    own = _own_fields(tree)
    return _build(tree, {(at, ""): _as_one_case(files, own) for at, files in by_folder.items()})


def paired_files(items: Sequence[Item]) -> list[tuple[list[Item], list[Item]]]:
    """The images and masks that their names put together."""
    groups = _group(items, _parallel(items), []).values()
    return [
        ([item for item in _flat(roles) if item not in roles[MASK]], roles[MASK])
        for roles in groups
        if MASK in roles and len(roles) > 1
    ]


def _own_fields(tree: SourceTree) -> list[str]:
    """A file whose name ends in one of these is a field of its own, and no channel of `image`."""
    return [name for name in tree.roles if name not in (IMAGE, MASK)]


def _flat(roles: Roles) -> list[Item]:
    return [item for items in roles.values() for item in items]


def _folder_roles(items: Sequence[Item]) -> dict[Folders, tuple[Folders, str]]:
    chains, wrapper = set(map(folders_of, items)), wrapper_depth(items)
    roles = {chain: words.role_of_folders(chain[wrapper:]) for chain in chains}
    masked = {rest for rest, role in roles.values() if role == MASK}
    for chain, (rest, _) in roles.items():  # T1/a and T2/a, beside masks/a.
        beside_masks = rest not in masked and rest[:-1] in masked
        if beside_masks and (modality := words.modality_of(rest[-1])):
            roles[chain] = words.FolderRole(rest[:-1], modality)
    return {chain: ((*chain[:wrapper], *rest), role) for chain, (rest, role) in roles.items()}


def _places(items: Sequence[Item]) -> dict[Item, Place]:
    """Where each file belongs once folders of images and of masks are laid over each other.

    One folder of masks may serve several of images, as segmentations/ does train_images/. Its
    masks then join the one image that has their id.
    """
    roles = _folder_roles(items)
    with_images = {folder for folder, role in roles.values() if role != MASK}
    places, homes = {}, defaultdict(set)
    for item in items:
        folder, role = roles[folders_of(item)]
        places[item] = place = Place(folder, words.role_of_file(stem_of(item)).case_id, role)
        if role == IMAGE:
            homes[place.case_id].add(folder)
    for item, place in places.items():
        if place.role == MASK and place.folder not in with_images:
            near = [h for h in homes[place.case_id] if h[: len(place.folder)] == place.folder]
            if len(near) == 1:
                places[item] = place._replace(folder=near[0])
    return places


def _parallel(items: Sequence[Item]) -> dict[Item, Place]:
    """The files' places if masks have folders of their own, and else nothing."""
    if all(role != MASK for _, role in _folder_roles(items).values()):
        return {}
    places = _places(items)
    masks = {(folder, case_id) for folder, case_id, role in places.values() if role == MASK}
    others = {(folder, case_id) for folder, case_id, role in places.values() if role != MASK}
    image_folders = {place.folder for place in places.values() if place.role == IMAGE}
    beside_images = any(folder in image_folders for folder, _ in masks)
    return places if beside_images or 2 * len(masks & others) >= len(masks) else {}


def _group(
    items: Sequence[Item],
    parallel: Mapping[Item, Place],
    own: Sequence[str],
    masked_folders: Collection[Folders] = (),
) -> Groups:
    by_folder: dict[Folders, dict[str, Roles]] = defaultdict(dict)
    for item in items:
        folder = folders_of(item)
        case_id, role = words.role_of_file(stem_of(item), own)
        if parallel:
            folder, _, folder_role = parallel[item]
            role = role if folder_role in ("", IMAGE) or role in (MASK, *own) else folder_role
        by_folder[folder].setdefault(case_id, {}).setdefault(role, []).append(item)
    uses = Counter(case_id for cases in by_folder.values() for case_id in cases)
    groups: Groups = {}
    for folder, cases in by_folder.items():
        own_id = words.role_of_file(folder[-1]).case_id if folder else ""
        if not parallel and _is_one_case(own_id, cases, uses, gets_mask=folder in masked_folders):
            files = [item for roles in cases.values() for item in _flat(roles)]
            groups[folder, ""] = _as_one_case(files, own)
        else:
            for case_id, roles in cases.items():
                is_folder = len(cases) == 1 and case_id == own_id
                groups[folder, "" if is_folder else case_id] = roles
    return groups


def _is_one_case(
    own_id: str, cases: dict[str, Roles], uses: Counter[str], *, gets_mask: bool
) -> bool:
    """Whether a folder is one subject's: it has a seg.nii or FOLDER_t1.nii, and no second case.

    Any other file must be a mask, carry the folder's name, or recur in other folders, unless it
    is the only image.
    """
    own = {role for case_id in ("", own_id) for role in cases.get(case_id, ())}
    own |= {MASK} if gets_mask else set()
    others = {key: roles for key, roles in cases.items() if key not in ("", own_id)}
    if own <= {"", IMAGE} or any(len(roles) > 1 for roles in others.values()):
        return False
    return (own == {MASK} and len(others) == 1) or all(
        MASK in roles
        or (own_id and re.match(rf"{re.escape(own_id)}[-_. ]\D", case_id))
        or (uses[case_id] > 1 and not case_id.isdigit())
        for case_id, roles in others.items()
    )


def _as_one_case(items: Sequence[Item], own: Sequence[str]) -> Roles:
    """Name each image by its modality, or else by what tells its name from the others'."""
    found = {item: words.role_of_file(stem_of(item), own).role for item in items}
    images = [item for item in items if found[item] not in (MASK, *own)]
    names = {item: re.split(r"[-_. ]", stem_of(item).lower()) for item in images}
    start = shared_start([name[:-1] for name in names.values()])
    counts = Counter(found.values())
    roles: Roles = {}
    for item, role in found.items():
        if item in names and (role in ("", IMAGE) or counts[role] > 1):
            role = "_".join(names[item][start:])
        roles.setdefault(role, []).append(item)
    return roles


def _build(tree: SourceTree, groups: Groups) -> Layout:
    in_folders = all(folder and not case_id for folder, case_id in groups)
    layout = Layout("subjects" if in_folders else "pairs")
    own = _own_fields(tree)
    images = [[role for role in roles if role not in (MASK, *own)] for roles in groups.values()]
    if any(len(roles) > 1 for roles in images):
        counts = Counter(role for roles in images for role in roles)
        most = max(counts.values())
        layout.channels = sorted(
            role
            for role, count in counts.items()
            if 2 * count >= most or (tree.allow_missing_modality and words.modality_of(role))
        )
    layout.channels = sorted({*layout.channels, *tree.settled.channels})
    for (folder, case_id), roles in groups.items():
        files = [item for role, items in roles.items() if role not in own for item in items]
        names = {words.without_suffixes(stem_of(item)) for item in files}
        name = names.pop() if case_id and len(names) == 1 else case_id
        key = "/".join((*folder, name)).strip("/") or _flat(roles)[0].name
        if case := _case(tree, layout, key, roles):
            case.folders = folder if case_id else folder[:-1]
            layout.cases.append(case)
    if in_folders:
        shorten_keys(layout.cases)
    return layout


def _case(tree: SourceTree, layout: Layout, key: str, roles: Roles) -> Case | None:
    own = [name for name in _own_fields(tree) if name in roles]
    present = [role for role in roles if role not in (MASK, *own)]
    wanted = layout.channels or present
    is_stack = len(wanted) > 1 and any(role in roles for role in wanted)
    gaps_allowed = is_stack and tree.allow_missing_modality
    if not present and not any(tree.roles[name] == IMAGE for name in own):
        what = "is a mask" if MASK in roles else "is"
        layout.refuse(
            key, f"{paths(_flat(roles))} {what} without an image. {_WAY_OUT}", _flat(roles)
        )
    elif not gaps_allowed and (missing := [r or "unnamed" for r in wanted if r not in roles]):
        layout.refuse(
            key,
            f"Case {key} has no {some(missing)} file, only {paths(_flat(roles))}. {_WAY_OUT}"
            + (f" {ZEROS_HINT}" if is_stack else ""),
            _flat(roles),
        )
    elif rivals := [role for role, items in roles.items() if len(items) > 1]:
        layout.refuse(
            key,
            f"{paths(roles[rivals[0]])} could each be the {rivals[0] or IMAGE} of case {key}. "
            + _WAY_OUT,
            roles[rivals[0]],
        )
    else:
        for role in sorted(set(present) - set(wanted)):
            layout.warnings.append(f"{paths(roles[role])} is left out: few cases have its like.")
            layout.ignored.append((roles[role][0].path, "modality that few cases have"))
        stack = [roles[role][0] for role in wanted if role in roles]
        case = Case(key, ({IMAGE: stack} if stack else {}) | {name: roles[name] for name in own})
        case.present = tuple(role in roles for role in wanted) if gaps_allowed else ()
        if MASK in roles:
            case.items[MASK] = roles[MASK]
            mask_id = words.role_of_file(stem_of(roles[MASK][0])).case_id
            if re.search(r"\d", mask_id) and mask_id not in case.first.name:
                layout.warnings.append(
                    f"{paths(roles[MASK])} has another id than case {key}, and was taken for its "
                    "mask because it lies in that folder."
                )
        return case
    return None
