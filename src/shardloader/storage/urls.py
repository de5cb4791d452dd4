"""A shard folder behind a URL, through fsspec: retries, and errors that say what to do."""

from __future__ import annotations

import errno
import logging
import random
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from shardloader.errors import StorageError
from shardloader.extras import how_to_install
from shardloader.per_process import PerProcess
from shardloader.storage.redaction import holds_credentials, redacted, without_credentials
from shardloader.storage.stores import CacheOptions, FileStatus, Store

EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("http", "https"), "http"),
}
REQUESTS_AT_ONCE = 32  # In each process.
PATIENCE_SECONDS = 30.0
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 4.0
_CHAINED = re.compile(r"::\w+://")
_VERSION_KEYS = ("ETag", "etag", "generation", "LastModified", "mtime", "Last-Modified", "created")

_log = logging.getLogger("shardloader")
_jitter = random.SystemRandom()  # The global generator belongs to the user's augmentation.
_T = TypeVar("_T")
# A fork makes fsspec forget its clients. Freeing them there would close the parent's connections.
_CLIENTS: dict[int, Any] = {}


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
        self._connection: PerProcess[_Connection] = PerProcess()

    def describe(self, name: str) -> str:
        return f"{self.path}/{name}"

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        span = {"start": start, "end": stop} if start or stop is not None else {}
        try:
            data: bytes = self._attempt("read", name, lambda fs, path: fs.cat_file(path, **span))
        except EOFError:
            return b""
        if stop is not None and len(data) > stop - start:
            raise StorageError(
                f"{self.describe(name)} came whole when a part was asked for. Serve the shards "
                "from a server that supports range requests."
            )
        return data

    def status(self, name: str) -> FileStatus:
        info = self._attempt("read", name, lambda fs, path: fs.info(path))
        version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
        return FileStatus(info["size"], str(version))

    def names(self) -> list[str]:
        try:
            paths = self._attempt("listed", "", lambda fs, path: fs.ls(path, detail=True))
        except FileNotFoundError:
            return []
        # Consoles mark a folder with an empty object that has the folder's own name.
        names = (entry["name"] for entry in paths if entry["type"] != "file" or entry["size"])
        return sorted(name.rstrip("/").rpartition("/")[2] for name in names)

    def upload(self, file: Path, name: str) -> None:
        """In an object store, the name shows the whole file or none of it."""
        try:
            self._attempt("written", name, lambda fs, path: fs.put_file(str(file), path))
        except FileNotFoundError:
            raise StorageError(
                f"{self.describe(name)} cannot be written, since its bucket does not exist. "
                "Create it first."
            ) from None

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):  # An attempt whose answer was lost may have deleted it.
            self._attempt("deleted", name, lambda fs, path: fs.rm_file(path))

    def _attempt(self, done: str, name: str, call: Callable[[Any, str], _T]) -> _T:
        """Call with the file system and the file's path in it, again and again if that may help."""
        connection = self._connection.get(_Connection)
        pause, first_failure = _FIRST_PAUSE, None
        while True:
            filesystem, root = connection.open(self._connect)
            try:
                result = call(filesystem, f"{root}/{name}")
            except Exception as error:  # Each client has errors of its own.
                kind, reason = _kind_of(error), self._reason(error)
            else:
                connection.failing_since = None
                return result
            # From here on the client's error is gone, so no traceback can quote it.
            subject = f"{self.describe(name)} cannot be {done}"
            if kind == "missing":
                raise FileNotFoundError(self.describe(name))
            if kind == "short":
                raise EOFError
            if kind == "refused":
                raise StorageError(
                    f"{subject}: access was refused. Check that the credentials in "
                    "storage_options or in the environment are there, are valid, and allow this."
                )
            if kind == "wrong":
                raise StorageError(f"{subject} ({reason}). Check the URL and storage_options.")
            first_failure = first_failure or connection.note_failure()
            if time.monotonic() - first_failure > PATIENCE_SECONDS:
                raise StorageError(
                    f"{subject}, though it was tried for {PATIENCE_SECONDS:.0f} s ({reason}). "
                    "Check the network and the server, then run again."
                )
            _log.debug("%s (%s). Trying again.", subject, reason)
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        if EXTRAS.get(self._protocol) == "s3":
            _quieten_s3_libraries()
        try:
            options = {**self._options, **_tuning(self._protocol, self._options)}
            filesystem, root = fsspec.url_to_fs(self.path, **options)
            if EXTRAS.get(self._protocol) == "s3":
                filesystem.retries = 1
                filesystem.connect()  # Or each of many first requests would make its own client.
            return filesystem, root.rstrip("/")
        except Exception as error:
            advice = f"({self._reason(error)}). Check the URL and storage_options."
            if isinstance(error, ImportError) and self._protocol in EXTRAS:
                advice = f"without its client library. {how_to_install(EXTRAS[self._protocol])}"
        raise StorageError(f"{self.path} cannot be opened {advice}")

    def _reason(self, error: Exception) -> str:
        import fsspec.config

        # fsspec also takes options from its own files and FSSPEC_ variables.
        options = {"given": self._options, "configured": fsspec.config.conf}
        text = redacted(str(error), options).partition("\n")[0][:300]
        return f"{type(error).__name__}: {text}" if text else type(error).__name__


