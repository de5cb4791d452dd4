"""TIFF, through tifffile. One page is a picture; a stack of pages is a volume."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from shardloader.extras import require
from shardloader.schema import Array
from shardloader.sources.formats import codestreams, contents, pixels, tiff_sizes, volumes
from shardloader.sources.formats.item import ArrayInfo, Colours, Header, Item, Refusal

_PHOTOMETRIC = tifffile.PHOTOMETRIC
_COMPRESSION = tifffile.COMPRESSION
_JPEG = (_COMPRESSION.JPEG, _COMPRESSION.OJPEG)
_JPEG2000 = (_COMPRESSION.JPEG2000, _COMPRESSION.APERIO_JP2000_RGB, _COMPRESSION.APERIO_JP2000_YCBC)
_DEFLATE = (_COMPRESSION.ADOBE_DEFLATE, _COMPRESSION.DEFLATE)


@dataclass(frozen=True)
class _PageStack:
    series: Any
    mode: str
    order: list[int]  # The series' axes as channels, pages, rows, columns.
    shape: tuple[int, int, int, int]
    orientation: int
    page_axis: str  # tifffile's letter for it.


def read_header(item: Item) -> Header:
    with _open(item) as file:
        stack = _page_stack(file)
        _check_data(stack.series, item.path.stat().st_size)
        dtype = np.uint8 if stack.series.dtype == bool else stack.series.dtype
        channels, pages, height, width = stack.shape
        if stack.mode in ("palette", "cmyk"):
            channels, dtype = 3, np.uint8 if stack.mode == "palette" else dtype
        if pages == 1:
            stored = (channels, height, width)
            return pixels.picture_header(stack.mode, stored, dtype, stack.orientation)
        sizes, warning = tiff_sizes.voxel_size(file, stack.page_axis, stack.shape[1:])
    image = ArrayInfo.of((channels, pages, height, width), dtype)
    affine, plain = volumes.spacing_affine(sizes or ()), np.eye(4) if sizes else None
    return Header("volume", {"image": image}, affine, (warning,), plain_affine=plain)


def read(item: Item, colours: Colours) -> dict[str, Array]:
    with _open(item) as file:
        stack = _page_stack(file)
        _check_data(stack.series, item.path.stat().st_size)
        _check_codestreams(file, stack.series)
        stored = stack.series.asarray(maxworkers=1).reshape(stack.series.shape)
        array = volumes.native(stored).transpose(stack.order).reshape(stack.shape)
        array = _true_colours(array, stack, colours.raw_palette)
    if stack.shape[1] > 1:
        return {"image": array}
    picture = pixels.upright(array[:, 0], stack.orientation)
    raw = colours.raw_palette and stack.mode == "palette"
    return {"image": pixels.as_rgb(picture) if colours.rgb and not raw else picture}


@contextmanager
def _open(item: Item) -> Iterator[Any]:
    """tifffile only logs a broken chain of pages, and carries on with fewer."""
    errors: list[str] = []
    reader = threading.get_ident()

    def collect(record: logging.LogRecord) -> bool:
        if record.thread == reader and record.levelno >= logging.ERROR:
            errors.append(record.getMessage().rpartition("> ")[2])
        return record.thread != reader

    logger = logging.getLogger("tifffile")
    logger.addFilter(collect)
    try:
        flags: dict[str, Any] = {} if _may_follow_ome(item) else {"is_ome": False}
        with tifffile.TiffFile(item.path, **flags) as file:
            len(file.pages)  # Walks the whole chain.
            yield file
    finally:
        logger.removeFilter(collect)
    if damage := [text for text in errors if "page" in text or "corrupt" in text]:
        raise Refusal(f"is truncated or damaged ({damage[0]})")


def _may_follow_ome(item: Item) -> bool:
    """Not where OME metadata name other files, which tifffile would pull in."""
    with tifffile.TiffFile(item.path) as file:
        text = file.ome_metadata
    try:
        root = ElementTree.fromstring(text or "<OME/>")
    except ElementTree.ParseError:
        return False
    for link in root.iterfind(".//{*}UUID"):
        same_name = link.get("FileName", "").lower() == item.path.name.lower()
        if not (link.text == root.get("UUID") if root.get("UUID") else same_name):
            return False
    for image in root.iterfind(".//{*}Pixels"):  # tifffile makes a list as long as the claim.
        planes = math.prod(int(image.get(f"Size{axis}", 1)) for axis in "ZCT")
        contents.check_holds(planes, item.path.stat().st_size)
    return True


def _page_stack(file: Any) -> _PageStack:
    full = [series for series in file.series if not series.keyframe.is_reduced] or file.series
    if not full:
        raise Refusal("is truncated or damaged: it has no readable page")
    if len(full) > 1 and not _are_one_stack(full):
        shapes = ", ".join(str(series.shape) for series in full[:3])
        raise Refusal(f"holds {len(full)} different images ({shapes})", "Save each in its own file")
    series = full[0] if len(full) == 1 else _joined(file, full)
    axes, sizes = series.axes, series.shape
    plane = [axes.rindex("Y"), axes.rindex("X")]
    rest = [axis for axis in range(len(axes)) if axis not in plane]
    depth = [axis for axis in rest if axes[axis] == "Z"]
    depth = depth or [axis for axis in rest if axes[axis] not in "SC"][-1:]
    colour = [axis for axis in rest if axis not in depth]
    channels, pages = (math.prod(sizes[axis] for axis in group) for group in (colour, depth))
    orientation = int(series.keyframe.tags.valueof("Orientation", 1))
    shape = (channels, pages, sizes[plane[0]], sizes[plane[1]])
    mode, page_axis = _mode(series.keyframe, channels), axes[depth[0]] if depth else ""
    return _PageStack(series, mode, colour + depth + plane, shape, orientation, page_axis)


def _are_one_stack(parts: list[Any]) -> bool:
    """Pages that were appended one by one come as a series each."""
    return all(len(part) == 1 and part.keyframe.hash == parts[0].keyframe.hash for part in parts)


def _joined(file: Any, parts: list[Any]) -> Any:
    page = parts[0].keyframe
    pages = [part.keyframe for part in parts]
    shape, axes = (len(pages), *page.shape), "I" + page.axes
    return tifffile.TiffPageSeries(pages, shape, page.dtype, axes, parent=file)


def _mode(page: Any, channels: int) -> str:
    photometric = page.photometric
    if photometric == _PHOTOMETRIC.PALETTE and channels == 1:
        # ImageJ attaches a palette to grey data merely to display it.
        return "grey" if page.parent.is_imagej else "palette"
    if photometric == _PHOTOMETRIC.SEPARATED and channels == 4 and page.dtype.kind == "u":
        return "cmyk"
    if photometric == _PHOTOMETRIC.RGB or (
        photometric == _PHOTOMETRIC.YCBCR and page.compression in _JPEG
    ):
        return {3: "rgb", 4: "rgba"}.get(channels, f"{channels}-channel")
    if photometric in (_PHOTOMETRIC.MINISBLACK, _PHOTOMETRIC.MINISWHITE, _PHOTOMETRIC.PALETTE):
        return "grey" if channels == 1 else f"{channels}-channel"
    raise Refusal(
        f"has the colour model {getattr(photometric, 'name', photometric)}", "Save it as RGB"
    )


def _check_data(series: Any, size: int) -> None:
    key = series.keyframe
    if key.compression not in (_COMPRESSION.NONE, _COMPRESSION.PACKBITS, *_DEFLATE) or (
        key.predictor > 2 or key.bitspersample not in (1, 8, 16, 32, 64, 128)
    ):
        require("imagecodecs", "tiff")
    if key.compression in (_COMPRESSION.NONE, *_DEFLATE):
        ratio = 1 if key.compression == _COMPRESSION.NONE else contents.BEST_DEFLATE_RATIO
        contents.check_holds(math.prod(series.shape) * key.bitspersample // 8, size * ratio)
    chunk_nbytes = math.prod(key.chunks) * series.dtype.itemsize
    contents.check_chunk_shape(chunk_nbytes, series.nbytes, size)
    for page in series.pages if series.dataoffset is None else [key]:
        if page is None:  # tifffile would fill it with zeros.
            raise Refusal("lacks some of its pages, or keeps them in other files")
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        contents.check_holds(max(ends), size)
        if key.compression in _DEFLATE:
            contents.check_chunk(max(page.databytecounts), chunk_nbytes)


def _check_codestreams(file: Any, series: Any) -> None:
    key = series.keyframe
    if key.compression not in (_COMPRESSION.JPEG, *_JPEG2000):
        return
    most_pixels = max(4 * math.prod(key.chunks), 1 << 20)  # Strips may be padded to whole blocks.
    for page in series.pages:
        for data, _ in file.filehandle.read_segments(page.dataoffsets, page.databytecounts):
            codestreams.check_size(data or b"", most_pixels)


def _true_colours(array: Array, stack: _PageStack, raw_palette: bool) -> Array:
    page = stack.series.keyframe
    if stack.mode == "palette":
        indices = array.astype(np.uint8) if array.dtype == bool else array
        if raw_palette:
            return indices
        palette = page.colormap >> 8 if page.colormap.max() > 255 else page.colormap
        coloured: Array = palette.astype(np.uint8)[:, indices[0]]
        return coloured
    if stack.mode == "cmyk":
        top = float(np.iinfo(array.dtype).max)
        rgb: Array = np.rint((top - array[:3]) * (top - array[3]) / top).astype(array.dtype)
        return rgb
    if page.photometric == _PHOTOMETRIC.MINISWHITE and page.bitspersample <= 8:
        array = ~array if array.dtype == bool else 2**page.bitspersample - 1 - array
    if array.dtype == bool:
        return array.astype(np.uint8) * np.uint8(1 if raw_palette else 255)
    return array
