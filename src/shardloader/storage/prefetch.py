"""Fill the node cache for batches that are yet to be built, and notice when there is no need."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable

_THREADS = 6
_MOST_WAITING = 32
_THIS_THREAD = threading.local()
_log = logging.getLogger("shardloader")


def is_prefetching() -> bool:
    """In such a thread, bytes that are expected are wanted in the cache and nowhere else."""
    return getattr(_THIS_THREAD, "prefetches", False)


class ColdWatch:
    """Asking ahead is waste once a cache has everything. It pays again after the next miss.

    `count_misses` gives a number that grows with each miss. The cache counts as warm once that has
    stood still for `patience` calls.
    """

    def __init__(self, count_misses: Callable[[], int], patience: int) -> None:
        self._count_misses, self._patience = count_misses, patience
        self._misses, self._quiet_calls = -1, 0

    def is_cold(self) -> bool:
        """Call once before each read."""
        misses = self._count_misses()
        self._quiet_calls = self._quiet_calls + 1 if misses == self._misses else 0
        self._misses = misses
        return self._quiet_calls < self._patience


class PrefetchThreads:
    """Nothing depends on these calls. If one fails or is dropped, the batch fetches for itself."""

    def __init__(self) -> None:
        self._calls: deque[Callable[[], None]] = deque(maxlen=_MOST_WAITING)
        self._lock = threading.RLock()
        self._threads = 0

    def submit(self, call: Callable[[], None]) -> None:
        with self._lock:
            self._calls.append(call)
            if self._threads < _THREADS:
                try:
                    threading.Thread(
                        target=self._serve, name="shardloader-prefetch", daemon=True
                    ).start()
                    self._threads += 1
                except RuntimeError as error:  # A limit on threads.
                    _log.debug("Cannot prefetch: %s", error)

    def cancel(self) -> None:
        with self._lock:
            self._calls.clear()

    def _serve(self) -> None:
        _THIS_THREAD.prefetches = True
        while call := self._next_call():
            try:
                call()
            except Exception as error:
                _log.debug("Prefetching failed: %s", error)
                self.cancel()

    def _next_call(self) -> Callable[[], None] | None:
        with self._lock:
            if self._calls:
                return self._calls.popleft()
            self._threads -= 1
            return None
