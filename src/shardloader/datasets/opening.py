"""From ShardDataset's `path` and `split` to the stored samples that they mean."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from shardloader.datasets.snapshot import Shards
from shardloader.roles.guess import require_fields
from shardloader.schema import Role
from shardloader.shards.folder import FolderReader, ShardFolder
from shardloader.shards.mixture import MixedReader
from shardloader.storage.cache import CacheFolder
from shardloader.storage.locations import Location, open_stores

Split: TypeAlias = str | Sequence[str] | None


def open_shards(
    path: Location | Sequence[Location], split: Split, roles: Mapping[str, Role], **storage: Any
) -> Shards:
    """`storage` has the keywords of `open_stores`."""
    locations = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not locations:
        raise ValueError("path is an empty list. Give at least one shard folder.")
    folders = [ShardFolder(store, roles) for store in open_stores(locations, **storage)]
    require_fields(roles, dict.fromkeys(n for folder in folders for n in folder.manifest.fields))
    readers = _readers(folders, split)
    paths = tuple(folder.path for folder in folders)
    cache = next(filter(None, (folder.store.cache for folder in folders)), None)
    cache_bytes = CacheFolder(cache).nbytes if cache else 0
    if isinstance(path, str | os.PathLike):
        return Shards(paths, readers[0], cache_bytes)
    mixture = MixedReader(dict(zip(_names(paths), readers, strict=True)))
    return Shards(paths, mixture, cache_bytes)


def _readers(folders: Sequence[ShardFolder], split: Split) -> list[FolderReader]:
    """Each folder must have one of the splits, and each split must be in one of the folders."""
    names = [split] if split is None or isinstance(split, str) else list(split)
    somewhere = {name for folder in folders for name in folder.manifest.splits}
    readers = []
    for folder in folders:
        splits = folder.manifest.splits
        if split == "all" or (split is None and len(splits) == 1):
            readers.append(folder.reader())
        elif split is not None and splits.keys() & names and somewhere.issuperset(names):
            readers.append(folder.reader(names))
        else:
            listed = ", ".join(f"{name!r} ({n} samples)" for name, n in splits.items() if name)
            problem = f"has the splits {listed}" if listed else "is not split"
            choice = "one of them" if listed else "None"
            raise ValueError(
                f"split is {split!r}, but {folder.path} {problem}. Pass {choice}, or 'all'."
            )
    return readers


def _names(paths: Sequence[Path | str]) -> list[str]:
    """The folders' names, with as many of their parents as it takes to tell them apart."""
    parts = [Path(path).parts for path in paths]
    for depth in range(1, max(map(len, parts)) + 1):
        names = ["/".join(own[-depth:]) for own in parts]
        if len(set(names)) == len(names):
            return names
    repeated = next(path for path in paths if paths.count(path) > 1)
    raise ValueError(f"path lists {repeated} twice. To draw from it more often, use weights=.")
