"""PNG, JPEG and the other everyday picture formats, through Pillow."""

from __future__ import annotations

import io
import re
import struct
import zlib
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image
from PIL.BmpImagePlugin import BmpImageFile
from PIL.GifImagePlugin import GifImageFile
from PIL.Jpeg2KImagePlugin import Jpeg2KImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.PpmImagePlugin import PpmImageFile
from PIL.WebPImagePlugin import WebPImageFile

from shardloader.schema import Array
from shardloader.sources.formats import contents, pixels
from shardloader.sources.formats.item import Colours, Header, Item, Refusal

_OPENERS: dict[str, Any] = {
    "png": PngImageFile,
    "jpeg": JpegImageFile,
    "jpeg2000": Jpeg2KImageFile,
    "bmp": BmpImageFile,
    "gif": GifImageFile,
    "webp": WebPImageFile,
    "ppm": PpmImageFile,
}
_MODES = {
    **dict.fromkeys(("1", "L", "I", "I;16", "I;16B", "I;16L", "F"), "grey"),
    **dict.fromkeys(("P", "PA"), "palette"),
    "LA": "grey-alpha",
    "RGB": "rgb",
    "YCbCr": "rgb",
    "RGBA": "rgba",
    "CMYK": "cmyk",
}
# Pillow keeps only the high byte of 16-bit colour. These raw modes pick the low one instead.
_LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L"}
# More pixels than this for each byte of the file cannot be true. For the others, see claims.py.
_MOST_PIXELS_A_BYTE = {
    "png": 8 * contents.BEST_DEFLATE_RATIO,
    "gif": 4096,
    "jpeg": 2048,
    "bmp": 128,
    "ppm": 8,
}
# The first component's sign and bit count, in the codestream's SIZ segment.
_JPEG2000_DEPTH = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)


def read_header(item: Item) -> Header:
    with item.open() as file:
        image = _open(file, item)
        mode = _MODES[image.mode]
        stored_shape = (pixels.CHANNELS[mode], image.height, image.width)
        warnings = _rescaling(image, file)
        return pixels.picture_header(
            mode, stored_shape, _dtype(image), _orientation(image), warnings
        )


def read(item: Item, colours: Colours) -> dict[str, Array]:
    data = item.read_bytes()
    if item.format == "png":
        _open(io.BytesIO(data), item).verify()  # Decoding alone skips the checksums.
    image = _open(io.BytesIO(data), item)
    orientation, dtype, low_mode = _orientation(image), _dtype(image), _low_byte_mode(image)
    if item.format == "png" and not any(image.crop(_last_row(image)).tobytes()):
        _check_png_rows(data)
    raw = colours.raw_palette and image.mode in ("P", "1")
    if not raw and image.mode == "1":
        image = image.convert("L")
    elif not raw and image.mode in ("P", "PA", "CMYK", "YCbCr"):
        image = image.convert("RGB")
    array = np.array(image).astype(dtype, copy=False)
    if low_mode:
        low = _open(io.BytesIO(data), item)
        low.tile = [_with_raw_mode(low.tile[0], low_mode)]
        array = array << 8 | np.asarray(low)
    array = pixels.upright(np.moveaxis(np.atleast_3d(array), 2, 0), orientation)
    return {"image": pixels.as_rgb(array) if colours.rgb and not raw else array}


def _open(file: IO[bytes], item: Item) -> Any:
    """Skips Image.open, whose fixed limit on pixels would override the caller's on bytes."""
    image: Any = _OPENERS[item.format](file)
    if image.mode not in _MODES:
        raise Refusal(f"has the colour mode {image.mode}", "Save it as RGB or grey")
    _check_size(image, item)
    if getattr(image, "is_animated", False):
        raise Refusal("is an animation", "Save its frames as separate pictures or one TIFF")
    return image


def _check_size(image: Any, item: Item) -> None:
    size, most = item.size, _MOST_PIXELS_A_BYTE.get(item.format)
    if most and image.width * image.height > size * most:
        raise Refusal(
            f"is truncated or has a damaged header: {size:,} bytes cannot hold "
            f"{image.width} x {image.height} pixels"
        )


def _rescaling(image: Any, file: IO[bytes]) -> tuple[str, ...]:
    """Pillow brings some ranges to the 8 or 16 bits of its own modes, and does not say so."""
    stored = delivered = (0, 255 if _dtype(image) == "uint8" else 65535)
    if _raw_mode(image) == "LA;16B":
        stored = (0, 65535)
    elif image.format == "PPM" and image.mode != "1" and image.tile[0][0] != "raw":
        stored = (0, image.tile[0][3][-1])
    elif image.format == "JPEG2000":
        file.seek(0)
        if size := _JPEG2000_DEPTH.search(file.read(1 << 20)):
            signed, bits = divmod(size[1][0], 128)
            stored = (-(2**bits), 2**bits - 1) if signed else (0, 2 ** (bits + 1) - 1)
    if stored == delivered:
        return ()
    return (
        f"has the range {stored[0]} to {stored[1]}, which is rescaled to 0 to {delivered[1]}. "
        "Save it as TIFF to keep its values",
    )


def _last_row(image: Any) -> tuple[int, int, int, int]:
    return (0, image.height - 1, image.width, image.height)


def _check_png_rows(data: bytes) -> None:
    """If the data end on a row's boundary, Pillow leaves the other rows black and says nothing."""
    width, height, bits, colour_type = struct.unpack_from(">IIBB", data, 16)
    samples = {2: 3, 4: 2, 6: 4}.get(colour_type, 1)
    needed = height * (1 + -(-width * samples * bits // 8))  # A little more if interlaced.
    stream, held, at = zlib.decompressobj(), 0, 8
    while at + 8 <= len(data) and held < needed:
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"IDAT":
            held += len(stream.decompress(data[at + 8 : at + 8 + length], needed - held))
        at += length + 12
    contents.check_holds(needed, held)


def _dtype(image: Any) -> str:
    if image.mode.startswith("I") or _low_byte_mode(image):
        return "uint16"  # None of these formats has wider integers, whatever Pillow's mode.
    return "float32" if image.mode == "F" else "uint8"


def _orientation(image: Any) -> int:
    try:
        # PNG's own getexif would decode the picture, to look for a late chunk.
        return int(Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1))
    except Exception:  # Broken EXIF is common, and viewers show such pictures as stored.
        return 1


def _raw_mode(image: Any) -> str:
    return str(image.tile[0][3]) if image.format == "PNG" and image.tile else ""


def _low_byte_mode(image: Any) -> str | None:
    return _LOW_BYTES.get(_raw_mode(image))


def _with_raw_mode(tile: Any, mode: str) -> Any:
    return tile._replace(args=mode) if hasattr(tile, "_replace") else (*tile[:3], mode)
