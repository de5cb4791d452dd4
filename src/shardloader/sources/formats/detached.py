"""Which files hold the data of a NRRD or MetaImage header. Needs no decoder."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable
from pathlib import Path

from shardloader.sources.formats.contents import beside
from shardloader.sources.formats.item import Refusal
from shardloader.sources.text import decode

_LONGEST_LINE = 1 << 16
_NUMBERED_NAME = re.compile(r"[^%]*%\d{0,2}d[^%]*")


def nrrd_data(header: Path) -> list[Path]:
    with header.open("rb") as file:
        while line := file.readline(_LONGEST_LINE).strip():
            key, _, value = line.partition(b":")
            if key in (b"data file", b"datafile") and not value.startswith(b"="):
                return _named(header, value, file.read(1 << 24) if b"LIST" in value else b"")
    return []


def metaimage_data(header: Path) -> list[Path]:
    fields, end = metaimage_fields(header)
    value = fields["ElementDataFile"]
    if value.upper() == "LOCAL":
        return []
    with header.open("rb") as file:
        file.seek(end)
        return _named(header, os.fsencode(value), file.read(1 << 24))


def metaimage_fields(header: Path) -> tuple[dict[str, str], int]:
    """The header's entries, and where it ends."""
    fields: dict[str, str] = {}
    with header.open("rb") as file:
        for line in itertools.islice(iter(lambda: file.readline(_LONGEST_LINE), b""), 10_000):
            key, _, value = (part.strip() for part in line.partition(b"="))
            if key == b"ElementDataFile":  # Always the last entry, and the only one that is a name.
                return fields | {"ElementDataFile": _text(value)}, file.tell()
            fields[key.decode("latin-1")] = value.decode("latin-1")
    raise Refusal("is truncated or is not MetaImage: its header has no ElementDataFile")


def _named(header: Path, value: bytes, following_lines: bytes) -> list[Path]:
    paths: dict[Path, None] = {}
    for name in _names(_text(value), following_lines):
        path = beside(header, name)
        if path == header or path in paths:
            raise Refusal(f"has a damaged header, which uses {name!r} twice")
        paths[path] = None
    if not paths:
        raise Refusal("has a damaged header, whose list of data files is empty")
    return list(paths)


def _names(value: str, following_lines: bytes) -> Iterable[str]:
    """Both formats name one file, a LIST of files, or a printf pattern with a range."""
    if re.fullmatch(r"LIST(\s+\dD?)?", value):
        return map(_text, filter(bytes.strip, following_lines.splitlines()))
    for count in (4, 3):  # First, last and step. NRRD may add the rank of each file.
        pattern, *numbers = value.rsplit(maxsplit=count) or [""]
        digits = [number for number in numbers if re.fullmatch(r"[0-9]{1,18}", number)]
        if len(digits) == count and _NUMBERED_NAME.fullmatch(pattern):
            first, last, step = map(int, digits[:3])
            return (pattern % number for number in range(first, last + 1, step)) if step else ()
    return [value]


def _text(raw: bytes) -> str:
    return decode(raw.strip(), errors="replace")[0]
