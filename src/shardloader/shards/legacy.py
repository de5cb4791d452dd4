"""Bring folders of the earlier formats up to date as they are opened. Nothing is written.

Format 1 has no table: labels and splits lie in its shards, whose names an update reused. Formats 1
and 2 do not say what their fields are.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.errors import FormatError
from shardloader.roles.guess import SameExtent, settled
from shardloader.roles.names import MASK
from shardloader.schema import Array, Field, public
from shardloader.shards.manifest import FORMAT_VERSION, Manifest
from shardloader.shards.reader import ShardReader
from shardloader.shards.rows import Rows
from shardloader.shards.settling import hints_in
from shardloader.shards.table import STORED_ROW, Table, TableFile, as_unicode, named_labels
from shardloader.storage.stores import Store

_SAMPLES_AT_ONCE = 65536


def upgraded(manifest: Manifest, same_extent: SameExtent | None = None) -> Manifest:
    """With its fields settled. Without `same_extent`, their largest shapes have to tell."""
    if manifest.version == FORMAT_VERSION:
        return manifest
    # Format 2 gave a role only to what lay on the image's grid. Knowing that spares a read.
    on_grid = {name for name, one in manifest.fields.items() if one.has_voxels} | {"image", MASK}

    def known_or_same(name: str, other: str, rank: int) -> bool:
        is_known = {name, other} <= on_grid and len(manifest.fields[name].shape) > 1
        return is_known or bool(same_extent and same_extent(name, other, rank))

    hints = hints_in(manifest.settings, manifest.source)
    first_file = next((name for name in manifest.settings.get("fields", ()) if name != MASK), None)
    hints = replace(hints, affine_of=first_file)
    fields = settled(manifest.fields, hints, same_extent and known_or_same)
    for name, one in fields.items():
        if one.is_indexed and one.channel_count > 1:  # Its index took all channels for one class.
            fields[name] = replace(one, is_indexed=False)
    return replace(manifest, fields=fields)


def open_table(store: Store, manifest: Manifest, require_current: Callable[[], None]) -> Table:
    """`require_current` raises if the folder has been updated since."""
    if manifest.table is None:
        return _TableInShards(store, manifest, require_current)
    return TableFile(store, manifest, manifest.table)


class _TableInShards(Table):
    """Format 1's rows are the shards' samples in order. Its columns are read only if asked for."""

    def __init__(
        self, store: Store, manifest: Manifest, require_current: Callable[[], None]
    ) -> None:
        self._store, self._manifest, self._require_current = store, manifest, require_current

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "arrow"}

    @cached_property
    def arrow(self) -> pa.Table:
        self._require_current()
        return _table_from_shards(self._store, self._manifest)

    def stored_rows(self, rows: Array | slice) -> Array:
        return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows

    def in_splits(self, splits: Collection[str | None]) -> Array:
        shards = self._manifest.shards
        return np.repeat([s.split in splits for s in shards], [s.samples for s in shards])

    def fields_of(self, rows: Rows, how_many: Callable[[Array], Any]) -> frozenset[str]:
        return frozenset()

    def require_same_shards(self) -> None:
        self._require_current()

    def damaged(self, reason: str) -> FormatError:
        return FormatError(f"{self._store.path} is damaged: {reason}. Copy it again.")


def _table_from_shards(store: Store, manifest: Manifest) -> pa.Table:
    """The split, and a column for each field that is a string, one number or a vector label."""
    names = [name for name, field in public(manifest.fields).items() if _is_column(name, field)]
    parts = []
    for split, shards in groupby(manifest.shards, lambda shard: shard.split):
        reader = ShardReader(store, manifest, list(shards))
        columns = {name: _column(reader, name) for name in names if name in reader.fields}
        cell = None if split is None else as_unicode([split])[0]
        columns["split"] = pa.repeat(pa.scalar(cell, pa.large_string()), len(reader))
        parts.append(pa.table(columns))
    table = pa.concat_tables(parts, promote_options="default")
    columns = {name: table[name].combine_chunks() for name in names}
    if "label" in columns:
        columns["label"] = named_labels(columns["label"], manifest.classes)
    if any(manifest.splits):
        columns["split"] = table["split"].combine_chunks().dictionary_encode()
    columns[STORED_ROW] = pa.array(np.arange(manifest.samples, dtype=np.int64))
    first = [name for name in ("key", "subject", "split", "fold", "label") if name in columns]
    return pa.table({name: columns[name] for name in dict.fromkeys([*first, *columns])})


def _is_column(name: str, field: Field) -> bool:
    if name == "split" or field.varies or field.dtype in ("bytes", "complex64", "complex128"):
        return False
    return len(field.shape) <= (1 if name == "label" else 0)


def _column(reader: ShardReader, name: str) -> pa.ChunkedArray:
    field, chunks = reader.fields[name], []
    for first in range(0, len(reader), _SAMPLES_AT_ONCE):
        samples = reader.select(np.arange(first, min(first + _SAMPLES_AT_ONCE, len(reader))))
        if field.is_text:
            chunks.append(pa.array(samples.texts(name), pa.large_string()))
            continue
        values = pa.array(samples.gather(name).reshape(-1))
        if field.shape:
            values = pa.FixedSizeListArray.from_arrays(values, field.max_shape[0])
        chunks.append(values)
    return pa.chunked_array(chunks)
