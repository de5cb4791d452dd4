"""The steps that change an image's values: clip, normalise and cast, channel by channel."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardloader.conversion.preprocess import intensity, options
from shardloader.conversion.preprocess.figures import Figures, Foreground
from shardloader.conversion.preprocess.spatial import Spatial
from shardloader.roles.names import IMAGE
from shardloader.schema import MODALITY_PRESENT, Array
from shardloader.sources.formats.item import Kind

_Setting = TypeVar("_Setting")


class Image(NamedTuple):
    """`parts` has an index for each part of `voxels` that is normalised by itself."""

    name: str
    voxels: Array
    channels: int
    parts: Sequence[Any]


@dataclass(frozen=True)
class ValueSteps:
    """`methods` and `pad_values` have one entry for all channels, or one for each, or none."""

    methods: tuple[str, ...]
    clip: tuple[float, ...] | None
    dtype: str | None
    pad_values: tuple[float, ...]
    figures: Figures | None

    def apply(self, grid: Spatial, sample: Mapping[str, Any], kind: Kind) -> dict[str, Array]:
        """Change the grid's images. Returns what each is to be padded with, if not with 0."""
        images = list(self.images(grid, sample, kind))
        methods = _by_image("--normalize", self.methods or (options.AS_IT_IS,), images)
        pad_values = _by_image("--pad-value", self.pad_values or (0.0,), images)
        paddings = {}
        for image in images:
            leading = image.voxels.shape[: -grid.rank]
            padding = np.zeros((*leading, *[1] * grid.rank))
            padding.T[...] = pad_values[image.name]  # Along the first axis.
            voxels, padding = self._rescaled(image, methods[image.name], padding)
            grid.arrays[image.name] = intensity.cast(voxels, self.dtype) if self.dtype else voxels
            if self.pad_values:
                paddings[image.name] = _fitting(padding, image.name, grid.arrays[image.name].dtype)
        return paddings

    def images(self, grid: Spatial, sample: Mapping[str, Any], kind: Kind) -> Iterator[Image]:
        """A volume's channels are modalities, with a scale each. A picture's colours share one,
        unless each has a method. A missing modality is in no part, and so stays zeros.
        """
        for name, voxels in grid.arrays.items():
            if grid.fields[name].role != "image":
                continue
            channels = len(voxels) if voxels.ndim > grid.rank else 1
            present = sample.get(MODALITY_PRESENT) if name == IMAGE else None
            if not isinstance(present, np.ndarray) or present.shape != voxels.shape[:1]:
                present = None
            parts: list[Any] = [...] if present is None else [present.astype(bool)]
            if voxels.ndim > grid.rank and (kind == "volume" or len(self.methods) > 1):
                parts = [n if present is None or present[n] else slice(0) for n in range(channels)]
            yield Image(name, voxels, channels, parts)

    def _rescaled(self, image: Image, methods: list[str], padding: Array) -> tuple[Array, Array]:
        if not (self.methods or self.clip):
            kept = np.zeros_like(padding)
            for at in image.parts:
                kept[at] = padding[at]
            return image.voxels, kept
        voxels, scaled = np.zeros_like(image.voxels, np.float32), np.zeros_like(padding, np.float32)
        foregrounds = self._foregrounds(image)
        for at, method, foreground in zip(image.parts, methods, foregrounds, strict=False):
            voxels[at], scaled[at] = intensity.rescale(
                image.voxels[at], padding[at], method, self.clip, foreground
            )
        if self.methods and self.dtype and np.dtype(self.dtype).kind == "u":
            voxels *= np.iinfo(self.dtype).max
            scaled *= np.iinfo(self.dtype).max
        return voxels, scaled

    def _foregrounds(self, image: Image) -> Sequence[Foreground | None]:
        if "ct" not in self.methods:
            return [None] * len(image.parts)
        recorded = self.figures.foreground.get(image.name, []) if self.figures else []
        if len(recorded) != len(image.parts):
            raise ValueError(
                f"its {image.name!r} has {len(image.parts)} channels, but --normalize ct has "
                f"figures for {len(recorded)}. Give every scan the fields and channels of the "
                "training data."
            )
        return recorded


def require_one_for_each(flag: str, given: Sequence[object], channels: Mapping[str, int]) -> None:
    """`channels` counts those of each image. Raises ValueError."""
    if len(given) > 1 and len(given) != sum(channels.values()):
        counts = ", ".join(f"{count} in {name!r}" for name, count in channels.items())
        raise ValueError(
            f"{flag} is given {len(given)} times, but its images have {sum(channels.values())} "
            f"channels ({counts}). Give it once for all, or once for each."
        )


def _by_image(
    flag: str, given: Sequence[_Setting], images: Sequence[Image]
) -> dict[str, list[_Setting]]:
    require_one_for_each(flag, given, {image.name: image.channels for image in images})
    settings = iter(list(given) * sum(image.channels for image in images))
    return {image.name: [next(settings) for _ in range(image.channels)] for image in images}


def _fitting(padding: Array, name: str, dtype: np.dtype[Any]) -> Array:
    try:
        return intensity.cast(padding, dtype.name)
    except ValueError:
        raise ValueError(
            f"--pad-value does not fit its {name!r}, which is {dtype}. Choose a wider --dtype."
        ) from None
