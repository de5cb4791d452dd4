"""Format version 1 kept labels and splits in its shards. This makes up the table that it lacks."""

from itertools import groupby

import numpy as np
import pyarrow as pa

from shardloader.schema import Field, public
from shardloader.shards.manifest import Manifest
from shardloader.shards.reader import ShardReader
from shardloader.shards.table import STORED_ROW, as_unicode, named_labels
from shardloader.storage.stores import Store

_SAMPLES_AT_ONCE = 65536


def table_from_shards(store: Store, manifest: Manifest) -> pa.Table:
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
