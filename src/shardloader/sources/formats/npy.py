"""NumPy's .npy and .npz. Pickles are never loaded."""

from __future__ import annotations

import io
import math
import zipfile
from contextlib import ExitStack
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from shardloader.schema import NUMBER_TYPES, Array
from shardloader.sources.formats import contents
from shardloader.sources.formats.item import ArrayInfo, Colours, Header, Item, Refusal, RowReader
from shardloader.sources.formats.named_arrays import field_names, left_out
from shardloader.sources.formats.volumes import native

_LONGEST_HEADER = 1 << 14  # More than NumPy itself accepts.
_PIECE_BYTES = 1 << 22


class _Layout(NamedTuple):
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    offset: int


def read_header(item: Item) -> Header:
    if item.format == "npy":
        with item.path.open("rb") as file:
            return Header("array", {"image": _only_array(file, item)})
    with zipfile.ZipFile(item.path) as archive:
        members, warnings = _members(archive, item)
    return Header("array", {name: info for name, (_, info) in members.items()}, None, warnings)


def read(item: Item, colours: Colours) -> dict[str, Array]:
    if item.format == "npy":
        with item.path.open("rb") as file:
            _only_array(file, item)
            file.seek(0)
            return {"image": native(npy_format.read_array(file, allow_pickle=False))}
    arrays = {}
    with zipfile.ZipFile(item.path) as archive:
        for name, (member, _) in _members(archive, item)[0].items():
            with archive.open(member) as stream:
                arrays[name] = native(npy_format.read_array(stream, allow_pickle=False))
                stream.read(1)  # Reaching the end is what checks the CRC.
    return arrays


def open_rows(item: Item, stack: ExitStack) -> dict[str, RowReader]:
    if item.format == "npy":
        return {"image": _row_reader(stack.enter_context(item.open()), item.size)}
    archive = stack.enter_context(zipfile.ZipFile(item.path))
    return {
        name: _row_reader(stack.enter_context(archive.open(member)), member.file_size)
        for name, (member, _) in _members(archive, item)[0].items()
    }


def verify(item: Item) -> None:
    """A zip's checksum speaks only at a member's end, long after its first rows were stored."""
    with zipfile.ZipFile(item.path) as archive:
        for member, _ in _members(archive, item)[0].values():
            with archive.open(member) as stream:
                while stream.read(_PIECE_BYTES):
                    pass


def _row_reader(file: IO[bytes], size: int) -> RowReader:
    """The file stays open, so that a compressed one goes on inflating where it stopped."""
    (count, *row_shape), is_fortran, dtype, offset = _describe(file, size)
    width = math.prod(row_shape)

    def lines(first: int, many: int, length: int) -> Array:
        file.seek(offset + first * length * dtype.itemsize)
        data = file.read(many * length * dtype.itemsize)
        return native(np.frombuffer(data, dtype)).reshape(many, length)

    def in_c_order(start: int, stop: int) -> Array:
        return lines(start, stop - start, width).reshape(stop - start, *row_shape)

    def in_fortran_order(start: int, stop: int) -> Array:
        """Every row is spread over the whole file."""
        step = max(_PIECE_BYTES // (count * dtype.itemsize), 1)
        block = np.empty((width, stop - start), dtype.name)
        for at in range(0, width, step):
            block[at : at + step] = lines(at, min(step, width - at), count)[:, start:stop]
        return block.reshape(*row_shape[::-1], stop - start).T

    return RowReader(in_fortran_order, count) if is_fortran else RowReader(in_c_order, 1)


def _only_array(file: IO[bytes], item: Item) -> ArrayInfo:
    shape, _, dtype, _ = _describe(file, item.path.stat().st_size)
    if dtype.hasobject:
        raise Refusal(
            "holds pickled Python objects, which could run code if they were loaded",
            "Save plain arrays of numbers, with np.savez if there are several",
        )
    return ArrayInfo.of(shape, dtype)


def _members(
    archive: zipfile.ZipFile, item: Item
) -> tuple[dict[str, tuple[zipfile.ZipInfo, ArrayInfo]], tuple[str, ...]]:
    most = item.path.stat().st_size * contents.BEST_DEFLATE_RATIO
    numeric, others = {}, []
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        if name != member.filename:
            with archive.open(member) as stream:
                shape, _, dtype, _ = _describe(stream, min(member.file_size, most))
            if dtype.name in NUMBER_TYPES:
                info = ArrayInfo.of(shape, dtype)
                if member.file_size > info.nbytes + _LONGEST_HEADER:
                    raise contents.too_much(info.nbytes)
                numeric[name] = (member, info)
                continue
            name += " (pickled)" if dtype.hasobject else ""
        if not member.is_dir():
            others.append(name)
    fields = field_names(list(numeric), others)
    return {field: numeric[name] for field, name in fields.items()}, left_out(others)


def _describe(file: IO[bytes], size: int) -> _Layout:
    file = io.BytesIO(file.read(_LONGEST_HEADER))
    if npy_format.read_magic(file) == (1, 0):
        shape, is_fortran, dtype = npy_format.read_array_header_1_0(file)
    else:
        shape, is_fortran, dtype = npy_format.read_array_header_2_0(file)
    if not dtype.hasobject:
        contents.check_holds(file.tell() + math.prod(shape) * dtype.itemsize, size)
    return _Layout(shape, is_fortran, dtype, file.tell())
