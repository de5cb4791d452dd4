"""Start workers, pass them jobs, replace those that die, and stop them."""

import multiprocessing
import threading
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from shardloader.errors import WorkerError
from shardloader.machine import describe_limits, spare_address_space, spare_descriptors
from shardloader.processes import parent_signals
from shardloader.ring.arena import Arena
from shardloader.ring.pages import Pages
from shardloader.ring.shared import SharedMemory
from shardloader.ring.slots import Slot
from shardloader.sizes import format_size
from shardloader.workers import loop
from shardloader.workers.channel import (
    ChannelFactory,
    check_that_threads_start,
    socket_folder,
    wait_for_message,
)
from shardloader.workers.messages import (
    BUSY_WITH,
    CANCEL_BELOW,
    IDLE,
    STARTING,
    STOP,
    Fill,
    Filled,
    Filler,
    NeedsRoom,
    Place,
    Room,
)
from shardloader.workers.process import WorkerProcess

MAX_DEATHS = 3  # Over one batch, or in a row while starting.
SILENCE_SECONDS = 120.0  # Until the first warning. Each later one waits twice as long.
_GUARD_ADVICE = (
    "Unless workers are forked, the dataset's class must be importable and the script's work must "
    "stand under `if __name__ == '__main__':`."
)
_START_SECONDS = 120.0  # Added to `timeout` at the start, since a spawned worker imports torch.
_LONGEST_POLL_SECONDS = 1.0  # If one took longer, the whole job was suspended.
_DESCRIPTORS_PER_WORKER = 7
_DESCRIPTORS_TO_START = 18  # Mostly ZeroMQ's own, in this process and then in a fork of it.


@dataclass(frozen=True)
class WorkerOptions:
    count: int
    depth: int  # Jobs in flight, over all workers.
    in_order: bool
    timeout: float
    context: Any
    growth_limit: int | None = None  # A worker that grows by more bytes than this is renewed.
    grace_seconds: float = 2.0  # For the workers to finish what they are doing, when they stop.


class Counts(Protocol):
    """Where a pool records what happens to its workers."""

    restarts: int
    renewals: int
    worker_growth_bytes: int


