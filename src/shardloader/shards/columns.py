"""How a field becomes flat columns. Both containers store exactly these.

fixed shape:    values (samples, *shape)
varying shape:  values (elements,)   offsets (samples + 1,)   shape (samples, rank)
text:           values (bytes,)      offsets (samples + 1,)
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from shardloader.schema import Array, Field, Value

Columns: TypeAlias = dict[str, Array]
# Samples in each block, and Shard.extents.
Layout: TypeAlias = tuple[list[int], dict[str, dict[str, list[int]]]]

NO_AXIS = -1  # Fills up the shape of a sample that has fewer axes than its field.


def element_type(field: Field) -> np.dtype[Any]:
    return np.dtype(np.uint8 if field.is_text else field.dtype)


def row_bytes(field: Field) -> dict[str, int | None]:
    """The field's columns, and the bytes a sample takes in each; None where offsets say."""
    if field.is_text:
        return {"values": None, "offsets": 8}
    if field.varies:
        return {"values": None, "offsets": 8, "shape": 8 * len(field.shape)}
    return {"values": field.max_nbytes}


def require_stored_as(name: str, field: Field, dtype: str, shape: tuple[int, ...]) -> None:
    """Compare a field with what its file says of the values column. Only fixed shapes are there."""
    wanted = () if field.is_text or field.varies else field.max_shape
    if (dtype, shape) != (field.dtype, wanted):
        raise ValueError(
            f"field {name!r} is {dtype} {shape} there, but {field.dtype} {wanted} in the manifest"
        )


def encode(field: Field, values: Sequence[Value]) -> Columns:
    """One block's columns. The values already have the field's type."""
    arrays = [_as_array(value) for value in values]
    if not (field.is_text or field.varies):
        return {"values": arrays[0][np.newaxis] if len(arrays) == 1 else np.array(arrays)}
    flat = [array.reshape(-1) for array in arrays]
    columns = {
        "values": flat[0] if len(flat) == 1 else np.concatenate(flat),
        "offsets": np.cumsum([0, *map(len, flat)], dtype=np.int64),
    }
    if field.varies:
        shapes = [array.shape + (NO_AXIS,) * (len(field.shape) - array.ndim) for array in arrays]
        columns["shape"] = np.array(shapes, np.int64)
    return columns


def _as_array(value: Value) -> Array:
    if isinstance(value, str):
        value = value.encode()
    return np.frombuffer(value, np.uint8) if isinstance(value, bytes) else value
