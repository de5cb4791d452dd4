"""One piece of shared memory, cut into slots that each fit the largest batch so far.

    | slot: image, mask | slot: image, mask | ...

A worker may write a slot from Fill until it sends Filled. Nobody else reads it meanwhile. A lent
slot belongs to whoever holds a view of it, for as long as they like.

When a batch outgrows its slot, the slots are replaced by larger ones as they come free, and by
fewer if the limit demands it. The batch that the training loop is waiting for always gets room:
if the limit leaves none, it gets an *extra* slot, which is the user's like any batch they keep.
"""

import mmap
import weakref
from collections import deque
from collections.abc import Callable

import numpy as np

from shardloader.machine import available_memory, describe_limits
from shardloader.mapping import address_of, advise
from shardloader.ring import forks
from shardloader.ring.allocator import aligned
from shardloader.ring.pages import NO_PAGES, Pages
from shardloader.ring.shared import SharedMemory
from shardloader.ring.slots import Event, Slot, State
from shardloader.schema import Array
from shardloader.sizes import format_size

MIN_SLOTS = 2
HEADROOM = 1.25  # For sizes learnt from a batch, so that a slightly larger one fits too.
_PAGE = mmap.PAGESIZE  # Drivers pin whole pages.
_DEFAULT_SHARE = 4  # Without memory_limit: a quarter of what is available, over the local ranks.


