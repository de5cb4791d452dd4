"""Threads that fill the node cache for batches that are yet to be built."""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable

_THREADS = 6
_MOST_WAITING = 32
_THIS_THREAD = threading.local()
_log = logging.getLogger("shardloader")


def is_fetching_ahead() -> bool:
    """In such a thread, bytes that are expected are wanted in the cache and nowhere else."""
    return getattr(_THIS_THREAD, "fetches_ahead", False)


class FetchAhead:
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
                        target=self._serve, name="shardloader-ahead", daemon=True
                    ).start()
                    self._threads += 1
                except RuntimeError as error:  # A limit on threads.
                    _log.debug("Cannot fetch ahead: %s", error)

    def cancel(self) -> None:
        with self._lock:
            self._calls.clear()

    def _serve(self) -> None:
        _THIS_THREAD.fetches_ahead = True
        while call := self._next_call():
            try:
                call()
            except Exception as error:
                _log.debug("Fetching ahead failed: %s", error)
                self.cancel()

    def _next_call(self) -> Callable[[], None] | None:
        with self._lock:
            if self._calls:
                return self._calls.popleft()
            self._threads -= 1
            return None
