"""Whole-file operations on shards: map, checksum, make durable."""

import os
import sys
from pathlib import Path

import xxhash

from shardloader.mapping import map_descriptor
from shardloader.schema import Array


def map_file(path: Path) -> Array:
    with path.open("rb") as file:
        return map_descriptor(file.fileno(), os.fstat(file.fileno()).st_size)


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    buffer = memoryview(bytearray(1 << 20))
    with path.open("rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    return f"xxh3_64:{digest.hexdigest()}"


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
