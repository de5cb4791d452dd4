"""FreeSurfer's MGH and MGZ."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, header_dtype

from shardloader.schema import Array
from shardloader.sources.formats import contents, volumes
from shardloader.sources.formats.item import Colours, Header, Item, Refusal

_UNPLACED = "has no orientation, so FreeSurfer's default is assumed"


class _Storage(NamedTuple):
    header: Any
    shape: tuple[int, ...]
    gzipped: bool
    is_placed: bool

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.header.get_data_dtype().itemsize)


def read_header(item: Item) -> Header:
    storage = _parse(item)
    dtype, affine = storage.header.get_data_dtype(), storage.header.get_affine()
    warnings = [] if storage.is_placed else [_UNPLACED]
    described = volumes.volume_header(storage.shape, dtype, affine, warnings)
    contents.check_length(item.path, DATA_OFFSET + storage.nbytes, storage.gzipped)
    return described


def read(item: Item, colours: Colours) -> dict[str, Array]:
    storage = _parse(item)
    data = contents.read_bytes(item.path, DATA_OFFSET, storage.nbytes, storage.gzipped)
    flat = volumes.native(data.view(storage.header.get_data_dtype()))
    return {"image": volumes.channels_first(flat.reshape(storage.shape, order="F"))}


def _parse(item: Item) -> _Storage:
    start, gzipped = contents.first_bytes(item.path, DATA_OFFSET)
    contents.check_holds(DATA_OFFSET, len(start))
    if start[3] != 1:  # Newer FreeSurfer keeps an intent code in the version's upper bytes.
        raise Refusal("is not an MGH file: its header has no version number")
    block = start[: header_dtype.itemsize]
    header = MGHHeader(block, check=False)
    is_placed = np.frombuffer(block, header_dtype)["goodRASFlag"][0] > 0
    shape = tuple(map(int, header["dims"]))
    volumes.check_has_voxels(shape)
    return _Storage(header, shape, gzipped, is_placed)
