"""From mapped shards to tensors in one copy, which also crops, pads and casts."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from shardloader.loading.collation import Padding, shapes_tensor
from shardloader.loading.tensors import NUMPY_TYPES, TORCH_TYPES, empty
from shardloader.ring.layout import Room, aligned
from shardloader.schema import Field, shape_key
from shardloader.shards.reader import SMALL_ROW_BYTES, Selection

_WIDENED = {"uint16": "int32", "uint32": "int64"}  # torch can hardly compute on these.


def delivered_type(field: Field) -> np.dtype[Any]:
    return np.dtype(_WIDENED.get(field.dtype, field.dtype))


@dataclass(frozen=True)
class Crop:
    """One box for each sample, cut from the last axes of the `spatial` fields."""

    spatial: frozenset[str]
    size: tuple[int, ...]
    origins: Sequence[Sequence[int]] = ()

    def shape(self, whole: tuple[int, ...]) -> tuple[int, ...]:
        return whole[: -len(self.size)] + self.size

    def box(self, row: int) -> tuple[Any, ...]:
        axes = zip(self.origins[row], self.size, strict=True)
        return (..., *(slice(first, first + width) for first, width in axes))


class FieldReader:
    def __init__(self, fields: Mapping[str, Field], padding: Padding) -> None:
        self._fields, self._padding = fields, padding
        self._types = {name: delivered_type(f) for name, f in fields.items() if not f.is_text}
        # The fields that can be moved as plain bytes, unless they are cropped or cast.
        self._verbatim = {
            name: field.max_shape
            for name, field in fields.items()
            if not (field.is_text or field.varies or field.dtype in _WIDENED)
        }

    def batch(
        self,
        selection: Selection,
        room: Room,
        casts: Mapping[str, torch.dtype],
        crop: Crop | None = None,
    ) -> dict[str, Any]:
        batch: dict[str, Any] = {}
        for name, field in self._fields.items():
            cropped = crop if crop and name in crop.spatial else None
            if name in self._verbatim and not cropped and name not in casts:
                out = room.array((len(selection), *self._verbatim[name]), self._types[name])
                selection.gather(name, out=out)
                batch[name] = torch.from_numpy(out)
            elif field.is_text:
                batch[name] = selection.texts(name)
            else:
                batch[name], shapes = self._convert(selection, name, room, casts.get(name), cropped)
                if field.varies:
                    batch[shape_key(name)] = shapes_tensor(shapes, room)
        return batch

    @property
    def all_small(self) -> bool:
        return all(not f.varies and f.max_nbytes < SMALL_ROW_BYTES for f in self._fields.values())

    def small_batches(
        self, selection: Selection, sizes: Sequence[int], casts: Mapping[str, torch.dtype]
    ) -> Iterator[dict[str, Any]]:
        """Consecutive batches of `all_small` fields. Locating them together is most of the gain."""
        cutters = [(name, self._cutter(selection, name, casts.get(name))) for name in self._fields]
        spans = map(slice, accumulate(sizes, initial=0), accumulate(sizes))
        return ({name: cut(span) for name, cut in cutters} for span in spans)

    def _cutter(
        self, selection: Selection, name: str, cast: torch.dtype | None
    ) -> Callable[[slice], Any]:
        field = self._fields[name]
        if field.is_text:
            return selection.texts(name).__getitem__
        dtype = cast or TORCH_TYPES[self._types[name]]

        def cut(span: slice) -> torch.Tensor:
            tensor = torch.from_numpy(selection.gather(name, span))
            return tensor if tensor.dtype is dtype else tensor.to(dtype)

        return cut

    def sample(self, selection: Selection, crop: Crop | None = None) -> dict[str, Any]:
        """The one sample of `selection`, in memory of its own."""
        batch = self.batch(selection, Room(), {}, crop)
        return {name: batch[name][0] for name in self._fields}

    def max_bytes(
        self, batch_size: int, casts: Mapping[str, torch.dtype], crop: Crop | None = None
    ) -> int:
        total = 0
        for name, dtype in self._types.items():
            field = self._fields[name]
            shape = (
                crop.shape(field.max_shape) if crop and name in crop.spatial else field.max_shape
            )
            total += aligned(batch_size * math.prod(shape) * casts.get(name, dtype).itemsize)
            total += aligned(batch_size * len(shape) * 8) if field.varies else 0
        return total

    def _convert(
        self,
        selection: Selection,
        name: str,
        room: Room,
        cast: torch.dtype | None,
        crop: Crop | None,
    ) -> tuple[torch.Tensor, list[tuple[int, ...]]]:
        if cast is not None and cast not in NUMPY_TYPES:  # Only torch can make a bfloat16.
            wide = torch.float32 if cast.is_floating_point else None
            tensor, shapes = self._convert(selection, name, Room(), wide, crop)
            return empty(room, tuple(tensor.shape), cast).copy_(tensor), shapes
        dtype = self._types[name] if cast is None else NUMPY_TYPES[cast]
        field = self._fields[name]
        if not (crop or field.varies) and field.max_nbytes < SMALL_ROW_BYTES:
            stored = np.empty((len(selection), *field.max_shape), field.dtype)
            selection.gather(name, out=stored)
            out = room.array(stored.shape, dtype)
            out[...] = stored
            return torch.from_numpy(out), []
        views = selection.views(name)
        shapes = [crop.shape(view.shape) if crop else view.shape for view in views]
        if crop:
            views = [view[crop.box(row)] for row, view in enumerate(views)]
        out = room.array((len(views), *self._padding.common_shape(name, shapes)), dtype)
        for row, view in enumerate(views):
            self._padding.place(name, out[row, ...], view)
        return torch.from_numpy(out), shapes
