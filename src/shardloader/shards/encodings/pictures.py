"""The "picture" encoding: a JPEG or PNG file's own bytes, and how to get the pixels from them."""

from __future__ import annotations

import io
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import simplejpeg  # type: ignore[import-untyped]
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from shardloader.schema import Array
from shardloader.shards.encodings import codecs
from shardloader.shards.samples import Box, Shape, whole

_JPEG_START, _PNG_START = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
# libjpeg-turbo can shrink by any eighth, but only these are faster than not shrinking.
_JPEG_REDUCTIONS = (8, 4, 2)
# By frame marker, the rows below a box that must be there as in the whole picture. Colour is
# interpolated from them, and a progressive file that lacks its last scans is smoothed as well.
_JPEG_CONTEXT_ROWS = {0xC0: 32, 0xC1: 32, 0xC2: 64}
# By EXIF orientation: whether to swap the axes, and then the step along rows and along columns.
_TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


class Form(IntEnum):
    """What a sample's bytes are. The numbers are part of the format."""

    CHUNK = 0  # No file gives these pixels, so they are one compressed chunk.
    JPEG = 1  # Grey or RGB.
    COLOURS = 2  # A PNG, or a JPEG that only Pillow decodes to these pixels, such as CMYK.
    INDICES = 3  # A PNG mask, whose palette is not applied.


