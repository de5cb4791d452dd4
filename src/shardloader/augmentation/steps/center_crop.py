"""center_crop: the middle of the sample, after any `resize`. What is too small is padded."""

from shardloader.augmentation.geometry import SpatialParams
from shardloader.augmentation.step import SizeStep
from shardloader.schema import Array


class CenterCrop(SizeStep):
    name = "center_crop"
    is_random = False
    blends = False

    def apply(self, params: SpatialParams, values: Array, taken: Array) -> None:
        if params.resized is None:
            params.resized = params.frames.extents.clip(min=1)
