"""Whole files from a store, for work that needs them on a disk."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from shardloader.errors import FormatError
from shardloader.storage.stores import Store, missing_file
from shardloader.storage.threads import at_once

_PART_BYTES = 8 << 20
_PARTS_AT_ONCE = 16


def download(store: Store, name: str, folder: Path) -> None:
    """Copy a file as it is, unchecked."""
    nbytes = store.status(name).nbytes
    starts = range(0, nbytes, _PART_BYTES)
    reads = [partial(store.read, name, start, min(start + _PART_BYTES, nbytes)) for start in starts]
    with (folder / name).open("wb") as file:
        for first in range(0, len(reads), _PARTS_AT_ONCE):
            file.writelines(at_once(reads[first : first + _PARTS_AT_ONCE]))


@contextmanager
def on_disk(store: Store, name: str) -> Iterator[Path]:
    """A folder that has this file: its own, or a temporary one. Errors name the original."""
    if store.folder is not None:
        yield store.folder
        return
    with tempfile.TemporaryDirectory(prefix="shardloader-") as folder:
        try:
            download(store, name, Path(folder))
        except FileNotFoundError:
            raise missing_file(store.describe(name)) from None
        try:
            yield Path(folder)
        except FormatError as error:
            raise type(error)(str(error).replace(folder, str(store.path))) from None
