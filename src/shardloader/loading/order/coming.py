"""Have each request name some samples that come later, for whoever builds it to fetch ahead."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from shardloader.datasets.snapshot import Shards
from shardloader.loading.order.blocks import StoredBlocks
from shardloader.loading.order.schedule import Step
from shardloader.storage.pages import PAGE_BYTES

_MOST_BATCHES, _MOST_BYTES = 16, 1 << 30
# All ranks of a node fetch ahead into one cache, and no page should leave it before it is read.
_CACHE_SHARE = 16
_BLOCKS_AT_ONCE = 4
_QUIET_STEPS = 24


def with_coming_batches(
    steps: Iterator[Step], shards: Shards, batch_size: int, in_flight: int, cache: ColdWatch
) -> Iterator[Step]:
    """`coming` gets whole requests. `in_flight` steps are being built at any time, 1 or more."""
    batch_bytes = batch_size * max(shards.reader.sample_bytes, PAGE_BYTES)
    room = min(shards.cache_bytes // _CACHE_SHARE, _MOST_BYTES)
    later = deque(islice(steps, in_flight + min(room // batch_bytes, _MOST_BATCHES)))
    named = in_flight  # The first `named` of `later` need no naming.
    while later:
        step = later.popleft()
        later.extend(islice(steps, 1))
        named = max(named - 1, in_flight - 1)
        # Two for each step, so that the distance grows while the first batches still come quickly.
        if named < len(later) and cache.is_cold():
            coming = tuple(tuple(one.request) for one in islice(later, named, named + 2))
            step, named = _naming(step, coming), named + len(coming)
        yield step


def with_coming_blocks(
    steps: Iterator[Step], shards: Shards, blocks: StoredBlocks, cache: ColdWatch
) -> Iterator[Step]:
    """`coming` gets arrays of neighbouring indices: the rest of this group, and then the next."""
    order = blocks.order
    piece = _BLOCKS_AT_ONCE * order.block_samples
    distance = order.group_samples if shards.cache_bytes >= 4 * blocks.group_bytes else 0
    key, group, named = None, range(0), 0  # Positions below `named` need no naming.
    for step in steps:
        position = min(step.request.position, order.length - 1)
        if step.request.epoch_key != key:
            key, group, named = step.request.epoch_key, range(0), 0
        if position not in group:
            group = order.group_around(position)
            named = max(named, group.start)
        if named < min(max(group.stop, position + distance), order.length) and cache.is_cold():
            stop = min(max(group.stop, named + piece), named + 8 * piece, order.length)
            indices = blocks.unmixed(np.arange(named, stop), key)
            step = _naming(step, tuple(np.split(indices, range(piece, len(indices), piece))))
            named = stop
        yield step


def _naming(step: Step, coming: tuple[Any, ...]) -> Step:
    return step._replace(request=step.request._replace(coming=coming))


class ColdWatch:
    """Looking ahead is waste once the cache has everything. It resumes with the next fetch."""

    def __init__(self) -> None:
        self._quiet_steps = 0

    def note_fetch(self) -> None:
        self._quiet_steps = 0

    def is_cold(self) -> bool:
        """Call once for each step."""
        self._quiet_steps += 1
        return self._quiet_steps < _QUIET_STEPS
