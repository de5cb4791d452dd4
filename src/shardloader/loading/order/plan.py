"""A plan is the batches of a pass, in order. Each is a request that a worker can fill."""

import copy
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from shardloader.loading.order.state import Position
from shardloader.sampling.order import mix


class BatchRequest(NamedTuple):
    """What a worker needs to make one batch."""

    indices: Any  # An int64 array, a sampler's list, or None for an IterableDataset.
    epoch_key: int
    position: int
    rank: int
    spares: Any = ()  # Stand-ins, should every sample fail while ranks must stay in step.
    lookahead: Any = ()  # What to fetch for later batches: see lookahead.py.

    @property
    def key(self) -> int:
        """Seeds the user code that runs for this batch."""
        return mix(self.epoch_key, self.position, self.rank)


class PlannedBatch(NamedTuple):
    """A request, and the position that a checkpoint records once its batch is delivered."""

    request: BatchRequest
    after: Position
    last: bool  # Of this rank's pass.


def as_yielded(index: Any) -> Any:
    """An index as it is now. It is used later, when the sampler may have changed it."""
    if type(index) is int:
        return index
    if type(index) in (list, tuple):
        return type(index)(map(as_yielded, index))
    if isinstance(index, torch.Tensor):
        return index.clone()
    # What can be a dict's key does not change, and a copy of it might not find its entry.
    return index if isinstance(index, Hashable) else copy.deepcopy(index)
