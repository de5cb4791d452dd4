"""The table of samples while it is being made: rows of cells, and Arrow columns made from them.

A cell is a string, a NumPy number or, for a label, a vector. A row leaves out the cells it lacks.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from shardloader.errors import SourceError
from shardloader.schema import (
    INTERNAL_PREFIX,
    as_value,
    common_dtype,
    dtype_holding,
    exact_cast,
    is_internal,
    numpy_type,
)

Row: TypeAlias = dict[str, Any]

# The converter fills these columns. A sample's own field of such a name stays in the shards.
COHORT_COLUMNS = ("subject", "split", "fold")
# Where a sample came from: its first file under the source, or its place in a Python source.
SOURCE = INTERNAL_PREFIX + "source"
# That file's own name, by which a table of labels may call it.
FILE_NAME = INTERNAL_PREFIX + "file_name"
# A digest of its files' names, sizes and times, by which it is known after being moved.
FILES = INTERNAL_PREFIX + "files"
# A digest of everything that its stored arrays were made from.
SAMPLE_HASH = INTERNAL_PREFIX + "stamp"
# All that was known of its files, as JSON.
ITEMS = INTERNAL_PREFIX + "items"
WHERE_FROM = (SOURCE, FILE_NAME, FILES, SAMPLE_HASH, ITEMS)
# Its subject ids, one on each line.
SUBJECT_IDS = INTERNAL_PREFIX + "clues"

# Longer text is content, and would make the table as large as the shards.
_LONGEST_TEXT = 1000


def as_text(name: str) -> str:
    """A file's name may hold bytes that are no UTF-8, which Arrow cannot store."""
    return name.encode(errors="backslashreplace").decode()


def cells_in(sample: Mapping[str, Any]) -> Row:
    """The fields that are one number or a short text."""
    return {name: cell for name, value in sample.items() if (cell := _as_cell(value)) is not None}


def _as_cell(value: Any) -> Any:
    if isinstance(value, str):
        return value if len(value) <= _LONGEST_TEXT else None
    if type(value) is int and abs(value) < 2**63:  # The commonest label, without making an array.
        return np.int64(value)
    if isinstance(value, bytes | list | tuple) or len(getattr(value, "shape", ())):
        return None
    with suppress(ValueError):  # The shard's writer says why.
        array = np.asarray(as_value(value))
        if not array.ndim and array.dtype.kind != "c":
            return array[()]
    return None


def table_of(rows: Sequence[Row]) -> pa.Table:
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: column_of(name, [row.get(name) for row in rows]) for name in names})


def column_of(name: str, cells: Sequence[Any]) -> pa.Array:
    """In the narrowest type that holds them all. Numbers beside text become text."""
    examples = {
        (type(cell), getattr(cell, "dtype", None), getattr(cell, "shape", ())): cell
        for cell in cells
        if cell is not None
    }.values()
    if not examples or any(isinstance(cell, str) for cell in examples):
        return pa.array([cell if cell is None else str(cell) for cell in cells], pa.large_string())
    arrays = [np.asarray(cell) for cell in examples]
    dtype, shape = common_dtype(*(array.dtype for array in arrays)), arrays[0].shape
    if any(array.shape != shape for array in arrays):
        raise SourceError(f"{name!r} differs in length between samples. Give it one length.")
    if len(arrays) > 1:
        dtype = _holding(name, dtype, (cell for cell in cells if cell is not None))
    missing = np.array([cell is None for cell in cells])
    blank = np.zeros(shape, dtype)
    values = np.array([blank if cell is None else cell for cell in cells], dtype)
    if not shape:
        return pa.array(values, mask=missing)
    return pa.FixedSizeListArray.from_arrays(values.ravel(), shape[0], mask=pa.array(missing))


def rows_of(table: pa.Table) -> list[Row]:
    rows: list[Row] = [{} for _ in range(table.num_rows)]
    for name in table.column_names:
        for row, cell in zip(rows, cells_of(table, name), strict=True):
            if cell is not None:
                row[name] = cell
    return rows


def cells_of(table: pa.Table, name: str) -> list[Any]:
    """A column's cells, each in its stored type. All are None if there is no such column."""
    if not has_column(table, name):
        return [None] * table.num_rows
    kind, cells = table[name].type, table[name].to_pylist()
    if pa.types.is_fixed_size_list(kind):
        dtype = numpy_type(kind.value_type)
        return [cell if cell is None else np.array(cell, dtype) for cell in cells]
    if _is_number(kind):
        number = numpy_type(kind).type
        return [cell if cell is None else number(cell) for cell in cells]
    return list(cells)


def plain(table: pa.Table) -> pa.Table:
    """Without dictionaries: labels as class numbers, and splits as text."""
    for name in table.column_names:
        if pa.types.is_dictionary(table[name].type):
            column = table[name].combine_chunks()
            decoded = column.indices if name == "label" else column.dictionary_decode()
            table = with_column(table, name, decoded)
    return table


def joined(tables: Iterable[pa.Table]) -> pa.Table:
    """The rows of all, with each column in a type that holds them."""
    parts = [table for table in tables if table.num_rows]
    columns = {}
    for name in dict.fromkeys(name for part in parts for name in part.column_names):
        kinds = {part[name].type for part in parts if has_column(part, name)}
        if len(kinds) > 1 and not all(map(_is_number, kinds)):
            columns[name] = column_of(name, [c for part in parts for c in cells_of(part, name)])
            continue
        kind = kinds.pop()
        if kinds:
            dtypes = [numpy_type(one) for one in (kind, *kinds)]
            present = [part[name].drop_null() for part in parts if has_column(part, name)]
            kind = pa.from_numpy_dtype(_holding(name, common_dtype(*dtypes), present))
        columns[name] = pa.concat_arrays([_cast(part, name, kind) for part in parts])
    return pa.table(columns)


def _holding(name: str, dtype: np.dtype[Any], arrays: Iterable[Any]) -> np.dtype[Any]:
    try:
        return dtype_holding(dtype, arrays)
    except ValueError as error:
        raise SourceError(f"{name!r} cannot be stored: {error}.") from None


def _cast(table: pa.Table, name: str, kind: pa.DataType) -> pa.Array:
    if not has_column(table, name):
        return pa.nulls(table.num_rows, kind)
    column = table[name].combine_chunks()
    if column.type == kind:
        return column
    missing = column.is_null().to_numpy(zero_copy_only=False)
    values = np.zeros(len(column), numpy_type(kind))
    try:
        found = column.drop_null().to_numpy(zero_copy_only=False)
        values[~missing] = exact_cast(found, values.dtype)
    except ValueError as error:
        raise SourceError(f"Field {name!r} cannot be stored: {error}.") from None
    return pa.array(values, mask=missing)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_())


def has_column(table: pa.Table, name: str) -> bool:
    """For loops over columns: `column_names` makes its whole list anew each time."""
    return bool(table.schema.get_all_field_indices(name))


def with_column(table: pa.Table, name: str, column: Any) -> pa.Table:
    return without(table, name).append_column(name, column)


def without(table: pa.Table, *names: str) -> pa.Table:
    return table.select([name for name in table.column_names if name not in names])


def tidied(table: pa.Table) -> pa.Table:
    """With the columns in their usual order, and without those that are empty."""
    first = ("key", *COHORT_COLUMNS, "label")
    names = [name for name in table.column_names if table[name].null_count < table.num_rows]
    others = sorted((name for name in names if name not in first), key=is_internal)
    return table.select([name for name in first if name in names] + others)
