"""One DICOM file's pixels, through permissively licensed codecs only."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from pydicom import encaps, uid
from pydicom.pixels import processing
from pydicom.pixels.utils import pixel_array

from shardloader.extras import require
from shardloader.schema import Array
from shardloader.sources.formats import codestreams, contents
from shardloader.sources.formats.dicom import jpeg_ls
from shardloader.sources.formats.dicom.files import frame_count, pixel_nbytes
from shardloader.sources.formats.item import Refusal

# pydicom's own choice for these is a GPL library, so libjpeg-turbo is called directly.
_TURBO = (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.JPEGExtended12Bit)
_BY_IMAGECODECS = (*_TURBO, *uid.JPEGLSTransferSyntaxes)
# For each other compressed syntax: pydicom's plugin, and the module behind it.
_PLUGINS = {
    uid.RLELossless: ("pydicom", "pydicom"),
    uid.JPEGBaseline8Bit: ("pillow", "PIL"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, ("pylibjpeg", "openjpeg")),
}
_RLE_RATIO = 64
_MOST_FRAMES = 200_000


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
    if syntax in _BY_IMAGECODECS:
        require("imagecodecs", "dicom")
    elif syntax in _PLUGINS:
        require(_PLUGINS[syntax][1], "dicom")
    elif syntax not in uid.UncompressedTransferSyntaxes:
        raise Refusal(f"is compressed as {syntax.name}, which is not supported", "Decompress it")
    claimed = pixel_nbytes(dataset)
    if frame_count(dataset) > _MOST_FRAMES:
        raise Refusal(f"claims {frame_count(dataset):,} frames; the limit is {_MOST_FRAMES:,}")
    if syntax == uid.RLELossless:
        contents.check_holds(claimed, bytes_left * _RLE_RATIO)
    elif syntax.is_compressed:
        contents.check_holds(8 * frame_count(dataset), bytes_left)  # A tag for every frame.
    else:
        contents.check_holds(claimed, bytes_left - (8 if syntax.is_implicit_VR else 12))


def decode(dataset: Any) -> Array:
    """(frames, rows, columns, channels), as stored, but with colour as RGB."""
    array = _stored(dataset, None)
    if _has_palette(dataset):
        array = processing.apply_color_lut(array, dataset)[..., :3]
    shape = (frame_count(dataset), dataset.Rows, dataset.Columns, channels_of(dataset))
    if array.size != math.prod(shape):
        raise Refusal(f"holds pixels of shape {array.shape}, but its header describes {shape}")
    return array.reshape(shape)


def decode_frame(dataset: Any, index: int) -> Array:
    """(rows, columns) of one frame that has one channel. A palette is not applied."""
    return _stored(dataset, index).reshape(dataset.Rows, dataset.Columns)


def _stored(dataset: Any, index: int | None) -> Array:
    """One frame, or else all of them."""
    syntax = dataset.file_meta.TransferSyntaxUID
    if not any(kind + "PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
        raise Refusal("is truncated: its pixel data are missing or incomplete")
    if syntax.is_compressed and syntax != uid.RLELossless:
        for frame in _compressed_frames(dataset, index):
            codestreams.check_size(frame, dataset.Rows * dataset.Columns)
    if syntax in _TURBO:
        return _decode_jpeg(dataset, index)
    if syntax in uid.JPEGLSTransferSyntaxes:
        return jpeg_ls.decode(dataset, index)
    if index is not None and dataset.BitsAllocated == 1 and not syntax.is_compressed:
        return _frame_of_bits(dataset, index)
    plugin = _PLUGINS[syntax][0] if syntax in _PLUGINS else ""
    return pixel_array(dataset, index=index, decoding_plugin=plugin)


def _frame_of_bits(dataset: Any, index: int) -> Array:
    """A frame may begin inside a byte. pydicom 3.0 then reads too few bytes."""
    count = dataset.Rows * dataset.Columns
    first_byte, first_bit = divmod(index * count, 8)
    packed = dataset.PixelData[first_byte : first_byte + math.ceil((first_bit + count) / 8)]
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    return bits[first_bit : first_bit + count]


def _has_palette(dataset: Any) -> bool:
    return bool(dataset.get("PhotometricInterpretation") == "PALETTE COLOR")


def _compressed_frames(dataset: Any, index: int | None) -> Iterable[bytes]:
    if index is None:
        return encaps.generate_frames(dataset.PixelData, number_of_frames=frame_count(dataset))
    return [encaps.get_frame(dataset.PixelData, index, number_of_frames=frame_count(dataset))]


def _decode_jpeg(dataset: Any, index: int | None) -> Array:
    codecs = require("imagecodecs", "dicom")
    colour = dataset.get("SamplesPerPixel") == 3
    as_stored = {"colorspace": "RGB", "outcolorspace": "RGB"} if colour else {}
    planes = []
    for frame in _compressed_frames(dataset, index):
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
