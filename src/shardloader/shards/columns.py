"""How a field becomes flat columns. Both containers store exactly these.

fixed shape:    values (samples, *shape)
varying shape:  values (elements,)   offsets (samples + 1,)   shape (samples, rank)
text:           values (bytes,)      offsets (samples + 1,)
picture:        values (bytes,)      offsets   shape   header (samples, 4)
chunks:         the same, with header (samples, 5 + rank), and index (chunks, 3)

Beside an encoded field, each raw one also has the column checksum (samples,). A container stores
that as a field of its own.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

from shardloader.schema import INTERNAL_PREFIX, Array, Field, Value
from shardloader.shards.encodings.chunks import ChunkedArray
from shardloader.shards.encodings.pictures import Picture
from shardloader.shards.samples import Shape

Columns: TypeAlias = dict[str, Array]
# One sample's value in its field's type and encoding.
Stored: TypeAlias = Value | ChunkedArray | Picture
# Samples in each block, and Shard.extents.
Extents: TypeAlias = tuple[list[int], dict[str, dict[str, list[int]]]]

NO_AXIS = -1  # Fills up the shape of a sample that has fewer axes than its field.
INDEX_ROW_BYTES = 3 * 8
CHECKSUM = "checksum"


def element_type(field: Field) -> np.dtype[Any]:
    return np.dtype(np.uint8 if field.is_text or field.is_encoded else field.dtype)


def header_width(field: Field) -> int:
    """A header is its own checksum, that of the sample's content, and the encoding's options."""
    return 2 + (2 if field.encoding.name == "picture" else 3 + len(field.shape))


def header_checksum(shape_row: Array, header_row: Array) -> int:
    return xxh3_64_intdigest(shape_row.tobytes() + header_row[1:].tobytes())


def checked_fields(fields: Mapping[str, Field]) -> list[str]:
    """Those that a new shard gives the column CHECKSUM."""
    raw = [name for name, field in fields.items() if not field.is_encoded]
    return raw if len(raw) < len(fields) else []


def checksum_name(name: str) -> str:
    return f"{INTERNAL_PREFIX}{CHECKSUM}.{name}"


def with_checksums(fields: Mapping[str, Field], checked: Iterable[str]) -> dict[str, Field]:
    """The fields as a container sees them."""
    return {**fields, **{checksum_name(name): Field("uint64") for name in checked}}


def checksums_of(field: Field, values: Sequence[Any]) -> Array:
    """The column CHECKSUM, for raw values."""
    arrays = [_as_array(value) for value in values]
    shapes = _shapes(field, [array.shape for array in arrays]) if field.varies else None
    return np.array(raw_checksums([array.tobytes() for array in arrays], shapes), np.uint64)


def raw_checksums(values: Sequence[bytes | memoryview], shapes: Array | None) -> list[int]:
    """Where shapes vary, a sample's checksum covers its row of that column too."""
    if shapes is None:
        return list(map(xxh3_64_intdigest, values))
    return [xxh3_64_intdigest(row.tobytes() + one) for row, one in zip(shapes, values, strict=True)]


def row_bytes(field: Field) -> dict[str, int | None]:
    """The field's columns, and the bytes a sample takes in each; None where that varies."""
    if field.is_text:
        return {"values": None, "offsets": 8}
    if not (field.varies or field.is_encoded):
        return {"values": field.max_nbytes}
    columns = {"values": None, "offsets": 8, "shape": 8 * len(field.shape)}
    if field.is_encoded:
        columns["header"] = 8 * header_width(field)
    if field.encoding.name == "chunks":
        columns["index"] = None
    return columns


def require_stored_as(name: str, field: Field, dtype: str, shape: tuple[int, ...]) -> None:
    """Compare a field with what its file says of the values column. Only fixed shapes are there."""
    wanted = () if "offsets" in row_bytes(field) else field.max_shape
    if (dtype, shape) != (field.dtype, wanted):
        raise ValueError(
            f"field {name!r} is {dtype} {shape} there, but {field.dtype} {wanted} in the manifest"
        )


def to_columns(field: Field, values: Sequence[Any]) -> Columns:
    """One block's columns, from Stored values."""
    if field.encoding.name == "chunks":
        chunks = [chunk for array in values for chunk in array.chunks]
        data = np.frombuffer(b"".join(chunks), np.uint8)
        return {"values": data, **chunk_columns(field, values, _offsets(chunks)[:-1].tolist())}
    if field.encoding.name == "picture":
        return _picture_columns(field, values)
    arrays = [_as_array(value) for value in values]
    if not (field.is_text or field.varies):
        return {"values": arrays[0][np.newaxis] if len(arrays) == 1 else np.array(arrays)}
    flat = [array.reshape(-1) for array in arrays]
    columns = {
        "values": flat[0] if len(flat) == 1 else np.concatenate(flat),
        "offsets": _offsets(flat),
    }
    if field.varies:
        columns["shape"] = _shapes(field, [array.shape for array in arrays])
    return columns


def chunk_columns(field: Field, arrays: Sequence[ChunkedArray], starts: Sequence[int]) -> Columns:
    """All but `values`. `starts` says where in `values` the container has put each chunk."""
    chunks = [chunk for array in arrays for chunk in array.chunks]
    pairs = zip(starts, chunks, strict=True)
    entries = [(start, len(chunk), xxh3_64_intdigest(chunk)) for start, chunk in pairs]
    index = np.array(entries, np.uint64).reshape(-1, 3)
    offsets = _offsets([array.chunks for array in arrays])
    headers = [
        [xxh3_64_intdigest(index[first:last].tobytes()), *array.chunking.options(len(field.shape))]
        for array, first, last in zip(arrays, offsets, offsets[1:], strict=False)
    ]
    shapes = _shapes(field, [array.shape for array in arrays])
    return {"offsets": offsets, "shape": shapes, "header": _signed(shapes, headers), "index": index}


def _picture_columns(field: Field, pictures: Sequence[Picture]) -> Columns:
    files = [picture.data for picture in pictures]
    headers = [[xxh3_64_intdigest(one.data), one.form, one.orientation] for one in pictures]
    shapes = _shapes(field, [picture.shape for picture in pictures])
    return {
        "values": np.frombuffer(b"".join(files), np.uint8),
        "offsets": _offsets(files),
        "shape": shapes,
        "header": _signed(shapes, headers),
    }


def _signed(shapes: Array, headers: Sequence[Sequence[int]]) -> Array:
    """The header column: each row with its checksum in front."""
    column = np.array([[0, *header] for header in headers], np.uint64)
    for shape, header in zip(shapes, column, strict=True):
        header[0] = header_checksum(shape, header)
    return column


def _offsets(parts: Sequence[Any]) -> Array:
    return np.cumsum([0, *map(len, parts)], dtype=np.int64)


def _shapes(field: Field, shapes: Sequence[Shape]) -> Array:
    rank = len(field.shape)
    return np.array([shape + (NO_AXIS,) * (rank - len(shape)) for shape in shapes], np.int64)


def _as_array(value: Value) -> Array:
    if isinstance(value, str):
        value = value.encode()
    return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
