"""Which files hold the data of a NRRD or MetaImage header. Needs no decoder."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path

from shardloader.sources.formats.contents import beside
from shardloader.sources.formats.item import Refusal

_LONGEST_LINE = 1 << 16
_NUMBERED = re.compile(r"(.*%\d{0,2}d.*?)\s+(\d+)\s+(\d+)\s+(\d+)(?:\s+\d+)?")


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
    fields = {}
    with header.open("rb") as file:
        for line in itertools.islice(iter(lambda: file.readline(_LONGEST_LINE), b""), 10_000):
            key, _, value = line.partition(b"=")
            fields[key.strip().decode("latin-1")] = _text(value)
            if "ElementDataFile" in fields:  # Always the last entry.
                return fields, file.tell()
    raise Refusal("is truncated or is not MetaImage: its header has no ElementDataFile")


def _named(header: Path, value: bytes, following_lines: bytes) -> list[Path]:
    """Both formats name one file, a LIST of files, or a printf pattern with a range."""
    name = _text(value)
    if re.fullmatch(r"LIST(\s+\dD?)?", name):
        lines = filter(bytes.strip, following_lines.splitlines())
        return [beside(header, _text(line)) for line in lines]
    if match := _NUMBERED.fullmatch(name):
        first, last, step = map(int, match.groups()[1:])
        return [beside(header, match[1] % number) for number in range(first, last + 1, step)]
    return [beside(header, name)]


def _text(raw: bytes) -> str:
    try:
        return raw.strip().decode()
    except UnicodeDecodeError:
        return raw.strip().decode("latin-1")
