"""HDF5 files as sources: each dataset of numbers is an array."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import h5py
import numpy as np

from shardloader.schema import NUMBER_TYPES, Array
from shardloader.sources.formats import contents
from shardloader.sources.formats.item import ArrayInfo, Colours, Header, Item, Refusal, RowReader
from shardloader.sources.formats.named_arrays import field_names, left_out
from shardloader.sources.formats.volumes import native

_SELF_CONTAINED = "Make it self-contained (h5repack --merge), or write a converter"


def read_header(item: Item) -> Header:
    size = item.path.stat().st_size
    with h5py.File(item.path, "r", locking=False) as file:
        datasets, others = _datasets(file)
        warnings = list(left_out(others))
        arrays = {name: ArrayInfo.of(data.shape, data.dtype) for name, data in datasets.items()}
        for name, dataset in datasets.items():
            _check_filters(dataset)
            _check_chunks(dataset, size)
            if arrays[name].nbytes and not dataset.id.get_storage_size():
                contents.check_holds(arrays[name].nbytes, size * contents.BEST_DEFLATE_RATIO)
                warnings.append(f"has {dataset.name!r} never written; it reads as its fill value")
    return Header("array", arrays, None, tuple(warnings))


def read(item: Item, colours: Colours) -> dict[str, Array]:
    with h5py.File(item.path, "r", locking=False) as file:
        return {name: _plain(data[()]) for name, data in _datasets(file)[0].items()}


def open_rows(item: Item, stack: ExitStack) -> dict[str, RowReader]:
    file = stack.enter_context(h5py.File(item.path, "r", locking=False))
    return {
        name: RowReader(partial(_rows, data), data.chunks[0] if data.chunks else 1)
        for name, data in _datasets(file)[0].items()
    }


def _rows(dataset: h5py.Dataset, start: int, stop: int) -> Array:
    return _plain(dataset[start:stop])


def _plain(values: Array) -> Array:
    array = native(np.asarray(values))
    return array.view(array.dtype.name)  # No enum labels.


def _datasets(file: h5py.File) -> tuple[dict[str, h5py.Dataset], list[str]]:
    numeric, others = {}, []
    for name, dataset in _walk(file, "", {file.id}):
        if dataset.is_virtual or dataset.external:
            raise Refusal(f"keeps the data of {name!r} in other files", _SELF_CONTAINED)
        if dataset.shape is not None and dataset.dtype.name in NUMBER_TYPES:
            numeric[name] = dataset
        else:
            others.append(name)
    fields = field_names(list(numeric), others)
    return {field: numeric[name] for field, name in fields.items()}, others


def _walk(group: h5py.Group, prefix: str, seen: set[object]) -> Iterator[tuple[str, h5py.Dataset]]:
    """Unlike h5py's own visit, this notices links to other files."""
    for name in group:
        link = group.get(name, getlink=True)
        if isinstance(link, h5py.ExternalLink):
            raise Refusal(f"links {prefix + name!r} to the file {link.filename!r}", _SELF_CONTAINED)
        if isinstance(link, h5py.SoftLink):  # A second name for something that is visited anyway.
            continue
        member = group[name]
        if isinstance(member, h5py.Dataset):
            yield prefix + name, member
        elif isinstance(member, h5py.Group) and member.id not in seen:
            seen.add(member.id)
            yield from _walk(member, f"{prefix}{name}/", seen)


def _check_chunks(dataset: h5py.Dataset, size: int) -> None:
    if dataset.chunks and (count := dataset.id.get_num_chunks()):
        nbytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
        contents.check_chunk_shape(nbytes, dataset.nbytes, size)
        contents.check_chunk(dataset.id.get_storage_size() // count, nbytes)


def _check_filters(dataset: h5py.Dataset) -> None:
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        code, _, _, label = properties.get_filter(index)
        if not h5py.h5z.filter_avail(code):
            raise Refusal(
                f"compresses {dataset.name!r} with filter {code} "
                f"({label.decode(errors='replace')[:20]}), which h5py lacks",
                "Install hdf5plugin and point HDF5_PLUGIN_PATH at its plugins, or repack with gzip",
            )
