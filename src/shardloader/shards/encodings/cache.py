"""The chunks decoded last. Neighbouring slices and patches need the same ones again."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from shardloader.schema import Array

DECODED_BYTES = 32 << 20
_BYTES_AN_ENTRY = 512  # The key and the array object, which outweigh a tiny chunk.


class RecentChunks:
    """Keyed by content, so every empty chunk of every mask is one entry.

    The newest entry stays even if it is over the limit, as a very large picture is.
    """

    def __init__(self) -> None:
        self._arrays: OrderedDict[Hashable, Array] = OrderedDict()
        self._nbytes = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentChunks, ()

    def get(self, key: Hashable) -> Array | None:
        return self._arrays.get(key)

    def used(self, key: Hashable, array: Array) -> None:
        # Never waits: after a fork, the thread that holds the lock may not exist.
        if not self._lock.acquire(blocking=False):
            return
        try:
            if key in self._arrays:
                self._arrays.move_to_end(key)
                return
            self._arrays[key] = array
            self._nbytes += array.nbytes + _BYTES_AN_ENTRY
            while self._nbytes > DECODED_BYTES and len(self._arrays) > 1:
                self._nbytes -= self._arrays.popitem(last=False)[1].nbytes + _BYTES_AN_ENTRY
        finally:
            self._lock.release()
