"""sampling="nnunet": random patches that lie where nnU-Net would put them."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from shardloader.datasets.foreground import annotated_voxel, masks_on
from shardloader.datasets.patch_snapshots import Places, RandomPatchSnapshot
from shardloader.datasets.respacing import aimed_at, as_stored
from shardloader.roles.grid import Grid
from shardloader.sampling import boxes
from shardloader.sampling.order import uniform
from shardloader.schema import Array, Field
from shardloader.shards.samples import Samples, Shape

_FORCED = np.uint64(1)  # The bit of a draw that makes its patch a foreground one.


class NnUnetPatchSnapshot(RandomPatchSnapshot):
    """The last patches of each batch are the foreground ones, and patches may overhang."""

    overhangs = True

    @property
    def options(self) -> str:
        return f"{super().options}, nnU-Net's sampling"

    @property
    def first_cut(self) -> Shape:
        """The size of the box that nnU-Net places. The patch is its middle."""
        return self.size

    def in_batch(self, draws: Array, places: Array, batch_size: int) -> Array:
        first_forced = round(batch_size * (1 - self.foreground.share))
        return _marked(draws, places >= first_forced)

    def alone(self, draws: Array) -> Array:
        """Each is a foreground patch by chance."""
        chances = uniform(np.arange(1), draws[:, np.newaxis])[:, 0]
        return _marked(draws, chances < self.foreground.share)

    def places(
        self,
        indices: Array,
        draws: Array | None,
        extents: Array,
        samples: Samples,
        fields: Mapping[str, Field],
    ) -> Places:
        assert draws is not None
        chances = uniform(np.arange(3 + len(self.size)), draws[:, np.newaxis])
        lowest, highest = boxes.nnunet_origins(extents, self.size, self.first_cut)
        origins = lowest + (chances[:, 3:] * (highest - lowest + 1)).astype(np.int64)
        stored, stored_extents = as_stored(samples, extents)
        for row, is_forced in enumerate((draws & _FORCED).tolist()):
            extent, voxel = stored_extents[row].tolist(), None
            if is_forced:
                voxel = self.foreground_voxel(stored, fields, row, extent, chances[row, 1:3])
            if voxel is None:
                voxel = self.annotated_voxel(stored, fields, row, extent, int(draws[row]))
            if voxel is not None:  # At the far edges, nnU-Net lets it overhang.
                voxel = aimed_at(samples, row, voxel)
                origins[row] = np.maximum(voxel - np.array(self.size) // 2, lowest[row])
        return origins, {}

    def foreground_voxel(
        self,
        samples: Samples,
        fields: Mapping[str, Field],
        row: int,
        extent: list[int],
        chances: Array,
    ) -> list[int] | None:
        return self.foreground.voxel(samples, fields, row, extent, chances)

    def annotated_voxel(
        self, samples: Samples, fields: Mapping[str, Field], row: int, extent: list[int], draw: int
    ) -> list[int] | None:
        """To centre any other patch on, where the mask has an ignore label. Else None."""
        grid = Grid.of(fields)
        masks = masks_on(fields, grid) if grid else []
        named = [self.foreground.field] if self.foreground.field in masks else masks
        for name in named:
            if fields[name].ignore is not None:
                return annotated_voxel(samples, fields, name, row, extent, draw)
        return None


def _marked(draws: Array, is_forced: Array) -> Array:
    return np.asarray(draws & ~_FORCED | is_forced.astype(np.uint64))
