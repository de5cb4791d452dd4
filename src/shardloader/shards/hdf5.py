"""HDF5 shards: one contiguous dataset per column, so the whole file is one block."""

import math
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from shardloader.schema import Array, Field
from shardloader.shards.columns import Columns, Layout, require_stored_as, row_bytes

_COPY_BYTES = 4 << 20


class _Spool:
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
        step = max(_COPY_BYTES // nbytes, 1)
        self._file.seek(0)
        for start in range(0, self.rows, step):
            rows = np.frombuffer(self._file.read(step * nbytes), self._dtype)
            dataset[start : start + step] = rows.reshape(-1, *self._row_shape)
        self._file.close()


class Container:
    def __init__(self, path: Path, fields: Mapping[str, Field]) -> None:
        self._path, self._fields = path, fields
        self._spools: dict[tuple[str, str], _Spool] = {}
        self._files = ExitStack()

    def append(self, block: Mapping[str, Columns]) -> None:
        for name, columns in block.items():
            if (name, "offsets") in self._spools:  # Continue the count of the blocks before.
                offsets = columns["offsets"][1:] + self._spools[name, "values"].rows
                columns = {**columns, "offsets": offsets}
            for column, rows in columns.items():
                if (name, column) not in self._spools:
                    self._spools[name, column] = _Spool(self._open_spool(), rows)
                self._spools[name, column].append(rows)

    def finish(self) -> None:
        # Through a Python file, so that a full disk is a plain OSError and no lock is taken.
        with (
            self._path.open("w+b") as raw,
            h5py.File(raw, "w", alignment_threshold=1, alignment_interval=64) as file,
        ):
            for (name, column), spool in self._spools.items():
                spool.move_to(file, _dataset_name(name, self._fields[name], column))

    def close(self) -> None:
        self._files.close()

    def _open_spool(self) -> IO[bytes]:
        return self._files.enter_context(tempfile.TemporaryFile(prefix=".", dir=self._path.parent))


def read_layout(path: Path, fields: Mapping[str, Field], *, validate: bool = False) -> Layout:
    """Where each column's bytes lie."""
    extents: dict[str, dict[str, list[int]]] = {name: {} for name in fields}
    samples = set()
    with path.open("rb") as raw, h5py.File(raw, "r") as file:
        for name, field in fields.items():
            for column, width in row_bytes(field).items():
                dataset = file[_dataset_name(name, field, column)]
                if validate and (dataset.chunks or not dataset.dtype.isnative):
                    raise ValueError(f"{dataset.name} is not contiguous and little-endian")
                if validate and column == "values" and not field.is_text:
                    require_stored_as(name, field, dataset.dtype.name, dataset.shape[1:])
                offset = dataset.id.get_offset() if dataset.nbytes else 0
                extents[name][column] = [offset, int(dataset.nbytes)]
                if width is not None:
                    samples.add(len(dataset) - (column == "offsets"))
    return sorted(samples), extents


def _dataset_name(name: str, field: Field, column: str) -> str:
    escaped = "%2E" if name == "." else name.replace("%", "%25").replace("/", "%2F")
    return f"{escaped}/{column}" if field.is_text or field.varies else escaped
