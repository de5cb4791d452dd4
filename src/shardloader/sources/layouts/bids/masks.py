"""Which mask belongs to which scan. A mask's name repeats the entities of its scan."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from shardloader.roles.names import MASK
from shardloader.sources.layouts.bids import advice
from shardloader.sources.layouts.bids.names import BidsFile
from shardloader.sources.layouts.cases import Case, Layout, SourceTree
from shardloader.sources.listing import some

# A mask without one of these does not stand for all: heads move between sessions and runs.
_ALWAYS_EQUAL = ("sub", "ses", "run", "space")


def attach(
    tree: SourceTree, layout: Layout, scans: Sequence[BidsFile], masks: Sequence[BidsFile]
) -> None:
    """Attach masks only if they are all of one kind, and every case has one on its own grid."""
    if not masks:
        return
    # What no scan's name has, such as label-tumour, tells the kind of mask and not its scan.
    suffixes = {scan.suffix for scan in scans}
    of_scans = {entity for scan in scans for entity in scan.entities} - {"desc"}
    by_visit = defaultdict(list)
    for mask in masks:
        by_visit[_visit(mask)].append(mask)

    def own_masks(case: Case) -> list[BidsFile]:
        files = [BidsFile.of(item) for item in case.items["image"]]
        fitting = [
            mask
            for mask in by_visit[_visit(files[0])]
            if any(_names_scan(mask, scan, of_scans, suffixes) for scan in files)
            and tree.on_one_grid([case.first, mask.item])
        ]
        return [mask for mask in fitting if mask.datatype == files[0].datatype] or fitting

    def kind(mask: BidsFile) -> tuple[object, ...]:
        of_source = {*_ALWAYS_EQUAL, "mod", *of_scans, *suffixes}
        return mask.suffix, *(pair for pair in mask.entities.items() if pair[0] not in of_source)

    found = [(case, own_masks(case)) for case in layout.cases]
    kinds = {kind(mask) for _, own in found for mask in own}
    used = set()
    if len(kinds) == 1 and all(len(own) == 1 for _, own in found):
        for case, (mask,) in found:
            case.items[MASK] = [mask.item]
            used.add(mask.item)
    else:
        example = next(((BidsFile.of(case.first), own[0]) for case, own in found if own), None)
        flags = example and advice.flags_for(tree, scans, *example)
        layout.warnings.append(
            "No masks were attached, because not every scan has exactly one on its own grid "
            f"among {some((mask.item.path for mask in masks), 3)}. "
            f"Choose them with {flags or '--field'}."
        )
    layout.ignored += [(m.item.path, "mask not attached") for m in masks if m.item not in used]


def _visit(file: BidsFile) -> tuple[str | None, ...]:
    return tuple(map(file.entities.get, _ALWAYS_EQUAL))


def _names_scan(mask: BidsFile, scan: BidsFile, of_scans: set[str], suffixes: set[str]) -> bool:
    """The scan's suffix may be named too, as in sub-01_T2w_seg or sub-01_mod-T2w_mask."""
    named_suffixes = suffixes & {*mask.entities, mask.entities.get("mod")}
    shared = of_scans & mask.entities.keys()
    return named_suffixes <= {scan.suffix} and all(
        mask.entities[entity] == scan.entities.get(entity) for entity in shared
    )
