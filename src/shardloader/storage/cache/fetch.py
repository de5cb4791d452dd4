"""Fetch pages that the cache lacks: many requests at once, and each page once on a node."""

import threading
import time
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from shardloader.per_process import PerProcess
from shardloader.schema import Array
from shardloader.storage.cache.folder import CacheFolder
from shardloader.storage.cache.locks import POLL_SECONDS, NodeLocks
from shardloader.storage.cache.remote_file import RemoteFile
from shardloader.storage.pages import consecutive
from shardloader.storage.threads import at_once, leave_if_exiting

_REQUEST_PAGES = 64  # A long run is cut into requests of about 8 MiB.
_BRIDGED_PAGES = 2  # Fetching such a gap costs less than another request.
# A process that was suspended while fetching keeps its pages locked. Then fetch them twice.
_TURN_SECONDS = 10.0

_TRAFFIC: PerProcess["_Traffic"] = PerProcess()
_WAITED = threading.local()


class Destination(Protocol):
    """Where one file's pages are wanted."""

    def take_cached(self, pages: list[int]) -> list[int]:
        """Use those of the pages that the cache has, and return the others."""

    def put(self, first: int, data: bytes, page_checksums: Array) -> None:
        """Use and cache checked pages, from page `first` on."""


class Order(NamedTuple):
    file: RemoteFile
    pages: list[int]  # Ascending.
    destination: Destination


class Limit(NamedTuple):
    """The most that one call of `fetch` has under way."""

    requests: int
    pages: int


def take_fetched_bytes() -> int:
    """What this process has fetched since it was last asked."""
    return _TRAFFIC.get(_Traffic).take()


def seconds_waited() -> float:
    """How long the calling thread has waited for fetches so far."""
    return getattr(_WAITED, "seconds", 0.0)


def fetch(orders: Iterable[Order], folder: CacheFolder, limit: Limit) -> None:
    """Return once every page has reached its destination."""
    requests = [
        order._replace(pages=part.tolist())
        for order in orders
        for run in consecutive(_bridged(order.destination.take_cached(order.pages)))
        for part in np.array_split(run, max(round(len(run) / _REQUEST_PAGES), 1))
    ]
    if requests:
        start, locks = time.perf_counter(), folder.locks()
        largest_first = sorted((len(request.pages) for request in requests), reverse=True)
        fitting = int(np.cumsum(largest_first).searchsorted(limit.pages, "right"))
        at_once([partial(_obtain, one, locks) for one in requests], min(fitting, limit.requests))
        _WAITED.seconds = seconds_waited() + time.perf_counter() - start


def _obtain(order: Order, locks: NodeLocks) -> None:
    """Fetch the pages that nobody else is fetching, and wait for the others to arrive."""
    file, pages, destination = order
    deadline = time.monotonic() + _TURN_SECONDS
    while pages := destination.take_cached(pages):
        leave_if_exiting()
        with locks.taking_free(map(file.tag, pages)) as tags:
            is_overdue = time.monotonic() > deadline
            mine = {page for page in pages if is_overdue or file.tag(page) in tags}
            # Somebody may have finished with a page between the look and the lock.
            for run in consecutive(destination.take_cached(sorted(mine))):
                data, page_checksums = file.fetch(run)
                _TRAFFIC.get(_Traffic).add(len(data))
                destination.put(run.start, data, page_checksums)
        if pages := [page for page in pages if page not in mine]:
            time.sleep(5 * POLL_SECONDS)


def _bridged(pages: list[int]) -> list[int]:
    bridged: list[int] = []
    for page in pages:
        is_near = bridged and page - bridged[-1] <= _BRIDGED_PAGES + 1
        bridged += range(bridged[-1] + 1 if is_near else page, page + 1)
    return bridged


class _Traffic:
    def __init__(self) -> None:
        self._nbytes, self._lock = 0, threading.Lock()

    def add(self, nbytes: int) -> None:
        with self._lock:
            self._nbytes += nbytes

    def take(self) -> int:
        with self._lock:
            nbytes, self._nbytes = self._nbytes, 0
        return nbytes
