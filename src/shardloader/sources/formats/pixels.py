"""What every picture format shares: orientation and colour channels."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from shardloader.schema import Array
from shardloader.sources.formats.item import ArrayInfo, Header, Refusal

CHANNELS = {"grey": 1, "grey-alpha": 2, "rgb": 3, "rgba": 4, "cmyk": 3, "palette": 3}


def picture_header(
    mode: str,
    stored_shape: tuple[int, int, int],
    dtype: DTypeLike,
    orientation: int,
    warnings: tuple[str, ...] = (),
) -> Header:
    channels, height, width = stored_shape
    if min(stored_shape) < 1:
        raise Refusal(f"has no pixels: its header gives the size {width} x {height}")
    shape = (channels, width, height) if 5 <= orientation <= 8 else stored_shape
    return Header("picture", {"image": ArrayInfo.of(shape, dtype)}, None, warnings, mode)


def upright(pixels: Array, orientation: int) -> Array:
    """Turn (C, H, W) as its EXIF or TIFF orientation says."""
    if 5 <= orientation <= 8:
        pixels = pixels.swapaxes(1, 2)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return pixels[:, ::rows, ::columns]


def as_rgb(pixels: Array) -> Array:
    """Repeat grey and drop alpha. Values and their type stay as they are."""
    if len(pixels) > 4:
        raise Refusal(
            f"has {len(pixels)} channels, and lies among pictures that have fewer",
            "Convert it apart from them",
        )
    return pixels[:3] if len(pixels) >= 3 else np.repeat(pixels[:1], 3, axis=0)
