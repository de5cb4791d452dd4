"""The chunks decoded last. Neighbouring slices and patches need the same ones again."""

import threading
from collections.abc import Callable, Hashable

from cachetools import LRUCache

from shardloader.per_process import PerProcess
from shardloader.schema import Array

DECODED_BYTES = 32 << 20
_BYTES_AN_ENTRY = 512  # The key and the array object, which outweigh a tiny chunk.


class RecentChunks:
    """Keyed by content, so every empty chunk of every mask is one entry.

    A picture that is over the limit counts as just fitting, and so stays until the next entry.
    """

    def __init__(self) -> None:
        self._own: PerProcess[tuple[LRUCache[Hashable, Array], threading.Lock]] = PerProcess()

    def get(self, key: Hashable, decode: Callable[..., Array], *arguments: object) -> Array:
        arrays, lock = self._own.get(lambda: (LRUCache(DECODED_BYTES, _cost), threading.Lock()))
        with lock:
            array = arrays.get(key)
        if array is None:
            array = decode(*arguments)
            array.flags.writeable = False
            with lock:
                arrays[key] = array
        return array


def _cost(array: Array) -> int:
    return min(array.nbytes + _BYTES_AN_ENTRY, DECODED_BYTES)
