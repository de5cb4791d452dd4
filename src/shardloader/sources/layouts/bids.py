"""BIDS: the raw scans under sub-*/, and masks from derivatives/ where there is no doubt."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from shardloader.errors import SourceError
from shardloader.sources.formats import Item
from shardloader.sources.layouts.cases import Case, Layout, OnOneGrid, folders_of, stem_of
from shardloader.sources.listing import some

_SCAN = re.compile(
    r"(?P<home>(?:[^/]+/)*?)(?P<subject>sub-[^/_]+)/(?:ses-[^/]+/)?(?P<datatype>[a-z]+)/"
    r"(?P=subject)(?:_[^/_]+-[^/_]+)*_[^/_-]+"
)
_NOT_RAW = frozenset({"derivatives", "sourcedata", "code", "stimuli"})
_MASKS = frozenset({"mask", "dseg", "seg", "roi"})
_PAIRING = ("sub-", "ses-", "run-", "space-")


def _raw(item: Item) -> re.Match[str] | None:
    match = _SCAN.fullmatch(item.name)
    return match if match and _NOT_RAW.isdisjoint(folders_of(item)) else None


def _suffix(item: Item) -> str:
    return item.name.rpartition("_")[2]


def _entities(item: Item) -> list[str]:
    return stem_of(item).split("_")[:-1]


def _identity(item: Item) -> tuple[str, ...]:
    return tuple(entity for entity in _entities(item) if entity.startswith(_PAIRING))


def matches(items: Sequence[Item]) -> bool:
    return any(map(_raw, items))


def arrange(root: Path, items: Sequence[Item], on_one_grid: OnOneGrid) -> Layout:
    layout = Layout("bids")
    scans, masks = [], []
    for item in items:
        if _suffix(item) in _MASKS and stem_of(item).startswith("sub-"):
            masks.append(item)
        elif _raw(item):
            scans.append(item)
        else:
            layout.ignored.append((item.path, "not a raw BIDS scan"))
            if _NOT_RAW.isdisjoint(folders_of(item)):
                layout.warnings.append(f"{item.path} is left out: it is not named as BIDS asks.")
    if not scans:
        raise SourceError(f"{root} has no scans named like sub-01/anat/sub-01_T1w.nii.gz.")
    visits = defaultdict(list)
    for item in sorted(scans, key=_suffix):
        visits[item.name.rpartition("_")[0]].append(item)
    kinds = {tuple(map(_suffix, visit)) for visit in visits.values()}
    stackable = len(kinds) == 1 and len(set(next(iter(kinds)))) > 1
    if stackable and all(map(on_one_grid, visits.values())):
        layout.channels = list(kinds.pop())
        groups = {name.rpartition("/")[2]: visit for name, visit in visits.items()}
        if len(groups) < len(visits):
            groups = visits
        layout.cases = [Case(key, {"image": visit}) for key, visit in groups.items()]
    else:
        layout.cases = [Case(item.name, {"image": [item]}) for item in scans]
        _mention_mixture(layout, scans)
    for case in layout.cases:
        match = _SCAN.fullmatch(case.first.name)
        case.folders = tuple(match["home"].split("/")[:-1]) if match else ()
        case.subjects.append(_entities(case.first)[0])
    _attach_masks(layout, masks, on_one_grid)
    return layout


def _mention_mixture(layout: Layout, scans: Sequence[Item]) -> None:
    counts = Counter(map(_suffix, scans))
    if len(counts) > 1:
        found = some(f"{count} {suffix}" for suffix, count in sorted(counts.items()))
        layout.warnings.append(
            f"The scans ({found}) cannot be stacked, so each is a sample of its own. To keep one "
            f"kind, pass --field image='sub-*/**/{{id}}_{counts.most_common(1)[0][0]}.nii*'."
        )


def _attach_masks(layout: Layout, masks: Sequence[Item], on_one_grid: OnOneGrid) -> None:
    """Attach masks only if they are all of one kind, and every scan has one on its own grid."""
    owners = {_identity(case.first) for case in layout.cases}
    fitting = [mask for mask in masks if _identity(mask) in owners]
    by_owner = {_identity(mask): mask for mask in fitting}
    kinds = {
        (*(entity for entity in _entities(mask) if not entity.startswith(_PAIRING)), _suffix(mask))
        for mask in fitting
    }
    attach = (
        len(kinds) == 1
        and len(fitting) == len(by_owner) == len(owners)
        and all(on_one_grid([c.first, by_owner[_identity(c.first)]]) for c in layout.cases)
    )
    if attach:
        for case in layout.cases:
            case.items["mask"] = [by_owner[_identity(case.first)]]
    elif masks:
        layout.warnings.append(
            f"No masks were attached, because not every scan has exactly one on its own grid "
            f"among {some((mask.path for mask in masks), 3)}. Choose them with --field."
        )
    used = {mask.name for mask in fitting} if attach else set()
    layout.ignored += [(mask.path, "mask not attached") for mask in masks if mask.name not in used]
