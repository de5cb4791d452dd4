"""HDF5 shards: one contiguous dataset per column, so the whole file is one block.

A chunked field has a chunked dataset for each sample instead of a `values` column, so that any HDF5
reader can decode it. Its index points at those chunks by their places in the file.
"""

import math
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from shardloader.schema import Array, Field
from shardloader.shards.columns import (
    Columns,
    Extents,
    chunk_columns,
    require_stored_as,
    row_bytes,
    to_columns,
)
from shardloader.shards.encodings.chunks import ChunkedArray
from shardloader.shards.samples import Shape

_COPY_BYTES = 4 << 20
# Deflate is built into HDF5. The others are registered filters, which hdf5plugin supplies.
_FILTERS = {"deflate": "gzip", "zstd": 32015, "lz4": 32004}


class _PendingColumn:
    """A column of unknown length. HDF5 must know a contiguous dataset's size before writing it."""

    def __init__(self, file: IO[bytes], first: Array) -> None:
        self._file, self._dtype, self._row_shape = file, first.dtype, first.shape[1:]
        self.rows = 0

    def append(self, rows: Array) -> None:
        self._file.write(rows.reshape(-1).view(np.uint8).data)
        self.rows += len(rows)

    def move_to(self, hdf5: Any, name: str) -> None:
        shape = (self.rows, *self._row_shape)
        dataset = hdf5.create_dataset(name, shape, self._dtype, track_times=False)
        nbytes = self._dtype.itemsize * math.prod(self._row_shape)
        at_once = max(_COPY_BYTES // nbytes, 1)
        self._file.seek(0)
        for start in range(0, self.rows, at_once):
            rows = np.frombuffer(self._file.read(at_once * nbytes), self._dtype)
            dataset[start : start + at_once] = rows.reshape(-1, *self._row_shape)
        self._file.close()


class Container:
    def __init__(self, path: Path, fields: Mapping[str, Field]) -> None:
        self._path, self._fields = path, fields
        self._pending: dict[tuple[str, str], _PendingColumn] = {}
        self._files = ExitStack()

    def append(self, block: Mapping[str, Sequence[Any]]) -> None:
        for name, field in self._fields.items():
            if field.encoding.name == "chunks":
                columns, counted = self._write_chunks(name, field, block[name]), "index"
            else:
                columns, counted = to_columns(field, block[name]), "values"
            if (name, "offsets") in self._pending:  # Continue the count of the blocks before.
                columns["offsets"] = columns["offsets"][1:] + self._pending[name, counted].rows
            for column, rows in columns.items():
                if (name, column) not in self._pending:
                    self._pending[name, column] = _PendingColumn(self._temporary_file(), rows)
                self._pending[name, column].append(rows)

    def finish(self) -> None:
        for (name, column), pending in self._pending.items():
            pending.move_to(self._hdf5, _dataset_name(name, self._fields[name], column))
        for name, field in self._fields.items():
            if field.is_encoded:
                self._hdf5[_escaped(name)].attrs["dtype"] = np.bytes_(field.dtype)
        self.close()

    def close(self) -> None:
        self._files.close()

    @cached_property
    def _hdf5(self) -> Any:
        # Through a Python file, so that a full disk is a plain OSError and no lock is taken.
        raw = self._files.enter_context(self._path.open("w+b"))
        options: dict[str, Any] = {"alignment_threshold": 1, "alignment_interval": 64}
        if any(field.encoding.name == "chunks" for field in self._fields.values()):
            # HDF5 1.10 lists a dataset's chunks in a tenth of the 3 kB that earlier versions need.
            options |= {"libver": ("v110", "v110"), "alignment_interval": 16}
        return self._files.enter_context(h5py.File(raw, "w", **options))

    def _write_chunks(self, name: str, field: Field, arrays: Sequence[ChunkedArray]) -> Columns:
        earlier = self._pending[name, "shape"].rows if (name, "shape") in self._pending else 0
        codec, starts = str(field.encoding.codec), []
        for row, array in enumerate(arrays, earlier):
            chunking, group = array.chunking, _escaped(name)
            count = math.prod(chunking.counts)
            values = (chunking.shape, chunking.stored_dtype, chunking.chunk_shape)
            starts += self._write(f"{group}/values/{row}", *values, codec, array.chunks[:count])
            if array.chunks[count:]:
                levels = (chunking.level_shape, chunking.dtype, (1, chunking.level_shape[1]))
                starts += self._write(f"{group}/levels/{row}", *levels, codec, array.chunks[count:])
        return chunk_columns(field, arrays, starts)

    def _write(
        self, name: str, shape: Shape, dtype: Any, chunk: Shape, codec: str, chunks: Sequence[bytes]
    ) -> list[int]:
        """Make a dataset of chunks that are compressed already, and say where each one went."""
        if not chunks:
            self._hdf5.create_dataset(name, shape, dtype, track_times=False)
            return []
        filters = {"shuffle": True, "compression": _FILTERS[codec], "allow_unknown_filter": True}
        dataset = self._hdf5.create_dataset(
            name, shape, dtype, chunks=chunk, track_times=False, **filters
        )
        corners = list(product(*(range(0, n, edge) for n, edge in zip(shape, chunk, strict=True))))
        for corner, packed in zip(corners, chunks, strict=True):
            dataset.id.write_direct_chunk(corner, packed)
        places = {}
        dataset.id.chunk_iter(lambda info: places.update({info.chunk_offset: info.byte_offset}))
        return [places[corner] for corner in corners]

    def _temporary_file(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile(prefix=".", dir=self._path.parent))


def read_layout(path: Path, fields: Mapping[str, Field], *, validate: bool = False) -> Extents:
    """Where each column's bytes lie."""
    extents: dict[str, dict[str, list[int]]] = {name: {} for name in fields}
    samples = set()
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        for name, field in fields.items():
            if validate and field.is_encoded:
                require_stored_as(name, field, file[_escaped(name)].attrs["dtype"].decode(), ())
            for column, width in row_bytes(field).items():
                if column == "values" and field.encoding.name == "chunks":
                    extents[name][column] = [0, path.stat().st_size]
                    continue
                dataset = file[_dataset_name(name, field, column)]
                if not isinstance(dataset, h5py.Dataset):
                    raise ValueError(f"field {name!r} does not have the fixed shape {field.shape}")
                offset = dataset.id.get_offset() if dataset.nbytes else 0
                # Chunked, compact and external datasets have no offset.
                if validate and (offset is None or not dataset.dtype.isnative):
                    raise ValueError(f"{dataset.name} is not contiguous and little-endian")
                if validate and column == "values" and not (field.is_text or field.is_encoded):
                    require_stored_as(name, field, dataset.dtype.name, dataset.shape[1:])
                extents[name][column] = [offset, int(dataset.nbytes)]
                if width is not None:
                    samples.add(len(dataset) - (column == "offsets"))
    return sorted(samples), extents


def _dataset_name(name: str, field: Field, column: str) -> str:
    return f"{_escaped(name)}/{column}" if "offsets" in row_bytes(field) else _escaped(name)


def _escaped(name: str) -> str:
    return "%2E" if name == "." else name.replace("%", "%25").replace("/", "%2F")
