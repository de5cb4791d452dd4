"""Local worker processes that can say which file killed them.

ProcessPoolExecutor cannot: one crash breaks it for good and fails every task alike.
"""

from __future__ import annotations

import ctypes
import gc
import multiprocessing
import pickle
import sys
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import numpy as np

from shardloader import processes
from shardloader.conversion.run.task import Advance, Attempt, Crash, Result, Task, UserCode
from shardloader.errors import ShardLoaderError, WorkerError
from shardloader.machine import oom_kills
from shardloader.workers.parcel import Parcel

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KILLED = -9  # The exit code after SIGKILL, which Windows has no name for.
# A fork needs no __main__ guard and no pickling, but is safe only on Linux.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


class InProcess:
    """Runs tasks in the caller's process."""

    def __init__(self, user: UserCode) -> None:
        self._user = user

    def run(self, tasks: Sequence[Task[Result]], advance: Advance) -> list[Result]:
        results, done = [], 0

        def watcher(steps_done: int, is_reading: bool) -> None:
            advance(done + steps_done)

        for task in tasks:
            results.append(task(Attempt(self._user, {}, watcher)))
            done += task.steps
        return results


class TaskPool:
    """Starts up to `jobs` workers as they are needed, and kills them on leaving its context."""

    def __init__(self, jobs: int, user: UserCode) -> None:
        # Windows waits on at most 63 handles.
        self.jobs = min(jobs, 60) if sys.platform == "win32" else jobs
        self._user = user
        self._workers: list[_TaskWorker] = []

    def __enter__(self) -> TaskPool:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, tasks: Sequence[Task[Result]], advance: Advance) -> list[Result]:
        if multiprocessing.current_process().daemon:  # It may have no children.
            return InProcess(self._user).run(tasks, advance)
        try:
            return self._run(tasks, advance)
        except BaseException:
            self._stop()  # Nothing may write while the caller tidies up.
            raise

    def _stop(self) -> None:
        while self._workers:
            self._workers.pop().reap()

    def _run(self, tasks: Sequence[Task[Result]], advance: Advance) -> list[Result]:
        waiting, done = deque(range(len(tasks))), 0
        results: dict[int, Result] = {}
        crashed: dict[int, dict[int, Crash]] = defaultdict(dict)
        deaths: Counter[tuple[int, int | None]] = Counter()
        busy: dict[_TaskWorker, int] = {}
        while waiting or busy:
            while waiting and len(busy) < self.jobs:
                worker = next((w for w in self._workers if w not in busy), None) or self._start()
                busy[worker] = index = waiting.popleft()
                worker.send(tasks[index], crashed[index])
            wait([worker.pipe for worker in busy], timeout=0.2)
            for worker in [worker for worker in busy if worker.has_news()]:
                index = busy.pop(worker)
                try:
                    results[index] = worker.receive()
                    done += tasks[index].steps
                except _Died as death:
                    self._workers.remove(worker)
                    waiting.appendleft(index)
                    step = worker.progress.done if worker.progress.is_reading else None
                    (crash,) = death.args
                    deaths[index, step] += 1
                    if deaths[index, step] > 1:  # Once may be the work of someone else.
                        if step is None:
                            raise _no_source_to_blame(crash.cause) from None
                        crashed[index][step] = crash
            advance(done + sum(worker.progress.done for worker in busy))
        return [results[index] for index in range(len(tasks))]

    def _start(self) -> _TaskWorker:
        self._workers.append(_TaskWorker(self._user))
        return self._workers[-1]


def _no_source_to_blame(cause: str) -> WorkerError:
    guard = " A script must call convert() under `if __name__ == '__main__':` on this system."
    return WorkerError(
        f"A worker died twice while not reading any source: it {cause}. Check the free memory and "
        f"disk space, or use fewer --jobs.{guard if _START_METHOD == 'spawn' else ''}"
    )


class _Died(Exception):
    """A worker ended without a reply."""


class _Progress(ctypes.Structure):
    """A worker's place in its task. It lies in shared memory, and so outlives a crash."""

    _fields_ = (("done", ctypes.c_int64), ("is_reading", ctypes.c_bool))

    def note(self, done: int, is_reading: bool) -> None:
        self.done, self.is_reading = done, is_reading


class _TaskWorker:
    def __init__(self, user: UserCode) -> None:
        context: Any = multiprocessing.get_context(_START_METHOD)
        self.pipe, theirs = context.Pipe()
        self.progress: _Progress = context.RawValue(_Progress)
        self._oom_kills = oom_kills()
        self._parcel = Parcel(user)
        arguments = (theirs, self.progress, self._parcel, processes.parent_signals())
        self.process = context.Process(target=_serve, args=arguments, daemon=True)
        try:
            self._parcel.start_child(context, self.process)
        except (AttributeError, TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"Workers on this system get the transform and dataset by pickle, which failed "
                f"({error}). Define them at the top level of a module."
            ) from error
        theirs.close()

    def send(self, task: Task[Any], crashed: dict[int, Crash]) -> None:
        self.progress.note(0, False)
        with suppress(OSError):  # If it has died, `receive` will say so.
            self.pipe.send((task, crashed))

    def has_news(self) -> bool:
        try:
            return bool(self.pipe.poll()) or processes.has_ended(self.process)
        except OSError:
            return True

    def receive(self) -> Any:
        try:
            reply = self.pipe.recv() if self.pipe.poll() else None
        except (EOFError, OSError):
            reply = None
        if reply is None:
            raise _Died(self.reap())
        result, error = reply
        if error:
            raise error
        return result

    def reap(self) -> Crash:
        """End the process if it still runs, and say how it ended."""
        exit_code = processes.end_child(self.process)
        self.pipe.close()
        return Crash(processes.cause_of_death(exit_code, self._oom_kills), exit_code == _KILLED)


def _serve(pipe: Any, progress: _Progress, user: Parcel[UserCode], signals: frozenset[int]) -> None:
    processes.ignore_signals(signals)  # The converter decides what Ctrl-C means.
    processes.die_with_parent_thread()  # A pool never outlives the call that started it.
    processes.die_with_parent()
    _reuse_freed_memory()
    gc.enable()  # It may have been forked while planning had switched that off.
    np.random.seed()  # Forked workers would otherwise all draw the same numbers.
    if torch := sys.modules.get("torch"):  # Only if the user's code has imported it.
        torch.set_num_threads(1)  # Its thread pool did not survive the fork.
        torch.default_generator.seed()
    with suppress(EOFError, OSError):
        while True:
            task, crashed = pipe.recv()
            pipe.send(_reply(task, Attempt(user.contents, crashed, progress.note)))


def _reply(task: Task[Any], attempt: Attempt) -> tuple[Any, Exception | None]:
    try:
        return task(attempt), None
    except (ShardLoaderError, OSError) as error:
        return None, error
    except Exception:
        return None, WorkerError(f"A conversion worker failed:\n{traceback.format_exc()}")


def _reuse_freed_memory() -> None:
    """glibc would return each volume's pages to the kernel, and fault them in for the next."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 128 << 20)
