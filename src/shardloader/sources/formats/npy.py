"""NumPy's .npy and .npz. Pickles are never loaded."""

from __future__ import annotations

import io
import math
import zipfile
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

from shardloader.schema import NUMBER_TYPES, Array
from shardloader.sources.formats import contents
from shardloader.sources.formats.item import ArrayInfo, Colours, Header, Item, Refusal
from shardloader.sources.formats.named_arrays import field_names, left_out
from shardloader.sources.formats.volumes import native

_LONGEST_HEADER = 1 << 14  # More than NumPy itself accepts.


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


def _only_array(file: IO[bytes], item: Item) -> ArrayInfo:
    shape, dtype = _describe(file, item.path.stat().st_size)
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
                shape, dtype = _describe(stream, min(member.file_size, most))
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


def _describe(file: IO[bytes], size: int) -> tuple[tuple[int, ...], np.dtype[Any]]:
    file = io.BytesIO(file.read(_LONGEST_HEADER))
    if npy_format.read_magic(file) == (1, 0):
        shape, _, dtype = npy_format.read_array_header_1_0(file)
    else:
        shape, _, dtype = npy_format.read_array_header_2_0(file)
    if not dtype.hasobject:
        contents.check_holds(file.tell() + math.prod(shape) * dtype.itemsize, size)
    return shape, dtype
