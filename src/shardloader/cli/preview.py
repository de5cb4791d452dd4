"""A contact sheet: mid-slices of samples from each split, with their annotations in colour."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from PIL import Image, ImageDraw

from shardloader.errors import ShardLoaderError
from shardloader.report import drawing
from shardloader.schema import Array, Field, public
from shardloader.shards.folder import ShardFolder

_MOST_SAMPLES = 12
TILE = 192
_CAPTION = 30
_GAP = 10


def contact_sheet(folder: ShardFolder) -> Image.Image:
    cards = list(_cards(folder))
    if not cards:
        raise ShardLoaderError(f"{folder.path} has no image with two or more axes to draw.")
    return laid_out(cards)


def cards_in_a_row(card_width: int) -> int:
    return 3 if card_width >= 2 * TILE else 4


def laid_out(cards: Sequence[Image.Image]) -> Image.Image:
    width, height = max(card.width for card in cards) + _GAP, TILE + _CAPTION + _GAP
    columns = min(len(cards), cards_in_a_row(width - _GAP))
    size = (columns * width + _GAP, math.ceil(len(cards) / columns) * height + _GAP)
    sheet = Image.new("RGB", size, (32, 32, 32))
    for number, card in enumerate(cards):
        row, column = divmod(number, columns)
        sheet.paste(card, (_GAP + column * width, _GAP + row * height))
    return sheet


def _cards(folder: ShardFolder) -> Iterator[Image.Image]:
    manifest = folder.manifest
    for split in manifest.splits:
        reader = folder.reader([split])
        count = min(len(reader), max(_MOST_SAMPLES // len(manifest.splits), 1))
        for index in np.linspace(0, len(reader) - 1, count).astype(int).tolist():
            sample = {field: reader.value(field, index) for field in public(reader.fields)}
            arrays = {k: v for k, v in sample.items() if isinstance(v, np.ndarray) and v.size}
            if name := drawing.field_to_draw(arrays, reader.fields):
                label = _label(arrays.get("label"), manifest.classes)
                shape = "x".join(map(str, arrays[name].shape))
                details = "  ".join(filter(None, [split, label, shape]))
                key = str(sample.get("key", index))
                yield captioned(views_of(arrays, reader.fields, name), key, details)


def views_of(sample: Mapping[str, Array], fields: Mapping[str, Field], name: str) -> Image.Image:
    """The field `name`, and beside it the first view of a target."""
    views = _strip(sample, fields, name)
    for target in [one for one in drawing.targets_in(sample, fields) if one != name][:1]:
        beside = _strip(sample, fields, target)
        views = views.crop((0, 0, views.width + TILE, TILE))
        views.paste(beside, (views.width - TILE, 0))
    return views


def _strip(sample: Mapping[str, Array], fields: Mapping[str, Field], name: str) -> Image.Image:
    picture, overlay = drawing.layers(sample, fields, name, TILE)
    return Image.alpha_composite(picture.convert("RGBA"), overlay.convert("RGBA"))


def _label(label: Array | None, classes: Sequence[str]) -> str | None:
    if label is None or label.ndim:
        return None
    named = label.dtype.kind in "iu" and 0 <= label < len(classes)
    return classes[int(label)] if named else f"label {label}"


def captioned(strip: Image.Image, key: str, details: str) -> Image.Image:
    card = Image.new("RGB", (strip.width, TILE + _CAPTION))
    card.paste(strip)
    draw = ImageDraw.Draw(card)
    for line, (text, shade) in enumerate([(key, "white"), (details, "darkgray")]):
        text = ascii(text)[1:-1][-200:]  # The built-in font has little beyond ASCII.
        while draw.textlength(text) > card.width - 6:
            text = "..." + text[4:]
        draw.text((3, TILE + 2 + 13 * line), text, fill=shade)
    return card
