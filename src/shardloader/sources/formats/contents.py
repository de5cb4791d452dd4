"""A file's bytes, gzipped or not, checked against what its header claims."""

from __future__ import annotations

import bz2
import gzip
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

import deflate
import numpy as np

from shardloader.schema import Array
from shardloader.sizes import format_size
from shardloader.sources.formats.item import Refusal

GZIP_MAGIC = b"\x1f\x8b\x08"
BEST_DEFLATE_RATIO = 1032
# Compressed data may hold this much beside the voxels: a header, its extensions, a history.
MOST_SURPLUS = 64_000_000
# Some codecs can put a blank image of any size into a few bytes, so no claim is impossible.
_BELIEVABLE_RATIO = 10_000
_ALWAYS_BELIEVED = 500_000_000
_CHUNK = 1 << 20
_LONGEST_FOOTER = 1 << 20  # MGZ files keep their history after the voxels.


def first_bytes(path: Path, count: int = 1024) -> tuple[bytes, bool]:
    """Up to `count` bytes from the start, inflated if need be, and whether the file is gzipped."""
    with path.open("rb") as file:
        start = file.read(count)
        if not start.startswith(GZIP_MAGIC):
            return start, False
        file.seek(0)
        with gzip.GzipFile(fileobj=file) as stream:
            return stream.read(count), True


def check_holds(claimed: int, held: int, where: str = "it") -> None:
    if claimed > held:
        raise Refusal(
            f"is truncated or has a damaged header: the header claims {claimed:,} bytes, "
            f"but {where} can hold only {max(held, 0):,}"
        )


def is_believable(claimed: int, held: int) -> bool:
    """For codecs without a best ratio: whether `held` bytes are likely to give `claimed`."""
    return claimed <= max(_ALWAYS_BELIEVED, held * _BELIEVABLE_RATIO)


def check_chunk_shape(chunk_nbytes: int, array_nbytes: int, held: int) -> None:
    """A chunk is inflated whole, even where it reaches far beyond its array."""
    if not is_believable(chunk_nbytes - array_nbytes, held):
        raise Refusal(
            f"claims {format_size(chunk_nbytes)} for one chunk of an array of "
            f"{format_size(array_nbytes)}, so its header is probably damaged"
        )


def check_chunk(packed: int, unpacked: int) -> None:
    """For decoders that inflate whatever they are given: no codec makes a chunk much larger."""
    if packed > 2 * unpacked + (1 << 16):
        raise too_much(unpacked)


def too_much(described: int) -> Refusal:
    return Refusal(f"holds more than the {described:,} bytes that its header describes")


def check_length(path: Path, needed: int, gzipped: bool) -> None:
    """Refuse a file that is shorter than `needed` bytes, in constant memory."""
    size = path.stat().st_size
    if not gzipped:
        return check_holds(needed, size)
    check_holds(needed, size * BEST_DEFLATE_RATIO)
    with path.open("rb") as file:
        file.seek(-4, os.SEEK_END)
        if _stated_length(file.read(), needed) is not None:
            return
    # It is cut short, padded, or made of several gzip members. Only inflating tells which.
    check_holds(needed, sum(map(len, _inflated_chunks(path, needed))))


def read_bytes(path: Path, offset: int, count: int, gzipped: bool) -> Array:
    """`count` writable bytes from `offset` of the inflated file. Checksums are verified."""
    needed, size = offset + count, path.stat().st_size
    check_holds(needed, size * BEST_DEFLATE_RATIO if gzipped else size)
    if gzipped:
        if offset > MOST_SURPLUS:
            raise Refusal(f"has a damaged header, which puts the voxels at byte {offset:,}")
        inflated = _inflate_at_once(path, needed) or _inflate_in_steps(path, needed)
        data = np.frombuffer(inflated, np.uint8)[offset:needed]
    else:
        with path.open("rb") as file:
            data = np.fromfile(file, np.uint8, count, offset=offset)
    check_holds(count, len(data))
    return data


def _stated_length(tail: bytes, needed: int) -> int | None:
    """The length in a gzip trailer (kept modulo 4 GiB), if it fits a single member of `needed`."""
    footer = (int.from_bytes(tail[-4:], "little") - needed) % 2**32
    return needed + footer if footer <= _LONGEST_FOOTER else None


def _inflate_at_once(path: Path, needed: int) -> bytearray | None:
    """Several times faster than zlib, but libdeflate stops after the first member."""
    packed = path.read_bytes()
    length = _stated_length(packed, needed)
    if length is None or length >= 2**31:
        return None
    try:
        inflated: bytearray = deflate.gzip_decompress(packed, length)
    except (deflate.DeflateError, ValueError):
        return None  # zlib will say what is wrong.
    return inflated if len(inflated) >= needed else None


def _inflate_in_steps(path: Path, needed: int) -> bytearray:
    inflated = bytearray()
    for chunk in _inflated_chunks(path, needed):
        inflated += chunk[: needed - len(inflated)]
    return inflated


def _inflated_chunks(path: Path, needed: int) -> Iterator[bytes]:
    """To the very end, where the checksum is, unless that lies far past the `needed` bytes."""
    with gzip.open(path) as stream:
        while chunk := stream.read(_CHUNK):
            if stream.tell() > needed + MOST_SURPLUS:
                raise too_much(needed)
            yield chunk


def inflate(packed: bytes, count: int, *, surplus: int = 0, bzip2: bool = False) -> bytes:
    """`count` bytes, and up to `surplus` more, of zlib, gzip or bzip2. The checksum is verified."""
    stream = bz2.BZ2Decompressor() if bzip2 else zlib.decompressobj(zlib.MAX_WBITS | 32)
    data = stream.decompress(packed, count + surplus + 1)
    if len(data) > count + surplus:
        raise too_much(count)
    if not stream.eof:
        raise Refusal("is truncated: its compressed data end early")
    check_holds(count, len(data))
    return data


def beside(header: Path, name: str) -> Path:
    """The data file that `header` refers to, which must lie in or below the header's folder."""
    relative = Path(os.path.normpath(name.replace("\\", "/")))
    if relative.anchor or ":" in name or ".." in relative.parts:
        raise Refusal(
            f"keeps its data in {name!r}, outside its own folder",
            "Put the data beside the header and refer to it by its plain name",
        )
    path = header.parent / relative
    if not os.path.isfile(path):  # Path.is_file raises if the name is too long.
        raise Refusal(f"keeps its data in {name!r}, which is missing", "Copy that file beside it")
    return path
