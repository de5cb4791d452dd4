"""The checks of `shardloader verify` that concern a whole folder, and not one shard."""

import re
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from shardloader.errors import OVERWRITE, FormatError, StorageError
from shardloader.shards.containers import container_module
from shardloader.shards.folder import ShardFolder
from shardloader.shards.manifest import MANIFEST_NAME, SUFFIXES
from shardloader.shards.reader import ShardReader
from shardloader.shards.table import TableFile, count_splits
from shardloader.shards.verify import verify_shard
from shardloader.storage.copies import on_disk
from shardloader.storage.stores import FolderStore
from shardloader.storage.threads import at_once

_MEND = f"Copy the manifest again, or convert again with {OVERWRITE}."
_SAMPLES_AT_ONCE = 65536


def shard_faults(folder: ShardFolder, advance: Callable[[int], object]) -> Iterator[str]:
    """What is wrong with each bad shard. `advance` is told how many have been checked."""
    for done, shard in enumerate(folder.manifest.shards, 1):
        try:
            with folder.blaming_updates(), on_disk(folder.store, shard.file) as place:
                verify_shard(place, folder.manifest, shard)
        except StorageError:
            raise  # It says nothing about this shard, and the next would fare no better.
        except FormatError as error:
            yield str(error)
        except OSError as error:
            yield f"{folder.store.describe(shard.file)} cannot be read ({error})."
        advance(done)


def require_every_shard(folder: ShardFolder) -> None:
    """Raises FormatError if one is missing or has the wrong size. No samples are read."""
    if folder.store.folder is None:  # Opening a URL does not ask for each shard.
        at_once([partial(folder.store.checked_status, shard) for shard in folder.manifest.shards])
    folder.reader()


def verify_folder(folder: ShardFolder) -> None:
    """Raises FormatError unless the manifest, the table and the intact shards tell one story."""
    if entry := folder.manifest.table:
        _verify_table(folder, TableFile(folder.store, folder.manifest, entry))
    else:
        _require_every_shard_listed(folder)
    _require_every_field_listed(folder)
    _require_class_counts(folder)


def _verify_table(folder: ShardFolder, table: TableFile) -> None:
    entry = table.entry
    with on_disk(folder.store, entry.file) as place:  # The store's copy, and not the cache's.
        TableFile(FolderStore(place), folder.manifest, entry).require_intact()
    if (splits := count_splits(table.arrow.to_batches()[0])) != entry.splits:
        raise table.damaged(f"it has the splits {splits} and not {entry.splits}")
    stored = folder.reader().stored  # Opening checks that each stored sample has one row.
    for name, field in table.fields.items():
        if field.dtype == "string" and name in stored.fields:
            _require_same_text(table, stored, name)


def _require_same_text(table: TableFile, stored: ShardReader, name: str) -> None:
    """Shards keep a copy of `key`, which shows whether each row points to its own voxels."""
    for first in range(0, len(stored), _SAMPLES_AT_ONCE):
        rows = np.arange(first, min(first + _SAMPLES_AT_ONCE, len(stored)))
        in_shards = stored.select(table.stored_rows(rows)).texts(name)
        for ours, theirs in zip(table.texts(name, rows), in_shards, strict=True):
            if ours != theirs:
                raise FormatError(
                    f"In {table.path}, the row for {ours!r} points to the sample {theirs!r}: the "
                    f"manifest does not list the shards in the table's order. {_MEND}"
                )


def _require_every_shard_listed(folder: ShardFolder) -> None:
    """Version 1 has no count of its samples, but it numbered the shards of each split."""
    suffix = re.escape(SUFFIXES[folder.manifest.container])
    listed = set(folder.manifest.files)
    for name in folder.store.names():
        if name not in listed and re.fullmatch(rf"[^.].*-\d{{5}}{suffix}", name):
            path = folder.store.describe(name)
            raise FormatError(
                f"{path} is named like a shard, but {MANIFEST_NAME} does not list it. If it does "
                f"not belong here, move it away. Otherwise: {_MEND}"
            )


def _require_every_field_listed(folder: ShardFolder) -> None:
    """Shards may differ in their fields, so only the file can tell if one was dropped."""
    fields, shards = folder.manifest.fields, folder.manifest.shards
    stored = set().union(*(shard.extents for shard in shards))
    for shard in shards:
        if stored <= shard.extents.keys():
            continue
        with on_disk(folder.store, shard.file) as place:
            path = place / shard.file
            for name in stored - shard.extents.keys():
                try:
                    container_module(path).read_layout(path, {name: fields[name]})
                except KeyError:
                    continue
                raise FormatError(
                    f"{path} has the field {name!r}, but the manifest lacks it. {_MEND}"
                )


def _require_class_counts(folder: ShardFolder) -> None:
    manifest = folder.manifest
    counts = manifest.source.get("class_counts")
    if counts is None:
        return
    labelled = 0
    if "label" in folder.table.column_names:
        labelled = manifest.samples - folder.table["label"].null_count
    if len(counts) != len(manifest.classes) or sum(counts) != labelled:
        raise FormatError(
            f"{folder.store.describe(MANIFEST_NAME)} has {len(manifest.classes)} classes and the "
            f"class counts {counts}, which do not fit its samples' labels. {_MEND}"
        )
