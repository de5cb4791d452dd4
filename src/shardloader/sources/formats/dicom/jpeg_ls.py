"""JPEG-LS through imagecodecs. pydicom's own plugin needs a compiler on Python 3.14.

pydicom looks up a plugin's two functions by name, and then corrects signs and colours itself.
"""

from __future__ import annotations

from typing import Any

from pydicom.pixels.decoders.base import Decoder, DecodeRunner

from shardloader.extras import require
from shardloader.schema import Array


def decode(dataset: Any, index: int | None) -> Array:
    """What `pydicom.pixels.pixel_array` gives."""
    decoder = Decoder(dataset.file_meta.TransferSyntaxUID)  # The shared one stays as it is.
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder.as_array(dataset, index=index)[0]


def is_available(_syntax: str) -> bool:
    return True  # If not, `decode_frame` says what to install.


def decode_frame(codestream: bytes, runner: DecodeRunner) -> bytes:
    frame: Array = require("imagecodecs", "dicom").jpegls_decode(codestream)
    runner.set_option("planar_configuration", 0)  # Channels come last, however they were stored.
    runner.set_option("bits_allocated", 8 * frame.itemsize)
    return frame.tobytes()
