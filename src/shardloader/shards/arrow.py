"""Arrow IPC shards: one record batch per block."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.schema import Array, Field, shape_key
from shardloader.shards.columns import (
    INDEX_ROW_BYTES,
    Columns,
    Extents,
    Stored,
    element_type,
    header_width,
    require_stored_as,
    row_bytes,
    to_columns,
)
from shardloader.shards.files import map_file


class Container:
    def __init__(self, path: Path, fields: Mapping[str, Field]) -> None:
        self._fields = fields
        self._file = pa.OSFile(str(path), "wb")
        self._writer: Any = None

    def append(self, block: Mapping[str, Sequence[Stored]]) -> None:
        columns = {name: to_columns(field, block[name]) for name, field in self._fields.items()}
        batch = _record_batch(self._fields, columns)
        if self._writer is None:
            options = pa.ipc.IpcWriteOptions(allow_64bit=True)  # For a sample of 2**31 elements.
            self._writer = pa.ipc.new_file(self._file, batch.schema, options=options)
        self._writer.write_batch(batch)

    def finish(self) -> None:
        self._writer.close()
        self.close()

    def close(self) -> None:
        self._file.close()


def read_layout(path: Path, fields: Mapping[str, Field], *, validate: bool = False) -> Extents:
    """Where each column's bytes lie. Touches only metadata, unless asked to `validate`."""
    whole = pa.py_buffer(map_file(path))
    reader = pa.ipc.open_file(whole)
    if validate:
        _require_types(reader.schema, fields)
    blocks = []
    extents: dict[str, dict[str, list[int]]] = {
        name: {column: [] for column in row_bytes(field)} for name, field in fields.items()
    }
    for number in range(reader.num_record_batches):
        batch = reader.get_batch(number)
        if validate:
            batch.validate(full=True)
        blocks.append(batch.num_rows)
        for name, field in fields.items():
            for column, (buffer, nbytes) in _buffers(batch, name, field).items():
                extents[name][column] += [buffer.address - whole.address if nbytes else 0, nbytes]
    return blocks, extents


def _require_types(schema: Any, fields: Mapping[str, Field]) -> None:
    for name, field in fields.items():
        column = schema.field(name)
        dtype = (column.metadata or {}).get(b"dtype", b"").decode()
        shape = tuple(getattr(column.type, "shape", ()))
        require_stored_as(name, field, dtype, shape[:-1] if "complex" in dtype else shape)


def _buffers(batch: Any, name: str, field: Field) -> dict[str, tuple[Any, int]]:
    if field.is_encoded:
        return _encoded_buffers(batch.column(name), field)
    buffers, rows = batch.column(name).buffers(), batch.num_rows
    if not (field.is_text or field.varies):
        return {"values": (buffers[-1], rows * field.max_nbytes)}
    elements = int(np.frombuffer(buffers[1], np.int64, rows + 1)[-1])
    found = {
        "values": (buffers[-1], elements * element_type(field).itemsize),
        "offsets": (buffers[1], (rows + 1) * 8),
    }
    if field.varies:
        found["shape"] = (batch.column(shape_key(name)).buffers()[-1], rows * len(field.shape) * 8)
    return found


def _encoded_buffers(column: Any, field: Field) -> dict[str, tuple[Any, int]]:
    rows, is_picture = len(column), field.encoding.name == "picture"
    content = column.field("data" if is_picture else "chunks")
    pieces = content if is_picture else content.values
    nbytes = int(np.frombuffer(pieces.buffers()[1], np.int64, len(pieces) + 1)[-1])
    found = {
        "values": (pieces.buffers()[2], nbytes),
        "offsets": (content.buffers()[1], (rows + 1) * 8),
        "shape": (column.field("shape").buffers()[-1], rows * len(field.shape) * 8),
        "header": (column.field("header").buffers()[-1], rows * header_width(field) * 8),
    }
    if not is_picture:
        found["index"] = (column.field("index").buffers()[-1], len(pieces) * INDEX_ROW_BYTES)
    return found


def _record_batch(fields: Mapping[str, Field], block: Mapping[str, Columns]) -> Any:
    arrays = {}
    for name, field in fields.items():
        arrays[name] = (
            _encoded_array(block[name]) if field.is_encoded else _array(field, block[name])
        )
        if field.varies and not field.is_encoded:
            arrays[shape_key(name)] = _rows(block[name]["shape"].reshape(-1), len(field.shape))
    schema = pa.schema(
        pa.field(name, array.type, metadata={"dtype": fields[name].dtype} if name in fields else {})
        for name, array in arrays.items()
    )
    return pa.record_batch(list(arrays.values()), schema=schema)


def _array(field: Field, columns: Columns) -> Any:
    values = columns["values"]
    if field.is_text:
        kind = pa.large_string() if field.dtype == "string" else pa.large_binary()
        return _texts(kind, columns["offsets"], values)
    if values.dtype == np.bool_:
        values = values.view(np.uint8)  # Arrow's booleans are bits, which cannot be read in place.
    elif values.dtype.kind == "c":
        values = values[..., np.newaxis].view(values.real.dtype)
    flat = values.reshape(-1)
    if field.varies:
        elements = pa.array(flat) if values.ndim == 1 else _rows(flat, 2)
        return pa.LargeListArray.from_arrays(pa.array(columns["offsets"]), elements)
    if values.ndim == 1:
        return pa.array(flat)
    tensor = pa.fixed_shape_tensor(pa.from_numpy_dtype(flat.dtype), values.shape[1:])
    return pa.ExtensionArray.from_storage(tensor, _rows(flat, values[0].size))


def _encoded_array(columns: Columns) -> Any:
    values, offsets = columns["values"], columns["offsets"]
    parts = {
        name: _rows(columns[name].reshape(-1), columns[name].shape[1])
        for name in ("shape", "header")
    }
    if "index" in columns:
        index = columns["index"]
        bounds = np.append(index[:, 0].astype(np.int64), len(values))
        chunks = _texts(pa.large_binary(), bounds, values)
        parts["index"] = pa.LargeListArray.from_arrays(offsets, _rows(index.reshape(-1), 3))
        parts["chunks"] = pa.LargeListArray.from_arrays(offsets, chunks)
    else:
        parts["data"] = _texts(pa.large_binary(), offsets, values)
    return pa.StructArray.from_arrays(list(parts.values()), list(parts))


def _texts(kind: Any, offsets: Array, values: Array) -> Any:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers)


def _rows(flat: Array, width: int) -> Any:
    return pa.FixedSizeListArray.from_arrays(pa.array(flat), width)
