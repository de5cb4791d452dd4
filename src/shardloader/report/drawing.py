"""Draw a sample small, in true proportions, with its mask's outlines, points and boxes."""

import colorsys
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from nibabel import affines, orientations
from PIL import Image, ImageDraw

from shardloader.report.measures import channels_first, classes_of
from shardloader.roles.coordinates import XYXY_ORDER, moved
from shardloader.schema import Array, Field
from shardloader.shards.quality import images_and_masks

_GOLDEN = 0.618034  # Steps of this much keep any number of hues apart.
_SHADES = ((0.8, 1), (0.4, 1), (1, 0.7))  # Saturation and brightness. Every eighth hue is close.
_COLOURS = [
    bytes(round(255 * part) for part in colorsys.hsv_to_rgb(n * _GOLDEN % 1, *_SHADES[n // 8 % 3]))
    for n in range(253)
]
# An overlay's pixels are 0 where it is clear, then the classes' colours, then these two.
_BOX, _POINT = 254, 255
_PALETTE = b"".join([bytes(3), *_COLOURS, bytes((255, 255, 0)), bytes((0, 255, 255))])
_POINT_RADIUS, _MOST_DRAWN = 2, 500

_View = tuple[Image.Image, Image.Image]  # A picture, and the overlay for it.


@dataclass(frozen=True)
class _Annotations:
    """On the image's axes. `classes` has its channels last, and `boxes` are in axis order."""

    classes: Array | None
    points: Array
    boxes: Array

    def turned(self, turn: Array, shape: tuple[int, ...]) -> "_Annotations":
        to_new = np.linalg.inv(orientations.inv_ornt_aff(turn, shape))
        size = np.array(shape)[np.argsort(turn[:, 0])].tolist()
        return _Annotations(
            None if self.classes is None else orientations.apply_orientation(self.classes, turn),
            affines.apply_affine(to_new, self.points),
            moved(self.boxes, "boxes", lambda at: affines.apply_affine(to_new, at), size),
        )


def field_to_draw(sample: Mapping[str, Array], fields: Mapping[str, Field]) -> str | None:
    """The main image, else a target, else the main mask."""
    images, masks = images_and_masks({name: fields[name] for name in sample if name in fields})
    return next(iter(images + targets_in(sample, fields) + masks), None)


def targets_in(sample: Mapping[str, Array], fields: Mapping[str, Field]) -> list[str]:
    return [n for n, one in fields.items() if n in sample and one.role == "target" and one.rank > 1]


def colour_of(value: int) -> str:
    """A class's, as in CSS."""
    return "#" + _COLOURS[(value - 1) % len(_COLOURS)].hex()


def layers(sample: Mapping[str, Array], fields: Mapping[str, Field], name: str, side: int) -> _View:
    """The field `name` and its annotations: a picture, or three slices of a volume in a row.

    Each gets a square of `side` pixels.
    """
    image = channels_first(sample[name], fields[name])
    annotations = _annotations(sample, fields, fields[name], image.shape[1:])
    if image.ndim == 3:
        picture = np.moveaxis(image[:3], 0, -1) if len(image) >= 3 else image[0]
        views = [_draw(picture, annotations, (1.0, 1.0), side)]
    else:
        affine = sample.get("affine") if fields[name].has_affine else None
        views = _slices(image[0], annotations, affine, side)
    modes = views[0][0].mode, "P"
    row, overlay = (Image.new(mode, (side * len(views), side)) for mode in modes)
    for number, (view, marks) in enumerate(views):
        corner = (number * side + (side - view.width) // 2, (side - view.height) // 2)
        row.paste(view, corner)
        overlay.paste(marks, corner)
    used = int(np.asarray(overlay).max()) + 1
    overlay.putpalette(_PALETTE[: 3 * used])  # A short palette makes a smaller file.
    overlay.info["transparency"] = 0
    return row, overlay


def _annotations(
    sample: Mapping[str, Array], fields: Mapping[str, Field], drawn: Field, shape: tuple[int, ...]
) -> _Annotations:
    on_grid = {
        name: one for name, one in fields.items() if name in sample and one.grid == drawn.grid
    }
    _, masks = images_and_masks(on_grid)
    classes = np.moveaxis(classes_of(sample[masks[0]], fields[masks[0]]), 0, -1) if masks else None
    points, boxes = [np.empty((0, len(shape)))], [np.empty((0, 2 * len(shape)))]
    for name, one in on_grid.items():
        if one.has_coordinates and one.rank == len(shape):
            rows = sample[name][np.isfinite(sample[name]).all(axis=1)][:_MOST_DRAWN]
            rows = rows[:, XYXY_ORDER] if one.role == "xyxy" else rows
            (points if one.role == "points" else boxes).append(rows)
    fits = classes is not None and classes.shape[:-1] == shape
    return _Annotations(classes if fits else None, np.concatenate(points), np.concatenate(boxes))


def _slices(
    image: Array, annotations: _Annotations, affine: Array | None, side: int
) -> list[_View]:
    """Points and boxes show in each of them, wherever they lie along its normal."""
    spacing = np.ones(3)
    if affine is not None and np.isfinite(affine).all():
        turn = orientations.io_orientation(affine)
        if not np.isnan(turn).any():
            spacing[turn[:, 0].astype(int)] = np.linalg.norm(affine[:3, :3], axis=0)
            annotations = annotations.turned(turn, image.shape)
            image = orientations.apply_orientation(image, turn)
    mask, points, boxes = annotations.classes, annotations.points, annotations.boxes
    drawn: list[_View] = []
    for axis in (2, 1, 0):  # Axial, coronal and sagittal, with superior or anterior at the top.
        across, up = (other for other in range(3) if other != axis)
        is_a_line = min(image.shape[across], image.shape[up]) == 1
        is_last_chance = axis == 0 and not drawn
        if not is_a_line or is_last_chance:
            at = (slice(None),) * axis + (_middle(image.shape[axis], mask, (across, up)),)
            top = image.shape[up]
            in_plane = _Annotations(
                None if mask is None else np.rot90(mask[at]),
                points[:, [up, across]] * (-1, 1) + (top - 1, 0),
                boxes[:, [3 + up, across, up, 3 + across]] * (-1, 1, -1, 1) + (top, 0, top, 0),
            )
            drawn.append(_draw(np.rot90(image[at]), in_plane, (spacing[up], spacing[across]), side))
    return drawn


def _middle(length: int, mask: Array | None, other_axes: tuple[int, int]) -> int:
    """The mid-slice, unless that would miss the mask: then the middle of what is labelled."""
    if mask is not None:
        labelled = np.flatnonzero(mask.any(axis=(*other_axes, 3)))
        if len(labelled) and length // 2 not in labelled:
            return int(labelled[len(labelled) // 2])
    return length // 2


def _draw(
    plane: Array, annotations: _Annotations, spacing: tuple[float, float], side: int
) -> _View:
    step = max(max(plane.shape[:2]) // (4 * side), 1)
    height, width = plane.shape[0] * spacing[0], plane.shape[1] * spacing[1]
    scale = side / max(height, width)
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    pixels = _windowed(plane[::step, ::step]).astype(np.uint8)
    smooth = Image.Resampling.BOX if size[0] < pixels.shape[1] else Image.Resampling.NEAREST
    picture = Image.fromarray(pixels).resize(size, smooth)
    outlines = np.zeros(size[::-1], np.uint8)
    if annotations.classes is not None:
        for channel in np.moveaxis(annotations.classes[::step, ::step], -1, 0):
            if channel.any():
                _outline(channel, outlines)
    overlay = Image.frombytes("P", size, outlines.tobytes())
    pen, zoom = ImageDraw.Draw(overlay), np.divide(size[::-1], plane.shape[:2])
    for top, left, bottom, right in (annotations.boxes * np.tile(zoom, 2)).clip(-1, side).tolist():
        if top < bottom and left < right:
            pen.rectangle((left, top, right, bottom), outline=_BOX)
    for row, column in ((annotations.points + 0.5) * zoom).clip(-side, 2 * side).tolist():
        reach = _POINT_RADIUS
        pen.ellipse((column - reach, row - reach, column + reach, row + reach), fill=_POINT)
    return picture, overlay


def _outline(classes: Array, overlay: Array) -> None:
    """Colours the outermost pixels of each class."""
    # Enlarged first, so that a line is thinner than a voxel. Shrunk last, so that no speck is lost.
    for axis, size in enumerate(overlay.shape):
        if size > (length := classes.shape[axis]):
            classes = classes.take(((np.arange(size) + 0.5) * length / size).astype(int), axis)
    around = np.pad(classes, 1)
    is_edge = (classes != around[:-2, 1:-1]) | (classes != around[2:, 1:-1])
    is_edge |= (classes != around[1:-1, :-2]) | (classes != around[1:-1, 2:])
    edges = np.transpose(divmod(np.flatnonzero(is_edge & (classes != 0)), classes.shape[1]))
    rows, columns = ((edges + 0.5) * overlay.shape / classes.shape).astype(int).T
    overlay[rows, columns] = (classes[tuple(edges.T)].astype(np.int64) - 1) % len(_COLOURS) + 1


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
