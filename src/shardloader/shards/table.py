"""The table of samples: one Arrow file beside the shards, mapped and read in place.

Row i describes sample i. Labels, splits and folds live here alone, so changing them never touches
voxels. A null means that the sample lacks that field.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from shardloader.errors import OVERWRITE, FormatError
from shardloader.schema import INTERNAL_PREFIX, Array, Field, numpy_type
from shardloader.shards.files import checksum, file_checksums, map_file, publish
from shardloader.shards.manifest import TABLE_SUFFIX, Manifest, TableEntry
from shardloader.shards.rows import Rows
from shardloader.shards.samples import ALL, Box, Samples, Shape, box_of
from shardloader.storage.cache import CachedFiles
from shardloader.storage.pages import checksums
from shardloader.storage.stores import Store

# int64: the sample's position in the manifest's shards, counted through all of them.
STORED_ROW = INTERNAL_PREFIX + "row"
_OR_OVERWRITE = (
    f"If you have no copy, convert again with {OVERWRITE}. Only the table records splits and "
    "folds, so subjects may then move."
)


def write_table(
    folder: Path, table: pa.Table, fields: Sequence[str], classes: Sequence[str] = ()
) -> tuple[TableEntry, dict[str, Field]]:
    """Store a table under a name made from its bytes. Returns its entry, and the types of `fields`.

    `label` may hold the names of `classes` or their numbers. Without a column STORED_ROW, the rows
    are taken to be in the order of the shards.
    """
    columns = {name: _stored_form(name, table[name], classes) for name in table.column_names}
    if STORED_ROW not in columns:
        columns[STORED_ROW] = pa.array(np.arange(table.num_rows, dtype=np.int64))
    batch = pa.record_batch(columns)
    types = {name: field_of(name, columns[name].type) for name in fields}
    partial = folder / f".table.{secrets.token_hex(4)}.partial"
    try:
        with partial.open("wb") as file, pa.ipc.new_file(file, batch.schema) as writer:
            writer.write_batch(batch)
        (digest, pages), nbytes = file_checksums(partial), partial.stat().st_size
        path = folder / f"table-{digest.partition(':')[2]}{TABLE_SUFFIX}"
        # Windows cannot replace a file that a running job has mapped.
        if not path.exists() or checksum(path) != digest:
            publish(partial, path)
    finally:
        partial.unlink(missing_ok=True)
    return TableEntry(path.name, nbytes, digest, list(fields), count_splits(batch), pages), types


def field_of(name: str, kind: pa.DataType) -> Field:
    """The field that a column of this type gives. Raises ValueError if there is none."""
    if kind == pa.large_string():
        return Field("string")
    if kind == pa.large_binary():
        return Field("bytes")
    shape: tuple[int, ...] = ()
    if pa.types.is_dictionary(kind):
        kind = kind.index_type
    elif pa.types.is_fixed_size_list(kind) and kind.list_size:
        kind, shape = kind.value_type, (kind.list_size,)
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_()):
        raise ValueError(f"the column {name!r} has the type {kind}, which no field can have")
    return Field.of_array(numpy_type(kind), shape)


def count_splits(batch: pa.RecordBatch) -> dict[str | None, int]:
    if "split" not in batch.schema.names:
        return {None: batch.num_rows}
    found = batch["split"].value_counts()
    return dict(zip(found.field(0).to_pylist(), found.field(1).to_pylist(), strict=True))


def named_labels(numbers: pa.Array, classes: Sequence[str]) -> pa.Array:
    """Class numbers as a dictionary of names. Labels that are anything else stay as they are."""
    if not (classes and pa.types.is_integer(numbers.type)):
        return numbers
    known = numbers.drop_null().to_numpy()
    if ((known < 0) | (known >= len(classes))).any():
        return numbers
    return pa.DictionaryArray.from_arrays(numbers, pa.array(as_unicode(classes), pa.large_string()))


def as_unicode(names: Iterable[str]) -> list[str]:
    """A class named after a folder may hold bytes that are no UTF-8, which Arrow cannot store."""
    return [name.encode(errors="backslashreplace").decode() for name in names]


def _stored_form(name: str, chunks: pa.ChunkedArray, classes: Sequence[str]) -> pa.Array:
    if chunks.type == pa.string() or pa.types.is_null(chunks.type):
        chunks = chunks.cast(pa.large_string())  # Before joining, which could pass 2 GiB.
    elif chunks.type == pa.binary():
        chunks = chunks.cast(pa.large_binary())
    column = chunks.combine_chunks()
    if pa.types.is_dictionary(column.type):
        if name == "label" and column.dictionary.to_pylist() == as_unicode(classes):
            column = column.indices  # Two classes may have one name, so keep the numbers.
        else:
            return _stored_form(name, pa.chunked_array([column.dictionary_decode()]), classes)
    if name == "split" and column.type == pa.large_string():
        return column.dictionary_encode()
    if name != "label":
        return column
    if classes and column.type == pa.large_string():
        found = column.dictionary_encode()
        numbers = {label: number for number, label in enumerate(as_unicode(classes))}
        names = found.dictionary.to_pylist()
        if unknown := [label for label in names if label not in numbers]:
            raise ValueError(f"the label {unknown[0]!r} is not one of the classes")
        column = pa.array([numbers[label] for label in names], pa.int64()).take(found.indices)
    return named_labels(column, classes)


class Table(Protocol):
    """What a reader needs of a folder's table. Only a TableFile holds any fields of a sample."""

    @cached_property
    def arrow(self) -> pa.Table: ...

    def stored_rows(self, rows: Array | slice) -> Array:
        """Where these rows' samples lie, counted through all the shards."""

    def in_splits(self, splits: Collection[str | None]) -> Array:
        """Whether each row is in one of these splits."""

    def fields_of(self, rows: Rows, how_many: Callable[[Array], Any]) -> frozenset[str]:
        """The fields that all or any of these rows have: `how_many` is np.all or np.any."""

    def mean_bytes(self, name: str) -> int:
        raise KeyError(name)

    def select(self, rows: Array) -> Samples:
        raise KeyError("This table holds no fields.")

    def require_same_shards(self) -> None:
        """Raises FormatError if a shard's name may now stand for other bytes."""
        return None

    def damaged(self, reason: str) -> FormatError: ...


