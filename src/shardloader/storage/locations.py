"""From what a user gives as a shard folder, a path or a URL, to its store."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote

from shardloader.sizes import format_size, parse_size
from shardloader.storage.clients import EXTRAS
from shardloader.storage.stores import CacheOptions, FolderStore, Store
from shardloader.storage.urls import UrlStore

Location: TypeAlias = str | os.PathLike[str]

MIN_CACHE_BYTES = 1_000_000
# One letter would be a Windows drive. fsspec chains file systems as in simplecache::s3://bucket.
_URL = re.compile(r"(\w+::)*[a-z][a-z0-9+.-]+://", re.IGNORECASE)
# Path("s3://bucket") drops one of the slashes.
_URL_AS_PATH = re.compile(rf"({'|'.join(EXTRAS)}):[/\\](?![/\\])")


def url_of(location: Location) -> str | None:
    """The URL that `location` is, or None for a path."""
    text = os.fspath(location)
    if match := _URL_AS_PATH.match(text):
        return f"{match[1]}://" + text[match.end() :].replace(os.sep, "/")
    return text if _URL.match(text) and not text.startswith("file://") else None


def path_of(location: Location) -> Path:
    """The absolute path of a location for which `url_of` gives None."""
    text = os.fspath(location)
    return Path(unquote(text[len("file://") :]) if text.startswith("file://") else text).absolute()


def open_store(location: Location, **options: Any) -> Store:
    """`options` are the keywords of `open_stores`."""
    return open_stores([location], **options)[0]


def open_stores(
    locations: Sequence[Location],
    *,
    storage_options: Mapping[str, Any] | None = None,
    cache: Location | None = None,
    cache_size: int | str | None = None,
) -> list[Store]:
    """Nothing is read yet. A URL always gets a cache, and a path only if `cache` is given."""
    options = CacheOptions(_cache_folder(cache), _cache_bytes(cache_size))
    urls = [url_of(location) for location in locations]
    if storage_options and not any(urls):
        raise ValueError(
            f"storage_options is for a URL such as s3://bucket/mri.shards, but {locations[0]} is a "
            "path. Leave it out."
        )
    if cache_size is not None and cache is None and not any(urls):
        raise ValueError(
            f"cache_size is {cache_size!r}, but there is no cache: {locations[0]} is read in "
            "place. Give cache= a folder on a local disk too."
        )
    return [
        UrlStore(url, storage_options or {}, options)
        if url
        else FolderStore(path_of(location), None if cache is None else options)
        for location, url in zip(locations, urls, strict=True)
    ]


def as_store(folder: Path | Store) -> Store:
    """For code that is handed either an open store or a plain folder."""
    return folder if isinstance(folder, Store) else FolderStore(folder)


def _cache_folder(cache: Location | None) -> Path | None:
    if cache is None:
        return None
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache is {cache!r}. Give a folder on a local disk, such as '/scratch'.")
    if not os.fspath(cache) or url_of(cache) is not None:
        raise ValueError("cache is empty or a URL. Give a folder on a local disk.")
    return path_of(os.path.expanduser(cache))


def _cache_bytes(cache_size: int | str | None) -> int | None:
    if cache_size is None:
        return None
    if (nbytes := parse_size(cache_size)) < MIN_CACHE_BYTES:
        raise ValueError(
            f"cache_size is {format_size(nbytes)}. Give at least {format_size(MIN_CACHE_BYTES)}, "
            "as in cache_size='200GB'."
        )
    return nbytes
