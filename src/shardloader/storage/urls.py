"""A shard folder behind a URL, through fsspec: retries, and errors that say what to do."""

from __future__ import annotations

import asyncio
import logging
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from shardloader.errors import StorageError
from shardloader.extras import how_to_install
from shardloader.per_process import PerProcess
from shardloader.storage import clients, threads
from shardloader.storage.faults import Fault, causes_of, fault_of, reason_of
from shardloader.storage.redaction import holds_credentials, redacted, without_credentials
from shardloader.storage.stores import CacheOptions, FileStatus, Store

PATIENCE_SECONDS = 30.0
# No client has a time-out for sending, and only a finished part shows that an upload moves.
PART_SECONDS = 600.0
_LEAST_ATTEMPTS = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0
_CHAINED = re.compile(r"::\w+://")
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "mtime", "Last-Modified", "created")

_log = logging.getLogger("shardloader")
_jitter = random.SystemRandom()  # tenacity's would draw from the user's global generator.
_T = TypeVar("_T")


class _Failure(Exception):
    """Stands for a client's error, so that no traceback can quote the credentials in that."""

    def __init__(self, fault: Fault, reason: str) -> None:
        self.fault, self.reason = fault, reason


class UrlStore(Store):
    """Any thread may use it, and each process makes its own connections."""

    path: str

    def __init__(self, url: str, options: Mapping[str, Any], cache: CacheOptions) -> None:
        if holds_credentials(url):
            raise ValueError(
                f"The URL of {without_credentials(url)} holds a user, a password or a query, which "
                "would show in logs. Give credentials in storage_options or in the environment."
            )
        if _CHAINED.search(url):
            raise ValueError(
                f"{url} is a chain of file systems. Give the last URL alone, and cache= for a "
                "local cache."
            )
        if not isinstance(options, Mapping):
            raise TypeError(f"storage_options is a {type(options).__name__}. Give a dict.")
        protocol, _, rest = url.partition("://")
        if not rest.strip("/"):
            raise ValueError(f"{url} names no folder. Give a URL such as s3://bucket/mri.shards.")
        self._protocol = protocol.lower()
        self.path, self.cache = f"{self._protocol}://{rest.rstrip('/')}", cache
        self._options = dict(options)
        self._for_reading, self._for_uploads = _Client(for_uploads=False), _Client(for_uploads=True)
        self._has_answered = False  # Workers inherit it.

    def describe(self, name: str) -> str:
        return f"{self.path}/{name}"

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            data = self._attempt("read", name, lambda fs, path: _read(fs, path, start, stop))
        except EOFError:
            return b""
        if stop is not None and len(data) > stop - start:
            raise StorageError(
                f"{self.describe(name)} came whole when a part was asked for. Serve the shards "
                "from a server that supports range requests."
            )
        return data

    def status(self, name: str) -> FileStatus:
        info = self._attempt("read", name, lambda fs, path: _call(fs, "info", path))
        version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        return FileStatus(info["size"], str(version))

    def names(self) -> list[str]:
        try:
            paths = self._attempt("listed", "", lambda fs, path: _call(fs, "ls", path, detail=True))
        except FileNotFoundError:
            return []
        # Consoles mark a folder with an empty object that has the folder's own name.
        names = (entry["name"] for entry in paths if entry["type"] != "file" or entry["size"])
        return sorted(name.rstrip("/").rpartition("/")[2] for name in names)

    def upload(self, file: Path, name: str) -> None:
        """In an object store, the name shows the whole file or none of it."""
        put = partial(_put, file, clients.upload_options(self._protocol, file.stat().st_size))
        try:
            self._attempt("written", name, put, self._for_uploads)
        except FileNotFoundError:
            raise StorageError(
                f"{self.describe(name)} cannot be written, since its bucket does not exist. "
                "Create it first."
            ) from None

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):  # An attempt whose answer was lost may have deleted it.
            self._attempt("deleted", name, lambda fs, path: _call(fs, "rm_file", path))

    def _attempt(
        self, done: str, name: str, call: Callable[[Any, str], _T], client: _Client | None = None
    ) -> _T:
        """Call with the file system and the file's path in it, again and again if that may help."""
        client, began = client or self._for_reading, time.monotonic()
        subject = f"{self.describe(name)} cannot be {done}"
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: self._may_pass(error, client)),
            stop=_Patience(),
            wait=_growing_pause,
            sleep=threads.pause,
            reraise=True,
        )
        try:
            return retrying(lambda: self._attempt_once(client, name, call))
        except _Failure as failure:
            fault, reason = failure.fault, failure.reason
        if fault is Fault.MISSING:
            raise FileNotFoundError(self.describe(name))
        if fault is Fault.PAST_THE_END:
            raise EOFError
        if fault in (Fault.REFUSED, Fault.NO_CREDENTIALS):
            raise StorageError(
                f"{subject}: access was refused ({reason}). Check that the credentials in "
                "storage_options or in the environment are there, are valid, and allow this."
            )
        if fault is Fault.WRONG or (fault is Fault.NO_SUCH_HOST and not self._has_answered):
            raise StorageError(f"{subject} ({reason}). Check the URL and storage_options.")
        raise StorageError(
            f"{subject}, though it was tried for {time.monotonic() - began:.0f} s ({reason}). "
            "Check the network, any proxy and the server, then run again."
        )

    def _attempt_once(self, client: _Client, name: str, call: Callable[[Any, str], _T]) -> _T:
        import fsspec.config

        filesystem, earlier = None, sys.exc_info()[1]
        try:
            filesystem, root = client.open(self.path, self._options)
            result = call(filesystem, f"{root}/{name}")
        except Exception as error:  # Each client has errors of its own.
            threads.leave_if_exiting()
            # fsspec also takes options from its own files and FSSPEC_ variables.
            options = {"given": self._options, "configured": fsspec.config.conf}
            causes = list(causes_of(error, earlier))
            failure = _Failure(fault_of(causes), redacted(reason_of(causes), options)[:400])
            lacks_package = isinstance(error, ImportError)
        else:
            self._has_answered = True
            return result
        if lacks_package:
            extra = clients.EXTRAS.get(self._protocol)
            advice = how_to_install(extra) if extra else failure.reason
            raise StorageError(f"{self.path} cannot be opened without its client library. {advice}")
        if failure.fault is Fault.NO_CREDENTIALS and filesystem:
            client.discard(filesystem)
        self._has_answered |= failure.fault is Fault.MISSING
        _log.debug("A request for %s failed (%s).", self.describe(name), failure.reason)
        raise failure

    def _may_pass(self, error: BaseException, client: _Client) -> bool:
        if not isinstance(error, _Failure):
            return False
        if error.fault in (Fault.NO_CREDENTIALS, Fault.NO_SUCH_HOST):
            return self._has_answered
        if error.fault is Fault.SILENT:  # These have waited for their own attempts already.
            return not (client.for_uploads and self._protocol in clients.EXTRAS)
        return error.fault is Fault.PASSING


