"""Keep a DataLoader's ring between its passes. Filling new memory takes five times as long."""

from __future__ import annotations

import os
import weakref
from typing import Any

from shardloader.errors import WorkerError
from shardloader.loading.guard import CallGuard
from shardloader.loading.order.ranks import local_ranks
from shardloader.loading.resources import Resources
from shardloader.loading.stats import Stats

_MAX_IDLE = 2  # For training and validation. A script may hold hundreds of loaders.
_FIRST_SLOT_BYTES = 1 << 20  # So that workers need not wait for room for small batches.
_idle: dict[int, tuple[weakref.ref[Any], Ring]] = {}  # By the loader's id, oldest first.


class Ring:
    """An arena and its workers, which go when this object does."""

    def __init__(self, world_size: int) -> None:
        self.guard, self.stats = CallGuard(), Stats()
        try:
            self.resources = Resources(
                device=None,
                pin_memory=False,
                memory_limit=None,
                local_ranks=local_ranks(world_size),
                stats=self.stats,
                while_waiting=self.guard.require_open,
            )
        except (OSError, ValueError) as error:
            raise WorkerError(f"The ring could not be made: {error}") from error
        self.resources.arena.fit(0)  # Only a first batch can be refused, and torch refuses none.
        self.resources.arena.fit(_FIRST_SLOT_BYTES, headroom=1)
        self.guard.on_close = self.resources.close
        weakref.finalize(self, self.guard.close)

    @property
    def is_usable(self) -> bool:
        """False in a forked child, and after the exit handlers have run."""
        return not self.guard.closed and self.resources.pid == os.getpid()


def borrow(loader: Any, world_size: int) -> Ring:
    _, ring = _idle.pop(id(loader), (None, None))
    return ring if ring and ring.is_usable else Ring(world_size)


def give_back(loader: Any, ring: Ring) -> None:
    """Its workers must have stopped. It is kept for no longer than the loader lives."""
    key, idle = id(loader), _idle
    idle[key] = weakref.ref(loader, lambda _: idle.pop(key, None)), ring
    for oldest in list(idle)[:-_MAX_IDLE]:
        idle.pop(oldest, None)
