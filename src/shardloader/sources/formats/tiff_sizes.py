"""The voxel size that OME or ImageJ metadata state for a TIFF stack."""

from __future__ import annotations

import math
from typing import Any
from xml.etree import ElementTree

from shardloader.sources.formats import volumes

_Length = tuple[Any, str]  # A number, or whatever stands in its place, and its unit.

_MICROMETRES = (*volumes.MICROMETRES, "\\u00B5m")  # ImageJ escapes the micro sign.
_MILLIMETRES = volumes.MILLIMETRES_IN | {"\\u00B5m": 1e-3, "\u00c5": 1e-7, "pm": 1e-9}
_RESOLUTION_IN_CM = 3


def voxel_size(file: Any, axis: str, extent: tuple[int, ...]) -> tuple[list[float] | None, str]:
    """Millimetres along pages, rows and columns if all are known, and a warning that says so.

    `axis` is tifffile's letter for the pages: Z is depth, and I is unknown.
    """
    stated = (_in_ome(file, extent) or _in_imagej(file)) if axis in "ZI" else ()
    sizes = [_in_millimetres(length) for length in stated]
    axes = "its axes are page, row and column"
    if sizes and all(1e-12 < size < 1e6 for size in sizes):
        steps = " x ".join(f"{size:g}" for size in sizes)
        return sizes, f"is a stack of pages without orientation: {axes}, {steps} mm apart"
    if all(number is None for number, _ in stated):
        return None, f"is a stack of pages without geometry: {axes}, 1 mm apart"
    steps = " x ".join("?" if number is None else f"{number} {unit}" for number, unit in stated)
    return None, (
        f"states the voxel size {steps}, which cannot be used, so {axes}, 1 mm apart. "
        "State all three sizes, in um or mm"
    )


def _in_ome(file: Any, extent: tuple[int, ...]) -> tuple[_Length, ...]:
    try:  # Not `ome_metadata`, which is hidden where they name other files.
        root = ElementTree.fromstring(file.pages.first.description)
    except ElementTree.ParseError:
        return ()
    stated = {
        tuple(
            (image.get(f"PhysicalSize{axis}"), image.get(f"PhysicalSize{axis}Unit", "um"))
            for axis in "ZYX"
        )
        for image in root.iterfind(".//{*}Pixels")
        if [image.get(f"Size{axis}") for axis in "ZYX"] == [str(side) for side in extent]
    }
    return stated.pop() if len(stated) == 1 else ()  # They may describe other images too.


def _in_imagej(file: Any) -> tuple[_Length, ...]:
    metadata, tags = file.imagej_metadata or {}, file.pages.first.tags
    if "unit" not in metadata and "spacing" not in metadata:
        return ()
    unit = str(metadata.get("unit", "pixel"))
    z_unit, y_unit, x_unit = (str(metadata.get(f"{axis}unit", unit)) for axis in "zyx")
    if unit == "um" and tags.valueof("ResolutionUnit") == _RESOLUTION_IN_CM:  # As ImageJ reads it.
        y_unit = x_unit = "cm"
    # ImageJ leaves out a spacing of 1. In other units than this, that means nobody has set it.
    depth = metadata.get("spacing", 1 if z_unit in _MICROMETRES else None)
    height, width = (_pixel_length(tags.valueof(f"{axis}Resolution")) for axis in "YX")
    return (depth, z_unit), (height, y_unit), (width, x_unit)


def _pixel_length(resolution: Any) -> float | None:
    try:
        pixels, length = resolution
        return float(length / pixels)
    except (TypeError, ValueError, ZeroDivisionError):
        return None


def _in_millimetres(length: _Length) -> float:
    number, unit = length
    try:
        return abs(float(number)) * _MILLIMETRES[unit]  # Negative if it was scanned downwards.
    except (KeyError, TypeError, ValueError):
        return math.nan
