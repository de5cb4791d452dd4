"""Read boxes of an encoded field. No byte is used before a checksum has vouched for it.

header's checksum -> shape, options, and the checksum of the content
content           -> a picture's bytes; or the index, with each chunk's place and checksum
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from shardloader.kernels import compiling
from shardloader.schema import Array, Field
from shardloader.shards.columns import INDEX_ROW_BYTES, NO_AXIS, header_checksum, header_width
from shardloader.shards.encodings.cache import RecentChunks
from shardloader.shards.encodings.chunks import Chunking
from shardloader.shards.encodings.pictures import Form, Picture
from shardloader.shards.located import LocatedRows, RowBytes
from shardloader.shards.samples import Box, Shape, copy_array, whole


class _Header(NamedTuple):
    shape: Shape
    checksum: int
    options: list[int]


class Decoder(ABC):
    """One encoded field of some located samples. The methods are those of `Samples`.

    Before a box is read, the caller requires its `bytes_under`.
    """

    def __init__(self, rows: LocatedRows, name: str, field: Field, recent: RecentChunks) -> None:
        self._rows, self._name, self._field, self._recent = rows, name, field, recent
        self._dtype, self._codec = np.dtype(field.dtype), str(field.encoding.codec)
        self._memory = rows.window.bytes.data
        self._shape_rows, width = rows.shapes(name, field), header_width(field)
        self._header_rows = rows.integers(name, "header", 8 * width, width).view(np.uint64)
        self._headers: dict[int, _Header] = {}

    def shape(self, row: int) -> Shape:
        return self._header(row).shape

    @abstractmethod
    def bytes_under(self, boxes: dict[int, Box]) -> RowBytes: ...

    @abstractmethod
    def copy_box(self, row: int, box: Box, out: Array) -> None: ...

    @abstractmethod
    def read_box(self, row: int, box: Box) -> Array: ...

    def read_reduced(self, row: int, box: Box, at_least: tuple[int, int]) -> Array:
        return self.read_box(row, box)

    def picture_file(self, row: int) -> Picture | None:
        return None

    def _header(self, row: int) -> _Header:
        if row not in self._headers:
            sizes, header = self._shape_rows[row], self._header_rows[row]
            expected, checksum, *options = header.tolist()
            if header_checksum(sizes, header) != expected:
                raise self._rows.damaged(self._name, row, "a header that fails its checksum")
            shape = tuple(size for size in sizes.tolist() if size != NO_AXIS)
            fits = all(
                0 <= n <= most for n, most in zip(shape, self._field.max_shape, strict=False)
            )
            if not fits or not (self._field.varies or shape == self._field.max_shape):
                raise self._rows.damaged(self._name, row, f"the unexpected shape {shape}")
            self._headers[row] = _Header(shape, checksum, options)
        return self._headers[row]

    def _contents(self, rows: list[int], itemsize: int, column: str) -> RowBytes:
        spans = np.array([self._span(row, itemsize, column) for row in rows], np.int64)
        return RowBytes(np.array(rows), spans[:, 0], spans[:, 1])

    def _content(self, row: int, itemsize: int, column: str, what: str) -> memoryview:
        start, size = self._span(row, itemsize, column)
        content = self._memory[start : start + size]
        if xxh3_64_intdigest(content) != self._header(row).checksum:
            raise ValueError(f"{what} that fails its checksum")
        return content

    def _span(self, row: int, itemsize: int, column: str) -> tuple[int, int]:
        starts, sizes = self._rows.ragged(self._name, itemsize, slice(row, row + 1), column)
        return int(starts[0]), int(sizes[0])

    @contextmanager
    def _blaming(self, row: int) -> Iterator[None]:
        try:
            yield
        except (IndexError, ValueError) as error:
            raise self._rows.damaged(self._name, row, str(error)) from None


class ChunkDecoder(Decoder):
    def __init__(self, rows: LocatedRows, name: str, field: Field, recent: RecentChunks) -> None:
        super().__init__(rows, name, field, recent)
        self._origins = rows.starts(name, "values", 0)
        self._limits = rows.lengths(name, "values")
        self._indexes: dict[int, tuple[Chunking, Array]] = {}

    def bytes_under(self, boxes: dict[int, Box]) -> RowBytes:
        self._rows.require(self._contents(list(boxes), INDEX_ROW_BYTES, "index"))
        entries = []
        for row, box in boxes.items():
            with self._blaming(row):
                chunking, index = self._index(row)
                box = box or whole(chunking.shape)
                numbers = [number for number, _, _ in chunking.pieces(box)]
                entries.append(index[[*numbers, *chunking.level_numbers(box)]])
        rows = np.repeat(list(boxes), list(map(len, entries)))
        starts, sizes, _ = np.concatenate(entries).view(np.int64).T
        return RowBytes(rows, starts + self._origins[rows], sizes)

    def copy_box(self, row: int, box: Box, out: Array) -> None:
        if not box:  # A lone number is stored with one axis.
            box, out = (slice(0, 1),), out[np.newaxis]
        with self._blaming(row):
            chunking, _ = self._index(row)
            numbers = chunking.level_numbers(box)
            if len(numbers) <= 1:
                self._copy_chunks(row, box, out, self._levels(row, numbers[0]) if numbers else None)
                return
            for offset, number in enumerate(numbers):
                channel = slice(box[0].start + offset, box[0].start + offset + 1)
                levels = self._levels(row, number)
                self._copy_chunks(row, (channel, *box[1:]), out[offset : offset + 1], levels)

    def read_box(self, row: int, box: Box) -> Array:
        out = np.empty([side.stop - side.start for side in box], self._dtype)
        self.copy_box(row, box, out)
        out.flags.writeable = False
        return out

    def _index(self, row: int) -> tuple[Chunking, Array]:
        """Its rows are a chunk's start within the `values` column, its size and its checksum."""
        if row not in self._indexes:
            shape, _, options = self._header(row)
            chunking = Chunking.from_options(shape, self._dtype, options)
            content = self._content(row, INDEX_ROW_BYTES, "index", "a chunk index")
            index = np.frombuffer(content, np.uint64).reshape(-1, 3)
            if len(index) != chunking.total:
                raise ValueError(f"{len(index)} chunks instead of {chunking.total}")
            limit = np.uint64(self._limits[row])
            if ((index[:, 0] > limit) | (index[:, 1] > limit - index[:, 0])).any():
                raise ValueError("a chunk out of bounds")
            self._indexes[row] = chunking, index
        return self._indexes[row]

    def _copy_chunks(self, row: int, box: Box, out: Array, levels: Array | None) -> None:
        chunking, _ = self._indexes[row]
        if not (pieces := chunking.pieces(box)):
            return
        checksums, packed = self._checked(row, [number for number, _, _ in pieces])
        form = (chunking.stored_dtype.char, chunking.chunk_shape, chunking.differences)

        def chunk(checksum: int) -> Array:
            key = (checksum, form)
            return self._recent.get(key, chunking.unpack_chunk, packed[checksum], self._codec)

        def values(stored: Array) -> Array:
            return stored if levels is None else levels.take(stored)

        # Masks and the air around a head are mostly one empty chunk. One fill serves them all.
        background, count = Counter(checksums).most_common(1)[0]
        filled = count > max(len(pieces) // 4, 1) and _is_uniform(chunk(background))
        if filled:
            out[...] = values(chunk(background).reshape(-1)[:1])
        scatter = _scatter(chunking, levels, out)
        for checksum, (_, in_chunk, in_box) in zip(checksums, pieces, strict=True):
            if filled and checksum == background:
                continue
            if scatter:
                key, unpack = (checksum, form, "planes"), chunking.unpack_planes
                planes = self._recent.get(key, unpack, packed[checksum], self._codec)
                scatter(planes, in_chunk, in_box)
            else:
                out[in_box] = values(chunk(checksum)[in_chunk])

    def _levels(self, row: int, number: int) -> Array:
        chunking, _ = self._indexes[row]
        (checksum,), packed = self._checked(row, [number])
        key = (checksum, self._dtype, chunking.level_shape)
        return self._recent.get(key, chunking.unpack_levels, packed[checksum], self._codec)

    def _checked(self, row: int, numbers: list[int]) -> tuple[list[int], dict[int, memoryview]]:
        """These chunks' checksums, and the bytes that have each."""
        values = self._memory[int(self._origins[row]) :]
        checksums, packed = [], {}
        for start, size, checksum in self._indexes[row][1][numbers].tolist():
            packed[checksum] = chunk = values[start : start + size]
            if xxh3_64_intdigest(chunk) != checksum:
                raise ValueError("a chunk that fails its checksum")
            checksums.append(checksum)
        return checksums, packed


def _scatter(chunking: Chunking, levels: Array | None, out: Array) -> Callable[..., None] | None:
    """The kernel, where it is at hand and beats NumPy: for levels, and for two-byte values."""
    is_narrow = levels is not None or (chunking.dtype.kind in "iu" and chunking.dtype.itemsize == 2)
    if not (is_narrow and out.ndim <= 4 and out.itemsize <= 8 and compiling.is_numba_loaded()):
        return None
    from shardloader.kernels.unpacking import Scatter

    table = _every_value(chunking.dtype, out.dtype) if levels is None else _cast(levels, out.dtype)
    return Scatter(table, chunking.chunk_shape, out)


@cache
def _every_value(stored: np.dtype[np.generic], wanted: np.dtype[np.generic]) -> Array:
    return _cast(np.arange(1 << 16, dtype=np.uint16).view(stored), wanted)


def _cast(table: Array, wanted: np.dtype[np.generic]) -> Array:
    with np.errstate(all="ignore"):  # The box need not hold a value that does not fit.
        return table.astype(wanted, copy=False)


def _is_uniform(chunk: Array) -> bool:
    bits = chunk.tobytes()
    return bits[chunk.itemsize :] == bits[: -chunk.itemsize]


class PictureDecoder(Decoder):
    def bytes_under(self, boxes: dict[int, Box]) -> RowBytes:
        return self._contents(list(boxes), 1, "values")

    def copy_box(self, row: int, box: Box, out: Array) -> None:
        copy_array(out, self.read_box(row, box))

    def read_box(self, row: int, box: Box) -> Array:
        shape, checksum, options = self._header(row)
        with self._blaming(row):
            decode = self._picture(row).decode
            if box == whole(shape):
                pixels = decode(self._codec)
                pixels.flags.writeable = False
            else:  # Another patch of this picture is likely to follow.
                pixels = self._recent.get(
                    (checksum, self._dtype, shape, *options), decode, self._codec
                )
        return pixels[box] if box else pixels

    def read_reduced(self, row: int, box: Box, at_least: tuple[int, int]) -> Array:
        with self._blaming(row):
            picture = self._picture(row)
            if picture.form != Form.JPEG:
                return self.read_box(row, box)
            pixels = picture.decode_reduced(box, at_least)
        pixels.flags.writeable = False
        return pixels

    def picture_file(self, row: int) -> Picture | None:
        with self._blaming(row):
            picture = self._picture(row)
        # A copy, since a view would keep the file mapped while it is being replaced.
        return None if picture.form == Form.CHUNK else replace(picture, data=bytes(picture.data))

    def _picture(self, row: int) -> Picture:
        shape, _, (form, orientation) = self._header(row)
        data = self._content(row, 1, "values", "a picture")
        return Picture(data, shape, self._dtype, Form(form), orientation)


DECODERS: dict[str, type[ChunkDecoder | PictureDecoder]] = {
    "chunks": ChunkDecoder,
    "picture": PictureDecoder,
}
