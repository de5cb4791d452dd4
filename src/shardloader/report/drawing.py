"""Draw a sample small, in true proportions, with its mask in colour."""

import colorsys

import numpy as np
from nibabel import orientations
from PIL import Image

from shardloader.schema import Array

_MASK_OPACITY = 0.45
_GOLDEN = 0.618034  # Steps of this much keep any number of hues apart.


def views(image: Array, mask: Array | None, affine: Array | None, side: int) -> list[Image.Image]:
    """A picture, or three slices of a volume, each at most `side` pixels wide and high."""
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
        return [_draw(image, mask, (1.0, 1.0), side)]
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
        if min(image.shape[across], image.shape[up]) > 1 or (axis == 0 and not drawn):
            at = (slice(None),) * axis + (_middle(image.shape[axis], mask, (across, up)),)
            overlay = None if mask is None else np.rot90(mask[at])
            drawn.append(_draw(np.rot90(image[at]), overlay, (spacing[up], spacing[across]), side))
    return drawn


def _middle(length: int, mask: Array | None, other_axes: tuple[int, int]) -> int:
    """The mid-slice, unless that would miss the mask: then the middle of what is labelled."""
    labelled = np.flatnonzero(mask.any(axis=other_axes)) if mask is not None else np.array([])
    missed = len(labelled) and length // 2 not in labelled
    return int(labelled[len(labelled) // 2]) if missed else length // 2


def _draw(plane: Array, mask: Array | None, spacing: tuple[float, float], side: int) -> Image.Image:
    step = max(max(plane.shape[:2]) // (4 * side), 1)
    height, width = plane.shape[0] * spacing[0], plane.shape[1] * spacing[1]
    scale = side / max(height, width)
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
