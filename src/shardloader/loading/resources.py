"""The one owner of what a loader takes from the system: memory, processes and a device's stream.

Nothing here refers to a dataset, a transform or the loader. A finalizer holds this object until
the loader is gone, so anything it referred to could keep the loader alive for good.
"""

from __future__ import annotations

import atexit
import os
import warnings
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

import torch

from shardloader.datasets.tensors import map_leaves
from shardloader.loading.batch.worker import BatchFiller
from shardloader.loading.device import backend as devices
from shardloader.loading.device.transfer import (
    STAGING_BUFFERS,
    DeviceTransfer,
    PinnedTransfer,
    Transfer,
)
from shardloader.loading.stats import Stats
from shardloader.ring.arena import Arena
from shardloader.ring.slots import Slot
from shardloader.schema import Array
from shardloader.sizes import format_size
from shardloader.workers.pool import WorkerOptions, WorkerPool

# Kept for good in a forked child. Even unmapping is unsafe there: a driver may have left the
# pinned range out of the fork, and something else may live at that address by now.
_inherited: list[Resources] = []


class Resources:
    """`while_waiting` is called during any long wait, and may raise to end it."""

    def __init__(
        self,
        device: torch.device | None,
        pin_memory: bool,
        memory_limit: int | None,
        local_ranks: int,
        stats: Stats,
        while_waiting: Callable[[], None],
    ) -> None:
        self.pid = os.getpid()
        self.pool: WorkerPool | None = None
        self._stats, self._while_waiting, self._warned = stats, while_waiting, False
        backend = devices.open_backend(device) if device else None
        pin_for = devices.pinning_device() if pin_memory and not backend else None
        if pin_memory and not (device or pin_for):
            warnings.warn(
                "'pin_memory' argument is set as true but no accelerator is found that can use "
                "it, so batches are not pinned.",
                stacklevel=7,
            )
        self.device = backend.device if backend else device
        staging_slots = STAGING_BUFFERS if backend and not backend.can_register else 0
        with ExitStack() as stack:  # Unwinds in reverse: workers stop, copies end, memory goes.
            self.arena = Arena(memory_limit, local_ranks, staging_slots)
            stack.callback(self.arena.close)
            self.transfer: Transfer | None = None
            if backend:
                self.transfer = DeviceTransfer(backend, self.arena, stats)
            elif pin_for:
                pin = partial(map_leaves, function=devices.pin)
                self.transfer = PinnedTransfer(partial(devices.select, pin_for), pin)
            if self.transfer:
                stack.callback(self.transfer.close)
            stack.callback(self.stop_workers)
            self._stack = stack.pop_all()
        if backend:
            # Exit hooks run in reverse. The finalizers' hook is older than the one with which
            # torch_npu shuts its devices down, so it would call them too late.
            atexit.register(_close_if_alive, weakref.ref(self))

    def start_workers(self, filler: BatchFiller, options: WorkerOptions) -> WorkerPool:
        can_redo = filler.builder.is_repeatable
        self.pool = WorkerPool(
            filler, self.arena, options, self._stats, self._while_waiting, can_redo=can_redo
        )
        self.pool.start()
        return self.pool

    def stop_workers(self) -> None:
        pool, self.pool = self.pool, None
        if pool:
            pool.close()
        self.arena.release_unlent()

    def lend(self, slot: Slot) -> Array | None:
        """The slot's bytes, unless the user keeps so many batches that this one must be a copy."""
        if self.transfer:  # It lets go once its copy is done.
            return self.arena.lend(slot, to_user=False)
        return self.arena.lend(slot) if self.arena.can_lend(slot) else None

    def note_batch_size(self, nbytes: int) -> None:
        """Grow the slots to fit, or say that memory_limit forbids it."""
        self.arena.fit(nbytes)
        if nbytes <= self.arena.slot_bytes:
            return
        self._stats.oversized += 1
        self._stats.largest_batch_bytes = max(self._stats.largest_batch_bytes, nbytes)
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"A batch of {format_size(nbytes)} takes more than half of memory_limit, if you "
                "gave one, or too much of the free memory. It arrived whole, but by a slower way. "
                "Raise the one that is short, or lower batch_size.",
                RuntimeWarning,
                stacklevel=2,
            )

    def close(self) -> None:
        if os.getpid() == self.pid:
            self._stack.close()
        else:
            _inherited.append(self)


def _close_if_alive(reference: weakref.ref[Resources]) -> None:
    if resources := reference():
        resources.close()
