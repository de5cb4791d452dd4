"""Which case a file of structures belongs to, and what a file for one organ calls it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from shardloader.roles.names import MASK_WORDS
from shardloader.sources.formats import Item
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import Case, SourceTree, folders_of, shared_start, stem_of

_MARKS = "-_. "
_MASK_WORD = re.compile(rf"^(?:{MASK_WORDS})(?:[{_MARKS}]|$)|[{_MARKS}](?:{MASK_WORDS})$", re.I)
_MOST_NEIGHBOURS = 8  # In a folder with more cases, only a name can tell them apart.


class Pairing:
    def __init__(self, tree: SourceTree, cases: Sequence[Case]) -> None:
        self._tree = tree
        self._by_series: dict[str, list[Case]] = defaultdict(list)
        self._by_id: dict[str, list[Case]] = defaultdict(list)
        self._by_folder: dict[tuple[str, ...], list[Case]] = defaultdict(list)
        for case in cases:
            for series in {uid for item in case.all_items for uid in self._series_of(item)}:
                self._by_series[series].append(case)
            for case_id in _ids_of(case):
                self._by_id[case_id].append(case)
            parts = tuple(case.first.name.split("/"))  # A DICOM series is itself a folder.
            for depth in range(len(parts) + 1):
                self._by_folder[parts[:depth]].append(case)

    def by_reference(self, item: Item) -> list[Case]:
        """Those with the series that a SEG or RTSTRUCT refers to. Of copies, the nearest."""
        found = (case for uid in self._series_of(item) for case in self._by_series.get(uid, ()))
        return _nearest(item, list({case.key: case for case in found}.values()))

    def by_path(self, item: Item) -> list[Case]:
        """Among the cases in the nearest folder that has any: the one it names, or else fits."""
        chain = folders_of(item)
        home = next(
            (chain[:n] for n in range(len(chain), 0, -1) if chain[:n] in self._by_folder), ()
        )
        for run in _word_runs(item.name.split("/")[len(home) :]):
            named = self._by_id.get(run, ())
            if inside := [c for c in named if tuple(c.first.name.split("/")[: len(home)]) == home]:
                return self._fitting(item, inside) or inside
        neighbours = self._by_folder.get(home, [])
        if len(neighbours) > _MOST_NEIGHBOURS:
            return []
        neighbours = [case for case in neighbours if not _names_another(item, case, len(home))]
        beside = [case for case in neighbours if len(folders_of(case.first)) <= len(home)]
        return self._fitting(item, neighbours) or beside

    def _fitting(self, item: Item, cases: Sequence[Case]) -> list[Case]:
        return [case for case in cases if self._tree.on_one_grid([case.first, item])]

    def _series_of(self, item: Item) -> Sequence[str]:
        return self._tree.headers[item].series if item in self._tree.headers else ()


def organ_name(item: Item, case: Case) -> str:
    """What its path adds to its image's, as liver in a1_liver, mask_liver and masks/liver/a1."""
    image = case.first.name.split("/")
    ids = "|".join(map(re.escape, sorted({image[-1], *_ids_of(case)}, key=len, reverse=True)))
    # The id goes only once, so that the rib in 1_rib_1 keeps its number.
    own_id = re.compile(rf"(?<![^\W_])(?:{ids})(?![^\W_])", re.IGNORECASE)
    folders = [name for name in folders_of(item) if name not in image]
    has_folder = any(own_id.fullmatch(name) for name in folders_of(item))
    stem = stem_of(item)
    if not has_folder or own_id.match(stem):
        stem = own_id.sub("", stem, count=1)
    for name in (stem, *(one for one in reversed(folders) if not own_id.fullmatch(one))):
        while _MASK_WORD.search(name := name.strip(_MARKS)):
            name = _MASK_WORD.sub("", name)
        if name:
            return name
    return stem_of(item)


def _ids_of(case: Case) -> set[str]:
    stem = stem_of(case.first)
    names = {stem, stem.removesuffix("_0000"), case.key.rpartition("/")[2]}  # nnU-Net's channel.
    return {words.role_of_file(name).case_id.casefold() for name in names} - {""}


def _word_runs(parts: Sequence[str]) -> Iterator[str]:
    """Each part whole, and then each run of its words: the earliest first, and the longest."""
    names = [part.casefold() for part in parts]
    yield from names
    for name in names:
        spans = [match.span() for match in re.finditer(rf"[^{_MARKS}]+", name)]
        for first, (start, _) in enumerate(spans):
            yield from (name[start:end] for _, end in reversed(spans[first:]))


def _nearest(item: Item, cases: Sequence[Case]) -> list[Case]:
    depths = [shared_start([folders_of(item), case.first.name.split("/")]) for case in cases]
    return [case for case, depth in zip(cases, depths, strict=True) if depth == max(depths)]


def _names_another(item: Item, case: Case, depth: int) -> bool:
    """Whether it lies beside the case only since its own image is missing, as a2_liver by a1."""
    own, image = item.name.casefold().split("/")[depth:], case.first.name.casefold().split("/")
    below = _ids_of(case) | {words.role_of_file(name).case_id for name in image[depth:]}
    shapes = [re.sub(r"\d+", r"\\d+", re.escape(name)) for name in below if re.search(r"\d", name)]
    return any(re.match(rf"{shape}(?![^\W_])", part) for shape in shapes for part in own)
