"""Carry any batch between processes: its arrays in the slot, and its structure in a pickle.

A large pickle, as of long texts or bytes, goes into the slot too. torch's shared-memory
machinery is never involved.
"""

import io
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeAlias

import numpy as np
import torch

from shardloader.datasets.tensors import as_tensor, carrier_type, is_ordinary, map_leaves
from shardloader.mapping import address_of
from shardloader.ring.allocator import ALIGNMENT, SMALL_BYTES, WorkerAllocator, aligned
from shardloader.schema import Array

_INLINE_BYTES = 1024  # Metadata arrays this small go in the pickle and leave the slot's size alone.
# Stands in the pickle for an array's bytes, which `unpack` hands to pickle.loads in order.
_BYTES = pickle.PickleBuffer(bytearray())
_TYPE_NAMES = {dtype: name for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}

_Part: TypeAlias = torch.Tensor | Array
# Offset and size in the slot, and whether the training process may use it there.
_Extent: TypeAlias = tuple[int, int, bool]
# The pickle, or where it lies; and where each array lies.
Packed: TypeAlias = tuple[bytes | _Extent, list[_Extent]]


def pack(batch: object, filled: WorkerAllocator, *, for_device: bool) -> Packed:
    """Move into the slot what is not there yet. `filled` says how much of it is taken.

    With `for_device`, only tensors that a transfer is sure to replace may be lent, so that pinned
    memory never reaches the user.
    """
    file = io.BytesIO()
    pickler = _Pickler(file, _movable(batch) if for_device else None)
    pickler.dump(batch)
    parts, lendable = pickler.parts, pickler.lendable
    is_large = file.tell() >= SMALL_BYTES
    if is_large:
        parts.append(np.frombuffer(file.getbuffer(), np.uint8))
        lendable.append(False)
    offsets = _place(parts, filled)
    extents = [
        (offset, part.nbytes, lend)
        for offset, part, lend in zip(offsets, parts, lendable, strict=True)
    ]
    return extents.pop() if is_large else file.getvalue(), extents


def unpack(packed: Packed, slot: Array, lease: Array | None) -> Any:
    """Rebuild a batch from views of `lease` where that is allowed, and else copies of `slot`."""
    structure, extents = packed
    buffers = [
        lease[offset : offset + nbytes]
        if lend and lease is not None
        else _aligned_copy(slot[offset : offset + nbytes])
        for offset, nbytes, lend in extents
    ]
    if isinstance(structure, bytes):
        return pickle.loads(structure, buffers=buffers)
    offset, nbytes, _ = structure
    return pickle.loads(slot.data[offset : offset + nbytes], buffers=buffers)


def _aligned_copy(data: Array) -> Array:
    """Aligned as torch's tensors are, since a matrix product's last bits can depend on that."""
    room = np.empty(len(data) + ALIGNMENT, np.uint8)
    start = -address_of(room) % ALIGNMENT
    copy = room[start : start + len(data)]
    copy[...] = data
    return copy


def is_worth_lending(packed: Packed) -> bool:
    return any(lend for _, _, lend in packed[1])


def _place(parts: list[_Part], filled: WorkerAllocator) -> list[int]:
    """Each part's offset in the slot, after copying those that lay elsewhere."""
    slot, end = filled.slot, filled.used
    start = address_of(slot)
    found = [_offset_within(part, start, end) for part in parts]
    needed = end + sum(
        aligned(part.nbytes) for part, offset in zip(parts, found, strict=True) if offset is None
    )
    if needed > len(slot):
        parts = [_detached(part, start, end) for part in parts]
        needed = max(needed, sum(aligned(part.nbytes) for part in parts))
        filled.enlarge(needed)
        slot, end, found = filled.slot, 0, [None] * len(parts)
    filled.pages.reserve(needed)
    offsets = []
    for part, offset in zip(parts, found, strict=True):
        if offset is None:
            offset, end = end, end + aligned(part.nbytes)
            _copy(part, slot, offset)
        offsets.append(offset)
    return offsets


def _address(part: _Part) -> int:
    return part.data_ptr() if isinstance(part, torch.Tensor) else address_of(part)


def _offset_within(part: _Part, start: int, nbytes: int) -> int | None:
    """Only if its bytes there are its values in order: a collate handler may return any view."""
    if isinstance(part, torch.Tensor):
        in_order = part.is_contiguous() and not (part.is_conj() or part.is_neg())
    else:
        in_order = part.flags.c_contiguous
    offset = _address(part) - start
    return offset if in_order and 0 <= offset < nbytes else None


def _detached(part: _Part, start: int, nbytes: int) -> _Part:
    """A part that no longer depends on the slot."""
    if not 0 <= _address(part) - start < nbytes:
        return part
    return part.clone() if isinstance(part, torch.Tensor) else part.copy()


