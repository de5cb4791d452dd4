"""A shard folder of either format version, and a reader for any of its rows.

    index in a view  --rows-->  row of the table  --STORED_ROW-->  sample in the shards

Version 1 has no table file. Its rows are the shards' samples in order, and a table is made up from
the shards when one is asked for.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from shardloader.errors import FormatError, StorageError
from shardloader.schema import Array, Value, is_internal
from shardloader.shards.manifest import Manifest
from shardloader.shards.reader import ShardReader
from shardloader.shards.rows import RowRange, Rows, rows_where
from shardloader.shards.samples import ALL, Box, Samples, Shape, copy_array, first_value
from shardloader.shards.table import TableFile
from shardloader.shards.version1 import table_from_shards
from shardloader.storage.locations import as_store
from shardloader.storage.stores import Store


class ShardFolder:
    """One version of a folder: what its manifest said at the moment of opening."""

    def __init__(self, folder: Path | Store) -> None:
        self.store = as_store(folder)
        self.path = self.store.path
        self.manifest = Manifest.load(self.store)
        self.table_file = None
        if self.manifest.table is not None:
            with self.blaming_updates():
                self.table_file = TableFile(self.store, self.manifest, self.manifest.table)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "table"}

    @cached_property
    def table(self) -> pa.Table:
        """A row for each sample of every split, with the internal columns too."""
        if self.table_file is not None:
            return self.table_file.arrow
        self.require_same_files()
        with self.blaming_updates():
            return table_from_shards(self.store, self.manifest)

    def reader(self, splits: Collection[str | None] | None = None) -> FolderReader:
        """The samples of these splits, or of all, in the table's order."""
        if splits is None or self.manifest.splits.keys() <= set(splits):
            return FolderReader(self, RowRange(0, self.manifest.samples))
        if self.table_file is None:
            shards = self.manifest.shards
            wanted = [shard.split in splits for shard in shards]
            return FolderReader(self, rows_where(np.repeat(wanted, [s.samples for s in shards])))
        rows = rows_where(self.table_file.in_splits(splits))
        if len(rows) != (count := sum(self.manifest.splits.get(name, 0) for name in set(splits))):
            raise self.table_file.damaged(f"it has {len(rows)} rows in {splits} and not {count}")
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

    def require_same_files(self) -> None:
        """Call before opening shards anew: in version 1, new shards took the old ones' names."""
        if self.table_file is None:
            self._require_current()

    def _require_current(self) -> None:
        if Manifest.load(self.store) != self.manifest:
            raise FormatError(
                f"{self.path} was updated after it was opened. Open it again."
            ) from None


class FolderReader:
    """Some rows of a folder, with the fields that all of them have."""

    def __init__(self, folder: ShardFolder, rows: Rows) -> None:
        self.folder, self._rows = folder, rows
        manifest, table = folder.manifest, folder.table_file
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
        self._in_table = frozenset() if table is None else table.fields_of(rows, np.all)
        self.fields = {
            name: field
            for name, field in manifest.fields.items()
            if name in self._in_table or name in self.stored.fields
        }
        self.classes = manifest.classes

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def partial_fields(self) -> set[str]:
        """The fields that some of these samples have, and others lack."""
        found = set().union(*(shard.extents for shard in self.shards))
        if self.folder.table_file is not None:
            found |= self.folder.table_file.fields_of(self._rows, np.any)
        return found - self.fields.keys()

    @property
    def sample_bytes(self) -> int:
        return self.stored.sample_bytes

    def mean_bytes(self, name: str) -> int:
        """What one sample's values of this field take on average, as stored."""
        if self.folder.table_file is not None and name in self._in_table:
            return self.folder.table_file.mean_bytes(name)
        return self.stored.mean_bytes(name)

    def home(self, index: int) -> tuple[FolderReader, int]:
        """As in MixedReader."""
        return self, index

    def select(self, indices: Array) -> Samples:
        """`indices` is int64, each from 0 to len - 1. The caller has checked that."""
        rows, table = self._rows.take(indices), self.folder.table_file
        if table is None:
            return self.stored.select(self._among_used(rows))
        stored = self.stored.select(self._among_used(table.stored_rows.take(rows)))
        return _JoinedSamples(stored, table, self._in_table, rows)

    def value(self, name: str, index: int) -> Value:
        samples = self.select(np.array([range(len(self))[index]], np.int64))
        return first_value(samples, name, self.fields[name])

    def subset(self, chosen: Array) -> FolderReader:
        """The samples for which `chosen`, a boolean array with an entry for each, is true."""
        self.folder.require_same_files()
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
        if self.folder.table_file is None:
            stored = self._among_used(self._rows.take(np.arange(len(self))))
        else:
            stored = self._among_used(self.folder.table_file.stored_rows[self._rows.index])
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
        mask, table = np.zeros(self.folder.manifest.samples, bool), self.folder.table_file
        if table is None:
            mask[self._rows.index] = True
            return mask
        stored = table.stored_rows[self._rows.index]
        if stored.view(np.uint64).max(initial=0) >= len(mask):  # So negative ones count too.
            raise table.damaged("a row points outside the shards")
        mask[stored] = True
        if np.count_nonzero(mask) < len(stored):
            raise table.damaged("two rows point to one sample")
        return mask


class _JoinedSamples:
    """Samples whose fields `in_table` come from the table, and the others from the shards."""

    def __init__(
        self, stored: Samples, table: TableFile, in_table: frozenset[str], rows: Array
    ) -> None:
        self._stored, self._table, self._in_table, self._rows = stored, table, in_table, rows

    def __len__(self) -> int:
        return len(self._rows)

    def shapes(self, name: str) -> list[Shape]:
        if name not in self._in_table:
            return self._stored.shapes(name)
        return [self._table.fields[name].max_shape] * len(self)

    def expect(self, name: str, boxes: dict[int, Box]) -> None:
        if name not in self._in_table:
            self._stored.expect(name, boxes)

    def copy_box(self, name: str, row: int, box: Box, out: Array) -> None:
        if name not in self._in_table:
            self._stored.copy_box(name, row, box, out)
        else:
            copy_array(out, self.read_box(name, row, box))

    def read_box(self, name: str, row: int, box: Box) -> Array:
        if name not in self._in_table:
            return self._stored.read_box(name, row, box)
        values = self._table.gather(name, self._rows[row : row + 1])
        values.flags.writeable = False
        place: Any = (0, *box, ...)  # With the ellipsis, a lone number stays an array.
        return np.asarray(values[place])

    def read_reduced(self, name: str, row: int, box: Box, at_least: tuple[int, int]) -> Array:
        if name not in self._in_table:
            return self._stored.read_reduced(name, row, box, at_least)
        return self.read_box(name, row, box)

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        if name not in self._in_table:
            return self._stored.gather(name, span, out)
        values = self._table.gather(name, self._rows[span])
        if out is None:
            return values
        out[...] = values
        return out

    def texts(self, name: str, span: slice = ALL) -> list[str] | list[bytes]:
        if name not in self._in_table:
            return self._stored.texts(name, span)
        return self._table.texts(name, self._rows[span])
