"""Open one DICOM file."""

from __future__ import annotations

import gzip
import io
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import pydicom
from pydicom import filereader, uid
from pydicom.datadict import tag_for_keyword

from shardloader.sources.formats import contents
from shardloader.sources.formats.dicom.tags import values
from shardloader.sources.formats.item import Refusal

_LONGEST_PACKED_HEADER = 16_000_000
_LONGEST_FILE_META = 1 << 16
_DEFLATED = uid.DeflatedExplicitVRLittleEndian.encode()
_INFLATED = uid.ExplicitVRLittleEndian.encode().ljust(len(_DEFLATED), b"\0")


def open_header(path: Path, tags: Sequence[str] | None = None) -> tuple[Any, int]:
    """The elements before the pixel data, and how many bytes may follow them."""
    if not _is_packed(path):
        with path.open("rb") as file:
            return _header(file, tags), path.stat().st_size - file.tell()
    start = _unpack(path, _LONGEST_PACKED_HEADER)
    stream = io.BytesIO(start)
    dataset = _header(stream, tags)
    if len(start) < _LONGEST_PACKED_HEADER:
        return dataset, len(start) - stream.tell()
    if stream.tell() == len(start):
        raise Refusal(
            f"is compressed, and has no pixels in its first {len(start):,} bytes",
            "If it is an image, decompress it",
        )
    return dataset, path.stat().st_size * contents.BEST_DEFLATE_RATIO


def open_whole(path: Path) -> Any:
    if not _is_packed(path):
        return _with_syntax(pydicom.dcmread(path, force=True))
    described = pixel_nbytes(open_header(path)[0])
    most = _LONGEST_PACKED_HEADER + 2 * described  # Compressed noise is larger than raw noise.
    data = _unpack(path, most)
    if len(data) == most:
        raise contents.too_much(described)
    return _with_syntax(pydicom.dcmread(io.BytesIO(data), force=True))


def frame_count(dataset: Any) -> int:
    return max(int(dataset.get("NumberOfFrames") or 1), 1)


def pixel_nbytes(dataset: Any) -> int:
    """The size of the pixel data without compression."""
    samples = 2 if dataset.get("PhotometricInterpretation") == "YBR_FULL_422" else None
    sides = (dataset.Rows, dataset.Columns, samples or dataset.get("SamplesPerPixel") or 1)
    return int(frame_count(dataset) * math.prod(sides) * dataset.BitsAllocated // 8)


def _header(file: IO[bytes], tags: Any) -> Any:
    dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=tags)
    return _with_syntax(dataset)


def _is_packed(path: Path) -> bool:
    """Whether the file is gzipped, or deflated in DICOM's own way."""
    start, gzipped = contents.first_bytes(path)
    return gzipped or _DEFLATED in start


def _unpack(path: Path, most: int) -> bytes:
    """Up to `most` bytes of the file as plain DICOM. pydicom would inflate without a limit."""
    gzipped = contents.first_bytes(path, len(contents.GZIP_MAGIC))[1]
    with gzip.open(path) if gzipped else path.open("rb") as file:
        start = file.read(_LONGEST_FILE_META)
        stream = io.BytesIO(start)
        filereader.read_preamble(stream, force=True)
        meta = filereader.read_dataset(stream, False, True, stop_when=_is_past_file_meta)
        if meta.get("TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
            return start + file.read(most - len(start))
        plain = start[: stream.tell()].replace(_DEFLATED, _INFLATED)
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)
        plain += inflater.decompress(stream.read() + file.read(2 * most), most - len(plain))
    if len(plain) < most and not inflater.eof:
        raise Refusal("is truncated: its compressed data end early")
    return plain


def _is_past_file_meta(tag: int, vr: str | None, length: int) -> bool:
    return tag >> 16 != 2


def _with_syntax(dataset: Any) -> Any:
    """Files without a preamble do not state their encoding, but pydicom has worked it out."""
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def tag_texts(path: Path, names: Sequence[str]) -> dict[str, str]:
    dataset, _ = open_header(path)
    texts = {}
    for name in names:
        digits = re.fullmatch(r"\(?([0-9a-f]{4})[,|]? ?([0-9a-f]{4})\)?", name, re.IGNORECASE)
        tag = int(digits[1] + digits[2], 16) if digits else tag_for_keyword(name)
        if tag is None:
            raise Refusal(
                f"cannot have the tag {name!r}, which is not a DICOM keyword",
                "Spell it as in SeriesDescription or 0008,103E",
            )
        # Multi-frame files keep many tags inside their functional groups.
        nested = (element for element in dataset.iterall() if element.tag == tag)
        in_groups = "SharedFunctionalGroupsSequence" in dataset
        element = dataset.get(tag) or (next(nested, None) if in_groups else None)
        parts = values(element.value) if element else []
        texts[name] = "\\".join(
            part.decode("latin-1").strip("\0 ") if isinstance(part, bytes) else str(part)
            for part in parts
        )
    return texts
