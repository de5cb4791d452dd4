"""Arrange a tree's images into cases, and offer each case the structures that belong to it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from shardloader.errors import SourceError
from shardloader.roles.names import MASK
from shardloader.sources import layouts
from shardloader.sources.formats import STRUCTURE_SETS, Item
from shardloader.sources.layouts.cases import Fields, Layout, SourceTree, paths
from shardloader.sources.listing import some
from shardloader.sources.structures import files
from shardloader.sources.structures.names import spelling
from shardloader.sources.structures.pairing import Pairing, case_folders, organ_name

# For the key of a case: its files, and the names of the structures in each.
Offered: TypeAlias = dict[str, dict[Item, tuple[str, ...]]]


def find_offers(tree: SourceTree, layout_name: str, fields: Fields) -> tuple[Layout, Offered]:
    found = files.structure_files(tree, fields)
    for_images = {name: own for name, own in fields.items() if name != MASK}
    layout = arrange_without(tree, found, layout_name, for_images)
    chosen = files.matching(tree, found, fields[MASK]) if MASK in fields else found
    if MASK in fields and not chosen:
        examples = some(map(tree.path_of, found or tree.items), 3)
        raise SourceError(
            f"--field mask={fields[MASK][0]!r} matches nothing in {tree.root}. Patterns cover the "
            f"whole path under it, such as {examples}."
        )
    passed_over = sorted(set(found).difference(chosen), key=lambda item: item.name)
    layout.ignored += [(item.path, "matches no --field") for item in passed_over]
    return layout, pair(tree, layout, chosen, is_chosen=MASK in fields)


def images_of(tree: SourceTree, structure_files: Sequence[Item]) -> SourceTree:
    """The tree as a layout is to see it."""
    left_out = set(structure_files)
    images = [item for item in tree.items if item not in left_out]
    by_path = [item for item in structure_files if item.format not in STRUCTURE_SETS]
    return replace(tree, items=images, masked_folders=case_folders(images, by_path))


def arrange_without(
    tree: SourceTree, set_aside: list[Item], layout_name: str, fields: Fields
) -> Layout:
    if len(set_aside) == len(tree.items):
        raise SourceError(f"{tree.root} holds structures, but no image to lay them on. Add those.")
    layout = layouts.arrange(images_of(tree, set_aside), layout_name, fields)
    return replace(layout, structure_files=set_aside)


def pair(tree: SourceTree, layout: Layout, items: Sequence[Item], *, is_chosen: bool) -> Offered:
    """A SEG or RTSTRUCT goes by its path only if its series is missing and it `is_chosen`."""
    pairing = Pairing(tree, layout)
    cases = {item: pairing.by_reference(item) for item in items if item in tree.headers}
    loose = (item for item, case in cases.items() if case is None)
    cases |= pairing.by_paths([i for i in loose if is_chosen or i.format not in STRUCTURE_SETS])
    offered: Offered = defaultdict(dict)
    for item, case in cases.items():
        if case:
            names = tree.headers[item].structures
            is_organ = not names and item.format not in STRUCTURE_SETS
            offered[case.key][item] = (organ_name(item, case),) if is_organ else names
    if strays := [item for item, case in cases.items() if case is None]:
        layout.ignored += [(item.path, "structures without an image") for item in strays]
        layout.warnings.append(
            f"The structures in {paths(strays, 3)} are left out, since "
            "their scan is missing, left out or not certain. If it is there, put each file in its "
            "case's folder, and name it with --field mask=PATTERN beside --segments."
        )
    return offered


def count_names(offered: Offered) -> dict[str, int]:
    """In how many cases each name occurs. The commonest come first."""
    counts: Counter[str] = Counter()
    first_spellings: dict[str, str] = {}
    for by_file in offered.values():
        names = [name for own in by_file.values() for name in own]
        counts.update(dict.fromkeys((first_spellings.setdefault(spelling(n), n) for n in names), 1))
    return dict(counts.most_common())


def list_names(structures: Mapping[str, int], most: int) -> str:
    return some((f"{name!r} ({count:,})" for name, count in structures.items()), most)
