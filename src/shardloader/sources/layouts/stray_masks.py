"""Masks that pair with no image are left out or refused. They never become images."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from shardloader.errors import SourceError
from shardloader.roles.names import IMAGE, MASK, is_mask
from shardloader.sources.formats import Item
from shardloader.sources.layouts import advice, suffixes, words
from shardloader.sources.layouts.cases import (
    Layout,
    Problem,
    SourceTree,
    folder_name_of,
    folders_of,
    paths,
    stem_of,
    wrapper_depth,
)
from shardloader.sources.layouts.voxel_check import plain_images, unnamed_masks

# Photos and scanner series have such words in their names for other reasons: a face mask, or a
# segmented acquisition.
_RARELY_MASKS = ("jpeg", "dicom")
_AS_IMAGES = "If they are images after all, pass --layout files or --layout classes."


def keep_out(tree: SourceTree, arrange: Callable[[SourceTree], Layout]) -> Layout:
    """Arrange the tree without the masks in its cases' subfolders, then check what is left."""
    nested = _in_subfolders_of_cases(tree)
    set_aside = {mask for masks in nested.values() for mask in masks}
    layout = arrange(replace(tree, items=[item for item in tree.items if item not in set_aside]))
    if nested:
        _leave_out_nested(tree, layout, nested)
    _refuse_masks_as_images(tree, layout)
    _refuse_unnamed_masks(tree, layout)
    if layout.problems:
        _advise_on_refused_masks(tree, layout)
    return layout


def _in_subfolders_of_cases(tree: SourceTree) -> dict[Item, list[Item]]:
    """For an image that has a folder to itself, the unpaired masks further down in that folder."""
    wrapper = wrapper_depth(tree.items)
    inside = defaultdict(list)
    for item in tree.items:
        if words.role_of_file(stem_of(item)).role != MASK:
            inside[folders_of(item)].append(item)
    owners = {
        folder: images[0]
        for folder, images in inside.items()
        if len(folder) > wrapper
        and not (words.is_split_word(folder[-1]) or is_mask(folder[-1]))
        and len({words.role_of_file(stem_of(image)).case_id for image in images}) == 1
    }
    if not owners:
        return {}
    nested = defaultdict(list)
    for item in tree.items:
        chain = folders_of(item)
        above = (owners.get(chain[:depth]) for depth in range(wrapper + 1, len(chain)))
        if (owner := next(filter(None, above), None)) and _may_annotate(tree, item, owner):
            nested[owner].append(item)
    if not nested:
        return {}
    paired = {
        item
        for images, masks in suffixes.paired_files(tree.items)
        if not words.suggests_masks(folder_name_of(images[0]))
        for item in (*images, *masks)
    }
    unpaired = [item for items in nested.values() for item in items if item not in paired]
    strays = set(unpaired) - plain_images(tree, unpaired)
    masks_of = {owner: [i for i in items if i in strays] for owner, items in nested.items()}
    return {owner: masks for owner, masks in masks_of.items() if masks}


def _may_annotate(tree: SourceTree, item: Item, image: Item) -> bool:
    """Two of these must hold, for `item` in a subfolder beside `image`.

    Its path says mask; it lies on the image's grid; the folder is clearly the image's own, as in
    s1/ct or s1/s1. A path that says image or a modality needs the first.
    """
    folder = folders_of(image)
    below = item.name.split("/")[len(folder) :]
    says_mask = any(map(is_mask, below))
    if not says_mask and any(words.role_of_file(name).role for name in below):
        return False
    image_id = words.role_of_file(stem_of(image)).case_id
    own_folder = image_id in ("", words.role_of_file(folder[-1]).case_id)
    if says_mask and own_folder:
        return True
    return (says_mask or own_folder) and tree.on_one_grid([image, item])


def _leave_out_nested(tree: SourceTree, layout: Layout, nested: dict[Item, list[Item]]) -> None:
    """They are extras where a case has its mask. Where it has none, the user must choose."""
    annotated = {item for case in layout.cases if MASK in case.items for item in case.all_items}
    masks = [mask for masks in nested.values() for mask in masks]
    image = next(iter(nested))
    found = f"{paths(masks, 3)} look like masks in their cases' subfolders"
    way_out = _how_to_pair(tree, image, masks)
    if annotated.isdisjoint(nested):
        raise SourceError(f"{found}. {way_out} {_AS_IMAGES}")
    layout.ignored += [(mask.path, "a further mask in a case's subfolder") for mask in masks]
    layout.warnings.append(f"{found}, and are left out. {way_out}")