class _Connection:
    """One process's client, and since when its requests have been failing."""

    def __init__(self) -> None:
        self.failing_since: float | None = None
        self._last_failure = 0.0
        self._lock = threading.Lock()
        self._opened: tuple[Any, str] | None = None

    def open(self, connect: Callable[[], tuple[Any, str]]) -> tuple[Any, str]:
        with self._lock:
            if self._opened is None:
                self._opened = connect()
                _CLIENTS[id(self._opened[0])] = self._opened[0]
            return self._opened

    def note_failure(self) -> float:
        """When the outage began. Requests that waited in a queue then give up together."""
        now = time.monotonic()
        since = self.failing_since
        if since is None or now - self._last_failure > PATIENCE_SECONDS:
            since = self.failing_since = now
        self._last_failure = now
        return since


def _tuning(protocol: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Options that suit many small requests. What the user has set stays."""
    import fsspec.config

    given = {**fsspec.config.conf.get(protocol, {}), **options}
    tuning: dict[str, Any] = {"use_listings_cache": False}
    if EXTRAS.get(protocol) == "s3":
        # s3fs and botocore would each repeat a request five times within one of our attempts.
        ours = {"max_pool_connections": REQUESTS_AT_ONCE, "retries": {"total_max_attempts": 1}}
        tuning["config_kwargs"] = {**ours, **given.get("config_kwargs", {})}
    elif EXTRAS.get(protocol) == "gcs":
        tuning["requests_timeout"] = given.get("requests_timeout", 60)  # Its default is for ever.
    return tuning


def _quieten_s3_libraries() -> None:
    """Their debug lines quote keys and tokens, so show those only if asked for by name."""
    for logger in map(logging.getLogger, ("botocore", "aiobotocore", "s3fs")):
        if logger.level == logging.NOTSET:
            logger.setLevel(max(logger.getEffectiveLevel(), logging.INFO))


def _kind_of(error: Exception) -> str:
    """A "missing" or "short" file, "refused" access, a "wrong" request, or a "passing" fault."""
    if isinstance(error, FileNotFoundError) and error.__cause__ is not None:
        cause = error.__cause__  # Over HTTP, fsspec reports every failure as a missing file.
        if isinstance(cause, OSError) or getattr(cause, "status", 404) != 404:
            error = cause if isinstance(cause, Exception) else error
    codes = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    status = next((code for code in codes if isinstance(code, int)), 0)
    name = type(error).__name__
    if isinstance(error, FileNotFoundError) or status == 404:
        return "missing"
    # fsspec has no error for a range past the end, and s3fs's has no status: only its words tell.
    if status == 416 or "not satisfiable" in str(error).lower():
        return "short"
    if isinstance(error, PermissionError) or status in (401, 403):
        return "refused"
    if "Credential" in name or "Authentication" in name or "Token" in name:
        return "refused"
    if 400 <= status < 500 and status not in (408, 429):
        return "wrong"
    if isinstance(error, ValueError | TypeError | NotImplementedError) or "Validation" in name:
        return "wrong"
    return "wrong" if isinstance(error, OSError) and error.errno == errno.EINVAL else "passing"
