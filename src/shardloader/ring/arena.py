"""One mapping, cut into equal slots.

    | slot 0: image, mask | slot 1: image, mask | ...

A worker may write a slot from Fill until it sends Filled. Nobody else reads it meanwhile. A lent
slot belongs to whoever holds a view of it, for as long as they like.
"""

import mmap
import weakref
from collections import deque

import numpy as np

from shardloader.machine import available_memory
from shardloader.mapping import address_of, advise
from shardloader.ring.layout import aligned
from shardloader.ring.shared import SharedMemory
from shardloader.ring.slots import Event, Slots, State
from shardloader.schema import Array
from shardloader.sizes import format_size

MIN_SLOTS = 2
_PAGE = mmap.PAGESIZE  # Drivers pin whole pages.
_DEFAULT_SHARE = 4  # Without memory_limit: a quarter of what is available, over the local ranks.


class Arena:
    """Has no slots until `reserve` is called, which happens once."""

    def __init__(
        self,
        *,
        wanted_slots: int,
        fillers: int,
        limit: int | None,
        local_ranks: int = 1,
        staging_slots: int = 0,
    ) -> None:
        self.shared = SharedMemory()
        self.memory: Array = np.empty(0, np.uint8)
        self.nbytes = self.slot_bytes = self.slot_count = 0
        self.wanted_slots = wanted_slots
        self.unused_limit = 0
        self._fillers, self._limit = fillers, limit
        self._local_ranks, self._staging_slots = local_ranks, staging_slots
        self._slots = Slots(0)
        self._views: list[Array] = []
        self._returned: deque[int] = deque()

    def reserve(self, batch_bytes: int, headroom: float = 1.0) -> None:
        """Allocate the slots, or refuse with the numbers. Depth yields first, then headroom."""
        least = aligned(max(batch_bytes, 1), _PAGE)
        slot_bytes = aligned(int(max(batch_bytes, 1) * headroom), _PAGE)
        available = available_memory()
        share = available // _DEFAULT_SHARE // self._local_ranks
        limit = self._limit or max(share, MIN_SLOTS * slot_bytes)
        if limit < MIN_SLOTS * least:
            raise ValueError(
                f"memory_limit is {_exactly(limit)}, but two batches need "
                f"{_exactly(MIN_SLOTS * least)}. Raise memory_limit or lower batch_size."
            )
        slot_bytes = min(slot_bytes, limit // MIN_SLOTS // _PAGE * _PAGE)
        count = max(min(limit // slot_bytes - self._staging_slots, self.wanted_slots), MIN_SLOTS)
        nbytes = count * slot_bytes
        try:
            if nbytes > available:  # Past a cgroup's limit, allocating would be fatal, not fail.
                raise OSError(f"only {_exactly(available)} are available to this process")
            self.memory = self.shared.allocate(nbytes)
        except OSError as error:
            raise MemoryError(
                f"The arena needs {_exactly(nbytes)} for {count} batches, but {error}. Lower "
                "batch_size, slot_size or memory_limit, or give the job more memory."
            ) from None
        self.nbytes, self.slot_bytes, self.slot_count = nbytes, slot_bytes, count
        self.unused_limit = limit - nbytes
        self._views = np.split(self.memory, count)
        self._slots = Slots(count)

    def assign(self) -> int | None:
        """A slot to fill, if one is free."""
        self._collect()
        return self._slots.assign()

    def view(self, slot: int) -> Array:
        """The slot's bytes, to be copied before it is released."""
        return self._views[slot]

    def can_lend(self) -> bool:
        """Whether one more lease leaves enough slots to keep the workers busy."""
        self._collect()
        circulating = min(self._fillers, max(self.slot_count - MIN_SLOTS, 1))
        return self._slots.states.count(State.LEASED) < self.slot_count - circulating

    def lend(self, slot: int) -> Array:
        """The slot's bytes. It is free again once this array and every view of it have died."""
        self._slots.apply(slot, Event.LENT)
        # Through a memoryview, or NumPy would make views depend on the whole arena and not on this.
        lease = np.frombuffer(self._views[slot].data, np.uint8)
        # This may run on any thread, in the middle of anything, so it only leaves a note.
        weakref.finalize(lease, self._returned.append, slot)
        return lease

    def release(self, slot: int) -> None:
        self._slots.apply(slot, Event.RELEASED)

    def release_unlent(self) -> None:
        """Take back the slots being filled. Their workers must have been reaped."""
        self._slots.free = [n for n, state in enumerate(self._slots.states) if state is State.FREE]
        for slot, state in enumerate(self._slots.states):
            if state is State.FILLING:
                self.release(slot)

    def close(self) -> None:
        """Give back all memory but the slots that are still lent. Those go with their last view."""
        self._collect()
        for slot in self._slots.free:  # Unmapping is not enough: forked processes hold it too.
            advise(address_of(self._views[slot]), self.slot_bytes, "MADV_REMOVE")
        self.memory, self._views = np.empty(0, np.uint8), []
        self.shared.close()

    def _collect(self) -> None:
        while self._returned:
            self._slots.apply(self._returned.popleft(), Event.RETURNED)


def _exactly(nbytes: int) -> str:
    return f"{nbytes} bytes ({format_size(nbytes)})"
