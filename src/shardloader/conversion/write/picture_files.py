"""Under --compress, a JPEG or PNG file is stored in place of the pixels that were read from it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from shardloader.conversion.plan.recipes import Recipe
from shardloader.errors import SourceError
from shardloader.shards.encodings.pictures import keep_file


def with_picture_files(sample: Mapping[str, Any], recipes: Iterable[Recipe]) -> dict[str, Any]:
    """Swaps in each file that still gives its field, after preprocessing and the transform."""
    kept, latest = {}, {name: recipe for recipe in recipes for name in recipe.parts}
    for name, recipe in latest.items():
        parts, pixels = recipe.parts[name], sample.get(name)
        if len(parts) != 1 or parts[0].item.format not in ("jpeg", "png"):
            continue
        if not isinstance(pixels, np.ndarray) or pixels.shape[1:] != recipe.arrays[name].shape[1:]:
            continue
        try:
            data = parts[0].item.read_bytes()
        except OSError as error:
            raise SourceError(f"It cannot be read a second time: {error.strerror}.") from None
        if picture := keep_file(data, pixels):
            kept[name] = picture
    return {**sample, **kept}
