"""The item that one path or one buffer stands for, outside any tree."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from shardloader.errors import SourceError
from shardloader.sources.formats.discovery import find_items
from shardloader.sources.formats.item import Item
from shardloader.sources.formats.reading import PICTURE_FORMATS
from shardloader.sources.formats.signatures import format_of
from shardloader.sources.listing import some


@contextmanager
def item_for(file: Path | io.BytesIO, name: str) -> Iterator[Item]:
    """Raises SourceError. Messages call a buffer by its own `name`, or else by this one.

    A picture is read from memory. Other readers need a path, so their buffer lies in a temporary
    folder meanwhile.
    """
    if isinstance(file, Path):
        yield _item_at(file)
        return
    if file.closed:
        raise SourceError("Its BytesIO is closed. Leave it open.")
    data, title = file.getvalue(), Path(str(getattr(file, "name", name)))
    if (format_name := format_of(data[:512])) in PICTURE_FORMATS:
        yield Item(format_name, name, title, (), data=data)
        return
    with TemporaryDirectory(prefix="shardloader-") as folder:
        path = Path(folder, "file" + "".join(title.suffixes[-2:])[-20:])
        path.write_bytes(data)
        try:
            yield _item_at(path)
        except SourceError as error:
            message = str(error).replace(str(path), str(title)).replace(folder, str(title))
            raise SourceError(message) from error.__cause__


def _item_at(path: Path) -> Item:
    """A file, or a folder with one DICOM series."""
    try:
        is_folder = path.is_dir()
        files = sorted(filter(os.path.isfile, path.glob("[!.]*"))) if is_folder else [path]
        path.stat()
    except OSError as error:
        raise SourceError(f"{path} cannot be opened ({error.strerror}). Check the path.") from None
    found = find_items(path if is_folder else path.parent, files)
    if found.problems:
        culprit, reason = found.problems[0]
        raise SourceError(f"{culprit} {reason}")
    items = found.items or found.localizers
    if is_folder and [item.format for item in items] != ["dicom"]:
        held = some((item.name for item in items), 3) or "no image"
        raise SourceError(f"{path} is a folder with {held}. Give one file, or one DICOM series.")
    if not items:
        reasons = some(reason for _, reason in found.ignored)
        if found.structure_sets:
            reasons = "DICOM structures; convert their folder with --segments"
        raise SourceError(
            f"{path} cannot be read ({reasons}). If it is not meant to be, give a str or bytes."
        )
    if len(items) > 1:
        raise SourceError(f"{path} holds {len(items)} volumes. Save each in a file of its own.")
    return items[0]
