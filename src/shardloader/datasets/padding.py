"""What to pad with, and how: a patch past its volume's edge, and a sample in a larger batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from shardloader.datasets.tensors import NUMPY_TYPES
from shardloader.schema import Array, can_hold
from shardloader.shards.samples import Shape, whole


@dataclass(frozen=True)
class Padding:
    """A padding value is one of the delivered type, after any cast."""

    values: Mapping[str, Any] | None  # None makes differing shapes in a batch an error.
    channels_first: frozenset[str] = frozenset()
    varying: frozenset[str] = frozenset()  # These get a `<name>_shape` in each batch.
    coordinates: frozenset[str] = frozenset()  # Their default is NaN, since 0 is a place.

    def value(self, name: str, dtype: np.dtype[Any] | torch.dtype) -> Any:
        """Raises ValueError rather than let the value wrap around."""
        value = self._value(name)
        if not self.fits(name, dtype):
            raise ValueError(
                f"pad[{name!r}] is {value}, which {dtype} cannot hold. Choose another value, "
                f"or a wider type with dtype={{{name!r}: ...}}."
            )
        return value

    def fits(self, name: str, dtype: np.dtype[Any] | torch.dtype) -> bool:
        return _fits(self._value(name), dtype)

    def _value(self, name: str) -> Any:
        return (self.values or {}).get(name, np.nan if name in self.coordinates else 0)

    def common_shape(self, name: str, shapes: Sequence[Shape]) -> Shape:
        distinct = sorted(set(shapes))
        if len(distinct) == 1:
            return distinct[0]
        if len({len(shape) for shape in distinct}) > 1:
            problem = "Their numbers of axes differ. Use batch_size=1, or a transform to match them"
        elif name in self.channels_first and len({shape[0] for shape in distinct}) > 1:
            problem = "Their channel counts differ. Use batch_size=1, or a transform to match them"
        elif self.values is None:
            problem = "pad=False forbids padding. Leave it out, or convert with --size"
        else:
            return tuple(map(max, *distinct))
        raise ValueError(f"Field {name!r} has the shapes {distinct} in one batch. {problem}.")

    def fill_beyond(self, name: str, out: Array | torch.Tensor, shape: Shape) -> Any:
        """Pad all of `out` but its near corner of `shape`, and return that corner to be filled."""
        if shape == out.shape:
            return out
        value = self.value(name, out.dtype)
        corner: Any = whole(shape)
        for axis, size in enumerate(shape):
            out[(*corner[:axis], slice(size, None))] = value
        return out[corner]


@lru_cache
def _fits(value: Any, dtype: np.dtype[Any] | torch.dtype) -> bool:
    if isinstance(dtype, torch.dtype):
        dtype = NUMPY_TYPES.get(dtype, np.dtype(np.float32))  # bfloat16 has float32's range.
    return can_hold(dtype, value)
