"""FreeSurfer's MGH and MGZ."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, header_dtype

from shardloader.schema import Array
from shardloader.sources.formats import contents, volumes
from shardloader.sources.formats.item import Colours, Header, Item, Refusal


def read_header(item: Item) -> Header:
    header, shape, nbytes, gzipped, warnings = _parse(item)
    described = volumes.volume_header(shape, header.get_data_dtype(), header.get_affine(), warnings)
    contents.check_length(item.path, DATA_OFFSET + nbytes, gzipped)
    return described


def read(item: Item, colours: Colours) -> dict[str, Array]:
    header, shape, nbytes, gzipped, _ = _parse(item)
    data = contents.read_bytes(item.path, DATA_OFFSET, nbytes, gzipped)
    flat = volumes.native(data.view(header.get_data_dtype()))
    return {"image": volumes.channels_first(flat.reshape(shape, order="F"))}


def _parse(item: Item) -> tuple[Any, tuple[int, ...], int, bool, list[str]]:
    start, gzipped = contents.first_bytes(item.path, DATA_OFFSET)
    contents.check_holds(DATA_OFFSET, len(start))
    if start[3] != 1:  # Newer FreeSurfer keeps an intent code in the version's upper bytes.
        raise Refusal("is not an MGH file: its header has no version number")
    block = start[: header_dtype.itemsize]
    header = MGHHeader(block, check=False)
    placed = np.frombuffer(block, header_dtype)["goodRASFlag"][0] > 0
    warnings = [] if placed else ["has no orientation, so FreeSurfer's default is assumed"]
    shape = tuple(map(int, header["dims"]))
    volumes.volume_shape(shape)
    return header, shape, math.prod(shape) * header.get_data_dtype().itemsize, gzipped, warnings
