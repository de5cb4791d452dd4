"""Stack samples straight into a Room: torch's default collation, and padding on top of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate as torch_collate

from shardloader.loading.tensors import TORCH_TYPES, empty, is_ordinary
from shardloader.ring.layout import Room
from shardloader.schema import Array, shape_key


def default_collate(samples: Sequence[Any], room: Room) -> Any:
    """What torch's default_collate returns, with the types that others registered there."""
    handlers: dict[Any, Any] = {
        **torch_collate.default_collate_fn_map,
        torch.Tensor: partial(_stack_tensors, room),
        np.ndarray: partial(_stack_arrays, room),
    }
    return torch_collate.collate(samples, collate_fn_map=handlers)


def _stack_tensors(room: Room, tensors: list[Any], *, collate_fn_map: Any = None) -> Any:
    first = tensors[0]
    # Whatever is unusual or wrong is left to torch, along with the error messages.
    usual = (
        all(type(tensor) is torch.Tensor and not tensor.requires_grad for tensor in tensors)
        and is_ordinary(first)
        and first.is_contiguous()
        and len({(tensor.dtype, tensor.shape) for tensor in tensors}) == 1
    )
    if usual:
        return torch.stack(tensors, out=empty(room, (len(tensors), *first.shape), first.dtype))
    if isinstance(first, torch.Tensor) and is_ordinary(first):
        return torch.stack(tensors)  # In a worker, torch's handler would not promote mixed types.
    return torch_collate.collate_tensor_fn(tensors, collate_fn_map=collate_fn_map)


def _stack_arrays(room: Room, arrays: list[Any], *, collate_fn_map: Any = None) -> Any:
    shape, dtype = arrays[0].shape, arrays[0].dtype
    if dtype not in TORCH_TYPES or not all(
        isinstance(array, np.ndarray) and array.shape == shape and array.dtype == dtype
        for array in arrays
    ):
        return torch_collate.collate_numpy_array_fn(arrays, collate_fn_map=collate_fn_map)
    out = room.array((len(arrays), *shape), dtype)
    for row, array in enumerate(arrays):
        out[row] = array
    return torch.from_numpy(out)


@dataclass(frozen=True)
class Padding:
    """How a shard-backed source brings samples of varying shapes into one batch."""

    values: Mapping[str, Any] | None  # None makes a mismatch an error.
    channels_first: frozenset[str]
    varying: frozenset[str]

    def value(self, name: str) -> Any:
        return (self.values or {}).get(name, 0)

    def common_shape(self, name: str, shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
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

    def place(self, name: str, out: Array | torch.Tensor, sample: Array | torch.Tensor) -> None:
        """Copy `sample` to the near corner of `out`, and write padding to the rest only."""
        corner: Any = tuple(slice(size) for size in sample.shape)
        _copy(out[(*corner, ...)], sample)
        for axis, size in enumerate(sample.shape):
            if size < out.shape[axis]:
                out[(*corner[:axis], slice(size, None))] = self.value(name)

    def collate(self, samples: Sequence[Any], room: Room, names: Sequence[str]) -> Any:
        """Tuples are taken to hold the fields `names`, in that order."""
        first = samples[0]
        if type(first) is tuple:
            labels = [*names, *map(str, range(len(names), len(first)))]
            columns = zip(labels, zip(*samples, strict=True), strict=False)
            return tuple(self._column(name, column, room) for name, column in columns)
        if not isinstance(first, Mapping):
            return default_collate(samples, room)
        batch = {}
        for name in first:
            column = [sample[name] for sample in samples]
            batch[name] = self._column(name, column, room)
            if name in self.varying and hasattr(column[0], "shape"):
                shapes = [tuple(value.shape) for value in column]
                batch[shape_key(name)] = shapes_tensor(shapes, room)
        return batch

    def _column(self, name: str, column: Sequence[Any], room: Room) -> Any:
        if not isinstance(column[0], torch.Tensor | np.ndarray):
            return default_collate(list(column), room)
        tensors = [plain_tensor(value) for value in column]
        shape = self.common_shape(name, [tuple(tensor.shape) for tensor in tensors])
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors})
        out = empty(room, (len(tensors), *shape), dtype)
        for row, tensor in zip(out, tensors, strict=True):
            self.place(name, row, tensor)
        return out


def _copy(out: Any, sample: Any) -> None:
    strided = isinstance(sample, np.ndarray) and not sample.flags.c_contiguous
    if strided and sample.dtype == out.dtype and sample.strides[-1] == sample.itemsize:
        row = f"V{sample.shape[-1] * sample.itemsize}"  # As one item, a row costs a third less.
        out, sample = out.view(row), sample.view(row)
    out[...] = sample


def shapes_tensor(shapes: Sequence[tuple[int, ...]], room: Room) -> torch.Tensor:
    out = room.array((len(shapes), len(shapes[0])), np.dtype(np.int64))
    out[...] = shapes
    return torch.from_numpy(out)


def plain_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.as_subclass(torch.Tensor).detach()
    return torch.from_numpy(np.require(value, None, ["C", "W"]))  # np.flip gives negative strides.
