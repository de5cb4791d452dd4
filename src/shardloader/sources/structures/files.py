"""Which of a tree's files hold structures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from shardloader.errors import SourceError
from shardloader.roles.names import IMAGE, MASK
from shardloader.sources.formats import STRUCTURE_SETS, Item, read
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import (
    Fields,
    SourceTree,
    folder_name_of,
    stem_of,
)
from shardloader.sources.layouts.patterns import compile_pattern

_NEVER_ORGANS = ("dicom", "jpeg")


def self_describing(tree: SourceTree) -> list[Item]:
    """DICOM SEG and RTSTRUCT, and Slicer's files. They name their own structures."""
    return [
        item
        for item in tree.items
        if item.format in STRUCTURE_SETS or (item in tree.headers and tree.headers[item].structures)
    ]


def structure_files(tree: SourceTree, fields: Fields) -> list[Item]:
    """With the files for one organ: those that are named like masks, or hold only two values.

    Paths that differ only in their numbers are of one kind, and the first that is not blank
    speaks for all.
    """
    found = {*self_describing(tree), *matching(tree, tree.items, fields.get(MASK, ()))}
    own_patterns = [text for name in fields.keys() - {IMAGE, MASK} for text in fields[name]]
    own_roles = tree.roles.keys() - {IMAGE, MASK}
    spoken_for = set(matching(tree, tree.items, own_patterns))  # They are fields of their own.
    kinds = defaultdict(list)
    for item in tree.items:
        role = words.role_of_file(stem_of(item), own_roles).role
        if item.format not in STRUCTURE_SETS and (item in spoken_for or role in own_roles):
            found.discard(item)
        elif item in found or item.format in _NEVER_ORGANS:
            continue
        elif not item.files:  # It is stored, and has been deleted since.
            if item.name in tree.settled.structure_files:
                found.add(item)
        elif role == MASK or words.only_says_mask(folder_name_of(item)):
            found.add(item)
        else:
            kinds[words.without_numbers(item.name)].append(item)
    for alike in kinds.values():
        if _are_binary(tree, alike):
            found.update(alike)
    return [item for item in tree.items if item in found]


def matching(tree: SourceTree, items: Sequence[Item], patterns: Sequence[str]) -> list[Item]:
    compiled = list(map(compile_pattern, patterns))
    return [item for item in items if any(tree.match(pattern, item) for pattern in compiled)]


def _are_binary(tree: SourceTree, alike: Sequence[Item]) -> bool:
    is_blank = False
    for item in filter(tree.headers.__contains__, alike):
        try:
            voxels = max(read(item, raw_palette=True).values(), key=np.size)
        except SourceError:  # It is reported if it is converted.
            continue
        if voxels.any():
            return bool(((voxels == 0) | (voxels == voxels.max())).all())
        is_blank = True  # A failed scan may be so too.
    return is_blank