class TableFile(Table):
    """A folder's table. A pickled copy maps the same file again."""

    def __init__(self, store: Store, manifest: Manifest, entry: TableEntry) -> None:
        self.path = store.describe(entry.file)
        self._cached = store.cache and CachedFiles(store, store.cache, [entry])
        self.fields = {name: manifest.fields[name] for name in entry.fields}
        self.entry, self._rows = entry, manifest.samples
        self._require_described(manifest.classes, entry.splits)
        # A compressed folder checks all that it reads. The cache has done so already.
        if not self._cached and any(field.is_encoded for field in manifest.fields.values()):
            self.require_intact()

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("path", "fields", "entry", "_rows", "_cached")}

    @cached_property
    def arrow(self) -> pa.Table:
        """Every column, without a copy. Arrow trusts offsets, so they are all checked first."""
        try:
            self._batch.validate(full=True)
        except pa.ArrowException as error:
            raise self.damaged(str(error)) from None
        return pa.Table.from_batches([self._batch])

    def stored_rows(self, rows: Array | slice) -> Array:
        return self._stored_rows[rows] if isinstance(rows, slice) else self._stored_rows.take(rows)

    def in_splits(self, splits: Collection[str | None]) -> Array:
        if "split" not in self._batch.schema.names:
            return np.full(self._rows, None in splits)
        column = self._batch["split"]
        numbers = _numbers(column, field_of("split", column.type))
        chosen = np.zeros(self._rows, bool)
        for number, name in enumerate(column.dictionary.to_pylist()):
            if name in splits:
                chosen |= numbers == number
        if column.null_count:
            chosen[~_present(column)] = None in splits
        return chosen

    def fields_of(self, rows: Rows, how_many: Callable[[Array], Any]) -> frozenset[str]:
        return frozenset(
            name
            for name in self.fields
            if not self._batch[name].null_count or how_many(_present(self._batch[name])[rows.index])
        )

    def mean_bytes(self, name: str) -> int:
        return self._values[name].nbytes // self._rows

    def select(self, rows: Array) -> Samples:
        return _TableSamples(self, rows)

    def gather(self, name: str, rows: Array) -> Array:
        """A new array with the numbers of a field for these rows."""
        field, values = self.fields[name], self._values[name]
        if field.dtype != "bool":
            return values.take(rows, axis=0)
        width = field.max_nbytes  # Arrow packs booleans into bits.
        bits = rows[:, np.newaxis] * width + np.arange(width)
        flags: Array = (values[bits >> 3] >> (bits & 7)) & 1
        return flags.astype(bool).reshape(len(rows), *field.max_shape)

    def texts(self, name: str, rows: Array) -> list[str] | list[bytes]:
        offsets, memory = self._offsets[name], self._values[name].data
        starts, ends = offsets.take(rows), offsets[1:].take(rows)
        if ((starts < 0) | (ends < starts) | (ends > len(memory))).any():
            raise self.damaged(f"the column {name!r} has an offset out of bounds")
        spans = zip(starts.tolist(), ends.tolist(), strict=True)
        if self.fields[name].dtype == "bytes":
            return [bytes(memory[start:end]) for start, end in spans]
        try:
            return [str(memory[start:end], "utf-8") for start, end in spans]
        except UnicodeDecodeError:
            raise self.damaged(f"the column {name!r} has text that is not UTF-8") from None

    def require_intact(self) -> None:
        if (found := checksums([self._open().data])[0]) != self.entry.checksum:
            raise self.damaged(f"it has the checksum {found} and not {self.entry.checksum}")

    def damaged(self, reason: str) -> FormatError:
        return FormatError(
            f"{self.path} is damaged, or is not the table that the manifest describes: {reason}. "
            f"Copy the folder again. {_OR_OVERWRITE}"
        )

    @cached_property
    def _batch(self) -> pa.RecordBatch:
        try:
            reader = pa.ipc.open_file(pa.py_buffer(self._open()))
            if reader.num_record_batches != 1:
                raise ValueError(f"it has {reader.num_record_batches} record batches")
            batch = reader.get_batch(0)
            batch.validate()
            for column in batch.columns:
                if pa.types.is_dictionary(column.type):
                    column.dictionary.validate(full=True)
        except (OSError, ValueError, pa.ArrowException) as error:
            raise self.damaged(str(error)) from None
        return batch

    def _open(self) -> Array:
        if self._cached:
            return self._cached.whole(0)
        try:
            if (size := os.stat(self.path).st_size) != self.entry.nbytes:
                raise self.damaged(f"it has {size} bytes and not {self.entry.nbytes}")
            return map_file(Path(self.path))
        except FileNotFoundError:
            raise FormatError(
                f"{self.path} is missing. If the folder was updated meanwhile, open it again. "
                f"Otherwise copy it again. {_OR_OVERWRITE}"
            ) from None

    @cached_property
    def _stored_rows(self) -> Array:
        return _numbers(self._batch[STORED_ROW], Field("int64"))

    @cached_property
    def _values(self) -> dict[str, Array]:
        return {name: _numbers(self._batch[name], field) for name, field in self.fields.items()}

    @cached_property
    def _offsets(self) -> dict[str, Array]:
        return {
            name: np.frombuffer(self._batch[name].buffers()[1], np.int64, self._rows + 1)
            for name, field in self.fields.items()
            if field.is_text
        }

    def _require_described(self, classes: list[str], splits: Collection[str | None]) -> None:
        batch = self._batch
        if batch.num_rows != self._rows:
            raise self.damaged(f"it has {batch.num_rows} rows for {self._rows} samples")
        try:
            types = dict(zip(batch.schema.names, batch.schema.types, strict=True))
            for name, field in {**self.fields, STORED_ROW: Field("int64")}.items():
                if len(batch.schema.get_all_field_indices(name)) != 1:
                    raise ValueError(f"it does not have one column {name!r}")
                found = field_of(name, types[name])
                if (found.dtype, found.shape) != (field.dtype, field.shape):
                    raise ValueError(f"the column {name!r} is {found} and not {field}")
        except ValueError as error:
            raise self.damaged(str(error)) from None
        names = {
            name: batch[name].dictionary.to_pylist()
            for name in ("label", "split")
            if name in types and pa.types.is_dictionary(types[name])
        }
        if "label" in names and names["label"] != as_unicode(classes):
            raise self.damaged("its classes are not the manifest's")
        if "split" in types and "split" not in names:
            raise self.damaged("its splits are not a dictionary of names")
        if set(names.get("split", ())) != set(splits) - {None}:
            raise self.damaged("its splits are not the manifest's")


class _TableSamples(Samples):
    def __init__(self, table: TableFile, rows: Array) -> None:
        self._table, self._rows = table, rows

    def __len__(self) -> int:
        return len(self._rows)

    def shapes(self, name: str) -> list[Shape]:
        return [self._table.fields[name].max_shape] * len(self)

    def read_box(self, name: str, row: int, box: Box) -> Array:
        return box_of(self._table.gather(name, self._rows[row : row + 1])[0, ...], box)

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        values = self._table.gather(name, self._rows[span])
        if out is None:
            return values
        out[...] = values
        return out

    def texts(self, name: str, span: slice = ALL) -> list[str] | list[bytes]:
        return self._table.texts(name, self._rows[span])


def _numbers(column: pa.Array, field: Field) -> Array:
    """A column's last buffer, in place: a row for each sample, or the bytes of text or of bits."""
    buffer = column.buffers()[-1] or b""
    if field.is_text or field.dtype == "bool":
        return np.frombuffer(buffer, np.uint8)
    return np.ndarray((len(column), *field.max_shape), field.dtype, buffer)


def _present(column: pa.Array) -> Array:
    bits = np.frombuffer(column.buffers()[0], np.uint8)
    return np.unpackbits(bits, count=len(column), bitorder="little").view(bool)
