"""List a tree's files, folder by folder, in an order that does not depend on the file system."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

# The work for a path grows with the square of its depth, and no real dataset comes near this.
MOST_LEVELS = 200
_LITTER = frozenset({"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "$recycle.bin"})
_ARRAY_FILES = (".h5", ".hdf5", ".npy", ".npz")


@dataclass
class Tree:
    """`folders` holds the sorted files of each folder that has any."""

    folders: list[list[Path]] = field(default_factory=list)
    ignored: list[tuple[Path, str]] = field(default_factory=list)
    unreadable: list[tuple[Path, str]] = field(default_factory=list)


def why_not_a_folder(source: Path) -> str | None:
    """What to tell a user whose source is no folder."""
    if source.is_dir():
        return None
    from shardloader.sources.formats import discovery  # It imports NumPy, which --help need not.

    if not source.exists():
        return f"{source} does not exist. Give the folder that holds the dataset."
    if source.name.lower().endswith(discovery.TARS_AND_ZIPS):
        scripts = discovery.ARCHIVE_SCRIPTS
        return f"{source} is an archive. Unpack it and give its folder, or use {scripts}."
    if source.is_file() and (reason := discovery.reason_to_pass_over(source)):
        return f"{source} is no folder ({reason})."
    message = f"{source} is a file. Give the folder that holds the dataset."
    if source.suffix.lower() in _ARRAY_FILES:
        message += " If it has a sample in each row, pass --rows."
    return message


def walk(root: Path, is_output: Callable[[Path], bool]) -> Tree:
    """Follow links, but enter no folder twice, and prefer a folder's real name to a link's."""
    tree = Tree()
    entered = {os.path.realpath(parent) for parent in root.resolve().parents}
    plain, linked = deque([root]), deque[Path]()
    while plain or linked:
        folder = (plain or linked).popleft()
        if len(folder.parts) - len(root.parts) > MOST_LEVELS:
            reason = f"lies more than {MOST_LEVELS} folders deep. Move its files nearer the top."
            tree.unreadable.append((folder, f"{folder} {reason}"))
            continue
        if (real := os.path.realpath(folder)) in entered:
            tree.ignored.append((folder, "link to a folder that is read already"))
            continue
        entered.add(real)
        if folder != root and is_output(folder):
            continue  # Not even counted: a rerun must see the tree that the first run saw.
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            tree.unreadable.append((folder, f"{folder} cannot be listed: {error.strerror}."))
            continue
        files = []
        for entry in entries:
            path = folder / entry.name
            try:
                if entry.name.startswith(".") or entry.name.lower() in _LITTER:
                    tree.ignored.append((path, "hidden"))
                elif entry.is_dir():
                    (linked if entry.is_symlink() else plain).append(path)
                elif entry.is_file():
                    files.append(path)
                elif entry.is_symlink() and not path.exists():
                    files.append(path)  # Whether a dangling link matters depends on its name.
                else:
                    tree.ignored.append((path, "not a regular file"))
            except OSError:
                tree.ignored.append((path, "link loop"))
        if files:
            tree.folders.append(files)
    tree.folders.sort(key=lambda files: files[0].parent.parts)
    return tree
