"""Which case a file of structures belongs to, and what a file for one organ calls it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from shardloader.roles.names import IMAGE, MASK, MASK_WORDS
from shardloader.sources.formats import Item
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import (
    Case,
    Folders,
    Layout,
    SourceTree,
    folders_of,
    shared_start,
    stem_of,
)

_MARKS = "-_. "
_MASK_WORD = re.compile(rf"^(?:{MASK_WORDS})(?:[{_MARKS}]|$)|[{_MARKS}](?:{MASK_WORDS})$", re.I)
_MOST_NEIGHBOURS = 8  # In a folder with more cases, only a name can tell them apart.


class Pairing:
    """Images that are refused or not chosen take part too, so that no case gets their files."""

    def __init__(self, tree: SourceTree, layout: Layout) -> None:
        self._tree, cases = tree, layout.cases
        self._used = {item for case in cases for item in case.all_items}
        placed = self._used.union(layout.structure_files)
        unused = [Case(item.name, {IMAGE: [item]}) for item in tree.items if item not in placed]
        self._by_series: dict[str, list[Case]] = defaultdict(list)
        self._by_id: dict[tuple[Folders, str], list[Case]] = defaultdict(list)
        self._by_folder: dict[Folders, list[Case]] = defaultdict(list)
        for case in cases:
            for series in {uid for item in case.all_items for uid in self._series_of(item)}:
                self._by_series[series].append(case)
        for case in (*cases, *unused):  # In each list, those that are converted come first.
            parts, ids = tuple(case.first.name.split("/")), _ids_of(case)
            for depth in range(len(parts) + 1):  # A DICOM series is itself a folder.
                self._by_folder[parts[:depth]].append(case)
                for case_id in ids:
                    self._by_id[parts[:depth], case_id].append(case)

    def by_reference(self, item: Item) -> Case | None:
        """That with the series which a SEG or RTSTRUCT refers to. Of copies, the nearest."""
        found = (case for uid in self._series_of(item) for case in self._by_series.get(uid, ()))
        return self._only(_nearest(item, list({case.key: case for case in found}.values())))

    def by_paths(self, items: Sequence[Item]) -> dict[Item, Case | None]:
        """Among the images in the nearest folder that has any: the one it names, or else fits."""
        homes = {item: _nearest_among(item, self._by_folder) for item in items}
        named = {item: self._named_by(item, homes[item]) for item in items}
        # Once a file has had to name an image, a file that does not is another's.
        taken = {
            (homes[item], case.key)
            for item, cases in named.items()
            for case in cases
            if "".join(homes[item][-1:]).casefold() not in _ids_of(case)
        }
        found = {}
        for item, home in homes.items():
            cases = named[item] or [
                case for case in self._neighbours(item, home) if (home, case.key) not in taken
            ]
            beside = [case for case in cases if len(folders_of(case.first)) <= len(home)]
            found[item] = self._only(self._fitting(item, cases) or named[item] or beside)
        return found

    def _named_by(self, item: Item, home: Folders) -> list[Case]:
        runs = _word_runs(item.name.split("/")[len(home) :])
        return next((self._by_id[home, run] for run in runs if (home, run) in self._by_id), [])

    def _neighbours(self, item: Item, home: Folders) -> list[Case]:
        cases, depth = self._by_folder.get(home, []), len(home)
        if len(cases) > _MOST_NEIGHBOURS and cases[_MOST_NEIGHBOURS].first in self._used:
            return []
        return [
            case
            for case in cases
            if not _names_another(item, case, depth) and not _lies_apart(item, case, depth)
        ]

    def _only(self, cases: Sequence[Case]) -> Case | None:
        converted = [case for case in cases if case.first in self._used]
        return converted[0] if len(converted) == 1 else None

    def _fitting(self, item: Item, cases: Sequence[Case]) -> list[Case]:
        return [case for case in cases if self._tree.on_one_grid([case.first, item])]

    def _series_of(self, item: Item) -> Sequence[str]:
        return self._tree.headers[item].series if item in self._tree.headers else ()


def case_folders(images: Sequence[Item], structure_files: Sequence[Item]) -> set[Folders]:
    """The folders of images whose structures name none of them, as s1/ct and s1/liver."""
    if not structure_files:
        return set()
    ids: dict[Folders, set[str]] = defaultdict(set)
    for image in images:
        ids[folders_of(image)] |= _ids_in(stem_of(image))
    homes, shared = set(), set()
    for item in structure_files:
        if home := _nearest_among(item, ids):
            homes.add(home)
            others = ids[home] - _ids_in(home[-1])
            if others and not others.isdisjoint(_word_runs(item.name.split("/")[len(home) :])):
                shared.add(home)
    return homes - shared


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
    """The end of a key such as T701/1 is none: it tells only one subject's scans apart."""
    above, _, end = case.key.rpartition("/")
    is_id = not above or end in folders_of(case.first)
    return _ids_in(stem_of(case.first)) | _ids_in(end if is_id else "")


def _ids_in(stem: str) -> set[str]:
    names = {stem, stem.removesuffix("_0000")}  # nnU-Net's channel.
    return {words.role_of_file(name).case_id.casefold() for name in names} - {""}


def _word_runs(parts: Sequence[str]) -> Iterator[str]:
    """Each part whole, and then each run of its words: the earliest first, and the longest.

    Of several bare numbers, only one that starts a part can be an id: the 7 in 7_lesion_1.
    """
    names = [part.casefold() for part in parts]
    runs, firsts, numbers = list(names), [], []
    for name in names:
        found = list(re.finditer(rf"[^{_MARKS}]+", name))
        firsts += [word[0] for word in found[:1] if word[0].isdigit()]
        numbers += [word[0] for word in found if word[0].isdigit()]
        runs += [
            name[word.start() : last.end()]
            for place, word in enumerate(found)
            for last in reversed(found[place:])
        ]
    possible = numbers if len(numbers) == 1 else firsts[:1]
    return (run for run in runs if not run.isdigit() or run in possible)


def _nearest_among(item: Item, folders: Container[Folders]) -> Folders:
    chain = folders_of(item)
    return next((chain[:n] for n in range(len(chain), 0, -1) if chain[:n] in folders), ())


def _nearest(item: Item, cases: Sequence[Case]) -> list[Case]:
    depths = [shared_start([folders_of(item), case.first.name.split("/")]) for case in cases]
    return [case for case, depth in zip(cases, depths, strict=True) if depth == max(depths)]


def _names_another(item: Item, case: Case, depth: int) -> bool:
    """Whether it lies beside the case only since its own image is missing, as a2_liver by a1."""
    own, image = item.name.casefold().split("/")[depth:], case.first.name.casefold().split("/")
    below = _ids_of(case) | {words.role_of_file(name).case_id for name in image[depth:]}
    shapes = [re.sub(r"\d+", r"\\d+", re.escape(name)) for name in below if re.search(r"\d", name)]
    return any(re.match(rf"{shape}(?![^\W_])", part) for shape in shapes for part in own)


def _lies_apart(item: Item, case: Case, depth: int) -> bool:
    """As post/tumour does from pre/ct. Folders such as images/ and labels/ part nothing."""
    own, image = folders_of(item)[depth:], folders_of(case.first)[depth:]
    if not (own and image):
        return False
    is_for_masks = words.role_of_folders(own[:1]).role == MASK
    return not is_for_masks and not words.role_of_file(image[0]).role