class Arena:
    """Has no memory until a batch's size is known. Until then it assigns empty slots."""

    def __init__(self, limit: int | None, local_ranks: int = 1, staging_slots: int = 0) -> None:
        self.shared = SharedMemory()
        self.slots: list[Slot] = []  # The ring. Empty and extra slots are not part of it.
        self.nbytes = self.slot_bytes = 0
        self.wanted_slots, self._workers = MIN_SLOTS, 0
        self.slots_dropped = 0
        self._given_limit, self._limit = limit, limit or 0
        self._local_ranks, self._staging_slots = local_ranks, staging_slots
        self._has_fitted = False
        self._free: list[Slot] = []  # A stack: the last used is likeliest to be in the CPU's cache.
        self._busy: set[Slot] = set()
        self._extra: set[Slot] = set()
        self._returned: deque[Slot] = deque()
        forks.lenders.add(self)

    @property
    def capacity(self) -> int:
        """How many slots of the present size there should be."""
        if not self.slot_bytes:
            return self.wanted_slots
        within_limit = self._limit // self.slot_bytes - self._staging_slots
        return max(min(within_limit, self.wanted_slots), MIN_SLOTS)

    @property
    def unused_limit(self) -> int:
        return self._limit - self.capacity * self.slot_bytes

    def serve(self, wanted_slots: int, workers: int) -> None:
        """Say how many slots would keep that many workers busy."""
        self.wanted_slots, self._workers = wanted_slots, workers

    def fit(self, batch_bytes: int, headroom: float = HEADROOM) -> None:
        """Make the slots large enough for such batches. Depth yields first, then headroom.

        If the limit or the machine cannot hold them, that is an error for the first batch only.
        """
        if batch_bytes > self.slot_bytes:
            self._grow(batch_bytes, headroom)
        self._has_fitted = True

    def assign(self) -> Slot | None:
        """A slot to fill, if one is free."""
        self._collect()
        if len(self._busy) >= self.capacity:
            return None
        return self._take() if self.slot_bytes else self.assign_empty()

    def assign_empty(self) -> Slot:
        """A slot without memory, for a batch that will have to ask for room."""
        return self._start_filling(Slot(0, NO_PAGES))

    def enlarge(self, slot: Slot, nbytes: int) -> Slot:
        """Swap a slot that is too small. Only for the batch that is to be delivered next."""
        self.release(slot)
        self._collect()
        self.fit(nbytes)
        if nbytes <= self.slot_bytes and (larger := self._take()):
            return larger
        extra = self._allocate(aligned(nbytes, _PAGE))
        extra.apply(Event.ASSIGNED)
        self._extra.add(extra)
        return extra

    def can_lend(self, slot: Slot) -> bool:
        """Whether lending it leaves enough slots to keep the workers busy."""
        self._collect()
        circulating = min(self._workers, max(self.capacity - MIN_SLOTS, 1))
        lent = sum(other.state is State.LENT for other in self._busy)
        return slot in self._extra or lent < self.capacity - circulating

    def lend(self, slot: Slot, *, to_user: bool = True) -> Array:
        """The slot's bytes. It is free again once this array and every view of it have died."""
        slot.apply(Event.LENT)
        # Through a memoryview, or NumPy would make views depend on the slot and not on this.
        lease = np.frombuffer(slot.memory.data, np.uint8)
        slot.lease = weakref.ref(lease) if to_user else None
        # This may run on any thread, in the middle of anything, so it only leaves a note.
        weakref.finalize(lease, self._returned.append, slot)
        return lease

    def release(self, slot: Slot) -> None:
        slot.apply(Event.RELEASED)
        self._take_back(slot)

    def release_unlent(self) -> None:
        """Take back the slots being filled. Their workers must have been reaped."""
        for slot in (*self._busy, *self._extra):
            if slot.state is State.FILLING:
                self.release(slot)
        # An interrupt may have come between two lines of bookkeeping.
        self._free = [slot for slot in self.slots if slot.state is State.FREE]
        self._busy = {slot for slot in self._busy if slot.state is State.LENT}

    def before_fork(self, child: Callable[[], forks.ForkedChild]) -> None:
        """The child inherits the views that are alive now, so their slots must wait for it too."""
        for slot in (*self.slots, *self._extra):
            if (lease := slot.lease) and lease() is not None:
                slot.is_held_by_a_child()  # Forgets the children that have ended.
                slot.children.add(child())

    def close(self) -> None:
        """Give back all memory but the slots that are still lent. Those go with their last view."""
        self._collect()
        for slot in (*self.slots, *self._extra):
            _unpin(slot)
            if slot.state is State.LENT:
                slot.pages = NO_PAGES  # Only its views keep it mapped from now on.
            else:
                _discard_pages(slot)
        self.slots, self._free, self._busy, self._extra = [], [], set(), set()
        self.shared.close()

    def _grow(self, batch_bytes: int, headroom: float) -> None:
        was_empty = not self.slot_bytes
        least, roomy = aligned(batch_bytes, _PAGE), aligned(int(batch_bytes * headroom), _PAGE)
        available = available_memory() + self.nbytes - self.shared.unreserved(self.nbytes)
        share = available // _DEFAULT_SHARE // self._local_ranks
        limit = self._given_limit or max(share, MIN_SLOTS * roomy)
        if limit < MIN_SLOTS * least:
            if self._has_fitted:
                return
            raise ValueError(
                f"memory_limit is {_exactly(limit)}, but two batches need "
                f"{_exactly(MIN_SLOTS * least)}. Raise memory_limit or lower batch_size."
            )
        before = self._limit, self.slot_bytes
        self._limit, self.slot_bytes = limit, min(roomy, limit // MIN_SLOTS // _PAGE * _PAGE)
        # Past a cgroup's limit, allocating would be fatal rather than fail. All ranks do the same.
        if (total := self.capacity * self.slot_bytes) * self._local_ranks > available:
            self._limit, self.slot_bytes = before
            if self._has_fitted:
                return
            ranks = f" to {self._local_ranks} ranks" if self._local_ranks > 1 else ""
            raise _out_of_memory(total, f"only {_exactly(available)} are available{ranks}")
        while self._free:
            self._drop(self._free.pop())
        while was_empty and (slot := self._add_slot()):
            self._free.insert(0, slot)

    def _take(self) -> Slot | None:
        slot = self._free.pop() if self._free else self._add_slot()
        return slot and self._start_filling(slot)

    def _start_filling(self, slot: Slot) -> Slot:
        self._busy.add(slot)
        slot.apply(Event.ASSIGNED)
        return slot

    def _add_slot(self) -> Slot | None:
        if self.nbytes + self.slot_bytes > self.capacity * self.slot_bytes:
            return None
        slot = self._allocate(self.slot_bytes)
        self.slots.append(slot)
        self.nbytes += slot.nbytes
        return slot

    def _allocate(self, nbytes: int) -> Slot:
        """In the first gap that is large enough."""
        offset = 0
        for slot in sorted((*self.slots, *self._extra), key=lambda slot: slot.offset):
            if slot.offset - offset >= nbytes:
                break
            offset = slot.offset + slot.nbytes
        try:
            return Slot(offset, Pages(self.shared.allocate(nbytes, offset)))
        except OSError as error:
            raise _out_of_memory(self.nbytes + nbytes, f"{error}. {describe_limits()}") from None

    def _collect(self) -> None:
        for _ in range(len(self._returned)):
            slot = self._returned.popleft()
            if slot.children and slot.is_held_by_a_child():
                self._returned.append(slot)
            else:
                slot.apply(Event.RETURNED)
                self._take_back(slot)

    def _take_back(self, slot: Slot) -> None:
        self._busy.discard(slot)
        if slot.nbytes == self.slot_bytes > 0 and slot not in self._extra:
            self._free.append(slot)
        elif slot.nbytes:
            self._drop(slot)

    def _drop(self, slot: Slot) -> None:
        if slot in self._extra:
            self._extra.remove(slot)
        else:
            self.slots.remove(slot)
            self.nbytes -= slot.nbytes
        self.slots_dropped += 1
        _unpin(slot)
        _discard_pages(slot)


def _unpin(slot: Slot) -> None:
    unpin, slot.unpin = slot.unpin, None
    if unpin:
        unpin()


def _discard_pages(slot: Slot) -> None:
    """Unmapping is not enough: the pages belong to the arena, which other processes hold too."""
    advise(address_of(slot.memory), slot.nbytes, "MADV_REMOVE")
    slot.pages = NO_PAGES


def _out_of_memory(nbytes: int, reason: str) -> MemoryError:
    return MemoryError(
        f"The arena needs {_exactly(nbytes)}, but {reason.rstrip('.')}. Lower batch_size, "
        "slot_size or memory_limit, or give the job more memory."
    )


def _exactly(nbytes: int) -> str:
    return f"{nbytes} bytes ({format_size(nbytes)})"
