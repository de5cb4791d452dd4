"""Threads for calls that wait for a server."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from concurrent.futures import thread as executors
from functools import cache
from typing import TypeVar

MOST_AT_ONCE = 32
EXIT_CHECK_SECONDS = 0.1
_NAME = "shardloader-pool"
_T = TypeVar("_T")


class _Exiting(RuntimeError):
    pass


def thread_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, _NAME)


def at_once(calls: Sequence[Callable[[], _T]], most: int = MOST_AT_ONCE) -> list[_T]:
    """The first error cancels the calls that have not begun. Each call must bear repeating.

    Every caller gets threads of its own, so a batch never queues behind prefetching.
    """
    if len(calls) == 1:
        return [calls[0]()]
    pool, futures = thread_pool(most), []
    try:
        for call in calls:
            futures.append(pool.submit(call))
        for future in as_completed(futures):
            future.result()
        return [future.result() for future in futures]
    except RuntimeError as error:
        if len(futures) == len(calls) and not isinstance(error, _Exiting):
            raise
        reason = str(error)  # A limit on threads, or a program whose main thread has ended.
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    leave_if_exiting()
    _warn_once(reason)
    return [call() for call in calls]


def leave_if_exiting() -> None:
    """Python waits for a pool's threads before it exits, so whatever waits there calls this."""
    if executors._shutdown and threading.current_thread().name.startswith(_NAME):
        raise _Exiting("the main thread has ended")


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        leave_if_exiting()
        time.sleep(min(left, EXIT_CHECK_SECONDS))


@cache
def _warn_once(reason: str) -> None:
    logging.getLogger("shardloader").warning(
        "No thread can be started (%s), so shards are fetched one request at a time.", reason
    )