class WorkerPool:
    """Each worker answers its own jobs in order. After any error from here, `close` the pool."""

    def __init__(
        self,
        filler: Filler,
        arena: Arena,
        options: WorkerOptions,
        counts: Counts,
        while_waiting: Callable[[], None],
        *,
        can_redo: bool,
    ) -> None:
        """Without `can_redo`, a death is fatal. `while_waiting` may raise to end a wait.

        The caller keeps `filler` alive. The pool must not: whoever closes the pool of a forgotten
        loader would then hold the user's code, and whatever that holds, for good.
        """
        self._filler_reference = weakref.ref(filler)
        self._arena, self._size, self._timeout = arena, options.count, options.timeout
        self._context, self._growth_limit = options.context or multiprocessing, options.growth_limit
        self._counts, self._while_waiting, self._can_redo = counts, while_waiting, can_redo
        self._grace_seconds, self._warned_of_small_limit = options.grace_seconds, False
        self._renewals: Counter[int] = Counter()
        self._waited_for_any = 0.0
        require_start_method(self._context)
        require_descriptors(self._size)
        with _explaining_failed_starts():
            check_that_threads_start()
            self._channels = ChannelFactory()
            self._shared_status = SharedMemory()
            status = Pages(self._shared_status.allocate(loop.status_bytes(self._size)))
            status.reserve(len(status.memory))
            self._status = status.memory.view(np.int64)
        self._workers: dict[int, WorkerProcess] = {}
        self._deaths: Counter[int] = Counter()
        self._last_ticket = IDLE

    @property
    def pids(self) -> list[int | None]:
        return [worker.pid for worker in self._workers.values()]

    @property
    def processes(self) -> list[Any]:
        return [worker.process for worker in self._workers.values()]

    @property
    def _filler(self) -> Filler:
        filler = self._filler_reference()
        assert filler is not None
        return filler

    def start(self) -> None:
        self._launch(range(self._size))

    def submit(self, number: int, job: object, slot: Slot) -> None:
        self._last_ticket += 1
        place = slot.offset, slot.nbytes, self._arena.slots_dropped
        self._workers[number].send(Fill(self._last_ticket, job, place))

    def has_result(self, number: int) -> bool:
        return self._workers[number].channel.has_message()

    def first_to_answer(self, numbers: Iterable[int]) -> int:
        """One of these workers that has a result or has died; the first if all stay silent."""
        workers, waited = [self._workers[number] for number in numbers], 0.0
        while waited < min(self._timeout or SILENCE_SECONDS, SILENCE_SECONDS):
            before = time.monotonic()
            ready = wait_for_message([worker.channel for worker in workers])
            for worker in workers:
                if worker.channel in ready or worker.has_ended():
                    return worker.number
            waited += min(time.monotonic() - before, _LONGEST_POLL_SECONDS)
            self._while_waiting()
        self._waited_for_any = waited  # `result` goes on from here, and warns or gives up.
        return workers[0].number

    def result(self, number: int, enlarge: Callable[[int], Slot] | None) -> Any:
        """Wait for this worker's oldest job. From then on, nothing writes that job's slot.

        `enlarge` swaps the job's slot if that is too small. Without it, such a job is dropped.
        """
        while True:
            worker = self._workers[number]
            message = self._listen(worker, self._timeout)
            if message is None:
                self._replace(worker)
            elif isinstance(message, NeedsRoom):
                self._give_room(worker, enlarge(message.nbytes) if enlarge else None)
            else:
                break
        filled, fill = Filled(*message), worker.pending.popleft()
        if filled.ticket != fill.ticket:
            raise WorkerError(f"Worker {number} answered job {filled.ticket}, not {fill.ticket}.")
        self._deaths.pop(fill.ticket, None)
        worker.answered += 1
        self._counts.worker_growth_bytes = max(self._counts.worker_growth_bytes, filled.growth)
        if self._growth_limit and filled.growth > self._growth_limit:
            self._renew(worker, filled.growth)
        return filled.result

    def cancel(self) -> None:
        """Have workers answer the jobs submitted so far without doing them."""
        self._status[CANCEL_BELOW] = self._last_ticket + 1

    def close(self) -> None:
        """When this returns, every worker has been reaped."""
        try:
            self.cancel()
            running = [worker for worker in self._workers.values() if not worker.has_ended()]
            for worker in running:
                worker.channel.send(STOP)
            # A moment to finish, since a dataset may hold a lock or be writing a cache file.
            deadline = time.monotonic() + self._grace_seconds
            for worker in running:
                worker.wait(max(deadline - time.monotonic(), 0))
        finally:
            for worker in self._workers.values():
                worker.close()
            self._channels.close()
            self._shared_status.close()

    def _give_room(self, worker: WorkerProcess, slot: Slot | None) -> None:
        place = None
        if slot is not None:
            place = Place(slot.offset, slot.nbytes, self._arena.slots_dropped)
            worker.pending[0] = worker.pending[0]._replace(place=place)  # Should it be redone.
        worker.channel.send(Room(place))

    def _listen(self, worker: WorkerProcess, timeout: float) -> Any:
        """The worker's next message, or None if it has died."""
        waited, warn_after = self._waited_for_any, SILENCE_SECONDS
        self._waited_for_any, activity = 0.0, self._status.tobytes()
        while True:
            before = time.monotonic()
            try:
                return worker.channel.receive()
            except TimeoutError:
                waited += min(time.monotonic() - before, _LONGEST_POLL_SECONDS)
            self._while_waiting()
            if worker.has_ended():
                return None
            if timeout and activity != (now := self._status.tobytes()):
                waited, activity = 0.0, now  # As in torch, any worker's progress resets the clock.
            if timeout and waited > timeout:
                stack = worker.current_stack()
                worker.kill()
                raise WorkerError(
                    f"{worker} timed out after {timeout:g} seconds {self._activity(worker)}. "
                    f"Fix what it waits for, or raise timeout.{_stack_section(stack)}"
                )
            if waited > warn_after:
                warnings.warn(
                    f"{worker} has been silent for {warn_after:g} seconds "
                    f"{self._activity(worker)}. The loader keeps waiting; set timeout to make "
                    f"this an error.{_stack_section(worker.current_stack())}",
                    RuntimeWarning,
                    stacklevel=2,
                )
                warn_after *= 2

    def _launch(self, numbers: Iterable[int]) -> None:
        timeout = self._timeout and self._timeout + _START_SECONDS
        for attempts_left in reversed(range(MAX_DEATHS)):
            with socket_folder() as folder:
                with _explaining_failed_starts():
                    signals = parent_signals()
                    workers = [self._start_worker(number, folder, signals) for number in numbers]
                dead = [worker for worker in workers if not self._listen(worker, timeout)]
            if not dead:
                return
            if not attempts_left:
                raise WorkerError(
                    f"{dead[0].describe_death()} while starting, {MAX_DEATHS} times in a row; "
                    f"see its output above. {_GUARD_ADVICE} {describe_limits()}"
                )
            for worker in dead:
                worker.close()
            numbers = [worker.number for worker in dead]

    def _start_worker(
        self, number: int, folder: str | None, signals: frozenset[int]
    ) -> WorkerProcess:
        channel, address = self._channels.listen(folder, str(number))
        worker = self._workers[number] = WorkerProcess(number, channel)
        self._status[BUSY_WITH + number] = STARTING
        setup = loop.WorkerSetup(
            number=number,
            workers=self._size,
            renewals=self._renewals[number],
            address=address,
            arena=self._arena.shared,
            status=self._shared_status,
            stack_log=worker.stack_log,
            patience=self._timeout or SILENCE_SECONDS,
            ignored_signals=signals,
            started_by_main_thread=threading.current_thread() is threading.main_thread(),
            growth_limit=self._growth_limit,
        )
        worker.start(self._context, setup, self._filler)
        return worker

    def _replace(self, worker: WorkerProcess) -> None:
        ticket = self._current(worker).ticket
        self._deaths[ticket] += 1
        story = f"{worker.describe_death()}. That was {self._activity(worker)}"
        if not self._can_redo or self._deaths[ticket] == MAX_DEATHS:
            verdict = (
                f"It is the batch's death number {MAX_DEATHS}. Try these with num_workers=0."
                if self._can_redo
                else "A worker of an IterableDataset cannot be replaced."
            )
            if spare_address_space() is not None:  # Native code that runs out of it often crashes.
                verdict += f" {describe_limits()}"
            raise WorkerError(f"{story}. {verdict}{_stack_section(worker.stack_log.read())}")
        self._hand_on(worker)
        self._counts.restarts += 1
        message = f"{story}. It was replaced and its batches redone."
        warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _renew(self, worker: WorkerProcess, growth: int) -> None:
        """End a worker that has outgrown its limit. It has begun none of its other jobs."""
        worker.channel.send(STOP)
        worker.wait(self._grace_seconds)
        self._renewals[worker.number] += 1
        self._hand_on(worker)
        self._counts.renewals += 1
        if worker.answered == 1 and not self._warned_of_small_limit:
            self._warned_of_small_limit = True
            warnings.warn(
                f"A worker grew by {format_size(growth)} in its very first batch. Raise "
                "worker_memory well above that, or each batch may need a new worker.",
                RuntimeWarning,
                stacklevel=2,
            )

    def _hand_on(self, worker: WorkerProcess) -> None:
        """Start another worker with this one's number and unanswered jobs."""
        worker.close()
        require_descriptors(1)
        self._launch([worker.number])
        for fill in worker.pending:
            self._workers[worker.number].send(fill)

    def _current(self, worker: WorkerProcess) -> Fill:
        """The job a worker was on. Replies to the jobs before it may have been lost with it."""
        ticket = self._status[BUSY_WITH + worker.number]
        return next((fill for fill in worker.pending if fill.ticket == ticket), worker.pending[0])

    def _activity(self, worker: WorkerProcess) -> str:
        if not worker.pending or self._status[BUSY_WITH + worker.number] == STARTING:
            return "while starting"
        return f"while loading {self._filler.describe(self._current(worker).job)}"


