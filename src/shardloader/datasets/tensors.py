"""Tensors over an allocator's memory, and a walk over the containers of a batch."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence, Sequence
from typing import Any

import numpy as np
import torch

from shardloader.ring.allocator import Allocator, aligned
from shardloader.schema import NUMBER_TYPES, Array

NUMPY_TYPES: dict[torch.dtype, np.dtype[Any]] = {
    getattr(torch, name): np.dtype(name) for name in NUMBER_TYPES
}
TORCH_TYPES = {numpy_type: torch_type for torch_type, numpy_type in NUMPY_TYPES.items()}
_MAX_PARTS = 64  # A sample with more is made of small things, such as a list of tokens.
_SAME_WIDTH = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def carrier_type(dtype: torch.dtype) -> np.dtype[Any]:
    """The NumPy type that holds `dtype`'s bits: itself, or integers for the likes of bfloat16."""
    return NUMPY_TYPES[dtype] if dtype in NUMPY_TYPES else _SAME_WIDTH[dtype.itemsize]


def as_tensor(carrier: Array, dtype: torch.dtype) -> torch.Tensor:
    """The tensor's storage is just this array, and keeps it alive."""
    tensor = torch.from_numpy(carrier)
    return tensor if tensor.dtype is dtype else tensor.view(dtype)


def empty(allocator: Allocator, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return as_tensor(allocator.array(shape, carrier_type(dtype)), dtype)


def stacked_bytes(samples: Any) -> int:
    """The room for default_collate's tensors, judged by the first sample. It may be too little."""
    if type(samples) is not list or not samples:
        return 0
    nbytes, parts = 0, samples[:1]
    for part in parts:  # The list grows while it is walked.
        if type(part) is np.ndarray or (type(part) is torch.Tensor and is_ordinary(part)):
            nbytes += aligned(part.nbytes * len(samples))
        elif type(part) in (int, float):
            nbytes += aligned(8 * len(samples))
        elif type(part) in (dict, list, tuple) and len(parts) + len(part) < _MAX_PARTS:
            parts += part.values() if type(part) is dict else part
    return nbytes


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its bytes, type and shape say everything about its values."""
    return (
        tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested)
    )


def plain_tensor(value: Any) -> torch.Tensor:
    """An array or any tensor, as a tensor without a subclass or a gradient."""
    if type(value) is torch.Tensor and not value.requires_grad:
        return value
    if isinstance(value, torch.Tensor):
        return value.as_subclass(torch.Tensor).detach()
    return torch.from_numpy(np.require(value, None, ["C", "W"]))  # np.flip gives negative strides.


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, of the same types, with `function` applied to what they hold."""
    if isinstance(value, str | bytes | bytearray | range):
        return value
    # Tensors, and the likes of PackedSequence, know best how to move themselves.
    if not isinstance(value, Mapping) and (hasattr(value, "to") or hasattr(value, "pin_memory")):
        return function(value)
    if isinstance(value, MutableMapping | MutableSequence):
        clone = copy.copy(value)
        for key, item in value.items() if isinstance(value, MutableMapping) else enumerate(value):
            if (mapped := map_leaves(item, function)) is not item:
                clone[key] = mapped
        return clone
    if isinstance(value, Mapping):
        return _rebuilt(value, {key: map_leaves(item, function) for key, item in value.items()})
    if isinstance(value, Sequence):
        return _rebuilt(value, [map_leaves(item, function) for item in value])
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        record = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(record, field.name, map_leaves(getattr(value, field.name), function))
        return record
    return function(value)


def _rebuilt(original: Any, items: Any) -> Any:
    try:
        return type(original)(*items) if hasattr(original, "_fields") else type(original)(items)
    except TypeError:
        return items
