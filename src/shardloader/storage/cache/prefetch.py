"""Fill the node cache in the background, for batches that are yet to be built."""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from shardloader.storage.threads import thread_pool

_THREADS = 6
_MOST_WAITING = 32


class Prefetcher:
    """Nothing depends on these calls. If one fails or is dropped, the batch fetches for itself."""

    def __init__(self) -> None:
        self._pool = thread_pool(_THREADS)
        self._waiting: deque[Callable[[], None]] = deque(maxlen=_MOST_WAITING)

    def submit(self, call: Callable[[], None]) -> None:
        self._waiting.append(call)
        with suppress(RuntimeError):  # No thread can be started, which `at_once` reports.
            self._pool.submit(self._run_oldest)

    def _run_oldest(self) -> None:
        try:
            call = self._waiting.popleft()
        except IndexError:
            return
        try:
            call()
        except Exception as error:
            logging.getLogger("shardloader").debug("Prefetching failed: %s", error)
            self._waiting.clear()
