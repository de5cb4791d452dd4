"""A worker's life: say hello, fill slots until told to stop, and never outlive the loader."""

import gc
import shutil
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from shardloader.processes import die_with_parent, die_with_parent_thread, ignore_signals
from shardloader.ring.allocator import WorkerAllocator
from shardloader.ring.pages import NO_PAGES, Pages
from shardloader.ring.shared import SharedMemory
from shardloader.workers.channel import Address, Channel, ChannelFactory
from shardloader.workers.growth import Growth
from shardloader.workers.messages import (
    BUSY_WITH,
    CANCEL_BELOW,
    HELLO,
    IDLE,
    STOP,
    Fill,
    Filler,
    NeedsRoom,
    Room,
)
from shardloader.workers.parcel import Parcel
from shardloader.workers.stacks import StackLog


@dataclass(frozen=True)
class WorkerSetup:
    """All that a new worker is told, apart from the work itself."""

    number: int
    workers: int
    renewals: int
    address: Address
    arena: SharedMemory
    status: SharedMemory
    stack_log: StackLog
    patience: float  # Seconds of silence after which the training process wants the stack.
    ignored_signals: frozenset[int]
    started_by_main_thread: bool
    growth_limit: int | None


def status_bytes(workers: int) -> int:
    return 8 * (BUSY_WITH + workers)


def run(setup: WorkerSetup, parcel: Parcel[Filler]) -> None:
    filler = parcel.contents
    gc.freeze()  # Collecting inherited objects would copy their pages, or free a device's memory.
    ignore_signals(setup.ignored_signals)
    setup.stack_log.install()
    folder = setup.address.folder
    die_with_parent(partial(shutil.rmtree, folder, ignore_errors=True) if folder else None)
    status = setup.status.map(status_bytes(setup.workers)).view(np.int64)
    channels = ChannelFactory()
    channel = channels.connect(setup.address)
    channel.greet(HELLO)
    if setup.started_by_main_thread:  # Any other thread may end long before its process.
        die_with_parent_thread()

    growth = Growth(setup.growth_limit)
    # Not at the first job: workers may wait for each other here, and only one may have a job.
    setup.stack_log.watch(setup.patience)
    filler.start(setup.number, setup.workers, setup.renewals)
    setup.stack_log.unwatch()
    status[BUSY_WITH + setup.number] = IDLE

    inbox = _Inbox(channel, setup.arena)
    growth.start()
    while (fill := inbox.next_fill()) is not STOP:
        result = None
        if fill.ticket >= status[CANCEL_BELOW]:
            status[BUSY_WITH + setup.number] = fill.ticket
            setup.stack_log.watch(setup.patience)
            with suppress(_NotWanted):
                result = filler.fill(fill.job, inbox.allocator_at(fill.place))
            setup.stack_log.unwatch()
            status[BUSY_WITH + setup.number] = IDLE
        grown = growth.measure()
        channel.send((fill.ticket, result, grown))
        if setup.growth_limit and grown > setup.growth_limit:
            inbox.wait_for_stop()  # Leaving now could lose that last message.
            break
    filler.stop()
    channels.close()


class _NotWanted(BaseException):
    """Ends a job from within. It is no Exception, so that the filler does not report it."""


class _Inbox:
    """The jobs that a worker has been sent, and the slots that they name."""

    def __init__(self, channel: Channel, arena: SharedMemory) -> None:
        self._channel, self._arena = channel, arena
        self._waiting: deque[Any] = deque()
        self._mapped: dict[tuple[int, int], Pages] = {}
        self._slots_dropped = 0

    def next_fill(self) -> Fill | None:
        message = self._waiting.popleft() if self._waiting else self._channel.receive()
        return STOP if message is STOP else Fill(*message)

    def wait_for_stop(self) -> None:
        while self.next_fill() is not STOP:
            pass

    def allocator_at(self, place: tuple[int, int, int]) -> WorkerAllocator:
        return WorkerAllocator(self._slot_at(place), self._ask_for_room)

    def _slot_at(self, place: tuple[int, int, int]) -> Pages:
        offset, nbytes, slots_dropped = place
        if not nbytes:
            return NO_PAGES
        if slots_dropped > self._slots_dropped:
            self._slots_dropped, self._mapped = slots_dropped, {}
        if (offset, nbytes) not in self._mapped:
            self._mapped[offset, nbytes] = Pages(self._arena.map(nbytes, offset))
        return self._mapped[offset, nbytes]

    def _ask_for_room(self, nbytes: int) -> Pages:
        """No other job starts meanwhile, so a worker never holds more than one batch."""
        self._channel.send(NeedsRoom(nbytes))
        while not isinstance(message := self._channel.receive(), Room):
            self._waiting.append(message)
            if message is STOP:
                raise _NotWanted
        if message.place is None:
            raise _NotWanted
        return self._slot_at(message.place)
