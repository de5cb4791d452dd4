"""A worker's life: say hello, fill slots until told to stop, and never outlive the loader."""

import ctypes
import gc
import multiprocessing
import os
import shutil
import signal
import sys
import threading
from dataclasses import dataclass

import numpy as np
import psutil

from shardloader.ring.shared import SharedMemory
from shardloader.workers.channel import Address, Switchboard
from shardloader.workers.messages import BUSY_WITH, CANCEL_BELOW, HELLO, IDLE, STOP, Fill, Filler
from shardloader.workers.postmortem import StackLog

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Briefing:
    number: int
    workers: int
    address: Address
    arena: SharedMemory
    status: SharedMemory
    stack_log: StackLog
    timeout: float
    started_by_main_thread: bool


def status_bytes(workers: int) -> int:
    return 8 * (BUSY_WITH + workers)


def run(briefing: Briefing, filler: Filler) -> None:
    gc.freeze()  # Collecting inherited objects would copy their pages, or free a device's memory.
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the training process to handle.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    briefing.stack_log.install()
    threading.Thread(target=_exit_with_parent, args=(briefing.address,), daemon=True).start()
    status = briefing.status.map(status_bytes(briefing.workers)).view(np.int64)
    switchboard = Switchboard()
    channel = switchboard.connect(briefing.address)
    channel.send(HELLO)
    arena, started = None, False
    while (message := channel.receive()) is not STOP:
        fill = Fill(*message)
        result = None
        if fill.ticket >= status[CANCEL_BELOW]:
            status[BUSY_WITH + briefing.number] = fill.ticket
            if briefing.timeout:
                briefing.stack_log.watch(briefing.timeout)
            if not started:
                _let_the_kernel_watch_too(briefing)
                filler.start(briefing.number, briefing.workers)
                started = True
            slot = None
            if fill.slot_bytes:
                arena = briefing.arena.map(fill.arena_bytes) if arena is None else arena
                slot = arena[fill.slot_start : fill.slot_start + fill.slot_bytes]
            result = filler.fill(fill.job, slot)
            briefing.stack_log.unwatch()
            status[BUSY_WITH + briefing.number] = IDLE
        channel.send((fill.ticket, result))
    switchboard.close()


def _exit_with_parent(address: Address) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    try:
        # The sentinel alone is not enough: any process forked from the parent holds it open.
        process = psutil.Process(parent.pid)
        while parent.is_alive() and process.is_running():
            if process.status() == psutil.STATUS_ZOMBIE:
                break
            parent.join(1.0)
    except psutil.NoSuchProcess:
        pass
    if address.folder:
        shutil.rmtree(address.folder, ignore_errors=True)
    os._exit(1)


def _let_the_kernel_watch_too(briefing: Briefing) -> None:
    """Native code that hangs with the GIL held would silence the watching thread."""
    parent = multiprocessing.parent_process()
    # The signal comes when the starting *thread* ends, and only the main thread lasts.
    lasting = briefing.started_by_main_thread and parent and parent.pid == os.getppid()
    if sys.platform == "linux" and lasting:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
