"""Carry any batch between processes: tensors and arrays in the slot, the rest in a pickle.

Tensors in a plain pickle go by value. torch's shared-memory machinery is never involved.
"""

import io
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from shardloader.loading.tensors import as_tensor, carrier_type, is_ordinary, map_leaves
from shardloader.mapping import address_of
from shardloader.ring.layout import SMALL_BYTES, Room
from shardloader.schema import Array

_INLINE_BYTES = 1024  # Metadata arrays this small go in the pickle and leave the slot's size alone.

# The bytes of one array: an offset into the slot, or the array itself where there was no room.
_Place = int | Array


def pack(batch: object, room: Room, *, for_device: bool = False) -> bytes:
    """With `for_device`, mark the tensors that a transfer is sure to replace."""
    file = io.BytesIO()
    _Packer(file, room, _movable(batch) if for_device else set()).dump(batch)
    return file.getvalue()


def unpack(
    packed: bytes, slot: Array | None, lease: Callable[[], Array | None], *, for_device: bool
) -> Any:
    """Rebuild a batch from views of `lease()`, where that gives one, or else copies of `slot`.

    `for_device` lends only marked tensors, so that pinned memory never reaches the user.
    """
    return _Unpacker(packed, slot, lease, for_device).load()


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO, room: Room, movable: set[int]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._room, self._movable = room, movable
        self._start = 0 if room.memory is None else address_of(room.memory)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            inline = value.nbytes < _INLINE_BYTES or value.dtype.hasobject
            if inline or self._room.spilled.get(address_of(value)) is value:
                return NotImplemented
            return self._reduce_array(value)
        if not (isinstance(value, torch.Tensor) and is_ordinary(value)):
            return NotImplemented
        if type(value) is torch.Tensor and not value.__dict__:
            return self._reduce_tensor(value, id(value) in self._movable)
        if not _is_simple_subclass(type(value)):
            return NotImplemented
        plain = value.as_subclass(torch.Tensor)
        if id(value) in self._movable:
            self._movable.add(id(plain))
        return _subclass, (plain, type(value)), value.__dict__, None, None, _set_attributes

    def _reduce_array(self, array: Array) -> Any:
        transposed = array.flags.f_contiguous and not array.flags.c_contiguous
        source = array.T if transposed else array
        target = self._room.array(source.shape, source.dtype)
        target[...] = source
        return _array, (self._place(target), target.shape, target.dtype, transposed)

    def _reduce_tensor(self, tensor: torch.Tensor, movable: bool) -> Any:
        order = None
        if not tensor.is_contiguous():  # Keep the memory format, such as channels_last.
            axes = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
            order = [axes.index(axis) for axis in range(tensor.ndim)]
            tensor = tensor.permute(axes)
        shape = tuple(tensor.shape)
        # Only collation draws on the room, and it leaves whole, contiguous tensors there.
        place: _Place | None = tensor.data_ptr() - self._start
        if not 0 <= tensor.data_ptr() - self._start < self._room.used:
            place = self._room.spilled.get(tensor.data_ptr())
        if place is None:
            place = self._copy_in(tensor, shape)
        return _tensor, (place, shape, _TYPE_NAMES[tensor.dtype], order, movable)

    def _copy_in(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> _Place:
        target = self._room.array(shape, carrier_type(tensor.dtype))
        as_tensor(target, tensor.dtype).copy_(tensor)
        return self._place(target)

    def _place(self, array: Array) -> _Place:
        return array if array.base is None else address_of(array) - self._start


class _Unpacker(pickle.Unpickler):
    def __init__(
        self, packed: bytes, slot: Array | None, lease: Callable[[], Array | None], for_device: bool
    ) -> None:
        super().__init__(io.BytesIO(packed))
        # Not bound to self: the memo would then close a cycle and keep the lease alive.
        self._cutter = _Cutter(slot, lease, for_device)

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in ("_array", "_tensor"):
            return getattr(self._cutter, name[1:])
        return super().find_class(module, name)


class _Cutter:
    def __init__(
        self, slot: Array | None, lease: Callable[[], Array | None], for_device: bool
    ) -> None:
        self._slot, self._lease, self._for_device = slot, lease, for_device

    def array(
        self, place: _Place, shape: tuple[int, ...], dtype: np.dtype[Any], transposed: bool
    ) -> Array:
        array = self._cut(place, shape, dtype, movable=False)
        return array.T if transposed else array

    def tensor(
        self,
        place: _Place,
        shape: tuple[int, ...],
        name: str,
        order: list[int] | None,
        movable: bool,
    ) -> torch.Tensor:
        dtype = getattr(torch, name)
        tensor = as_tensor(self._cut(place, shape, carrier_type(dtype), movable), dtype)
        return tensor if order is None else tensor.permute(order)

    def _cut(
        self, place: _Place, shape: tuple[int, ...], dtype: np.dtype[Any], movable: bool
    ) -> Array:
        if not isinstance(place, int):
            return place
        view: Array = np.ndarray(shape, dtype, self._slot, place)
        lend = movable if self._for_device else view.nbytes >= SMALL_BYTES
        if lend and (lease := self._lease()) is not None:
            return np.ndarray(shape, dtype, lease, place)
        return view.copy()


def _array(*_: object) -> None:
    """Stands in the pickle for _Cutter.array."""


def _tensor(*_: object) -> None:
    """Stands in the pickle for _Cutter.tensor."""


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
    leaves: list[object] = []
    map_leaves(batch, lambda leaf: leaves.append(leaf) or leaf)  # type: ignore[func-returns-value]
    transparent = torch.Tensor | np.ndarray | np.generic | int | float | None
    if all(isinstance(leaf, transparent) for leaf in leaves):
        return {id(leaf) for leaf in leaves}
    return set()  # An opaque object might hold on to any of the tensors.


_TYPE_NAMES = {dtype: name for name, dtype in vars(torch).items() if isinstance(dtype, torch.dtype)}
