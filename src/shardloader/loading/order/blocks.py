"""shuffle="blocks" for a dataset: blocks are cut from its samples in the order they are stored."""

from __future__ import annotations

import numpy as np

from shardloader.datasets.snapshot import Snapshot
from shardloader.sampling.blocks import BlockOrder
from shardloader.schema import Array


class StoredBlocks:
    """Neither the cache nor the container plays a part, so the order is the same everywhere."""

    def __init__(self, snapshot: Snapshot) -> None:
        reader, rows = snapshot.shards.reader, snapshot.rows(np.arange(len(snapshot)))
        is_in_order = (rows[1:] >= rows[:-1]).all()  # A Subset, for one, may not be.
        self._by_place = None if is_in_order else rows.argsort(kind="stable")
        samples = int(np.count_nonzero(np.bincount(rows)))  # Patches share one.
        nbytes = samples * max(map(reader.mean_bytes, reader.fields), default=0)
        self.order = BlockOrder.fitting(len(snapshot), nbytes)
        self.group_bytes = nbytes * self.order.group_samples // max(len(snapshot), 1)

    def shuffled(self, positions: Array, key: int) -> Array:
        return self._indices(self.order.shuffled(positions, key))

    def unmixed(self, positions: Array, key: int) -> Array:
        return self._indices(self.order.unmixed(positions, key))

    def _indices(self, places: Array) -> Array:
        return places if self._by_place is None else self._by_place[places]
