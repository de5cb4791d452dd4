"""The --field flags that pick one kind of BIDS scan, and perhaps its masks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardloader.roles.names import MASK
from shardloader.sources.layouts.advice import best_flags, generalise
from shardloader.sources.layouts.bids.names import BidsFile, kind_of, varying_entities
from shardloader.sources.layouts.cases import SourceTree, shared_start


def flags_for(
    tree: SourceTree, scans: Sequence[BidsFile], scan: BidsFile, mask: BidsFile | None = None
) -> str | None:
    """Flags that take scans like `scan` and no others, with masks like `mask`."""
    varying = varying_entities(scans)
    alike = {other.item for other in scans if kind_of(other, varying) == kind_of(scan, varying)}
    files = {"image": scan} | ({MASK: mask} if mask else {})
    candidates = [
        {name: generalise(file.item.name, replacements) for name, file in files.items()}
        for replacements in _replacements(scan, mask or scan)
    ]
    return best_flags(tree, candidates, alike)


def _replacements(scan: BidsFile, other: BidsFile) -> Iterator[dict[str, str]]:
    """From the loosest pattern to the strictest: {id} is fewer and fewer entities."""
    common = scan.parts[: shared_start([scan.parts, other.parts])]
    subject, *rest = scan.parts
    session = next((part for part in rest if part.startswith("ses-")), "")
    place = f"{subject}/{session}/" if session else f"{subject}/"
    for count in range(len(common), 0, -1):
        yield {f"{place}{scan.datatype}": "sub-*/**", "_".join(common[:count]): "{id}"}
    # {id}_T1w fits sub-01_ce-gad_T1w too, unless the folder pins the id down.
    yield {subject: "{subject}", session: "{id}"} if session else {subject: "{id}"}
