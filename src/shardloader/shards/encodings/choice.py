"""Which encoding a field gets under a codec, and a value in its field's encoding."""

from dataclasses import replace

import numpy as np

from shardloader.schema import RAW, Encoding, Field, Value, exact_cast
from shardloader.shards.encodings.chunks import ChunkedArray, encode_chunks
from shardloader.shards.encodings.pictures import Picture, pack_pixels

# What `--compress` picks. Plain h5py reads only deflate, and zstd decodes faster.
DEFAULT_CODECS = {"arrow": "zstd", "hdf5": "deflate"}
# Smaller values save little and are gathered far faster raw. Long vectors are mostly features.
_SMALLEST_IMAGE_BYTES = 4 << 10
_SMALLEST_VECTOR_BYTES = 64 << 10


def is_worth_compressing(field: Field) -> bool:
    smallest = _SMALLEST_IMAGE_BYTES if len(field.shape) > 1 else _SMALLEST_VECTOR_BYTES
    return bool(field.shape) and field.max_nbytes >= smallest


def encoded_if_large(field: Field, codec: str) -> Field:
    if field.is_encoded or not is_worth_compressing(field):
        return field
    return replace(field, encoding=Encoding("chunks", codec))


def under_codec(field: Field, codec: str | None) -> Field:
    """An expected field, as this codec would store it. An axis of 0 has an unknown length."""
    if codec is None:
        return replace(field, encoding=RAW)
    if field.is_encoded:
        return replace(field, encoding=Encoding(field.encoding.name, codec))
    if len(field.shape) > 1 and 0 in field.max_shape:
        return replace(field, encoding=Encoding("chunks", codec))
    return encoded_if_large(field, codec)


def cast_value(value: Value | Picture, field: Field) -> Value | Picture:
    """Raises ValueError if the field's type cannot hold the value."""
    if isinstance(value, Picture):
        if field.encoding.name == "picture" and np.can_cast(value.dtype, field.dtype):
            return value
        value = value.decode()
    if isinstance(value, np.ndarray):
        return exact_cast(value, field.dtype)
    return value.encode() if isinstance(value, str) else value


def encode_value(
    value: Value | Picture, field: Field, *, for_hdf5: bool
) -> Value | Picture | ChunkedArray:
    """`value` has been through `cast_value`."""
    codec = field.encoding.codec
    if codec is None or not isinstance(value, np.ndarray):
        return value
    if field.encoding.name == "picture":
        return pack_pixels(value, codec)
    return encode_chunks(value, codec, for_hdf5=for_hdf5)
