"""Sort a BIDS tree's files into scans, masks, and those that are neither."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from pathlib import Path

from pathspec import GitIgnoreSpec

from shardloader.errors import SourceError
from shardloader.roles.names import is_mask
from shardloader.sources.formats import Item
from shardloader.sources.layouts.bids.names import BidsFile
from shardloader.sources.layouts.cases import Layout, SourceTree
from shardloader.sources.listing import some

_NOT_SCANS = {
    "photo": "a BIDS photo",
    "asllabeling": "a BIDS photo",
    "defacemask": "the mask that removed the face",
    "probseg": "a map of probabilities",
    "xfm": "a transform",
}
_RECORDINGS = ("beh", "eeg", "emg", "ieeg", "meg", "motion", "nirs")
_PICTURES = ("jpeg", "png")


def scans_and_masks(tree: SourceTree, layout: Layout) -> tuple[list[BidsFile], list[BidsFile]]:
    """The others go to `layout.ignored`, and are named in a warning if they might be missed."""
    files = [BidsFile.of(item) for item in tree.items]
    in_place = [file for file in files if file.home is not None and not file.outside_raw_data]
    homes = {str(file.home) for file in in_place}
    derived = {home for home in homes if _is_derivative(tree.root / home, layout)}
    if derived and derived == homes:
        layout.warnings.append(
            f"{tree.root / min(homes)} is a BIDS derivative, so its processed images are the scans."
        )
        derived = set()
    rules = {home: _ignore_rules(tree.root / home) for home in homes}
    has_volumes = any(not _is_picture(tree, file.item) for file in in_place)
    scans, masks = [], []
    left_out: dict[str, list[Path]] = defaultdict(list)
    for file in files:
        item = file.item
        if is_mask(file.suffix) and file.suffix not in _NOT_SCANS and "sub" in file.entities:
            masks.append(file)
        elif file.outside_raw_data or file.home in derived:
            layout.ignored.append((item.path, "not a raw BIDS scan"))
        elif file.suffix in _NOT_SCANS:
            left_out[_NOT_SCANS[file.suffix]].append(item.path)
        elif file.home is None:
            left_out["not named as BIDS asks"].append(item.path)
        elif file.datatype == "fmap":
            left_out["a field map"].append(item.path)
        elif file.datatype in _RECORDINGS:
            left_out["a recording, not a scan"].append(item.path)
        elif has_volumes and file.datatype != "micr" and _is_picture(tree, item):
            left_out["a picture among volumes"].append(item.path)
        elif rules[file.home].match_file(tree.path_of(item).removeprefix(file.home)):
            left_out["listed in .bidsignore"].append(item.path)
        else:
            scans.append(file)
    for reason, found in left_out.items():
        layout.ignored += [(path, reason) for path in found]
        layout.warnings.append(f"Left out as {reason}: {some(found, 3)}. --field can name them.")
    return scans, masks


def _is_picture(tree: SourceTree, item: Item) -> bool:
    header = tree.headers.get(item)
    return header.kind == "picture" if header else item.format in _PICTURES


def _is_derivative(home: Path, layout: Layout) -> bool:
    path = home / "dataset_description.json"
    try:
        return path.is_file() and json.loads(path.read_bytes()).get("DatasetType") == "derivative"
    except (OSError, AttributeError, RecursionError, ValueError) as error:
        layout.warnings.append(f"{path} cannot be read ({error}), so the data is taken as raw.")
        return False


def _ignore_rules(home: Path) -> GitIgnoreSpec:
    path = home / ".bidsignore"
    try:
        text = path.read_text("utf-8-sig", "replace") if path.is_file() else ""
        return GitIgnoreSpec.from_lines(text.splitlines())
    except OSError as error:
        raise SourceError(
            f"{path} cannot be opened ({error.strerror}). Make it readable, or remove it."
        ) from None
    except (ValueError, re.error) as error:
        raise SourceError(f"{path} cannot be read ({error}). Correct that line.") from None
