"""JPEG, JPEG-LS and JPEG 2000 data inside DICOM or TIFF files, which state their size again."""

from __future__ import annotations

import re
import struct

from shardloader.sources.formats.item import Refusal

_JPEG_START = b"\xff\xd8"
_JPEG_MARKER = re.compile(rb"\xff([^\xff])")
_JPEG_FRAME_HEADERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_JPEG2000_START = b"\xff\x4f\xff\x51"


def check_size(codestream: bytes, most_pixels: int) -> None:
    """Decoders allocate what the codestream claims, whatever the file around it says."""
    size_of = _jpeg_size if codestream.startswith(_JPEG_START) else _jpeg2000_size
    rows, columns = size_of(codestream)
    if rows * columns > most_pixels:
        raise Refusal(
            f"holds a compressed frame of {columns} x {rows} pixels, "
            f"but its header leaves room for only {most_pixels:,}"
        )


def _jpeg_size(codestream: bytes) -> tuple[int, ...]:
    """Rows and columns. Zeros if there are none, which the decoder will complain of."""
    at = len(_JPEG_START)
    while marker := _JPEG_MARKER.search(codestream, at):
        if marker[1][0] in _JPEG_FRAME_HEADERS:
            return struct.unpack_from(">2H", codestream, marker.end() + 3)
        at = marker.end() + int.from_bytes(codestream[marker.end() : marker.end() + 2], "big")
    return 0, 0


def _jpeg2000_size(codestream: bytes) -> tuple[int, ...]:
    if (at := codestream.find(_JPEG2000_START)) < 0:
        return 0, 0
    right, bottom, left, top = struct.unpack_from(">4I", codestream, at + 8)
    return bottom - top, right - left
