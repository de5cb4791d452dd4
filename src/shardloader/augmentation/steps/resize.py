"""resize: the whole sample at another size. One number is for the shortest side."""

import numpy as np

from shardloader.augmentation.geometry import Numbers, Space, SpatialParams, beside, library
from shardloader.augmentation.step import SizeStep
from shardloader.schema import Array


class Resize(SizeStep):
    name = "resize"
    example = 256
    is_random = False

    def size(self, space: Space) -> tuple[int, ...]:
        if len(self.values) > 1:
            return super().size(space)
        if space.extent is None:
            (side,) = self.values
            raise ValueError(
                f"resize={side} keeps each sample's proportions, so {space.subject} would come in "
                f"many sizes. Add center_crop={side}, or give a size for each axis, as in "
                f"resize={(side,) * len(self.axes(space))}."
            )
        (resized,) = self._resized(np.array([(1, *space.extent)[-3:]]), space)
        return tuple(resized[-space.rank :].astype(int).tolist())

    def apply(self, params: SpatialParams, values: Array, taken: Array) -> None:
        params.resized = self._resized(params.frames.extents, params.frames.space)
        params.rescales = True

    def _resized(self, extents: Numbers, space: Space) -> Numbers:
        if len(self.values) > 1:
            return beside(extents, np.array([(1, *super().size(space))[-3:]], float))
        xp, extents = library(extents), extents.clip(min=1)
        is_left = beside(extents, np.array([a not in self.axes(space) for a in range(3)])) > 0
        shortest = xp.amin(xp.where(is_left, np.inf, extents), 1)[:, None]
        return xp.where(is_left, extents, self.values[0] * extents // shortest)  # As torchvision.