class _Client:
    """A store's file system, which each process makes for itself."""

    def __init__(self, for_uploads: bool) -> None:
        self.for_uploads = for_uploads
        self._lock: PerProcess[threading.Lock] = PerProcess()
        self._opened: PerProcess[list[tuple[Any, str]]] = PerProcess()

    def open(self, url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
        with self._lock.get(threading.Lock):
            if not (opened := self._opened.get(list)):
                opened.append(clients.connect(url, options, self.for_uploads))
            return opened[0]

    def discard(self, filesystem: Any) -> None:
        """A client that was made while no credentials could be had never asks for them again."""
        with self._lock.get(threading.Lock):
            opened = self._opened.get(list)
            if opened and opened[0][0] is filesystem:
                filesystem.clear_instance_cache()
                opened.clear()


class _Patience:
    """Runs out after PATIENCE_SECONDS of failing. A long attempt uses up only a part of it."""

    def __init__(self) -> None:
        self._spent, self._attempt_began = 0.0, time.monotonic()

    def __call__(self, state: tenacity.RetryCallState) -> bool:
        now = time.monotonic()
        self._spent += min(now - self._attempt_began, PATIENCE_SECONDS / _LEAST_ATTEMPTS)
        self._attempt_began = now + state.upcoming_sleep
        return self._spent + state.idle_for >= PATIENCE_SECONDS


def _growing_pause(state: tenacity.RetryCallState) -> float:
    longest = tenacity.wait_exponential(_FIRST_PAUSE, _LONGEST_PAUSE)(state)
    return longest * _jitter.uniform(0.5, 1)


def _read(filesystem: Any, path: str, start: int, stop: int | None) -> bytes:
    from fsspec.caching import BaseCache
    from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

    if type(filesystem).cat_file is not AbstractFileSystem.cat_file or filesystem.async_impl:
        # Always a range. Without one s3fs begins with HEAD, whose errors give no reason.
        return bytes(_call(filesystem, "cat_file", path, start=start, end=stop))
    with filesystem.open(path, "rb") as file:
        if isinstance(file, AbstractBufferedFile):  # Its own cache would read 5 MiB ahead.
            file.cache = BaseCache(file.blocksize, file.cache.fetcher, file.size)
        file.seek(start)
        return bytes(file.read() if stop is None else file.read(stop - start))


def _put(file: Path, options: Mapping[str, Any], filesystem: Any, path: str) -> None:
    from fsspec.callbacks import Callback

    moved_at = time.monotonic()

    def note_progress(*_: object) -> None:
        nonlocal moved_at
        moved_at = time.monotonic()

    def require_progress() -> None:
        if time.monotonic() - moved_at > PART_SECONDS:
            raise TimeoutError(f"no part arrived in {PART_SECONDS:.0f} s")

    options = {**options, "callback": Callback(hooks={"": note_progress})}
    _call(filesystem, "put_file", str(file), path, watch=require_progress, **options)


def _call(
    filesystem: Any,
    method: str,
    *arguments: Any,
    watch: Callable[[], None] = lambda: None,
    **keywords: Any,
) -> Any:
    """Unlike fsspec's own blocking calls, this drops its request at Ctrl-C and at exit."""
    if not clients.is_tuned(filesystem):
        return getattr(filesystem, method)(*arguments, **keywords)
    coroutine = getattr(filesystem, f"_{method}")(*arguments, **keywords)
    request = asyncio.run_coroutine_threadsafe(coroutine, filesystem.loop)
    try:
        while not wait([request], threads.EXIT_CHECK_SECONDS).done:
            threads.leave_if_exiting()
            watch()
        return request.result()
    finally:
        request.cancel()
