"""Have each request name some samples that come later, for whoever builds it to prefetch."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from shardloader.datasets.snapshot import Shards
from shardloader.loading.order.blocks import StoredBlocks
from shardloader.loading.order.plan import PlannedBatch
from shardloader.loading.stats import Stats
from shardloader.shards.page_hints import ColdWatch
from shardloader.storage.pages import PAGE_BYTES

_MOST_BATCHES, _MOST_BYTES = 16, 1 << 30
# All ranks of a node prefetch into one cache, and no page should leave it before it is read.
_CACHE_SHARE = 16
_BLOCKS_AT_ONCE = 4
_QUIET_BATCHES = 23  # After so many without a fetch, the cache counts as warm.


def watch_node_cache(stats: Stats) -> ColdWatch:
    return ColdWatch(lambda: stats.fetched_bytes, _QUIET_BATCHES)


def by_batches(
    plan: Iterator[PlannedBatch], shards: Shards, batch_size: int, in_flight: int, cache: ColdWatch
) -> Iterator[PlannedBatch]:
    """Names whole requests. `in_flight` batches are being built at any time, 1 or more."""
    batch_bytes = batch_size * max(shards.reader.sample_bytes, PAGE_BYTES)
    room = min(shards.cache_bytes // _CACHE_SHARE, _MOST_BYTES)
    later = deque(islice(plan, in_flight + min(room // batch_bytes, _MOST_BATCHES)))
    named = in_flight  # The first `named` of `later` need no naming.
    while later:
        planned = later.popleft()
        later.extend(islice(plan, 1))
        named = max(named - 1, in_flight - 1)
        # Two at a time, so that the distance grows while the first batches still come quickly.
        if named < len(later) and cache.is_cold():
            lookahead = tuple(tuple(one.request) for one in islice(later, named, named + 2))
            planned, named = _naming(planned, lookahead), named + len(lookahead)
        yield planned


def by_blocks(
    plan: Iterator[PlannedBatch], shards: Shards, blocks: StoredBlocks, cache: ColdWatch
) -> Iterator[PlannedBatch]:
    """Names arrays of neighbouring indices: the rest of this group, and then the next."""
    order = blocks.order
    piece = _BLOCKS_AT_ONCE * order.block_samples
    distance = order.group_samples if shards.cache_bytes >= 4 * blocks.group_bytes else 0
    key, group, named = None, range(0), 0  # Positions below `named` need no naming.
    for planned in plan:
        position = min(planned.request.position, order.length - 1)
        if planned.request.epoch_key != key:
            key, group, named = planned.request.epoch_key, range(0), 0
        if position not in group:
            group = order.group_around(position)
            named = max(named, group.start)
        if named < min(max(group.stop, position + distance), order.length) and cache.is_cold():
            stop = min(max(group.stop, named + piece), named + 8 * piece, order.length)
            indices = blocks.unmixed(np.arange(named, stop), key)
            planned = _naming(planned, tuple(np.split(indices, range(piece, len(indices), piece))))
            named = stop
        yield planned


def _naming(planned: PlannedBatch, lookahead: tuple[Any, ...]) -> PlannedBatch:
    return planned._replace(request=planned.request._replace(lookahead=lookahead))
