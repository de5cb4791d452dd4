"""BIDS: the raw scans under sub-*/, and masks from derivatives/ where there is no doubt."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from shardloader.errors import SourceError
from shardloader.sources.formats import Item
from shardloader.sources.layouts.bids import advice, masks, selection
from shardloader.sources.layouts.bids.names import BidsFile, kind_of, varying_entities
from shardloader.sources.layouts.cases import (
    ZEROS_HINT,
    Case,
    Layout,
    SourceTree,
    folders_of,
    paths,
)
from shardloader.sources.listing import some


def matches(items: Sequence[Item]) -> bool:
    files = (BidsFile.of(item) for item in items if "sub-" in item.name)
    return any(file.home is not None and not file.outside_raw_data for file in files)


def arrange(tree: SourceTree) -> Layout:
    layout = Layout("bids")
    scans, found_masks = selection.scans_and_masks(tree, layout)
    if not scans:
        passed = some((f"{path.name} ({reason})" for path, reason in layout.ignored), 3)
        raise SourceError(
            f"{tree.root} has no scans named like sub-01/anat/sub-01_T1w.nii.gz. "
            + (f"Passed over: {passed}. " if passed else "")
            + "Name the files that you want with --field."
        )
    varying = varying_entities(scans)
    kinds = {scan.item: kind_of(scan, varying) for scan in scans}
    visits = _visits(scans, varying)
    channels = sorted({*kinds.values(), *tree.settled.channels}, key=_channel_order)
    is_settled = bool(tree.settled.channels)
    complete = all(len(visit) == len(channels) for visit in visits.values())
    stackable = (
        len(channels) > 1
        and (complete or is_settled or len({scan.datatype for scan in scans}) == 1)
        and (is_settled or any(len(visit) > 1 for visit in visits.values()))
        and all(len({kinds[item] for item in visit}) == len(visit) for visit in visits.values())
        and all(map(tree.on_one_grid, visits.values()))
    )
    if stackable and (complete or is_settled or tree.allow_missing_modality):
        layout.channels = channels
        short_names = len({name.rpartition("/")[2] for name in visits}) == len(visits)
        for name, visit in visits.items():
            by_kind = {kinds[item]: item for item in visit}
            stack = [by_kind[kind] for kind in channels if kind in by_kind]
            case = Case(name.rpartition("/")[2] if short_names else name, {"image": stack})
            if tree.allow_missing_modality:
                case.present = tuple(kind in by_kind for kind in channels)
            elif lacking := [kind for kind in channels if kind not in by_kind]:
                cause = f"Case {case.key} has no {some(lacking)} file, only {paths(stack)}."
                layout.refuse(case.key, f"{cause} {ZEROS_HINT}")
                continue
            layout.cases.append(case)
    else:
        layout.cases = [Case(scan.item.name, {"image": [scan.item]}) for scan in scans]
        if len(channels) > 1:
            hint = f" {ZEROS_HINT}" if stackable else ""
            layout.warnings.append(_describe_mixture(tree, scans, kinds) + hint)
    for case in layout.cases:
        first = BidsFile.of(case.first)
        case.folders = tuple(str(first.home).split("/")[:-1])
        case.subjects.append(first.parts[0])
    masks.attach(tree, layout, scans, found_masks)
    return layout


def _visits(scans: Sequence[BidsFile], varying: set[str]) -> dict[str, list[Item]]:
    """The scans whose paths differ only in their kind."""
    visits = defaultdict(list)
    for scan in scans:
        name = "_".join(part for part in scan.parts if part.partition("-")[0] not in varying)
        visits["/".join((*folders_of(scan.item), name))].append(scan.item)
    return visits


def _channel_order(kind: str) -> tuple[str, str]:
    """By suffix, then by the entities, with echo-2 before echo-10."""
    entities, _, suffix = kind.rpartition("_")
    return suffix, re.sub(r"\d+", lambda number: number[0].zfill(9), entities)


def _describe_mixture(tree: SourceTree, scans: Sequence[BidsFile], kinds: dict[Item, str]) -> str:
    counts = Counter(kinds.values())
    found = some(f"{count} {kind}" for kind, count in sorted(counts.items()))
    commonest = counts.most_common(1)[0][0]
    flags = advice.flags_for(tree, scans, next(s for s in scans if kinds[s.item] == commonest))
    return (
        f"The scans ({found}) cannot be stacked, so each is a sample of its own. "
        f"To keep only {commonest}, pass {flags or '--field'}."
    )
