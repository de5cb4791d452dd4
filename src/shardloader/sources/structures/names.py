"""The argument `segments`: a class number for each pattern of names, in order."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Integral
from typing import TypeAlias

Segments: TypeAlias = Mapping[str, int]

# A name may hold commas, as "Neoplasm, Primary" does.
_ENTRY = re.compile(r"(.+?)=\s*([0-9]{1,10})\s*(?:,\s*|$)", re.DOTALL)
_EXAMPLE = "Give each name a class number, as in 'liver=1,GTV*=2'."
_MOST_SUGGESTED = 8
_OUTLINES = ("body", "external", "skin")


def parse_segments(given: object) -> dict[str, int]:
    """Read "liver=1,GTV*=2", or check a mapping. Raises ValueError."""
    if isinstance(given, str) and not _ENTRY.sub("", given):
        pairs = [(name, int(number)) for name, number in _ENTRY.findall(given)]
    else:
        pairs = list(given.items()) if isinstance(given, Mapping) else []
    if not pairs:
        raise ValueError(f"segments is {given!r}. {_EXAMPLE}")
    segments: dict[str, int] = {}
    for name, number in pairs:
        is_number = isinstance(number, Integral) and 0 <= int(number) < 2**31
        if not (isinstance(name, str) and name.strip() and is_number):
            raise ValueError(f"segments has {name!r} as {number!r}. {_EXAMPLE}")
        if spelling(name) in map(spelling, segments):
            raise ValueError(f"segments names {name.strip()!r} twice. Keep one.")
        segments[name.strip()] = int(number)
    return segments


def spelling(name: str) -> str:
    """What is left of a name when it is compared."""
    return name.strip().casefold()


def matches(pattern: str, name: str) -> bool:
    """Only `*` is special, since names such as "PTV [cm3]" and "tumour?" occur."""
    return fnmatchcase(spelling(name), re.sub(r"[\[?]", r"[\g<0>]", spelling(pattern)))


def place_of(name: str, segments: Segments) -> int:
    """That of the last pattern that matches, counted from 1. If none does, 0."""
    return max((n for n, pattern in enumerate(segments, 1) if matches(pattern, name)), default=0)


def class_names(segments: Segments) -> dict[str, str]:
    """As the manifest's `mask_classes` has them."""
    names: dict[int, list[str]] = {}
    for pattern, number in segments.items():
        names.setdefault(number, []).append(pattern.strip("*_- ") or pattern)
    return {str(number): " + ".join(names[number]) for number in sorted(names)}


def flag_for(names: Iterable[str]) -> str:
    """One that takes the first few of these structures."""
    # A later name wins, and the body's outline would hide all the others.
    first = sorted(list(names)[:_MOST_SUGGESTED], key=lambda name: spelling(name) not in _OUTLINES)
    return "--segments " + shlex.quote(
        ",".join(f"{name}={number}" for number, name in enumerate(first, 1))
    )