@dataclass(frozen=True)
class Picture:
    """Stands for the array (C, H, W) of `shape` and `dtype` that `data` decodes to."""

    data: bytes | memoryview
    shape: Shape
    dtype: np.dtype[Any]
    form: Form
    orientation: int = 1

    @property
    def nbytes(self) -> int:
        return len(self.data)

    def decode(self, codec: str = "") -> Array:
        """`codec` is needed only for Form.CHUNK."""
        if self.form == Form.CHUNK:
            return codecs.unpack(memoryview(self.data), codec, self.shape, self.dtype)
        return self._decode_file(whole(self.shape), 1)

    def decode_reduced(self, box: Box, at_least: tuple[int, int]) -> Array:
        """A JPEG's box at the smallest scale that leaves it `at_least` this large.

        Its edges move to the nearest reduced pixel.
        """
        pairs = zip(box[1:], at_least, strict=True)
        room = min((side.stop - side.start) // max(wanted, 1) for side, wanted in pairs)
        if _frame_position(self.data) is None:  # A lossless JPEG would overrun the smaller buffer.
            room = 1
        return self._decode_file(box, next((n for n in _JPEG_REDUCTIONS if n <= room), 1))

    def _decode_file(self, box: Box, factor: int) -> Array:
        if len(self.shape) != 3 or self.orientation not in _TURNS:
            raise ValueError(f"a picture of {self.shape} with orientation {self.orientation}")
        channels, height, width = self.shape
        swapped, row_step, column_step = _TURNS[self.orientation]
        # The picture's size and the box, as they lie in the file.
        size = (height, width)
        rows, columns = _mirrored(box[1], height, row_step), _mirrored(box[2], width, column_step)
        if swapped:
            size, rows, columns = (width, height), columns, rows
        try:
            if self.form == Form.JPEG:
                pixels = _decode_jpeg(self.data, channels, size, rows.stop, factor)
            else:
                pixels = _decode_with_pillow(self.data, self.form, size)
        # simplejpeg raises KeyError for a colour sampling that it has no name for, such as 4:4:1.
        except (KeyError, OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"a picture that cannot be decoded ({error})") from None
        if not np.can_cast(pixels.dtype, self.dtype):
            raise ValueError(f"a picture of {pixels.dtype}, which {self.dtype} cannot hold")
        pixels = pixels[_reduced(rows, factor), _reduced(columns, factor)]
        pixels = pixels.transpose((2, 1, 0) if swapped else (2, 0, 1))[:, ::row_step, ::column_step]
        if len(pixels) < channels:  # A grey picture among coloured ones.
            pixels = np.broadcast_to(pixels[:1], (channels, *pixels.shape[1:]))
        return pixels[box[0]].astype(self.dtype, copy=False)


def keep_file(data: bytes, pixels: Array) -> Picture | None:
    """The file as a Picture, if reading that gives exactly `pixels`."""
    if pixels.dtype.kind not in "iu" or not data.startswith((_JPEG_START, _PNG_START)):
        return None
    for form, orientation in _readings(data):
        picture = Picture(data, pixels.shape, pixels.dtype, form, orientation)
        with suppress(ValueError):
            if np.array_equal(picture.decode(), pixels):
                return picture
    return None


def pack_pixels(pixels: Array, codec: str) -> Picture:
    return Picture(codecs.pack(pixels, codec), pixels.shape, pixels.dtype, Form.CHUNK)


def _readings(data: bytes) -> Iterator[tuple[Form, int]]:
    """The ways to read a file, fastest first. Nearly every file needs only the first."""
    forms = (
        (Form.JPEG, Form.COLOURS) if data.startswith(_JPEG_START) else (Form.COLOURS, Form.INDICES)
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # PNG's own getexif would decode the picture, to look for a late chunk.
            orientation = int(Image.Image.getexif(_open(data)).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF is common, and such pictures are converted as stored.
        orientation = 1
    for form in forms:
        yield form, orientation if orientation in _TURNS else 1


def _mirrored(side: slice, size: int, step: int) -> slice:
    return side if step > 0 else slice(size - side.stop, size - side.start)


def _reduced(side: slice, factor: int) -> slice:
    return slice((side.start + factor // 2) // factor, (side.stop + factor // 2) // factor)


def _decode_jpeg(
    data: bytes | memoryview, channels: int, size: tuple[int, int], rows: int, factor: int
) -> Array:
    """At least the first `rows` rows, at 1/factor of the scale."""
    _require_size(simplejpeg.decode_jpeg_header(data, strict=False)[:2], size)
    frame = _frame_position(data)
    if frame and (needed := rows + _JPEG_CONTEXT_ROWS[data[frame + 1]]) < size[0]:
        # Told that the picture ends here, libjpeg passes over the rest without decoding it.
        size = (needed, size[1])
        data = b"".join((data[: frame + 5], needed.to_bytes(2, "big"), data[frame + 7 :]))
    height, width = (-(-side // factor) for side in size)
    pixels: Array = simplejpeg.decode_jpeg(
        data,
        "GRAY" if channels == 1 else "RGB",
        # Left at 0, these mean the full size. A tiny picture would also fit a smaller scale.
        min_height=height if factor > 1 else 0,
        min_width=width if factor > 1 else 0,
        strict=False,  # Pillow let the same flaws pass at conversion, and the checksum holds.
    )
    return pixels


def _frame_position(data: bytes | memoryview) -> int | None:
    """Where a baseline or progressive JPEG states its size, if its segments lead there."""
    place = 2
    while place + 9 <= len(data) and data[place] == 0xFF and 0xC0 <= data[place + 1] < 0xFF:
        if data[place + 1] in _JPEG_CONTEXT_ROWS:
            return place
        if data[place + 1] < 0xDB and data[place + 1] != 0xC4:  # Another coding, or the pixels.
            break
        place += 2 + int.from_bytes(data[place + 2 : place + 4], "big")
    return None


def _decode_with_pillow(data: bytes | memoryview, form: Form, size: tuple[int, int]) -> Array:
    image = _open(data)
    _require_size((image.height, image.width), size)
    if form == Form.COLOURS and image.mode == "1":
        image = image.convert("L")
    elif form == Form.COLOURS and image.mode in ("P", "CMYK"):
        image = image.convert("RGB")
    return np.atleast_3d(np.asarray(image))


def _open(data: bytes | memoryview) -> Any:
    """Skips Image.open, which refuses large pictures that conversion has accepted."""
    if data[: len(_JPEG_START)] == _JPEG_START:
        return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    return PngImagePlugin.PngImageFile(io.BytesIO(data))


def _require_size(found: tuple[int, int], stated: tuple[int, int]) -> None:
    """Checked before decoding, so that no picture inflates past its stated size."""
    if found != stated:
        raise ValueError(f"its file has the size {found}, not {stated}")
