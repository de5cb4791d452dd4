"""Read samples by offset from mapped shards. Arrow and HDF5 take the same path."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from shardloader.kernels import streaming
from shardloader.schema import Array, Field, Value
from shardloader.shards.columns import NO_AXIS, element_type
from shardloader.shards.decoding import DECODERS, Decoder
from shardloader.shards.encodings.cache import RecentChunks
from shardloader.shards.encodings.pictures import Picture
from shardloader.shards.located import SMALL_ROW_BYTES, LocatedRows, Locator, RowBytes
from shardloader.shards.manifest import Manifest, Shard
from shardloader.shards.samples import ALL, Box, Shape, StoredBoxes, copy_array, first_value, whole
from shardloader.storage.locations import as_store
from shardloader.storage.stores import Store

# Small rows are gathered through a buffer of this size, which stays in the CPU's cache.
_GATHER_BYTES = 256 << 10


class ShardReader:
    """The samples of `shards` (default: all) in order, with the fields that they share."""

    def __init__(
        self, folder: Path | Store, manifest: Manifest, shards: Sequence[Shard] | None = None
    ) -> None:
        shards = manifest.shards if shards is None else shards
        self.fields = {
            name: field
            for name, field in manifest.fields.items()
            if all(name in shard.extents for shard in shards)
        }
        self.locator = Locator(as_store(folder), shards, self.fields)
        self.files, self.sample_bytes = self.locator.files, self.locator.sample_bytes
        self.recent_chunks = RecentChunks()

    def __len__(self) -> int:
        return self.locator.samples

    def mean_bytes(self, name: str) -> int:
        """What one sample's values of this field take on average, as stored."""
        return int(self.locator.lengths[name, "values"].sum()) // max(self.locator.samples, 1)

    def select(self, indices: Array) -> Selection:
        """`indices` is int64, each from 0 to len - 1. The caller has checked that."""
        return Selection(self, indices)

    def value(self, name: str, index: int) -> Value:
        return first_value(self._one(index), name, self.fields[name])

    def key(self, index: int) -> Value | None:
        has_keys = "key" in self.fields and self.fields["key"].is_text
        return self.value("key", index) if has_keys else None

    def storable(self, name: str, index: int) -> Value | Picture:
        """The value as a ShardWriter should get it: a picture still as its file's bytes."""
        picture = self._one(index).picture_file(name, 0)
        return self.value(name, index) if picture is None else picture

    def _one(self, index: int) -> Selection:
        return self.select(np.array([range(self.locator.samples)[index]], np.int64))


