"""Fetch pages that the cache lacks: many requests at once, and each page once on a node."""

from __future__ import annotations

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from shardloader.per_process import PerProcess
from shardloader.schema import Array
from shardloader.storage.locks import POLL_SECONDS, NodeLocks
from shardloader.storage.pages import consecutive
from shardloader.storage.remote_file import RemoteFile
from shardloader.storage.urls import REQUESTS_AT_ONCE

_REQUEST_PAGES = 64  # A long run is cut into requests of about 8 MiB.
_BRIDGED_PAGES = 2  # Fetching such a gap costs less than another request.
_PAGES_IN_FLIGHT = 1024  # In each process: 128 MiB.
# A process that was suspended while fetching keeps its pages locked. Then fetch them twice.
_TURN_SECONDS = 10.0
_IDLE_SECONDS = 5.0
_T = TypeVar("_T")


class Destination(Protocol):
    """Where one file's pages are wanted."""

    def take_cached(self, pages: list[int]) -> list[int]:
        """Use those of the pages that the cache has, and return the others."""

    def put(self, first: int, data: bytes, page_checksums: Array) -> None:
        """Use and cache checked pages, from page `first` on."""


@dataclass(frozen=True)
class Order:
    file: RemoteFile
    pages: list[int]  # Ascending.
    destination: Destination


@dataclass
class Traffic:
    """What one process has fetched so far."""

    nbytes: int = 0
    reported: int = 0

    def take_unreported(self) -> int:
        nbytes = self.nbytes - self.reported
        self.reported += nbytes
        return nbytes


def traffic() -> Traffic:
    return _THREADS.get(_FetchThreads).traffic


def seconds_waited() -> float:
    """How long the calling thread has waited for fetches so far."""
    return getattr(_WAITED, "seconds", 0.0)


def fill(orders: Iterable[Order], locks: Callable[[], NodeLocks]) -> None:
    """Return once every page has reached its destination."""
    calls = []
    for order in orders:
        lacking = order.destination.take_cached(order.pages)
        for run in consecutive(_bridged(lacking)):
            for part in np.array_split(run, max(round(len(run) / _REQUEST_PAGES), 1)):
                calls.append(partial(_obtain, Order(order.file, part.tolist(), order.destination)))
    if calls:
        start, node_locks = time.perf_counter(), locks()
        at_once([partial(call, node_locks) for call in calls])
        _WAITED.seconds = seconds_waited() + time.perf_counter() - start


def at_once(calls: Sequence[Callable[[], _T]]) -> list[_T]:
    """Make calls that wait for a server. The first error cancels those that have not begun."""
    threads = _THREADS.get(_FetchThreads)
    futures = [threads.submit(call) for call in calls]
    try:
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            future.result()
    finally:
        for future in futures:
            future.cancel()
    return [future.result() for future in futures]


def _obtain(order: Order, locks: NodeLocks) -> None:
    """Fetch the pages that nobody else is fetching, and wait for the others to arrive."""
    file, destination, pages = order.file, order.destination, order.pages
    deadline, threads = time.monotonic() + _TURN_SECONDS, _THREADS.get(_FetchThreads)
    while pages := destination.take_cached(pages):
        with locks.taking_free(map(file.tag, pages)) as tags:
            is_overdue = time.monotonic() > deadline
            mine = {page for page in pages if is_overdue or file.tag(page) in tags}
            # Somebody may have finished with a page between the look and the lock.
            for run in consecutive(destination.take_cached(sorted(mine))):
                with threads.room_for(len(run)):
                    _transfer(order, run, threads)
        if pages := [page for page in pages if page not in mine]:
            time.sleep(5 * POLL_SECONDS)


def _transfer(order: Order, pages: range, threads: _FetchThreads) -> None:
    data, page_checksums = order.file.fetch(pages)
    threads.count(len(data))
    order.destination.put(pages.start, data, page_checksums)


def _bridged(pages: list[int]) -> list[int]:
    bridged: list[int] = []
    for page in pages:
        is_near = bridged and page - bridged[-1] <= _BRIDGED_PAGES + 1
        bridged += range(bridged[-1] + 1 if is_near else page, page + 1)
    return bridged


class _FetchThreads:
    """Threads that come and go with the work. Unlike an executor's, they never delay an exit."""

    def __init__(self) -> None:
        self.traffic = Traffic()
        self._calls: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._lock = threading.RLock()
        self._threads = self._unfinished = self._pages_in_flight = 0
        self._room = threading.Condition()

    def submit(self, call: Callable[[], _T]) -> Future[_T]:
        future: Future[_T] = Future()
        with self._lock:
            if self._threads < min(self._unfinished + 1, REQUESTS_AT_ONCE):
                self._start_thread()
            self._unfinished += 1
            self._calls.put(partial(_settle, future, call))
        return future

    @contextmanager
    def room_for(self, pages: int) -> Iterator[None]:
        with self._room:
            self._room.wait_for(lambda: self._pages_in_flight + pages <= _PAGES_IN_FLIGHT)
            self._pages_in_flight += pages
        try:
            yield
        finally:
            with self._room:
                self._pages_in_flight -= pages
                self._room.notify_all()

    def count(self, nbytes: int) -> None:
        with self._lock:
            self.traffic.nbytes += nbytes

    def _start_thread(self) -> None:
        try:
            threading.Thread(target=self._serve, name="shardloader-fetch", daemon=True).start()
            self._threads += 1
        except RuntimeError:  # A limit on threads. Fewer will do.
            if not self._threads:
                raise

    def _serve(self) -> None:
        while True:
            try:
                self._calls.get(timeout=_IDLE_SECONDS)()
            except queue.Empty:
                with self._lock:
                    if self._calls.empty():
                        self._threads -= 1
                        return
            else:
                with self._lock:
                    self._unfinished -= 1


def _settle(future: Future[_T], call: Callable[[], _T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)


_THREADS: PerProcess[_FetchThreads] = PerProcess()
_WAITED = threading.local()
