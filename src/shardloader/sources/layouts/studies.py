"""A DICOM study with series of several modalities, such as PET and CT, as one case."""

from __future__ import annotations

from collections import Counter, defaultdict

from shardloader.sources.formats import Item
from shardloader.sources.formats.item import digest_of
from shardloader.sources.layouts.cases import Folders, SourceTree, folders_of, shared_start

_CHANNEL_NAMES = {"PT": "pet"}


def by_study(tree: SourceTree) -> dict[tuple[Folders, str], dict[str, list[Item]]]:
    """Each study's series by modality, under its folder and, if it shares that, an id.

    Empty unless some study has several modalities, or the stored cases have.
    """
    studies: dict[str, dict[str, list[Item]]] = defaultdict(dict)
    for item in tree.items:
        if item.series and item in tree.headers:
            modality = tree.headers[item].modality
            channel = _CHANNEL_NAMES.get(modality, modality.lower())
            # Without a UID, only the folder shows that series belong together.
            study = item.study or digest_of(f"{item.subject}/{folders_of(item)}")
            studies[study].setdefault(channel, []).append(item)
    if not (tree.settled.channels or any(len(series) > 1 for series in studies.values())):
        return {}
    homes = {}
    for study, series in studies.items():
        chains = [folders_of(item) for items in series.values() for item in items]
        homes[study] = chains[0][: shared_start(chains)]
    uses = Counter(homes.values())
    return {
        (home, "" if uses[home] == 1 else f"study-{study[:8]}"): studies[study]
        for study, home in homes.items()
    }