class Selection:
    """Some samples, located and mapped. Each field is located once, when it is first read."""

    def __init__(self, reader: ShardReader, indices: Array) -> None:
        self._fields, self._recent_chunks = reader.fields, reader.recent_chunks
        self._rows = LocatedRows(reader.locator, indices, reader.key)
        self._arrays: dict[str, list[Array]] = {}
        self._fixed_starts: dict[str, Array] = {}
        self._decoders: dict[str, Decoder] = {}
        self._expected: dict[tuple[str, int], Box] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def shapes(self, name: str) -> list[Shape]:
        field = self._fields[name]
        if not field.varies:
            return [field.max_shape] * len(self)
        if field.is_encoded:
            return list(map(self._decoder(name).shape, range(len(self))))
        return [view.shape for view in self._views(name)]

    def stored_boxes(self, name: str, boxes: dict[int, Box]) -> StoredBoxes:
        return [(self, boxes)]

    def expect(self, name: str, boxes: dict[int, Box]) -> None:
        if not self._rows.wants_ranges:
            return
        new = {row: box for row, box in boxes.items() if self._expected.get((name, row)) != box}
        if new:
            self._rows.require(self._bytes_under(name, new))
            self._expected.update(((name, row), box) for row, box in new.items())

    def prefetch(self, name: str, boxes: dict[int, Box]) -> None:
        if self._rows.wants_ranges and boxes:
            self._rows.prefetch(self._bytes_under(name, boxes))
            self.check(name)  # Which fetches the checksums.

    def copy_box(self, name: str, row: int, box: Box, out: Array) -> None:
        self.expect(name, {row: box})
        if self._fields[name].is_encoded:
            self._decoder(name).copy_box(row, box, out)
        else:
            copy_array(out, self._view(name, row, box))

    def read_box(self, name: str, row: int, box: Box) -> Array:
        self.expect(name, {row: box})
        if self._fields[name].is_encoded:
            return self._decoder(name).read_box(row, box)
        return self._view(name, row, box)

    def read_reduced(self, name: str, row: int, box: Box, at_least: tuple[int, int]) -> Array:
        if not self._fields[name].is_encoded:
            return self.read_box(name, row, box)
        self.expect(name, {row: box})
        return self._decoder(name).read_reduced(row, box, at_least)

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        field, window = self._fields[name], self._rows.window
        if field.is_encoded:
            return self._gather_decoded(name, range(len(self))[span], out)
        width, starts = field.max_nbytes, self._located(name)[span]
        if out is None and width < SMALL_ROW_BYTES:
            return window.rows(width)[starts].view(field.dtype).reshape(-1, *field.max_shape)
        streams = out is not None and streaming.pays(width, len(starts))
        if out is None:
            out = np.empty((len(starts), *field.max_shape), field.dtype)
        target = out.reshape(-1).view(np.uint8)
        if streams:
            streaming.copy_rows(window.bytes, starts, width, target)
            return out
        if width >= SMALL_ROW_BYTES:
            source, into = window.bytes.data, target.data
            for done, start in zip(range(0, len(into), width), starts.tolist(), strict=True):
                into[done : done + width] = source[start : start + width]
            return out
        rows, at_once = window.rows(width), _GATHER_BYTES // width
        for first in range(0, len(starts), at_once):
            gathered = rows[starts[first : first + at_once]].view(np.uint8)
            target[first * width : (first + at_once) * width] = gathered
        return out

    def texts(self, name: str, span: slice = ALL) -> list[str] | list[bytes]:
        self.check(name)
        starts, sizes = self._rows.ragged(name, 1, span)
        self._rows.require(RowBytes(span, starts, sizes))
        memory = self._rows.window.bytes.data
        spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
        if self._fields[name].dtype == "bytes":
            return [bytes(memory[start:end]) for start, end in spans]
        texts = []
        try:
            for start, end in spans:
                texts.append(str(memory[start:end], "utf-8"))
        except UnicodeDecodeError:
            row = range(len(self))[span][len(texts)]
            raise self._rows.damaged(name, row, "text that is not UTF-8") from None
        return texts

    def check(self, name: str) -> None:
        self._rows.check(name, self._fields[name])

    def _views(self, name: str) -> list[Array]:
        """For a raw field, each sample's array as a view of its file."""
        if name not in self._arrays:
            self.check(name)
            field = self._fields[name]
            dtype = element_type(field)
            starts, sizes = self._rows.values(name, field)
            if field.varies:
                shapes = self._shapes(name, field, sizes // dtype.itemsize)
            else:
                shapes = [field.max_shape] * len(starts)
            memory = self._rows.window.bytes
            pairs = zip(shapes, starts.tolist(), strict=True)
            self._arrays[name] = [np.ndarray(shape, dtype, memory, start) for shape, start in pairs]
        return self._arrays[name]

    def picture_file(self, name: str, row: int) -> Picture | None:
        """The sample as a JPEG or PNG file, if it is stored as one."""
        if self._fields[name].encoding.name != "picture":
            return None
        self.expect(name, {row: ()})
        return self._decoder(name).picture_file(row)

    def _bytes_under(self, name: str, boxes: dict[int, Box]) -> RowBytes:
        field, rows = self._fields[name], np.array(list(boxes))
        if field.is_encoded:
            return self._decoder(name).bytes_under(boxes)
        if any(boxes.values()):
            views = {row: self._view(name, row, box) for row, box in boxes.items()}
            return self._rows.bytes_under(views)
        span = slice(rows.min(), rows.max() + 1)
        starts, sizes = self._rows.values(name, field, span)
        return RowBytes(rows, starts[rows - span.start], sizes[rows - span.start])

    def _decoder(self, name: str) -> Decoder:
        if name not in self._decoders:
            field = self._fields[name]
            decoder_type = DECODERS[field.encoding.name]
            self._decoders[name] = decoder_type(self._rows, name, field, self._recent_chunks)
        return self._decoders[name]

    def _view(self, name: str, row: int, box: Box) -> Array:
        view = self._views(name)[row]
        return view[box] if box else view

    def _gather_decoded(self, name: str, rows: range, out: Array | None) -> Array:
        field = self._fields[name]
        if out is None:
            out = np.empty((len(rows), *field.max_shape), field.dtype)
        box = whole(field.max_shape)
        self.expect(name, dict.fromkeys(rows, box))
        for row, target in zip(rows, out, strict=True):
            self.copy_box(name, row, box, target)
        return out

    def _located(self, name: str) -> Array:
        """Where each sample of a fixed-shape field starts. All of them are about to be read."""
        if name not in self._fixed_starts:
            self.check(name)
            width = self._fields[name].max_nbytes
            starts = self._rows.starts(name, "values", width)
            self._rows.require(RowBytes(ALL, starts, width))
            self._fixed_starts[name] = starts  # Only now, since requiring may fail.
        return self._fixed_starts[name]

    def _shapes(self, name: str, field: Field, sizes: Array) -> list[Shape]:
        stored = self._rows.shapes(name, field)
        shapes = [tuple(size for size in row if size != NO_AXIS) for row in stored.tolist()]
        fits = ((stored >= NO_AXIS) & (stored <= field.max_shape)).tolist()
        for row, (shape, size) in enumerate(zip(shapes, sizes.tolist(), strict=True)):
            if not all(fits[row]) or math.prod(shape) != size:
                raise self._rows.damaged(name, row, f"the shape {shape} for {size} values")
        return shapes