def _copy(part: _Part, slot: Array, offset: int) -> None:
    if not part.nbytes:
        return
    if isinstance(part, torch.Tensor):
        carrier = np.ndarray(part.shape, carrier_type(part.dtype), slot, offset)
        as_tensor(carrier, part.dtype).copy_(part)
    else:
        np.ndarray(part.shape, part.dtype, slot, offset)[...] = part


class _Pickler(pickle.Pickler):
    """Sets tensors and arrays aside in `parts`. `movable` holds ids, if there is a device."""

    def __init__(self, file: io.BytesIO, movable: set[int] | None) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL, buffer_callback=_stays_in_pickle)
        self.parts: list[_Part] = []
        self.lendable: list[bool] = []
        self._movable = movable
        self.dispatch_table = _registered_reducers()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            if value.nbytes < _INLINE_BYTES or value.dtype.hasobject or not value.dtype.isnative:
                # By the stock loader's protocol, which gives writable arrays in native byte order.
                return value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
            return self._reduce_array(value)
        if not (isinstance(value, torch.Tensor) and is_ordinary(value)):
            return NotImplemented
        if type(value) is torch.Tensor and not value.__dict__:
            return self._reduce_tensor(value)
        if not _is_simple_subclass(type(value)):
            return NotImplemented
        plain = value.as_subclass(torch.Tensor)
        if self._movable and id(value) in self._movable:
            self._movable.add(id(plain))
        return _subclass, (plain, type(value)), value.__dict__, None, None, _set_attributes

    def _reduce_array(self, array: Array) -> Any:
        transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        array = array.T if transposed else array
        self.parts.append(array)
        self.lendable.append(self._movable is None and array.nbytes >= SMALL_BYTES)
        return _array, (_BYTES, array.shape, array.dtype, transposed)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if self._movable is None:
            self.lendable.append(tensor.nbytes >= SMALL_BYTES)
        else:
            self.lendable.append(id(tensor) in self._movable and tensor.nbytes > 0)
        shape, strides = tuple(tensor.shape), tensor.stride()
        if not tensor.is_contiguous():  # Keep the memory format, such as channels_last.
            axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            tensor = tensor.permute(axes)
            if not tensor.is_contiguous():  # It has gaps or overlaps, which the copy will not.
                dense = torch.empty(tensor.shape, device="meta").stride()
                strides = tuple(dense[axes.index(axis)] for axis in range(tensor.ndim))
        self.parts.append(tensor)
        # Even the stride of an axis of size 1 counts: it chooses a convolution's algorithm.
        return _tensor, (_BYTES, shape, _TYPE_NAMES[tensor.dtype], strides)


def _registered_reducers() -> dict[Any, Any]:
    """Those that multiprocessing would use, but for torch's, which make shared segments."""
    reducers = ForkingPickler(io.BytesIO()).dispatch_table
    return {kind: reducer for kind, reducer in reducers.items() if not _is_torchs(reducer)}


def _is_torchs(reducer: Any) -> bool:
    return getattr(reducer, "__module__", None) == "torch.multiprocessing.reductions"


def _stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
    return buffer is not _BYTES


def _array(data: Array, shape: tuple[int, ...], dtype: np.dtype[Any], transposed: bool) -> Array:
    array: Array = np.ndarray(shape, dtype, data)
    return array.T if transposed else array


def _tensor(
    data: Array, shape: tuple[int, ...], type_name: str, strides: tuple[int, ...]
) -> torch.Tensor:
    dtype = getattr(torch, type_name)
    steps = [stride * dtype.itemsize for stride in strides] if len(data) else None
    return as_tensor(np.ndarray(shape, carrier_type(dtype), data, 0, steps), dtype)


def _subclass(plain: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    return plain.as_subclass(kind)


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    tensor.__dict__.update(attributes)


def _is_simple_subclass(kind: Any) -> bool:
    """Like MONAI's MetaTensor: ordinary data plus attributes. Others pickle their own way."""
    hooks = ("__reduce_ex__", "__torch_dispatch__", "__setstate__", "__getstate__")
    inherited = all(
        getattr(kind, hook, None) is getattr(torch.Tensor, hook, None) for hook in hooks
    )
    return inherited and not hasattr(kind, "__slots__")


def _movable(batch: object) -> set[int]:
    """The ids of the leaves that a transfer to a device is sure to replace, if they are tensors."""
    leaves: list[object] = []

    def collect(leaf: object) -> object:
        leaves.append(leaf)
        return leaf

    map_leaves(batch, collect)
    transparent = torch.Tensor | np.ndarray | np.generic | int | float | None
    if all(isinstance(leaf, transparent) for leaf in leaves):
        return {id(leaf) for leaf in leaves}
    return set()  # An opaque object might hold on to any of the tensors.
