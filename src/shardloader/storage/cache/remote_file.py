"""One shard in a store. Whatever is fetched from it is checked before anybody sees it."""

from __future__ import annotations

import threading
from collections.abc import Iterator

import numpy as np
import xxhash

from shardloader.per_process import PerProcess
from shardloader.schema import Array
from shardloader.storage.pages import (
    PAGE_BYTES,
    checksums,
    page_checksum,
    parse_page_checksums,
    split_pages,
)
from shardloader.storage.stores import Store, StoredFile, missing_file, replaced_file

_PART_BYTES = 128 * PAGE_BYTES
_ATTEMPTS = 3  # Bytes may be damaged on their way, and then come right the next time.


class RemoteFile:
    """With page checksums, each page is compared with the manifest.

    Format 1 has none. Its files are asked for their version on opening and after each fetch. When
    that changes, or if the store tells none, the whole file is read once, and must have the
    manifest's checksum.
    """

    def __init__(self, store: Store, entry: StoredFile) -> None:
        self._store, self._entry, self._page_checksums = store, entry, entry.page_checksums
        self._learning: PerProcess[threading.Lock] = PerProcess()
        self.nbytes, self.path = entry.nbytes, store.describe(entry.file)
        if entry.page_checksums is None:
            self._version = store.checked_status(entry).version
            words = f"{entry.checksum} {self.path} {self._version}"
        else:
            words = f"{entry.checksum} {entry.page_checksums}"
        # The same wherever equal bytes lie, and never the same for other bytes.
        self.content_id = xxhash.xxh3_128_hexdigest(f"{self.nbytes} {words}".encode())
        # The number of the lock for writing its mirror. Those of its pages follow.
        self.write_lock = int(self.content_id[:15], 16) + (1 << 60)

    def tag(self, page: int) -> int:
        """A number for this page among all pages of all files."""
        return self.write_lock + 1 + page

    def fetch(self, pages: range) -> tuple[bytes, Array]:
        """These pages, and their checksums."""
        start, stop = pages.start * PAGE_BYTES, min(pages.stop * PAGE_BYTES, self.nbytes)
        for _ in range(_ATTEMPTS):
            data = self._read(start, stop)
            found = np.array([page_checksum(page) for page in split_pages(data)], np.uint32)
            if len(data) == stop - start and self._is_right(pages, found):
                return data, found
        self._store.checked_status(self._entry)
        raise replaced_file(self.path, f"its bytes {start} to {stop} fail their checksums")

    def _parts(self) -> Iterator[bytes]:
        """The whole file, unchecked."""
        for start in range(0, self.nbytes, _PART_BYTES):
            yield self._read(start, min(start + _PART_BYTES, self.nbytes))

    def _is_right(self, pages: range, found: Array) -> bool:
        if self._page_checksums is None:
            version = self._store.checked_status(self._entry).version
            if version and version == self._version:
                return True
            self._learn_page_checksums()
        expected = parse_page_checksums(self._page_checksums or "")
        return np.array_equal(found, expected[pages.start : pages.stop])

    def _learn_page_checksums(self) -> None:
        """Go on with a version 1 file that was only touched or copied again."""
        with self._learning.get(threading.Lock):
            if self._page_checksums is None:
                checksum, page_checksums = checksums(self._parts())
                if checksum != self._entry.checksum:
                    raise replaced_file(
                        self.path, f"it has the checksum {checksum} and not {self._entry.checksum}"
                    )
                self._page_checksums = page_checksums

    def _read(self, start: int, stop: int) -> bytes:
        try:
            return self._store.read(self._entry.file, start, stop)
        except FileNotFoundError:
            raise missing_file(self.path) from None
