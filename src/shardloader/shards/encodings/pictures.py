"""The "picture" encoding: a JPEG or PNG file's own bytes, and how to get the pixels from them."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin

from shardloader.schema import Array
from shardloader.shards.encodings import codecs
from shardloader.shards.samples import Box, Shape

_JPEG_START, _PNG_START = b"\xff\xd8\xff", b"\x89PNG\r\n\x1a\n"
# libjpeg-turbo can shrink by any eighth, but only these are faster than not shrinking.
_JPEG_REDUCTIONS = (8, 4, 2)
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
        return self._decode_file(1)

    def decode_reduced(self, box: Box, at_least: tuple[int, int]) -> Array:
        """A JPEG's box at the smallest scale that leaves it `at_least` this large.

        Its edges move to the nearest reduced pixel.
        """
        pairs = zip(box[1:], at_least, strict=True)
        room = min((side.stop - side.start) // max(wanted, 1) for side, wanted in pairs)
        factor = next((factor for factor in _JPEG_REDUCTIONS if factor <= room), 1)
        pixels, sides = self._decode_file(factor), []
        _, *steps = _TURNS[self.orientation]
        for side, size, step in zip(box[1:], self.shape[1:], steps, strict=True):
            # The file's last reduced pixel may be partly empty. Mirrored, it comes first.
            shift = factor // 2 + (-size % factor if step < 0 else 0)
            sides.append(slice((side.start + shift) // factor, (side.stop + shift) // factor))
        return pixels[(box[0], *sides)]

    def _decode_file(self, factor: int) -> Array:
        if len(self.shape) != 3 or self.orientation not in _TURNS:
            raise ValueError(f"a picture of {self.shape} with orientation {self.orientation}")
        channels, height, width = self.shape
        swapped, row_step, column_step = _TURNS[self.orientation]
        stored_size = (width, height) if swapped else (height, width)
        try:
            if self.form == Form.JPEG:
                pixels = _decode_jpeg(self.data, channels, stored_size, factor)
            else:
                pixels = _decode_with_pillow(self.data, self.form, stored_size)
        except (OSError, SyntaxError, ValueError) as error:
            raise ValueError(f"a picture that cannot be decoded ({error})") from None
        if not np.can_cast(pixels.dtype, self.dtype):
            raise ValueError(f"a picture of {pixels.dtype}, which {self.dtype} cannot hold")
        pixels = pixels.transpose((2, 1, 0) if swapped else (2, 0, 1))[:, ::row_step, ::column_step]
        if len(pixels) < channels:  # A grey picture among coloured ones.
            pixels = np.broadcast_to(pixels[:1], (channels, *pixels.shape[1:]))
        return pixels[:channels].astype(self.dtype, copy=False)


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
        # PNG's own getexif would decode the picture, to look for a late chunk.
        orientation = int(Image.Image.getexif(_open(data)).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF is common, and such pictures are converted as stored.
        orientation = 1
    for form in forms:
        yield form, orientation if orientation in _TURNS else 1


def _decode_jpeg(
    data: bytes | memoryview, channels: int, size: tuple[int, int], factor: int
) -> Array:
    _require_size(simplejpeg.decode_jpeg_header(data, strict=False)[:2], size)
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
