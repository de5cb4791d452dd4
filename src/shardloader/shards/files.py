"""Whole-file operations on shards: map, checksum, make durable."""

import os
import sys
from pathlib import Path

from shardloader.mapping import map_descriptor
from shardloader.schema import Array
from shardloader.storage.pages import PAGE_BYTES, checksums


def map_file(path: Path) -> Array:
    with path.open("rb") as file:
        return map_descriptor(file.fileno(), os.fstat(file.fileno()).st_size)


def checksum(path: Path) -> str:
    return file_checksums(path)[0]


def file_checksums(path: Path) -> tuple[str, str]:
    """The checksum of the whole file, and those of its pages."""
    with path.open("rb") as file:
        return checksums(iter(lambda: file.read(8 * PAGE_BYTES), b""))


def publish(partial: Path, final: Path) -> None:
    """Give a file its final name, such that even after a power cut that name means complete."""
    _sync(partial, os.O_RDWR)
    partial.replace(final)
    if sys.platform != "win32":
        _sync(final.parent, os.O_RDONLY)


def _sync(path: Path, mode: int) -> None:
    fd = os.open(path, mode)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
