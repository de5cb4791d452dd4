"""Open one DICOM file."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydicom
from pydicom import uid
from pydicom.datadict import tag_for_keyword
from pydicom.multival import MultiValue

from shardloader.sources.formats.item import Refusal


def open_header(path: Path, tags: Sequence[str] | None = None) -> tuple[Any, int]:
    """The elements before the pixel data, and how many bytes follow them."""
    with path.open("rb") as file:
        wanted: Any = tags
        dataset = pydicom.dcmread(file, stop_before_pixels=True, force=True, specific_tags=wanted)
        return _with_syntax(dataset), path.stat().st_size - file.tell()


def open_whole(path: Path) -> Any:
    return _with_syntax(pydicom.dcmread(path, force=True))


def _with_syntax(dataset: Any) -> Any:
    """Files without a preamble do not state their encoding, but pydicom has worked it out."""
    if not dataset.file_meta.get("TransferSyntaxUID"):
        implicit, little = dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return dataset


def values(element: Any) -> list[Any]:
    """An element's values as a list, however many it has."""
    if isinstance(element, MultiValue | list):
        return list(element)
    return [] if element is None or element == "" else [element]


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
