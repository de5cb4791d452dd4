"""normalize: subtract a mean and divide by a deviation. It comes after a picture is rounded."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from shardloader.augmentation.kinds import kind_of
from shardloader.augmentation.step import Evidence, Step, items_of
from shardloader.augmentation.tensors import upload
from shardloader.kernels.values import lines_of, rescale
from shardloader.roles import doubts
from shardloader.schema import Array, Field

_WANTED = (
    "(mean, std), each one number or one for each channel, such as normalize=(0.5, 0.25) or "
    "normalize=((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))"
)


class Normalize(Step):
    """`values` holds the means and the deviations. It sees float32 images (N, C, voxels)."""

    name = "normalize"
    is_random = False

    @classmethod
    def parse(cls, value: Any) -> tuple[tuple[float, ...], ...]:
        parts = [one.tolist() if hasattr(one, "tolist") else one for one in items_of(value)]
        if len(parts) != 2:
            raise ValueError(f"normalize is {value!r}. Give {_WANTED}.")
        means, deviations = (cls.numbers_in(part, _WANTED) for part in parts)
        if not (means and deviations) or len({len(means), len(deviations)} - {1}) > 1:
            raise ValueError(f"normalize is {value!r}, whose lengths differ. Give {_WANTED}.")
        if min(deviations) <= 0:
            raise ValueError(f"normalize has the std {min(deviations)}. Give one above 0.")
        return means, deviations

    def check_image(self, name: str, field: Field, rank: int) -> None:
        given, channels = max(map(len, self.values)), math.prod(field.max_shape[:-rank])
        if given > 1 and (None in field.shape[:-rank] or channels != given):
            raise ValueError(
                f"normalize has values for {given} channels, but {name!r} is {field}, and its last "
                f"{rank} axes count as space. Give one mean and one std for all channels, or one "
                "for each."
            )
        if kind_of(field, rank) == "picture" and self._largest > 1:
            raise ValueError(
                f"normalize holds {self._largest:g}, but for a uint8 picture such as {name!r} it "
                "counts in shares of 255, as torchvision does. Divide the mean and the std by 255."
            )

    def doubts(self, evidence: Evidence) -> Iterator[str]:
        yield from doubts.when_rescaled(evidence.fields, evidence.grid)
        for name, field in evidence.fields.items():
            is_whole = field.role == "image" and "int" in field.dtype and name in evidence.grid
            is_picture = kind_of(field, evidence.grid.rank) == "picture"
            if is_whole and not is_picture and self._largest < 1:
                yield (
                    f"normalize looks like shares of 255, but {name!r} is {field} and no 2D uint8 "
                    "picture, so it is taken in its own units. Give the mean and the std in those."
                )

    @property
    def _largest(self) -> float:
        return float(max(max(map(abs, part)) for part in self.values))

    def prepare(self) -> None:
        rescale.compiled()

    def in_torch(self, images: Tensor, full_scale: float) -> None:
        lines = upload(_lines(self.values, full_scale, images.shape[1]), images.device)
        images.mul_(lines[:, :1]).add_(lines[:, 1:2])

    def with_kernels(self, images: Array, full_scale: float) -> None:
        channels = images.reshape(-1, images.shape[2])
        rescale(channels, np.arange(len(channels)), _lines(self.values, full_scale, len(channels)))


@lru_cache(maxsize=16)
def _lines(values: tuple[tuple[float, ...], ...], full_scale: float, count: int) -> Array:
    """For so many channels, of one image after another."""
    means, deviations = (np.resize(np.array(part, float), count) for part in values)
    return lines_of(1 / (full_scale * deviations), -means / deviations)
