"""See through torch's Subset."""

from typing import Any

import numpy as np
from torch.utils.data import Subset

from shardloader.schema import Array


def unwrap(dataset: Any) -> tuple[Any, Array | None]:
    """The dataset under any Subsets, and its index for each of theirs (None without a Subset)."""
    indices = None
    while type(dataset) is Subset:
        inner = np.asarray(dataset.indices)
        if inner.size and inner.dtype.kind not in "iu":  # Keys of some other kind.
            break
        inner = inner.astype(np.int64)
        indices = inner if indices is None else inner[indices]
        dataset = dataset.dataset
    return dataset, indices


def in_range(indices: Any, length: int) -> Array:
    """`indices` as int64 from 0 to `length` - 1. Negative ones count from the end."""
    array = np.asarray(indices)
    if array.size and (array.ndim != 1 or array.dtype.kind not in "iu"):
        raise TypeError(f"Shards are indexed by single integers, not by {indices!r}.")
    array = array.astype(np.int64)
    outside = (array < -length) | (array >= length)
    if outside.any():
        raise IndexError(f"Index {array[outside][0]} is out of range for {length} samples.")
    return np.where(array < 0, array + length, array)
