"""One DICOM file's pixels, through permissively licensed codecs only."""

from __future__ import annotations

import math
import re
import struct
from typing import Any

import numpy as np
from pydicom import encaps, uid
from pydicom.pixels import processing
from pydicom.pixels.utils import pixel_array

from shardloader.extras import require
from shardloader.schema import Array
from shardloader.sources.formats import contents
from shardloader.sources.formats.dicom.files import frame_count, pixel_nbytes
from shardloader.sources.formats.item import Refusal

# pydicom's own choice for these is a GPL library, so libjpeg-turbo is called directly.
_TURBO = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit)
# For each other compressed syntax: pydicom's plugin, and the module behind it.
_PLUGINS = {
    uid.RLELossless: ("pydicom", "pydicom"),
    uid.JPEGBaseline8Bit: ("pillow", "PIL"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, ("pyjpegls", "jpeg_ls")),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, ("pylibjpeg", "openjpeg")),
}
_RLE_RATIO = 64
_MOST_FRAMES = 200_000
_JPEG_FRAME_HEADERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_JPEG_MARKER = re.compile(rb"\xff([^\xff])")


def channels_of(dataset: Any) -> int:
    return 3 if _has_palette(dataset) else int(dataset.get("SamplesPerPixel") or 1)


def dtype_of(dataset: Any) -> np.dtype[Any]:
    """The type of `decode`'s result."""
    bits = int(dataset.BitsAllocated)
    if _has_palette(dataset):
        return np.dtype(f"uint{dataset.RedPaletteColorLookupTableDescriptor[2]}")
    if "PixelRepresentation" not in dataset and bits >= 32:  # Parametric maps.
        return np.dtype(f"float{bits}")
    return np.dtype(f"{'int' if dataset.PixelRepresentation else 'uint'}{max(bits, 8)}")


def check_decodable(dataset: Any, bytes_left: int) -> None:
    """Refuse, from the header, a file that is cut short or whose codec is missing."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if syntax in _TURBO or syntax in _PLUGINS:
        require("imagecodecs" if syntax in _TURBO else _PLUGINS[syntax][1], "dicom")
    elif syntax not in uid.UncompressedTransferSyntaxes:
        raise Refusal(f"is compressed as {syntax.name}, which is not supported", "Decompress it")
    claimed = pixel_nbytes(dataset)
    if frame_count(dataset) > _MOST_FRAMES:
        raise Refusal(f"claims {frame_count(dataset):,} frames; the limit is {_MOST_FRAMES:,}")
    if syntax == uid.RLELossless:
        contents.check_holds(claimed, bytes_left * _RLE_RATIO)
    elif syntax.is_compressed:
        contents.check_holds(8 * frame_count(dataset), bytes_left)  # A tag for every frame.
        contents.check_believable(claimed, bytes_left)
    else:
        contents.check_holds(claimed, bytes_left - (8 if syntax.is_implicit_VR else 12))


def decode(dataset: Any) -> Array:
    """(frames, rows, columns, channels), as stored, but with colour as RGB."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if not any(kind + "PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
        raise Refusal("is truncated: its pixel data are missing or incomplete")
    if syntax.is_compressed and syntax != uid.RLELossless:
        _check_frame_sizes(dataset)
    if syntax in _TURBO:
        array = _decode_jpeg(dataset)
    else:
        plugin = _PLUGINS[syntax][0] if syntax in _PLUGINS else ""
        array = pixel_array(dataset, decoding_plugin=plugin)
    if _has_palette(dataset):
        array = processing.apply_color_lut(array, dataset)[..., :3]
    shape = (frame_count(dataset), dataset.Rows, dataset.Columns, channels_of(dataset))
    if array.size != math.prod(shape):
        raise Refusal(f"holds pixels of shape {array.shape}, but its header describes {shape}")
    return array.reshape(shape)


def _has_palette(dataset: Any) -> bool:
    return bool(dataset.get("PhotometricInterpretation") == "PALETTE COLOR")


def _check_frame_sizes(dataset: Any) -> None:
    """Decoders allocate what a frame's own header claims, whatever the DICOM header says."""
    size_of = _jpeg_size
    if dataset.file_meta.TransferSyntaxUID in uid.JPEG2000TransferSyntaxes:
        size_of = _jpeg2000_size
    for frame in encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count(dataset)):
        rows, columns = size_of(frame)
        if rows * columns > dataset.Rows * dataset.Columns:
            raise Refusal(
                f"holds a compressed frame of {columns} x {rows} pixels, "
                f"but its header describes {dataset.Columns} x {dataset.Rows}"
            )


def _jpeg_size(frame: bytes) -> tuple[int, ...]:
    """Rows and columns of JPEG or JPEG-LS; zeros if the decoder will have to complain."""
    at = 2
    while marker := _JPEG_MARKER.search(frame, at):
        if marker[1][0] in _JPEG_FRAME_HEADERS:
            return struct.unpack_from(">2H", frame, marker.end() + 3)
        at = marker.end() + int.from_bytes(frame[marker.end() : marker.end() + 2], "big")
    return 0, 0


def _jpeg2000_size(frame: bytes) -> tuple[int, ...]:
    if (at := frame.find(b"\xff\x4f\xff\x51")) < 0:
        return 0, 0
    right, bottom, left, top = struct.unpack_from(">4I", frame, at + 8)
    return bottom - top, right - left


def _decode_jpeg(dataset: Any) -> Array:
    codecs = require("imagecodecs", "dicom")
    colour = dataset.get("SamplesPerPixel") == 3
    as_stored = {"colorspace": "RGB", "outcolorspace": "RGB"} if colour else {}
    planes = []
    for frame in encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count(dataset)):
        if b"\xff\xd9" not in frame[-64:]:  # The decoder would fill the rest with grey.
            raise Refusal("is truncated: a JPEG frame has no end marker")
        planes.append(codecs.jpeg8_decode(frame, **as_stored))
    array: Array = np.stack(planes)
    if array.shape[1:3] != (dataset.Rows, dataset.Columns):
        raise Refusal(f"holds JPEG frames of {array.shape[1:3]}, unlike what its header describes")
    if colour and dataset.PhotometricInterpretation != "RGB":
        return processing.convert_color_space(array, dataset.PhotometricInterpretation, "RGB")
    # JPEG knows no sign. Shifting up and down extends it, and clears the unused bits.
    kind, bits = "int" if dataset.PixelRepresentation else "uint", int(dataset.BitsAllocated)
    unused = bits - int(dataset.get("BitsStored") or bits)
    return np.asarray((array.astype(f"uint{bits}") << unused).view(f"{kind}{bits}") >> unused)
