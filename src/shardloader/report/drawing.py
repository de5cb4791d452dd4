"""Draw a sample small, in true proportions, with its mask in colour."""

import colorsys
from collections.abc import Mapping

import numpy as np
from nibabel import orientations
from PIL import Image

from shardloader.report.measures import channels_first
from shardloader.schema import Array
from shardloader.shards.quality import images_and_masks

_MASK_OPACITY = 0.45
_GOLDEN = 0.618034  # Steps of this much keep any number of hues apart.


def field_to_draw(sample: Mapping[str, Array]) -> str | None:
    """The main image, else any other array with two or more axes, else the main mask."""
    images, masks = _images_and_masks(sample)
    others = [name for name in sample if sample[name].ndim > 1 and name not in (*masks, "affine")]
    return next(iter(images + others + masks), None)


def strip(sample: Mapping[str, Array], name: str, side: int) -> Image.Image:
    """The field `name` under the main mask: a picture, or three slices of a volume in a row.

    Each gets a square of `side` pixels.
    """
    image = channels_first(sample[name])
    _, masks = _images_and_masks(sample)
    mask = _class_numbers(sample[masks[0]], image.shape[1:]) if masks else None
    if image.ndim == 3:
        picture = np.moveaxis(image[:3], 0, -1) if len(image) >= 3 else image[0]
        views = [_draw(picture, mask, (1.0, 1.0), side)]
    else:
        views = _slices(image[0], mask, sample.get("affine"), side)
    row = Image.new("RGB", (side * len(views), side))
    for number, view in enumerate(views):
        row.paste(view, (number * side + (side - view.width) // 2, (side - view.height) // 2))
    return row


def _images_and_masks(sample: Mapping[str, Array]) -> tuple[list[str], list[str]]:
    return images_and_masks({name: array.ndim for name, array in sample.items()})


def _class_numbers(mask: Array, grid: tuple[int, ...]) -> Array | None:
    """The mask in the shape `grid`, or None if it lies on another grid."""
    if mask.shape in (grid, (1, *grid)):
        return mask.reshape(grid)
    if mask.shape[1:] != grid:
        return None
    # A channel for each class. If they cover everything, the first is the background.
    channel, labelled = mask.argmax(axis=0), mask.any(axis=0)
    numbers: Array = channel if labelled.all() else (channel + 1) * labelled
    return numbers


def _slices(image: Array, mask: Array | None, affine: Array | None, side: int) -> list[Image.Image]:
    spacing = np.ones(3)
    if affine is not None and affine.shape == (4, 4) and np.isfinite(affine).all():
        turn = orientations.io_orientation(affine)
        if not np.isnan(turn).any():
            spacing[turn[:, 0].astype(int)] = np.linalg.norm(affine[:3, :3], axis=0)
            image = orientations.apply_orientation(image, turn)
            mask = None if mask is None else orientations.apply_orientation(mask, turn)
    drawn: list[Image.Image] = []
    for axis in (2, 1, 0):  # Axial, coronal and sagittal, with superior or anterior at the top.
        across, up = (other for other in range(3) if other != axis)
        is_a_line = min(image.shape[across], image.shape[up]) == 1
        is_last_chance = axis == 0 and not drawn
        if not is_a_line or is_last_chance:
            at = (slice(None),) * axis + (_middle(image.shape[axis], mask, (across, up)),)
            overlay = None if mask is None else np.rot90(mask[at])
            drawn.append(_draw(np.rot90(image[at]), overlay, (spacing[up], spacing[across]), side))
    return drawn


def _middle(length: int, mask: Array | None, other_axes: tuple[int, int]) -> int:
    """The mid-slice, unless that would miss the mask: then the middle of what is labelled."""
    if mask is not None:
        labelled = np.flatnonzero(mask.any(axis=other_axes))
        if len(labelled) and length // 2 not in labelled:
            return int(labelled[len(labelled) // 2])
    return length // 2


def _draw(plane: Array, mask: Array | None, spacing: tuple[float, float], side: int) -> Image.Image:
    step = max(max(plane.shape[:2]) // (4 * side), 1)
    height, width = plane.shape[0] * spacing[0], plane.shape[1] * spacing[1]
    scale = side / max(height, width)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    pixels = _windowed(plane[::step, ::step])
    pixels = np.atleast_3d(pixels) * np.ones(3)  # RGB, as floats.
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
