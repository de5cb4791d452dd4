"""Run tasks on a concurrent.futures executor, which may be a Dask cluster's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, as_completed, wait
from contextlib import contextmanager, suppress

from shardloader.conversion.messages import warn
from shardloader.conversion.run.task import Advance, Attempt, Result, Task, TaskRunner, UserCode
from shardloader.errors import ShardLoaderError, WorkerError
from shardloader.extras import require

_CONNECT_SECONDS = 30


class OnExecutor:
    """A task that kills the executor's workers is run again by `local`, which names the file."""

    def __init__(self, executor: Executor, user: UserCode, local: TaskRunner) -> None:
        self._executor, self._user, self._local = executor, user, local

    def run(self, tasks: Sequence[Task[Result]], advance: Advance) -> list[Result]:
        futures: dict[Future[Result], int] = {}
        results: dict[int, Result] = {}
        done = 0
        try:
            with suppress(BrokenExecutor):
                for index, task in enumerate(tasks):
                    futures[self._executor.submit(_run, task, self._user)] = index
            for future in as_completed(futures):
                if future.cancelled():
                    raise ShardLoaderError(
                        "The executor cancelled the work. Run the same command again to resume."
                    )
                error = future.exception()
                if not _killed_its_worker(error):
                    if error and not isinstance(error, ShardLoaderError | OSError):
                        raise WorkerError(
                            f"The executor could not run a task ({error!r}). Its workers need "
                            "this version of shardloader, and a transform that can be pickled."
                        ) from error
                    results[futures[future]] = future.result()
                    done += tasks[futures[future]].steps
                    advance(done)
        except Exception:
            # Wait for those that have started. Dask calls them cancelled and lets them run on, so
            # a task also stops by itself once the folder's claim is gone.
            wait([future for future in futures if not future.cancel()])
            raise
        finally:
            for future in futures:
                future.cancel()
        if lost := [index for index in range(len(tasks)) if index not in results]:
            warn([f"The executor's workers died on {len(lost)} shards; writing those here."])
            redone = self._local.run([tasks[i] for i in lost], lambda steps: advance(done + steps))
            results.update(zip(lost, redone, strict=True))
        return [results[index] for index in range(len(tasks))]


def _run(task: Task[Result], user: UserCode) -> Result:
    return task(Attempt(user))


def _killed_its_worker(error: BaseException | None) -> bool:
    return isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker"


@contextmanager
def dask_executor(address: str) -> Iterator[Executor]:
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ShardLoaderError(
            f"No Dask scheduler answers at {address} ({error}). Give the address that it "
            "printed on starting, such as tcp://HOST:8786."
        ) from None
    with client:
        yield client.get_executor(pure=False)