def _refuse_masks_as_images(tree: SourceTree, layout: Layout) -> None:
    wrapper = wrapper_depth(tree.items)
    images = [item for case in layout.cases for item in case.items.get(IMAGE, ())]
    suspects = [item for item in images if _is_named_like_a_mask(item, wrapper)]
    if not suspects:
        return
    # A word that every image carries tells none of them apart, as with mask/ and no_mask/.
    telling = not all(is_mask("/".join(item.name.split("/")[wrapper:])) for item in images)
    likely = [item for item in suspects if telling and item.format not in _RARELY_MASKS]
    strays = set(likely) - plain_images(tree, likely)
    if not strays and not any(MASK in case.items for case in layout.cases):
        layout.warnings.append(
            "Named like masks but read as images, since few or none have an image of the "
            f"same name: {paths(suspects, 3)}. Pair masks with --field."
        )
    cases, layout.cases = layout.cases, []
    for case in cases:
        if masks := [item for item in case.items.get(IMAGE, ()) if item in strays]:
            cause = f"{paths(masks)} is named like a mask, but is not the one mask of any image."
            layout.refuse(case.key, f"{cause} {_AS_IMAGES}", masks)
        else:
            layout.cases.append(case)


def _refuse_unnamed_masks(tree: SourceTree, layout: Layout) -> None:
    """liver beside ct would be one more channel, and a1_liver beside a1 one more sample."""
    images = [item for case in layout.cases for item in case.items.get(IMAGE, ())]
    if image_of := unnamed_masks(tree, [i for i in images if i.format not in _RARELY_MASKS]):
        masks = list(image_of)
        image = image_of[masks[0]]
        named = [
            i for i in layout.refused if i.path.parent == image.path.parent and is_mask(stem_of(i))
        ]
        raise SourceError(
            f"{paths(masks, 3)} lie beside images and hold only classes, "
            f"as masks do. {_how_to_pair(tree, image, named + masks)} {_AS_IMAGES} "
            "If they are channels, repeat --field image=... for each."
        )


def _is_named_like_a_mask(item: Item, wrapper: int) -> bool:
    return is_mask(stem_of(item)) or any(map(words.suggests_masks, folders_of(item)[wrapper:]))


def _advise_on_refused_masks(tree: SourceTree, layout: Layout) -> None:
    """Add flags to type to the problem of the first unused mask. Once is enough."""
    wrapper, used = wrapper_depth(tree.items), {i for c in layout.cases for i in c.all_items}
    masks = {
        item: None
        for item in tree.items
        if _is_named_like_a_mask(item, wrapper)
        or words.role_of_folders(folders_of(item)[wrapper:]).role == MASK
    }
    images = [item for item in tree.items if item not in masks]
    mask = next((item for item in masks if item not in used), None)
    if mask is None or not images:
        return
    if (place := layout.refused.get(mask)) is not None:
        key, message, _ = layout.problems[place]
        way_out = _how_to_pair(tree, _nearest(mask, images), [mask, *masks])
        layout.problems[place] = Problem(key, f"{message} {way_out}")


def _nearest(mask: Item, images: Sequence[Item]) -> Item:
    """The image whose path has the most words in common with the mask's."""
    own = words.words_of(mask.name)
    return max(images, key=lambda image: len(own & words.words_of(image.name)))


def _photo_for(tree: SourceTree, mask: Item, images: Sequence[Item]) -> Item | None:
    """A plain image in another folder, whose name starts with the same numbers as the mask's."""
    numbered = re.match(r".*\d", stem_of(mask))
    start = numbered[0] if numbered else stem_of(mask)
    namesakes = [
        image
        for image in images
        if re.match(rf"{re.escape(start)}(?!\d)", stem_of(image))
        and folders_of(image) != folders_of(mask)
    ]
    return next((image for image in namesakes[:8] if plain_images(tree, [image])), None)


def _how_to_pair(tree: SourceTree, image: Item, masks: Sequence[Item]) -> str:
    images = set(tree.items).difference(masks)
    if not plain_images(tree, [image]):  # It may be one more kind of mask, as in Cityscapes.
        image = _photo_for(tree, masks[0], [i for i in tree.items if i in images]) or image
    flags = advice.flags_to_pair(tree, image, masks[0], images)
    return f"To choose the files yourself, pass {flags}." if flags else "Name them with --field."
