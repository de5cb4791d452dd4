"""Start workers, pass them jobs, replace those that die, and stop them."""

import multiprocessing.process
import os
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardloader.errors import WorkerError
from shardloader.machine import oom_kills
from shardloader.ring.arena import Arena
from shardloader.ring.shared import SharedMemory
from shardloader.workers import loop
from shardloader.workers.channel import Channel, Switchboard, meeting_place
from shardloader.workers.messages import BUSY_WITH, CANCEL_BELOW, IDLE, STOP, Fill, Filled, Filler
from shardloader.workers.postmortem import StackLog, cause_of_death

MAX_DEATHS = 3  # Over one batch, or in a row while starting.
_GRACE_SECONDS = 2.0
_START_SECONDS = 120.0  # Added to `timeout` at the start, since a spawned worker imports torch.
_NAME = "shardloader-worker"


@dataclass
class _Worker:
    channel: Channel
    stack_log: StackLog
    process: Any = None
    pending: deque[Fill] = field(default_factory=deque)
    oom_kills_at_start: int | None = None

    def reap(self) -> None:
        if self.process and self.process.pid:
            self.process.kill()
            self.process.join()
            if self.process.exitcode is not None:
                self.process.close()
        self.process = None
        self.channel.close()
        self.stack_log.close()


