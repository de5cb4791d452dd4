"""Pages: the equal parts in which a file is fetched, checked and cached."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
import xxhash

from shardloader.schema import Array

# Part of the shard format, since the manifest has a checksum for each page. Smaller pages would
# waste less around a small read, but these already add 43 bytes to the manifest for each MB.
PAGE_SHIFT = 17
PAGE_BYTES = 1 << PAGE_SHIFT

Bytes: TypeAlias = bytes | memoryview


def page_count(nbytes: int) -> int:
    return -(-nbytes // PAGE_BYTES)


def split_pages(data: Bytes) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[start : start + PAGE_BYTES] for start in range(0, len(view), PAGE_BYTES))


def page_checksum(page: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(page) & 0xFFFFFFFF


def checksums(parts: Iterable[Bytes]) -> tuple[str, str]:
    """A file's checksum and its page checksums, as the manifest writes them.

    Every part but the last must be a whole number of pages.
    """
    digest, pages = xxhash.xxh3_64(), bytearray()
    for part in parts:
        digest.update(part)
        for page in split_pages(part):
            pages += page_checksum(page).to_bytes(4, "little")
    return f"xxh3_64:{digest.hexdigest()}", base64.b64encode(pages).decode()


def parse_page_checksums(text: str) -> Array:
    return np.frombuffer(base64.b64decode(text, validate=True), "<u4")


def pages_under(offsets: Array, sizes: Array) -> tuple[Array, Array]:
    """Every page that some byte ranges touch: (the range's number, the page). None is empty."""
    firsts = offsets >> PAGE_SHIFT
    counts = ((offsets + sizes - 1) >> PAGE_SHIFT) - firsts + 1
    ranges = np.repeat(np.arange(len(counts)), counts)
    return ranges, np.arange(len(ranges)) + (firsts + counts - counts.cumsum())[ranges]


def consecutive(pages: Iterable[int]) -> list[range]:
    """Ascending pages as runs of neighbours."""
    runs: list[range] = []
    for page in pages:
        if runs and runs[-1].stop == page:
            runs[-1] = range(runs[-1].start, page + 1)
        else:
            runs.append(range(page, page + 1))
    return runs
