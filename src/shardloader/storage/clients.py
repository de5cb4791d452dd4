"""fsspec's clients, set up to give up on silence, to honour proxies and to survive a fork.

A client for reading makes one attempt, and urls.py repeats it. A client for uploads first repeats
requests itself, since only it can send one part of a file again. What the user has set stays.
"""

import logging
import os
import urllib.request
from collections.abc import Callable, Mapping
from typing import Any

EXTRAS = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
    **dict.fromkeys(("http", "https"), "http"),
}
SILENCE_SECONDS = 15.0  # No whole request has a limit, since a slow line is no outage.
_S3_CONNECTIONS = 100  # As the other clients have. No request should wait for one.
_S3_PART_ATTEMPTS = 8

Options = dict[str, Any]
# A fork makes fsspec forget its clients. Freeing them there would close the parent's connections.
_KEPT: dict[int, Any] = {}


def connect(url: str, storage_options: Mapping[str, Any], for_uploads: bool) -> tuple[Any, str]:
    """A file system, and the URL's path in it."""
    import fsspec.config

    protocol = url.partition("://")[0]
    kind = fsspec.get_filesystem_class(protocol)
    options = {**kind._get_kwargs_from_urls(url), **storage_options}
    options |= options.pop(protocol, {})  # fsspec also takes them as {"s3": {...}}.
    options = {**fsspec.config.apply_config(kind, options), "use_listings_cache": False}
    if for_uploads:  # Or fsspec would hand out the client for reading again.
        options["skip_instance_cache"] = True
    make = _maker_of(kind)
    filesystem = make(kind, options, for_uploads) if make else kind(**options)
    _KEPT[id(filesystem)] = filesystem
    return filesystem, filesystem._strip_protocol(url).rstrip("/")


def upload_options(protocol: str, nbytes: int) -> Options:
    """32 MiB of a file are under way at once. With s3fs's defaults it would be 500."""
    if EXTRAS.get(protocol) == "s3":  # It allows 10,000 parts.
        return {"chunksize": max(8 << 20, nbytes // 9000), "max_concurrency": 4}
    return {"chunksize": 32 << 20} if EXTRAS.get(protocol) == "gcs" else {}


def is_tuned(filesystem: Any) -> bool:
    """Whether it is one of the four that are set up here. All of them are asynchronous."""
    return _maker_of(type(filesystem)) is not None


def _maker_of(kind: type) -> Callable[[Any, Options, bool], Any] | None:
    makers = {"s3fs": _s3, "gcsfs": _gcs, "adlfs": _azure, "fsspec.implementations.http": _http}
    return makers.get(kind.__module__) or makers.get(kind.__module__.partition(".")[0])


def _s3(kind: Any, options: Options, for_uploads: bool) -> Any:
    # Their debug lines quote keys and tokens, so show those only if asked for by name.
    for logger in map(logging.getLogger, ("botocore", "aiobotocore", "s3fs")):
        if logger.level == logging.NOTSET:
            logger.setLevel(max(logger.getEffectiveLevel(), logging.INFO))
    attempts = _S3_PART_ATTEMPTS if for_uploads else 1
    options["config_kwargs"] = {
        "connect_timeout": SILENCE_SECONDS,
        "read_timeout": SILENCE_SECONDS,
        "max_pool_connections": _S3_CONNECTIONS,
        "retries": {"mode": "standard", "total_max_attempts": attempts},
        **options.get("config_kwargs", {}),
    }
    filesystem = kind(**options)
    filesystem.retries = 1  # s3fs has a loop of its own around botocore's.
    filesystem.connect()  # Or each of many first requests would make its own client.
    return filesystem


def _http(kind: Any, options: Options, for_uploads: bool) -> Any:
    options["client_kwargs"] = _aiohttp_options(options.get("client_kwargs"))
    return kind(**options)


def _gcs(kind: Any, options: Options, for_uploads: bool) -> Any:
    os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")  # It would probe for instance metadata.
    from gcsfs.core import GCSFileSystem  # `kind` opens gRPC, which hangs in a forked worker.

    options["session_kwargs"] = session = _aiohttp_options(options.get("session_kwargs"))
    options.setdefault("requests_timeout", session["timeout"])
    filesystem = GCSFileSystem(**options)
    if not for_uploads:  # Its attempts are fixed by a decorator, so call what lies under that.
        filesystem._request = GCSFileSystem._request.__wrapped__.__get__(filesystem)
    return filesystem


def _azure(kind: Any, options: Options, for_uploads: bool) -> Any:
    filesystem = kind(**options)
    config = filesystem.service_client._config  # adlfs passes none of these on for every request.
    config.transport.connection_config.read_timeout = options.get("read_timeout", SILENCE_SECONDS)
    if not for_uploads:
        config.retry_policy.total_retries = 0
    return filesystem


def _aiohttp_options(given: Mapping[str, Any] | None) -> Options:
    from aiohttp import ClientTimeout

    timeout = ClientTimeout(total=None, sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
    # Only with a proxy, since it also makes aiohttp take passwords from ~/.netrc.
    has_proxy = bool(urllib.request.getproxies().keys() & {"http", "https"})
    return {"trust_env": has_proxy, "timeout": timeout, **(given or {})}
