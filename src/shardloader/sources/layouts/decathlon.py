"""Medical Decathlon and nnU-Net: imagesTr, labelsTr and imagesTs, with or without dataset.json."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from shardloader.errors import SourceError
from shardloader.roles.names import MASK
from shardloader.sources.formats import Item
from shardloader.sources.layouts import words
from shardloader.sources.layouts.cases import (
    ZEROS_HINT,
    Case,
    Layout,
    SourceTree,
    folders_of,
    paths,
    shorten_keys,
    stem_of,
)
from shardloader.sources.listing import some

_FOLDER = re.compile(r"(?P<kind>images|labels)(?P<part>tr|ts|val?)", re.IGNORECASE)
_CHANNEL = re.compile(r"(.+)_(\d{4})")
_SPLITS = {"tr": "train", "ts": "test", "va": "val", "val": "val"}
_UNNUMBERED = [""]  # The channel numbers of a case that is one file.


def _place(item: Item) -> re.Match[str] | None:
    folders = folders_of(item)
    return _FOLDER.fullmatch(folders[-1]) if folders else None


def matches(items: Sequence[Item]) -> bool:
    return any(map(_place, items))


def arrange(tree: SourceTree) -> Layout:
    layout, root, items = Layout("decathlon"), tree.root, tree.items
    homes = sorted({root.joinpath(*folders_of(item)[:-1]) for item in items if _place(item)})
    if len(homes) != 1:
        found = f"several datasets: {some(homes)}" if homes else "no imagesTr or imagesTs folder"
        raise SourceError(f"{root} holds {found}. Give the folder of one dataset.")
    images: dict[str, list[Item]] = defaultdict(list)
    masks: dict[str, list[Item]] = defaultdict(list)
    for item in items:
        if not (place := _place(item)):
            layout.ignored.append((item.path, "outside the images and labels folders"))
            layout.warnings.append(f"{item.path} is left out: it is not in a folder like imagesTr.")
        elif stem_of(item).startswith("_"):
            layout.ignored.append((item.path, "hidden"))
        else:
            by_part = images if place["kind"].lower() == "images" else masks
            by_part[place["part"].lower()].append(item)
    partners, promised = _read_description(homes[0] / "dataset.json", layout)
    numbered = _has_channel_numbers(images, masks)
    channels = _UNNUMBERED
    if numbered:
        channels = _channel_numbers(tree, images, named=len(layout.channels))
        layout.channels = layout.channels or channels
    for part in sorted({*images, *masks}):
        _pair(tree, layout, _SPLITS[part], images[part], masks[part], channels, partners)
    found_cases = len({_parse(item, numbered)[0] for item in images["tr"]})
    if promised is not None and promised not in (found_cases, str(found_cases)):
        layout.warnings.append(
            f"{homes[0] / 'dataset.json'} counts {promised} training cases; "
            f"imagesTr holds {found_cases}."
        )
    shorten_keys(layout.cases)
    return layout


def _read_description(path: Path, layout: Layout) -> tuple[dict[str, str], Any]:
    """Name the channels and mask classes. Return each listed mask's image, and the case count."""
    if not path.exists():
        return {}, None
    try:
        description = json.loads(path.read_bytes())
        names = description.get("channel_names") or description.get("modality") or {}
        layout.channels = [str(names[index]) for index in sorted(names, key=int)]
        labels = description.get("labels", {})
        # The Decathlon maps index to name, nnU-Net name to index. Teeth have numbers for names.
        by_index = all(left.isdigit() and isinstance(right, str) for left, right in labels.items())
        for left, right in labels.items():
            index, name = (left, right) if by_index else (right, left)
            layout.mask_classes[str(index)] = str(name)
        partners = {
            _bare(entry["label"]): _bare(entry["image"])
            for entry in description.get("training", [])
            if isinstance(entry, dict) and isinstance(entry.get("image"), str)
        }
        return partners, description.get("numTraining")
    except (OSError, AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        layout.warnings.append(f"{path} cannot be read ({error}), so only file names were used.")
        return {}, None


def _bare(path: str) -> str:
    return PurePosixPath(path.removesuffix(".gz")).stem


def _numbered(images: dict[str, list[Item]]) -> list[Item]:
    return [i for items in images.values() for i in items if _CHANNEL.fullmatch(stem_of(i))]


def _has_channel_numbers(images: dict[str, list[Item]], masks: dict[str, list[Item]]) -> bool:
    """Tell nnU-Net's liver_7_0000 (case liver_7) from an id that ends in digits: amos_0007."""
    stems = [stem_of(item) for item in _numbered(images)]
    mask_stems = {stem_of(item) for items in masks.values() for item in items}
    whole = sum(stem in mask_stems for stem in stems)
    cut = sum(stem[:-5] in mask_stems for stem in stems)
    if whole or cut:
        return cut > whole
    return len({stem for stem in stems if stem.endswith("_0000")}) > 1


def _channel_numbers(tree: SourceTree, images: dict[str, list[Item]], named: int) -> list[str]:
    """The numbers of the files that each case needs. dataset.json has `named` channels, or 0."""
    files = 1 + max(int(item.name[-4:]) for item in _numbered(images))
    if named and not _fills_channels(tree, images, files, named):
        files = named
    return [f"{number:04d}" for number in range(files)]


def _fills_channels(
    tree: SourceTree, images: dict[str, list[Item]], files: int, channels: int
) -> bool:
    """Whether so many files a case give that many channels, as one RGB picture gives three."""
    widths: dict[str, int] = {}
    for item in _numbered(images):
        if (header := tree.headers.get(item)) and header.picture_mode:
            number, width = item.name[-4:], header.arrays["image"].shape[0]
            widths[number] = max(widths.get(number, 0), min(width, 3))
    return len(widths) == files and sum(widths.values()) == channels


def _parse(item: Item, numbered: bool) -> tuple[str, str]:
    match = _CHANNEL.fullmatch(stem_of(item)) if numbered else None
    return (match[1], match[2]) if match else (stem_of(item), "")


def _pair(
    tree: SourceTree,
    layout: Layout,
    split: str,
    images: Sequence[Item],
    masks: Sequence[Item],
    channels: list[str],
    partners: dict[str, str],
) -> None:
    cases: dict[str, list[tuple[str, Item]]] = defaultdict(list)
    for item in images:
        case_id, channel = _parse(item, channels != _UNNUMBERED)
        cases[case_id].append((channel, item))
    bare_ids = {words.role_of_file(case_id).case_id: case_id for case_id in cases}
    masks_of, mask_ids = defaultdict(list), set(map(stem_of, masks))
    for item in masks:
        stem = stem_of(item)
        guesses = (partners.get(stem), stem, bare_ids.get(words.role_of_file(stem).case_id))
        if owner := next((guess for guess in guesses if guess in cases), None):
            masks_of[owner].append(item)
        else:
            layout.refuse(item.name, f"{item.path} is a mask without an image of the same id.")
    for case_id, files in cases.items():
        files.sort(key=lambda entry: entry[0])
        stack, mask = [item for _, item in files], masks_of[case_id]
        found = [channel for channel, _ in files]
        present = tuple(channel in found for channel in channels)
        gaps_allowed = tree.allow_missing_modality and len(channels) > 1
        if sum(present) < len(found) or not (all(present) or gaps_allowed):
            wanted = some(f"{case_id}_{channel}".rstrip("_") for channel in channels)
            hint = f" {ZEROS_HINT}" if sum(present) == len(found) else ""
            layout.refuse(
                case_id, f"Case {case_id} needs {wanted} once, but has {paths(stack)}.{hint}"
            )
        elif len(mask) > 1:
            layout.refuse(case_id, f"{paths(mask)} could each be the mask of case {case_id}.")
        elif masks and not mask:
            layout.refuse(
                case_id,
                f"{paths(stack)} has no mask of the same id in {masks[0].path.parent}. "
                "Unlabelled cases belong in imagesTs." + _about_channels(case_id, mask_ids),
            )
        else:
            fields = {"image": stack, MASK: mask} if mask else {"image": stack}
            case = Case(f"{split}/{case_id}", fields, split=split)
            case.present = present if gaps_allowed else ()
            layout.cases.append(case)


def _about_channels(name: str, mask_ids: set[str]) -> str:
    """For a1__CT and a1__PT beside the mask a1."""
    case_id = re.sub(r"[-_]+[A-Za-z][^-_]*$", "", name)
    if case_id not in mask_ids:
        return ""
    return (
        f" If it is a channel of {case_id}, repeat --field image=PATTERN for each channel, and "
        "add --field mask=PATTERN."
    )