class Pool:
    """Each worker answers its own jobs in order. After any error from here, `close` the pool."""

    def __init__(
        self,
        filler: Filler,
        arena: Arena,
        size: int,
        context: Any,
        timeout: float,
        on_restart: Callable[[], None] | None,
    ) -> None:
        """Without `on_restart`, jobs cannot be redone and a death is fatal."""
        self._filler, self._arena, self._size = filler, arena, size
        self._context, self._timeout, self._on_restart = context, timeout, on_restart
        self._switchboard = Switchboard()
        self._shared_status = SharedMemory()
        self._status = self._shared_status.allocate(loop.status_bytes(size)).view(np.int64)
        self._workers: dict[int, _Worker] = {}
        self._deaths: Counter[int] = Counter()
        self._last_ticket = IDLE

    def start(self) -> None:
        self._launch(range(self._size))

    def submit(self, number: int, job: object, slot: int | None) -> None:
        self._last_ticket += 1
        size = self._arena.slot_bytes
        place = () if slot is None else (self._arena.nbytes, slot * size, size)
        self._send(self._workers[number], Fill(self._last_ticket, job, *place))

    def has_result(self, number: int) -> bool:
        return self._workers[number].channel.has_message()

    def result(self, number: int) -> Any:
        """Wait for this worker's oldest job. From then on, nothing writes that job's slot."""
        while True:
            worker = self._workers[number]
            if message := self._listen(number, self._timeout):
                break
            self._replace(number)
        filled, fill = Filled(*message), worker.pending.popleft()
        if filled.ticket != fill.ticket:
            raise WorkerError(f"Worker {number} answered job {filled.ticket}, not {fill.ticket}.")
        self._deaths.pop(fill.ticket, None)
        return filled.result

    def cancel(self) -> None:
        """Have workers answer the jobs submitted so far without doing them."""
        self._status[CANCEL_BELOW] = self._last_ticket + 1

    def close(self) -> None:
        """When this returns, every worker has been reaped."""
        running = [worker for worker in self._workers.values() if worker.process]
        try:
            self.cancel()
            for worker in running:
                worker.channel.send(STOP)
            # A moment to finish, since a dataset may hold a lock or be writing a cache file.
            deadline = time.monotonic() + _GRACE_SECONDS
            for worker in running:
                if worker.process.pid:
                    worker.process.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in self._workers.values():
                worker.reap()
            self._switchboard.close()
            self._shared_status.close()

    def _send(self, worker: _Worker, fill: Fill) -> None:
        worker.pending.append(fill)
        worker.channel.send(tuple(fill))

    def _listen(self, number: int, timeout: float) -> Any:
        """The worker's next message, or None if it has died."""
        worker = self._workers[number]
        deadline = time.monotonic() + timeout
        while True:
            try:
                return worker.channel.receive()
            except TimeoutError:
                pass
            if not worker.process.is_alive():
                return None
            if timeout and time.monotonic() > deadline:
                stack = worker.stack_log.ask(worker.process.pid)
                worker.process.kill()
                raise WorkerError(
                    f"{self._subject(number)} timed out after {timeout:g} seconds"
                    f"{self._doing(number)}. Fix what it waits for, or raise timeout."
                    + _stack_section(stack)
                )

    def _launch(self, numbers: Iterable[int]) -> None:
        for attempts_left in reversed(range(MAX_DEATHS)):
            with meeting_place() as folder:
                for number in numbers:
                    self._start_process(number, folder)
                timeout = self._timeout and self._timeout + _START_SECONDS
                numbers = [number for number in numbers if not self._listen(number, timeout)]
            for number in numbers:
                if not attempts_left:
                    raise WorkerError(
                        f"{self._obituary(number)} while starting, {MAX_DEATHS} times in a row; "
                        "see its output above. Unless workers are forked, the dataset's class "
                        "must be importable and the script's work must stand under "
                        "`if __name__ == '__main__':`."
                    )
                self._workers[number].reap()
            if not numbers:
                return

    def _start_process(self, number: int, folder: str | None) -> None:
        channel, address = self._switchboard.listen(folder, str(number))
        worker = _Worker(channel, StackLog(), oom_kills_at_start=oom_kills())
        self._workers[number] = worker
        self._status[BUSY_WITH + number] = IDLE
        briefing = loop.Briefing(
            number,
            self._size,
            address,
            self._arena.shared,
            self._shared_status,
            worker.stack_log,
            self._timeout,
            threading.current_thread() is threading.main_thread(),
        )
        worker.process = self._context.Process(
            target=loop.run, args=(briefing, self._filler), name=f"{_NAME}-{number}", daemon=True
        )
        worker.process.start()

    def _replace(self, number: int) -> None:
        worker = self._workers[number]
        ticket = self._current(number).ticket
        self._deaths[ticket] += 1
        story = f"{self._obituary(number)}. That was{self._doing(number)}"
        if not self._on_restart or self._deaths[ticket] == MAX_DEATHS:
            verdict = (
                f"It is the batch's death number {MAX_DEATHS}. Try these with num_workers=0."
                if self._on_restart
                else "A worker of an IterableDataset cannot be replaced."
            )
            raise WorkerError(f"{story}. {verdict}{_stack_section(worker.stack_log.read())}")
        worker.reap()
        self._launch([number])
        for fill in worker.pending:
            self._send(self._workers[number], fill)
        self._on_restart()
        warnings.warn(f"{story}. It was replaced and its batches redone.", RuntimeWarning, 2)

    def _current(self, number: int) -> Fill:
        """The job a worker was on. Replies to the jobs before it may have been lost with it."""
        pending, ticket = self._workers[number].pending, self._status[BUSY_WITH + number]
        return next((fill for fill in pending if fill.ticket == ticket), pending[0])

    def _doing(self, number: int) -> str:
        if not self._workers[number].pending:
            return " while starting"
        return f" while loading {self._filler.describe(self._current(number).job)}"

    def _subject(self, number: int) -> str:
        return f"Worker {number} (pid {self._workers[number].process.pid})"

    def _obituary(self, number: int) -> str:
        worker = self._workers[number]
        cause = cause_of_death(worker.process.exitcode, worker.oom_kills_at_start)
        return f"{self._subject(number)} {cause}"


def _stack_section(stack: str) -> str:
    return f"\n\nThe worker's Python stack:\n{stack}" if stack else ""


def _disown_workers() -> None:
    """A child of plain os.fork would otherwise terminate its parent's workers as it exits."""
    children: set[Any] = getattr(multiprocessing.process, "_children", set())
    children -= {child for child in children if child.name.startswith(_NAME)}


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_workers)
