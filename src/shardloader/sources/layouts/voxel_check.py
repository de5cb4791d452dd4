"""Where a name leaves it open whether a file is a mask or an image, its voxels may tell."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from enum import Enum, auto

import numpy as np

from shardloader.errors import SourceError
from shardloader.roles.names import MASK_WORDS
from shardloader.schema import Array
from shardloader.sources.formats import Item, read
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import (
    SourceTree,
    folder_name_of,
    folders_of,
    stem_of,
    wrapper_depth,
)

# A whole word, or the end of one such as brainmask. Neither segment nor roi is as clear.
_MASK_WORD = re.compile(rf"(?:(?<![a-z])(?:{MASK_WORDS})|masks?)(?![a-z])|segmentation", re.I)
_FILES_TRIED = 3
_KINDS_TRIED = 8
_MOST_VOXELS = 1 << 20
_FEWEST_INTENSITIES = 16
_MOST_CLASSES = 128
# Within an image most neighbours differ. Within a mask, only those on a border do.
_ROUGH = 1 / 3


class _Content(Enum):
    CLASSES = auto()
    INTENSITIES = auto()
    ROUGH_BYTES = auto()  # Most likely an 8-bit grey image, though a mask could hold them too.
    UNCLEAR = auto()


def _content_of(tree: SourceTree, alike: Sequence[Item]) -> _Content:
    """What files of one kind hold. The first few speak for all."""
    for item in [item for item in alike if item.files and item in tree.headers][:_FILES_TRIED]:
        try:
            arrays = read(item, raw_palette=True).values()
        except SourceError:  # It is reported if it is converted.
            continue
        content = _judge(max(arrays, key=np.size), tree.headers[item].kind == "picture")
        if content is not _Content.UNCLEAR:
            return content
    return _Content.UNCLEAR


def plain_images(tree: SourceTree, items: Iterable[Item]) -> set[Item]:
    """Those that are clearly no masks. Paths that differ only in their numbers are of one kind."""
    kinds = defaultdict(list)
    for item in items:
        kinds[words.without_numbers(item.name)].append(item)
    wrapper = wrapper_depth(tree.items) if kinds else 0
    images: set[Item] = set()
    for alike in kinds.values():
        images.update(item for item in alike if not item.files)  # It was stored as one.
        content = _content_of(tree, alike)
        says_mask = _MASK_WORD.search("/".join(alike[0].name.split("/")[wrapper:]))
        if content is _Content.INTENSITIES or (content is _Content.ROUGH_BYTES and not says_mask):
            images.update(alike)
    return images


def unnamed_masks(tree: SourceTree, items: Sequence[Item]) -> dict[Item, Item]:
    """Files that hold classes where a neighbour on their grid does not, with that neighbour."""
    neighbourhoods = _neighbourhoods(items)
    kinds = defaultdict(list)
    for neighbours in neighbourhoods:
        for item in neighbours:
            if not words.modality_of(stem_of(item)):
                kinds[words.without_numbers(_own_name(item))].append(item)
    masks: set[Item] = set()
    for alike in sorted(kinds.values(), key=len, reverse=True)[:_KINDS_TRIED]:
        if len(alike) > 1 and _content_of(tree, alike) is _Content.CLASSES:
            masks.update(alike)
    if not masks:
        return {}
    image_of = {}
    for neighbours in neighbourhoods:
        image = next((item for item in neighbours if item not in masks), None)
        for item in neighbours:
            if image and item in masks and tree.on_one_grid([image, item]):
                image_of[item] = image
    if _content_of(tree, list(image_of.values())) is _Content.CLASSES:
        return {}  # This dataset's images are made of even regions too.
    return image_of


def _neighbourhoods(items: Sequence[Item]) -> list[list[Item]]:
    """Files that share a folder and their names' first number, as a1 and a1_liver do."""
    places = defaultdict(list)
    for item in items:
        case_id = words.without_suffixes(_own_name(item))  # The 1 in t1 numbers no case.
        first_number = tuple(re.findall(r"\d+", case_id)[:1])
        places[folders_of(item), first_number].append(item)
    return [
        neighbours
        for neighbours in places.values()
        if len({words.without_numbers(_own_name(item)) for item in neighbours}) > 1
    ]


def _own_name(item: Item) -> str:
    """What a file's name adds to its folder's."""
    return stem_of(item).removeprefix(folder_name_of(item))


def _judge(array: Array, is_picture: bool) -> _Content:
    spread = array.ravel("K")[:: (array.size // _MOST_VOXELS) | 1]
    values, counts = np.unique(spread[np.isfinite(spread)].real, return_counts=True)
    if len(values) < 2:
        return _Content.UNCLEAR
    is_rough = _roughness(array, background=values[counts.argmax()]) > _ROUGH
    may_be_probabilities = values[0] >= 0 and values[-1] <= 1
    is_whole = not (values % 1).any()
    if is_rough and len(values) > _FEWEST_INTENSITIES and not may_be_probabilities:
        fits_bytes = is_whole and values[0] >= 0 and values[-1] <= 255
        is_colour = is_picture and len(array) >= 3
        return _Content.ROUGH_BYTES if fits_bytes and not is_colour else _Content.INTENSITIES
    countable = is_whole and values[0] == 0 and len(values) <= _MOST_CLASSES
    if countable and (len(values) == 2 or not is_rough):
        return _Content.CLASSES
    return _Content.UNCLEAR


def _roughness(array: Array, background: float) -> float:
    """The share of neighbours outside the background that differ, along the rougher last axis."""
    shares = [0.0]
    for axis in range(max(array.ndim - 2, 0), array.ndim):
        lines = np.moveaxis(array, axis, 0)
        inside = (lines[1:] != background) & (lines[:-1] != background)
        differing = np.count_nonzero(inside & (lines[1:] != lines[:-1]))
        shares.append(int(differing) / max(int(np.count_nonzero(inside)), 1))
    return max(shares)
