"""Stack samples straight into an allocator's memory: as torch does, or with padding."""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from shardloader import torch_private
from shardloader.datasets.fields import shapes_tensor
from shardloader.datasets.padding import Padding
from shardloader.datasets.tensors import TORCH_TYPES, empty, is_ordinary, plain_tensor
from shardloader.ring.allocator import Allocator
from shardloader.schema import shape_key


def default_collate(samples: Sequence[Any], allocator: Allocator) -> Any:
    """What torch's default_collate returns, with the types that others registered there."""
    handlers: dict[type, Any] = {
        torch.Tensor: partial(_stack_tensors, allocator),
        np.ndarray: partial(_stack_arrays, allocator),
    }
    return torch_private.collate_with(samples, handlers)


def padded_collate(
    samples: Sequence[Any], allocator: Allocator, padding: Padding, names: Sequence[str]
) -> Any:
    """Gives what reading the batch at once gives. Tuples are taken to hold the fields `names`."""
    first = samples[0]
    if type(first) is tuple:
        labels = [*names, *map(str, range(len(names), len(first)))]
        columns = zip(labels, zip(*samples, strict=True), strict=False)
        return tuple(_stack_padded(name, column, allocator, padding) for name, column in columns)
    if not isinstance(first, Mapping):
        return default_collate(samples, allocator)
    batch = {}
    for name in first:
        column = [sample[name] for sample in samples]
        batch[name] = _stack_padded(name, column, allocator, padding)
        if name in padding.varying and hasattr(column[0], "shape"):
            shapes = [tuple(value.shape) for value in column]
            batch[shape_key(name)] = shapes_tensor(shapes, allocator)
    return batch


def _stack_padded(name: str, column: Sequence[Any], allocator: Allocator, padding: Padding) -> Any:
    if not isinstance(column[0], torch.Tensor | np.ndarray):
        return default_collate(list(column), allocator)
    # For small rows this is most of the work, so the loops over the column are all in C.
    are_plain = set(map(type, column)) == {torch.Tensor}
    tensors = column if are_plain else list(map(plain_tensor, column))
    shapes = [tuple(shape) for shape in set(map(attrgetter("shape"), tensors))]
    dtype = reduce(torch.promote_types, set(map(attrgetter("dtype"), tensors)))
    out = empty(allocator, (len(tensors), *padding.common_shape(name, shapes)), dtype)
    with torch.no_grad():
        if len(shapes) == 1 and tensors[0].is_cpu:
            return torch.stack(tuple(tensors), out=out)
        for row, tensor in zip(out, tensors, strict=True):
            padding.fill_beyond(name, row, tuple(tensor.shape)).copy_(tensor)
    return out


def _stack_tensors(allocator: Allocator, tensors: list[Any], *, collate_fn_map: Any = None) -> Any:
    first = tensors[0]
    # Whatever is unusual or wrong is left to torch, along with the error messages.
    usual = (
        all(type(tensor) is torch.Tensor and not tensor.requires_grad for tensor in tensors)
        and is_ordinary(first)
        and first.is_contiguous()
        and len({(tensor.dtype, tensor.shape) for tensor in tensors}) == 1
    )
    if usual:
        return torch.stack(tensors, out=empty(allocator, (len(tensors), *first.shape), first.dtype))
    if isinstance(first, torch.Tensor) and is_ordinary(first):
        return torch.stack(tensors)  # In a worker, torch's handler would not promote mixed types.
    return torch_private.collate_tensors(tensors, collate_fn_map)


def _stack_arrays(allocator: Allocator, arrays: list[Any], *, collate_fn_map: Any = None) -> Any:
    shape, dtype = arrays[0].shape, arrays[0].dtype
    if dtype not in TORCH_TYPES or not all(
        isinstance(array, np.ndarray) and array.shape == shape and array.dtype == dtype
        for array in arrays
    ):
        return torch_private.collate_arrays(arrays, collate_fn_map)
    out = allocator.array((len(arrays), *shape), dtype)
    for row, array in enumerate(arrays):
        out[row] = array
    return torch.from_numpy(out)
