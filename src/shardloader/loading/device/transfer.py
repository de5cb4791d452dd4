"""From the ring to a device, or to torch's pinned allocator.

torch does not know that an asynchronous copy is still reading the arena. So each copy's source is
kept alive, and with it the slot's lease, until the fence behind that copy has passed.
"""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from threading import Thread
from typing import Any, Protocol

import torch

from shardloader.datasets.tensors import is_ordinary, map_leaves
from shardloader.loading.device import backend as devices
from shardloader.loading.stats import Stats
from shardloader.ring.allocator import aligned
from shardloader.ring.arena import Arena

STAGING_BUFFERS = 2
_Task = tuple[Future[Any], Callable[[Any], Any], list[Any]]


class Transfer(Protocol):
    def begin(self, batch: Any) -> Callable[[], Any]:
        """Start moving a batch. Call the result, on the consumer's thread, to get it."""

    def retire(self, *, wait: bool) -> None:
        """Let go of the sources of finished moves; with `wait`, of all moves."""

    def close(self) -> None: ...


class _CopyThread:
    """One thread for host-side copies, which release the GIL.

    A ThreadPoolExecutor would refuse work once the main thread has ended, and training may go on.
    """

    def __init__(self, select_device: Callable[[], None]) -> None:
        self._tasks: SimpleQueue[_Task | None] = SimpleQueue()
        self._thread = Thread(
            target=_work, args=(select_device, self._tasks), name="shardloader-copy", daemon=True
        )
        self._latest: Future[Any] | None = None

    def submit(self, function: Callable[[Any], Any], batch: Any) -> Future[Any]:
        if self._thread.ident is None:
            self._thread.start()
        self._latest = Future()
        # The task empties the list, so that the lease ends before its result is seen.
        self._tasks.put((self._latest, function, [batch]))
        return self._latest

    def wait(self) -> None:
        latest, self._latest = self._latest, None
        if latest:
            latest.exception()

    def close(self) -> None:
        self.wait()
        self._tasks.put(None)


def _work(select_device: Callable[[], None], tasks: SimpleQueue[_Task | None]) -> None:
    torch.set_num_threads(1)  # As torch's pinning thread does, to leave the workers their cores.
    while task := tasks.get():
        future, function, box = task
        try:
            select_device()
            future.set_result(function(box.pop()))
        except BaseException as error:
            future.set_exception(error)
        del task, future, function


class PinnedTransfer:
    """pin_memory=True without a device: the user will make the copy, on a stream unknown here."""

    def __init__(self, select_device: Callable[[], None], pin: Callable[[Any], Any]) -> None:
        self._copier, self._pin = _CopyThread(select_device), pin

    def begin(self, batch: Any) -> Callable[[], Any]:
        return self._copier.submit(self._pin, batch).result

    def retire(self, *, wait: bool) -> None:
        if wait:
            self._copier.wait()

    def close(self) -> None:
        self._copier.close()


@dataclass
class _Staging:
    memory: torch.Tensor
    fence: Any = None


@dataclass
class _Flight:
    """One batch on its way to the device."""

    staging: _Staging | None
    staged_bytes: int = 0
    sources: list[torch.Tensor] = field(default_factory=list)
    copies: list[torch.Tensor] = field(default_factory=list)


class DeviceTransfer:
    def __init__(self, backend: devices.Backend, arena: Arena, stats: Stats) -> None:
        self._backend, self._arena, self._stats = backend, arena, stats
        self._copier = _CopyThread(backend.select)
        self._refusal: str | None = None  # Why slots cannot be pinned in place.
        self._staged_slot_bytes = 0
        self._staging: deque[_Staging] = deque()
        self._in_flight: deque[tuple[Any, list[torch.Tensor]]] = deque()

    def begin(self, batch: Any) -> Callable[[], Any]:
        self._pin_new_slots()
        if self._refusal and self._staged_slot_bytes != self._arena.slot_bytes:
            self._make_staging()
        if self._staging:
            future = self._copier.submit(self._send, batch)
            return lambda: self._hand_over(*future.result())
        return partial(self._hand_over, *self._send(batch))

    def retire(self, *, wait: bool) -> None:
        if wait:
            self._copier.wait()
        while self._in_flight:
            fence = self._in_flight[0][0]
            # Past the slot count, batches would pile up on the heap.
            if wait or len(self._in_flight) >= max(self._arena.capacity - 1, 2):
                fence.synchronize()
            elif not fence.query():
                return
            self._in_flight.popleft()

    def close(self) -> None:
        self._copier.close()
        self._backend.fence().synchronize()
        self._in_flight.clear()
        self._staging.clear()

    def _pin_new_slots(self) -> None:
        """The arena unpins each slot before it lets go of it."""
        for slot in self._arena.slots:
            if slot.unpin is None and not self._refusal:
                self._refusal = self._backend.register(slot.memory)
                self._stats.pinned = not self._refusal
                if not self._refusal:
                    slot.unpin = partial(self._backend.unregister, slot.memory)

    def _make_staging(self) -> None:
        self.retire(wait=True)
        self._staging.clear()
        is_first, self._staged_slot_bytes = not self._staged_slot_bytes, self._arena.slot_bytes
        size = 1 << (self._arena.slot_bytes - 1).bit_length()  # As torch's allocator rounds it.
        count = min(STAGING_BUFFERS, self._arena.unused_limit // size)
        self._staging.extend(_Staging(self._backend.pinned_bytes(size)) for _ in range(count))
        self._stats.staging_bytes = count * size
        way = "staged through pinned buffers" if count else "copied unpinned (raise memory_limit)"
        if is_first:
            warnings.warn(
                f"The arena cannot be pinned in place: {self._refusal}. Batches are {way}, which "
                "costs one more copy.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _send(self, batch: Any) -> tuple[Any, Any, list[torch.Tensor]]:
        staging = self._staging[0] if self._staging else None
        self._staging.rotate()
        if staging and staging.fence:
            staging.fence.synchronize()
        flight = _Flight(staging)
        moved = map_leaves(batch, partial(self._copy, flight))
        fence = self._backend.fence()
        if staging:
            staging.fence = fence
        self._in_flight.append((fence, flight.sources))
        return moved, fence, flight.copies

    def _copy(self, flight: _Flight, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and is_ordinary(value)):
            return value
        source = _staged(flight, value)
        flight.sources.append(source)
        flight.copies.append(self._backend.copy(source))
        return flight.copies[-1]

    def _hand_over(self, batch: Any, fence: Any, copies: list[torch.Tensor]) -> Any:
        self._backend.hand_over(fence, copies)
        return batch


def _staged(flight: _Flight, tensor: torch.Tensor) -> torch.Tensor:
    """A copy in the staging buffer, where there is one with room; else the tensor itself."""
    start, end = flight.staged_bytes, flight.staged_bytes + tensor.nbytes
    plain = type(tensor) is torch.Tensor and tensor.is_contiguous()
    if not (flight.staging and plain and start < end <= len(flight.staging.memory)):
        return tensor
    flight.staged_bytes = aligned(end)
    return flight.staging.memory[start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)
