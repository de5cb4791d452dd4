"""From a cut to tensors, in one copy that also crops, pads and casts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch

from shardloader.augmentation.scratch import scratch
from shardloader.datasets.cuts import Cut
from shardloader.datasets.tensors import NUMPY_TYPES, empty
from shardloader.ring.allocator import HEAP, Allocator
from shardloader.schema import Array, Field, shape_key
from shardloader.shards.located import SMALL_ROW_BYTES
from shardloader.shards.samples import ALL, Shape

Sample: TypeAlias = dict[str, Any]
Casts: TypeAlias = Mapping[str, torch.dtype]

_WIDENED = {"uint16": "int32", "uint32": "int64"}  # torch can hardly compute on these.


def delivered_type(field: Field) -> np.dtype[Any]:
    if field.has_coordinates and field.dtype != "float64":
        return np.dtype(np.float32)
    return np.dtype(_WIDENED.get(field.dtype, field.dtype))


class FieldReader:
    """`fields` describes what comes out of a cut: for patches, the patch and not the volume."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.fields = fields
        self._types = {name: delivered_type(f) for name, f in fields.items() if not f.is_text}
        self._stored_types = {name: np.dtype(fields[name].dtype) for name in self._types}

    def batch(self, cut: Cut, span: slice, allocator: Allocator, casts: Casts) -> Sample:
        """The samples `span` of the cut, stacked in the allocator's memory."""
        batch: Sample = {}
        for name in self.fields:
            if name not in self._types:
                batch[name] = cut.samples.texts(name, span)
                continue
            batch[name] = self._tensor(cut, name, span, allocator, casts.get(name))
            if name in cut.padding.varying:
                batch[shape_key(name)] = shapes_tensor(cut.shapes(name)[span], allocator)
        return batch

    def samples(self, cut: Cut, casts: Casts) -> list[Sample]:
        """Every sample of the cut on its own, in memory that user code may change or keep."""
        samples: list[Sample] = [{} for _ in range(len(cut))]
        for name in self.fields:
            column = self._column(cut, name, casts.get(name))
            for sample, value in zip(samples, column, strict=True):
                sample[name] = value
        return samples

    def array_bytes(self, casts: Casts) -> list[int]:
        """The most that each array of one sample can take."""
        return [
            math.prod(self.fields[name].max_shape) * casts.get(name, dtype).itemsize
            for name, dtype in self._types.items()
        ]

    def _column(self, cut: Cut, name: str, cast: torch.dtype | None) -> Sequence[Any]:
        if name not in self._types:
            return cut.samples.texts(name)
        if self.fields[name].varies:
            spans = (slice(row, row + 1) for row in range(len(cut)))
            return [self._tensor(cut, name, span, HEAP, cast)[0] for span in spans]
        stacked = self._tensor(cut, name, ALL, HEAP, cast)
        if self.fields[name].max_nbytes < SMALL_ROW_BYTES or stacked.dtype not in NUMPY_TYPES:
            return stacked.unbind()
        # Not views of one tensor: saving or deep-copying one of those copies all the others too.
        return list(map(torch.from_numpy, stacked.numpy()))

    def _tensor(
        self, cut: Cut, name: str, span: slice, allocator: Allocator, cast: torch.dtype | None
    ) -> torch.Tensor:
        if cast is None:
            return torch.from_numpy(self._array(cut, name, span, allocator, self._types[name]))
        if cast in NUMPY_TYPES and (cast is not torch.float16 or self._types[name] == np.float16):
            return torch.from_numpy(self._array(cut, name, span, allocator, NUMPY_TYPES[cast]))
        # NumPy lacks bfloat16, and rounds to float16 otherwise than torch does on a device.
        if cast.is_floating_point and name in cut.reshaped:
            return self._narrowed_one_by_one(cut, name, span, allocator, cast)
        wide_type = torch.float32 if cast.is_floating_point else None
        wide = self._tensor(cut, name, span, HEAP, wide_type)
        return empty(allocator, tuple(wide.shape), cast).copy_(wide)

    def _narrowed_one_by_one(
        self, cut: Cut, name: str, span: slice, allocator: Allocator, cast: torch.dtype
    ) -> torch.Tensor:
        """Through one sample's worth of float32, since a batch of patches is large."""
        rows = range(len(cut))[span]
        shape = cut.padding.common_shape(name, cut.shapes(name)[span])
        out, wide = empty(allocator, (len(rows), *shape), cast), scratch("wide", (1, *shape))
        for target, row in zip(out, rows, strict=True):
            cut.copy(name, range(row, row + 1), wide)
            target.copy_(torch.from_numpy(wide[0]))
        return out

    def _array(
        self, cut: Cut, name: str, span: slice, allocator: Allocator, dtype: np.dtype[Any]
    ) -> Array:
        if name in cut.computed:
            return allocator.copy(cut.computed[name][span], dtype)
        field = self.fields[name]
        if name not in cut.reshaped and not field.varies:
            if dtype == self._stored_types[name]:
                if allocator is HEAP:
                    return cut.samples.gather(name, span)
                count = len(range(len(cut))[span])
                out = allocator.array((count, *field.max_shape), dtype)
                return cut.samples.gather(name, span, out)
            if field.max_nbytes < SMALL_ROW_BYTES:  # A second copy beats a call for each row.
                return allocator.copy(cut.samples.gather(name, span), dtype)
        rows = range(len(cut))[span]
        shape = cut.padding.common_shape(name, cut.shapes(name)[span])
        out = allocator.array((len(rows), *shape), dtype)
        cut.copy(name, rows, out)
        return out


def shapes_tensor(shapes: Sequence[Shape], allocator: Allocator) -> torch.Tensor:
    table = np.array(shapes, np.int64)
    return torch.from_numpy(allocator.copy(table, table.dtype))