def require_start_method(context: Any) -> None:
    """Another library's, such as loky, pickles its own way and cannot kill its processes."""
    method = (context or multiprocessing).get_start_method()
    if method not in ("fork", "spawn", "forkserver"):
        raise WorkerError(
            f"Workers cannot be started by {method!r}. Pass "
            'multiprocessing_context="fork", "spawn" or "forkserver".'
        )


def require_descriptors(workers: int) -> None:
    """Without a descriptor, ZeroMQ aborts the process or silently fails to connect."""
    needed = _DESCRIPTORS_TO_START + _DESCRIPTORS_PER_WORKER * workers
    spare = spare_descriptors()
    if spare is not None and spare < needed:
        with _explaining_failed_starts():
            raise OSError(f"they need {needed} more open files, and only {spare} are left")


@contextmanager
def _explaining_failed_starts() -> Iterator[None]:
    try:
        yield
    except ChildProcessError as error:  # No limit: multiprocessing lost track of its fork server.
        raise WorkerError(
            f"Workers could not be started: {error}. A forked process cannot use its parent's "
            'fork server. Pass multiprocessing_context="spawn" or "fork".'
        ) from error
    except (ConnectionError, EOFError) as error:  # A newer fork server imports the script itself.
        raise WorkerError(
            f"Python's fork server ended while starting; see its output above. {_GUARD_ADVICE}"
        ) from error
    except (OSError, MemoryError) as error:
        raise WorkerError(
            f"Workers could not be started: {str(error) or 'out of memory'}. {describe_limits()} "
            "Raise the limit that was reached, or lower num_workers."
        ) from error
    except RuntimeError as error:
        if "</torch_" not in str(error):  # How torch names its shared segments.
            raise
        raise WorkerError(
            "Workers that are not forked get the dataset's own tensors through /dev/shm, which "
            f'failed ({error}). Pass multiprocessing_context="fork", or keep them as NumPy arrays.'
        ) from error


def _stack_section(stack: str) -> str:
    return f"\n\nThe worker's Python stack:\n{stack}" if stack else ""
