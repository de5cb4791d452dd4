"""One worker process, as the training process sees it."""

import os
import pickle
from collections import deque
from typing import Any

from shardloader import processes
from shardloader.machine import oom_kills
from shardloader.workers import loop
from shardloader.workers.channel import Channel
from shardloader.workers.messages import Fill, Filler
from shardloader.workers.parcel import Parcel
from shardloader.workers.stacks import StackLog

_NAME = "shardloader-worker"


class WorkerProcess:
    """Owns the process, its channel and its stack log. `close` frees them, started or not."""

    def __init__(self, number: int, channel: Channel) -> None:
        self.number, self.channel = number, channel
        self.pid: int | None = None
        self.pending: deque[Fill] = deque()  # Sent and not yet answered, oldest first.
        self.answered = 0
        self.stack_log = StackLog()
        self.process: Any = None
        self._exit_code: int | None = None
        self._oom_kills_at_start = oom_kills()

    def __str__(self) -> str:
        return f"Worker {self.number} (pid {self.pid})"

    def start(self, context: Any, setup: loop.WorkerSetup, filler: Filler) -> None:
        self._parcel = Parcel(filler)
        name = f"{_NAME}-{self.number}"
        self.process = context.Process(
            target=loop.run, args=(setup, self._parcel), name=name, daemon=True
        )
        try:
            self._parcel.start_child(context, self.process)
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            # It keeps its type, which is the one that DataLoader raises.
            error.args = (
                f"Workers on this system get the transform and dataset by pickle, which failed "
                f"({error}). Define them at the top level of a module, or pass num_workers=0.",
            )
            raise
        self.pid = self.process.pid

    def send(self, fill: Fill) -> None:
        self.pending.append(fill)
        self.channel.send(tuple(fill))

    def has_ended(self) -> bool:
        return not (self.process and self.process.pid) or processes.has_ended(self.process)

    def wait(self, seconds: float) -> None:
        if not self.has_ended():
            self.process.join(seconds)

    def current_stack(self) -> str:
        return self.stack_log.ask(self.pid) if self.pid else ""

    def kill(self) -> None:
        """When this returns, the process is gone."""
        if self.process and self.process.pid:
            self._exit_code = processes.end_child(self.process)
        self.process = None

    def describe_death(self) -> str:
        self.kill()
        return f"{self} {processes.cause_of_death(self._exit_code, self._oom_kills_at_start)}"

    def close(self) -> None:
        self.kill()
        self.channel.close()
        self.stack_log.close()


if hasattr(os, "register_at_fork"):
    # A child of plain os.fork would otherwise terminate its parent's workers as it exits.
    os.register_at_fork(
        after_in_child=lambda: processes.forget_children(lambda child: child.name.startswith(_NAME))
    )
