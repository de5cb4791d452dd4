"""From stored values to real-world ones: rescale, lookup tables, value mappings and padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats.dicom.tags import FrameTags, items, values
from shardloader.sources.formats.item import Refusal

_MAPPINGS = "RealWorldValueMappingSequence"
_RESCALE = "PixelValueTransformationSequence/"


@dataclass(frozen=True)
class Line:
    slope: float = 1.0
    intercept: float = 0.0

    def apply(self, stored: Array) -> Array:
        if self == IDENTITY:
            return stored
        return stored.astype(np.float64) * self.slope + self.intercept


@dataclass(frozen=True, eq=False)
class LookupTable:
    """Values beyond either end get that end's entry."""

    first: int  # The stored value of the first entry.
    entries: Array

    def apply(self, stored: Array) -> Array:
        return self.entries.take(stored.astype(np.int64) - self.first, mode="clip")


Scale = Line | LookupTable
IDENTITY = Line()


@dataclass(frozen=True)
class Scaling:
    """The two ways in which a frame can say what its stored values mean. Both start from those."""

    rescale: Scale  # Slope and intercept, or the Modality LUT.
    mappings: tuple[Scale, ...]  # The Real World Value Mappings.


def scaling_of(tags: FrameTags) -> Scaling:
    mappings = (_mapping(entry, tags.dataset) for entry in tags.values(_MAPPINGS))
    return Scaling(_rescale(tags), tuple(dict.fromkeys(filter(None, mappings))))


def choose_scales(scalings: Sequence[Scaling]) -> tuple[list[Scale], list[str]]:
    """What to apply to each frame of a series, and warnings.

    The choice is made for the whole series, so that its slices never end up in different units.
    """
    rescales = [scaling.rescale for scaling in scalings]
    if any(len(scaling.mappings) > 1 for scaling in scalings):
        return rescales, ["has several Real World Value Mappings to choose from; none is applied"]
    if any(map(_contradicts_itself, scalings)):
        return rescales, [
            "has a Real World Value Mapping that differs from its rescale; the rescale is applied"
        ]
    return [
        scaling.mappings[0] if scaling.mappings and scaling.rescale == IDENTITY else scaling.rescale
        for scaling in scalings
    ], []


def padding_in(stored: Array, dataset: Any) -> Array | None:
    """Which of (channels, rows, columns) lie outside the scanned area, if the file marks any."""
    kind = {"f4": "Float", "f8": "DoubleFloat"}.get(stored.dtype.str[1:], "")
    ends = [
        _as_stored(value, dataset)
        for tag in ("PixelPaddingValue", "PixelPaddingRangeLimit")
        for value in values(dataset.get(kind + tag))
    ]
    # Zero is what an empty background should be, and real pixels have that value too.
    if not ends or min(ends) <= 0 <= max(ends) or len(stored) > 1:
        return None
    padding = (stored >= min(ends)) & (stored <= max(ends))
    return padding if padding.any() else None


def _contradicts_itself(scaling: Scaling) -> bool:
    if scaling.rescale == IDENTITY or not scaling.mappings:
        return False
    rescale, (mapping,) = scaling.rescale, scaling.mappings
    if isinstance(rescale, LookupTable) or isinstance(mapping, LookupTable):
        return True
    # Philips writes the same numbers to both, with fewer digits in the rescale.
    return not (
        math.isclose(rescale.slope, mapping.slope, rel_tol=1e-3)
        and math.isclose(rescale.intercept, mapping.intercept, rel_tol=1e-3, abs_tol=1e-6)
    )


def _rescale(tags: FrameTags) -> Scale:
    if tables := items(tags.dataset, "ModalityLUTSequence"):
        return _modality_table(tables[0], tags.dataset)
    slope = tags.numbers(_RESCALE + "RescaleSlope") or [1.0]
    intercept = tags.numbers(_RESCALE + "RescaleIntercept") or [0.0]
    return Line(slope[0] or 1.0, intercept[0])


def _modality_table(table: Any, dataset: Any) -> LookupTable:
    count, first, _ = table.LUTDescriptor
    count = count % 2**16 or 2**16
    if isinstance(table.LUTData, bytes):
        order = "<" if dataset.file_meta.TransferSyntaxUID.is_little_endian else ">"
        packed = len(table.LUTData) < 2 * count  # Entries of 8 bits may take one byte or two.
        entries = np.frombuffer(table.LUTData, "u1" if packed else f"{order}u2")
    else:
        entries = np.array(values(table.LUTData), np.uint16)
    if len(entries) < count:
        raise Refusal(f"has a Modality LUT of {len(entries)} entries, but describes {count}")
    return LookupTable(int(_as_stored(first, dataset)), entries[:count])


def _mapping(entry: Any, dataset: Any) -> Scale | None:
    if slope := entry.get("RealWorldValueSlope"):
        intercept = entry.get("RealWorldValueIntercept") or 0
        if not (math.isfinite(slope) and math.isfinite(intercept)):
            raise Refusal("has a Real World Value Mapping that is not a number")
        return Line(float(slope), float(intercept))
    if entries := values(entry.get("RealWorldValueLUTData")):
        first = _as_stored(entry.RealWorldValueFirstValueMapped, dataset)
        return LookupTable(int(first), np.array(entries, np.float64))
    return None


def _as_stored(value: Any, dataset: Any) -> float:
    """Such tags must be signed if the pixels are, but are often written the other way."""
    if isinstance(value, bytes):
        value = int.from_bytes(value, "little")
    if isinstance(value, float):
        return value
    unsigned = int(value) % 2**16
    return (
        unsigned - 2**16 if dataset.get("PixelRepresentation") and unsigned >= 2**15 else unsigned
    )
