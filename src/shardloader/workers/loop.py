"""A worker's life: say hello, fill slots until told to stop, and never outlive the loader."""

import gc
import shutil
from dataclasses import dataclass
from functools import partial

import numpy as np

from shardloader.processes import die_with_parent, die_with_parent_thread, ignore_signals
from shardloader.ring.shared import SharedMemory
from shardloader.workers.channel import Address, ChannelFactory
from shardloader.workers.messages import BUSY_WITH, CANCEL_BELOW, HELLO, IDLE, STOP, Fill, Filler
from shardloader.workers.stacks import StackLog


@dataclass(frozen=True)
class WorkerSetup:
    """All that a new worker is told, apart from the work itself."""

    number: int
    workers: int
    address: Address
    arena: SharedMemory
    status: SharedMemory
    stack_log: StackLog
    patience: float  # Seconds of silence after which the training process wants the stack.
    ignored_signals: frozenset[int]
    started_by_main_thread: bool


def status_bytes(workers: int) -> int:
    return 8 * (BUSY_WITH + workers)


def run(setup: WorkerSetup, filler: Filler) -> None:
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

    # Not at the first job: workers may wait for each other here, and only one may have a job.
    setup.stack_log.watch(setup.patience)
    filler.start(setup.number, setup.workers)
    setup.stack_log.unwatch()
    status[BUSY_WITH + setup.number] = IDLE

    arena = None
    while (message := channel.receive()) is not STOP:
        fill = Fill(*message)
        result = None
        if fill.ticket >= status[CANCEL_BELOW]:
            status[BUSY_WITH + setup.number] = fill.ticket
            setup.stack_log.watch(setup.patience)
            slot = None
            if fill.slot_bytes:
                arena = setup.arena.map(fill.arena_bytes) if arena is None else arena
                slot = arena[fill.slot_start : fill.slot_start + fill.slot_bytes]
            result = filler.fill(fill.job, slot)
            setup.stack_log.unwatch()
            status[BUSY_WITH + setup.number] = IDLE
        channel.send((fill.ticket, result))
    channels.close()
