"""A shard folder, and a reader for any of its rows.

index in a view  --rows-->  row of the table  --STORED_ROW-->  sample in the shards
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash

from shardloader.errors import FormatError, StorageError
from shardloader.roles.guess import restated
from shardloader.schema import Array, Role, Value, is_internal
from shardloader.shards.legacy import open_table, upgraded
from shardloader.shards.manifest import Manifest
from shardloader.shards.reader import ShardReader
from shardloader.shards.rows import RowRange, Rows, rows_where
from shardloader.shards.samples import Overlay, Samples, first_value
from shardloader.shards.settling import StoredExtents
from shardloader.storage.locations import as_store
from shardloader.storage.stores import Store


class ShardFolder:
    """One version of a folder: what its manifest said at the moment of opening.

    `roles` override those of the fields that it has.
    """

    def __init__(self, folder: Path | Store, roles: Mapping[str, Role] | None = None) -> None:
        self.store = as_store(folder)
        self.path = self.store.path
        stored = self._as_stored = Manifest.load(self.store)
        with self.blaming_updates():
            self.sample_table = open_table(self.store, stored, self._require_current)
        same_extent = StoredExtents(self.store, stored)
        self.manifest = upgraded(stored, same_extent)
        if own := {name: role for name, role in (roles or {}).items() if name in stored.fields}:
            fields = restated(self.manifest.fields, own, same_extent)
            self.manifest = replace(self.manifest, fields=fields)

    @property
    def table(self) -> pa.Table:
        """A row for each sample of every split, with the internal columns too."""
        with self.blaming_updates():
            return self.sample_table.arrow

    def reader(self, splits: Collection[str | None] | None = None) -> FolderReader:
        """The samples of these splits, or of all, in the table's order."""
        if splits is None or self.manifest.splits.keys() <= set(splits):
            return FolderReader(self, RowRange(0, self.manifest.samples))
        rows = rows_where(self.sample_table.in_splits(splits))
        if len(rows) != (count := sum(self.manifest.splits.get(name, 0) for name in set(splits))):
            raise self.sample_table.damaged(f"it has {len(rows)} rows in {splits} and not {count}")
        return FolderReader(self, rows)

    @contextmanager
    def blaming_updates(self) -> Iterator[None]:
        """A file that an update has removed is no damage, so do not advise converting again."""
        try:
            yield
        except StorageError:
            raise
        except FormatError:
            self._require_current()
            raise

    def _require_current(self) -> None:
        if Manifest.load(self.store) != self._as_stored:
            raise FormatError(
                f"{self.path} was updated after it was opened. Open it again."
            ) from None


class FolderReader:
    """Some rows of a folder, with the fields that all of them have."""

    def __init__(self, folder: ShardFolder, rows: Rows) -> None:
        self.folder, self._rows = folder, rows
        manifest, table = folder.manifest, folder.sample_table
        sizes = np.array([shard.samples for shard in manifest.shards])
        firsts = sizes.cumsum() - sizes
        used = np.logical_or.reduceat(self._stored_mask(), firsts)
        self.shards = [
            shard for shard, is_used in zip(manifest.shards, used, strict=True) if is_used
        ]
        with folder.blaming_updates():
            self.stored = ShardReader(folder.store, manifest, self.shards)
        # The ShardReader counts only the shards in use, so take off the samples of the others.
        self._passed_over, places = np.unique((sizes * ~used).cumsum()[used], return_index=True)
        self._run_starts = firsts[used][places]
        self._in_table = table.fields_of(rows, np.all)
        self.fields = {
            name: field
            for name, field in manifest.fields.items()
            if name in self._in_table or name in self.stored.fields
        }
        self.classes = manifest.classes
        # As in MixedReader. One folder agrees with itself.
        self.conflicts: dict[str, str] = {}
        self.doubts: dict[str, list[str]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def partial_fields(self) -> set[str]:
        """The fields that some of these samples have, and others lack."""
        found = set().union(*(shard.extents for shard in self.shards))
        found |= self.folder.sample_table.fields_of(self._rows, np.any)
        return found - self.fields.keys()

    @property
    def sample_bytes(self) -> int:
        return self.stored.sample_bytes

    def mean_bytes(self, name: str) -> int:
        """What one sample's values of this field take on average, as stored."""
        if name in self._in_table:
            return self.folder.sample_table.mean_bytes(name)
        return self.stored.mean_bytes(name)

    def home(self, index: int) -> tuple[FolderReader, int]:
        """As in MixedReader."""
        return self, index

    def select(self, indices: Array) -> Samples:
        """`indices` is int64, each from 0 to len - 1. The caller has checked that."""
        rows, table = self._rows.take(indices), self.folder.sample_table
        stored = self.stored.select(self._among_used(table.stored_rows(rows)))
        return Overlay(stored, table.select(rows), self._in_table) if self._in_table else stored

    def value(self, name: str, index: int) -> Value:
        samples = self.select(np.array([range(len(self))[index]], np.int64))
        return first_value(samples, name, self.fields[name])

    def subset(self, chosen: Array) -> FolderReader:
        """The samples for which `chosen`, a boolean array with an entry for each, is true."""
        self.folder.sample_table.require_same_shards()
        in_folder = np.zeros(self.folder.manifest.samples, bool)
        in_folder[self._rows.index] = chosen
        return FolderReader(self.folder, rows_where(in_folder))

    def table(self) -> pa.Table:
        """Row i describes sample i. It is a copy unless the rows are consecutive."""
        table, index = self.folder.table, self._rows.index
        table = table.select([name for name in table.column_names if not is_internal(name)])
        return table[index] if isinstance(index, slice) else table.take(index)

    @cached_property
    def dataset_id(self) -> str:
        """Which stored samples these are, and in what order. Labels and columns play no part.

        Saved loader states depend on it, so it must not change between releases.
        """
        words = [shard.replaces or shard.checksum for shard in self.shards]
        stored = self._among_used(self.folder.sample_table.stored_rows(self._rows.index))
        if len(stored) < len(self.stored) or (stored[1:] < stored[:-1]).any():
            words.append(f"rows:{xxhash.xxh3_64_hexdigest(stored.astype('<i8').data)}")
        return " ".join(words)

    def _among_used(self, stored: Array) -> Array:
        if len(self._run_starts) != 1:
            runs = self._run_starts.searchsorted(stored, "right") - 1
            return np.asarray(stored - self._passed_over[runs])
        return stored - self._passed_over[0] if self._passed_over[0] else stored

    def _stored_mask(self) -> Array:
        """Which of the shards' samples are in use. The table's word is checked before it counts."""
        mask, table = np.zeros(self.folder.manifest.samples, bool), self.folder.sample_table
        stored = table.stored_rows(self._rows.index)
        if stored.view(np.uint64).max(initial=0) >= len(mask):  # So negative ones count too.
            raise table.damaged("a row points outside the shards")
        mask[stored] = True
        if np.count_nonzero(mask) < len(stored):
            raise table.damaged("two rows point to one sample")
        return mask
