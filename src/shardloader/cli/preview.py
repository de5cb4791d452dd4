"""A contact sheet: mid-slices of samples from each split, with their masks in colour."""

from __future__ import annotations

import colorsys
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from nibabel import orientations
from PIL import Image, ImageDraw

from shardloader.errors import ShardLoaderError
from shardloader.schema import Array, public
from shardloader.shards.manifest import Manifest
from shardloader.shards.reader import ShardReader

_MOST_SAMPLES = 12
_TILE = 192
_CAPTION = 30
_GAP = 10
_MASK_OPACITY = 0.45
_GOLDEN = 0.618034  # Steps of this much keep any number of hues apart.


def contact_sheet(folder: Path, manifest: Manifest) -> Image.Image:
    cards = list(_cards(folder, manifest))
    if not cards:
        raise ShardLoaderError(f"{folder} has no field with two or more axes to draw.")
    width, height = max(card.width for card in cards) + _GAP, _TILE + _CAPTION + _GAP
    columns = min(len(cards), 3 if width > 2 * _TILE else 4)
    size = (columns * width + _GAP, math.ceil(len(cards) / columns) * height + _GAP)
    sheet = Image.new("RGB", size, (32, 32, 32))
    for number, card in enumerate(cards):
        row, column = divmod(number, columns)
        sheet.paste(card, (_GAP + column * width, _GAP + row * height))
    return sheet


def _cards(folder: Path, manifest: Manifest) -> Iterator[Image.Image]:
    for split in manifest.splits:
        reader = ShardReader(folder, manifest, [s for s in manifest.shards if s.split == split])
        drawable = [name for name, field in public(reader.fields).items() if len(field.shape) > 1]
        drawable.sort(key=lambda name: (name != "image", name in ("mask", "label")))
        name = next((name for name in drawable if name != "affine"), None)
        count = min(len(reader), max(_MOST_SAMPLES // len(manifest.splits), 1))
        for index in np.linspace(0, len(reader) - 1, count).astype(int).tolist() if name else ():
            sample = {field: reader.value(field, index) for field in public(reader.fields)}
            arrays = {k: v for k, v in sample.items() if isinstance(v, np.ndarray) and v.size}
            if name in arrays and arrays[name].ndim > 1:
                label = _label(arrays.get("label"), manifest.classes)
                details = [split, label, "x".join(map(str, arrays[name].shape))]
                views = _views(arrays[name], arrays.get("mask"), arrays.get("affine"))
                yield _card(views, str(sample.get("key", index)), "  ".join(filter(None, details)))


def _label(label: Array | None, classes: Sequence[str]) -> str | None:
    if label is None or label.ndim:
        return None
    named = label.dtype.kind in "iu" and 0 <= label < len(classes)
    return classes[int(label)] if named else f"label {label}"


def _views(image: Array, mask: Array | None, affine: Array | None) -> list[Image.Image]:
    colour = False
    if image.ndim == 3 and image.shape[0] <= 4:
        colour = image.shape[0] >= 3
        image = np.moveaxis(image[:3], 0, -1) if colour else image[0]
    elif image.ndim == 3 and image.shape[-1] in (3, 4) and image.dtype == np.uint8:
        colour, image = True, image[..., :3]
    image = image[(0,) * (image.ndim - 3)]
    spatial = image.shape[:2] if colour else image.shape
    if mask is not None:
        mask = mask.reshape(spatial) if mask.shape in (spatial, (1, *spatial)) else None
    if len(spatial) == 2:
        return [_draw(image, mask, (1.0, 1.0))]
    spacing = np.ones(3)
    if affine is not None and affine.shape == (4, 4) and np.isfinite(affine).all():
        turn = orientations.io_orientation(affine)
        if not np.isnan(turn).any():
            spacing[turn[:, 0].astype(int)] = np.linalg.norm(affine[:3, :3], axis=0)
            image = orientations.apply_orientation(image, turn)
            mask = None if mask is None else orientations.apply_orientation(mask, turn)
    views: list[Image.Image] = []
    for axis in (2, 1, 0):  # Axial, coronal and sagittal, with superior or anterior at the top.
        across, up = (other for other in range(3) if other != axis)
        if min(image.shape[across], image.shape[up]) > 1 or (axis == 0 and not views):
            at = (slice(None),) * axis + (_middle(image.shape[axis], mask, (across, up)),)
            overlay = None if mask is None else np.rot90(mask[at])
            views.append(_draw(np.rot90(image[at]), overlay, (spacing[up], spacing[across])))
    return views


def _middle(length: int, mask: Array | None, other_axes: tuple[int, int]) -> int:
    """The mid-slice, unless that would miss the mask: then the middle of what is labelled."""
    labelled = np.flatnonzero(mask.any(axis=other_axes)) if mask is not None else np.array([])
    missed = len(labelled) and length // 2 not in labelled
    return int(labelled[len(labelled) // 2]) if missed else length // 2


def _draw(plane: Array, mask: Array | None, spacing: tuple[float, float]) -> Image.Image:
    step = max(max(plane.shape[:2]) // (4 * _TILE), 1)
    height, width = plane.shape[0] * spacing[0], plane.shape[1] * spacing[1]
    scale = _TILE / max(height, width)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    pixels = _windowed(plane[::step, ::step])
    pixels = np.atleast_3d(pixels) * np.ones(3)
    if mask is not None:
        classes = np.nan_to_num(mask[::step, ::step].real.astype(np.float64)).round()
        for value in np.unique(classes[classes > 0]):
            colour = 255 * np.array(colorsys.hsv_to_rgb((value - 1) * _GOLDEN % 1, 0.9, 1))
            pixels[classes == value] += _MASK_OPACITY * (colour - pixels[classes == value])
    smooth = Image.Resampling.BOX if size[0] < pixels.shape[1] else Image.Resampling.NEAREST
    return Image.fromarray(pixels.astype(np.uint8)).resize(size, smooth)


def _windowed(plane: Array) -> Array:
    """Brightness from 0 to 255, ignoring the few most extreme values."""
    if plane.ndim == 3 and plane.dtype == np.uint8:
        return plane
    values = (np.abs(plane) if plane.dtype.kind == "c" else plane).astype(np.float64)
    finite = values[np.isfinite(values)]
    if not finite.size:
        return np.zeros(plane.shape)
    low, high = np.percentile(finite, [0.5, 99.5])
    low, high = (low, high) if low < high else (finite.min(), finite.max())
    scaled: Array = np.nan_to_num(np.clip((values - low) / (high - low or 1), 0, 1)) * 255
    return scaled


def _card(views: Sequence[Image.Image], key: str, details: str) -> Image.Image:
    card = Image.new("RGB", (_TILE * len(views), _TILE + _CAPTION))
    for number, view in enumerate(views):
        card.paste(view, (number * _TILE + (_TILE - view.width) // 2, (_TILE - view.height) // 2))
    draw = ImageDraw.Draw(card)
    for line, (text, shade) in enumerate([(key, "white"), (details, "darkgray")]):
        text = ascii(text)[1:-1][-200:]  # The built-in font has little beyond ASCII.
        while draw.textlength(text) > card.width - 6:
            text = "..." + text[4:]
        draw.text((3, _TILE + 2 + 13 * line), text, fill=shade)
    return card
