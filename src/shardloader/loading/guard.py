"""Let one call at a time change a loader, whichever thread or signal handler it comes from."""

import os
import threading
from collections.abc import Callable
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_CLOSE_SECONDS = 5.0  # Enough for another thread to notice, and to stop its workers.


class CallGuard:
    """Another thread waits its turn. A signal handler cannot wait for the call it interrupted."""

    _busy: bool

    def __init__(self, closed: bool = False) -> None:
        self.closed = closed
        self.on_close: Callable[[], object] | None = None
        self._reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return CallGuard, (self.closed,)

    def run(self, action: Callable[..., _Result], *arguments: Any) -> _Result:
        if self._pid != os.getpid():
            self._reset()
        with self._lock:  # Re-entrant, so that a handler gets the error below and no deadlock.
            if self._busy:
                raise RuntimeError(
                    "This ShardLoader was called from a signal handler or callback while it was "
                    "in the middle of another call. There, use only state_dict(), stats(), len() "
                    "and close(); or set a flag, and act on it in the training loop."
                )
            try:
                self._busy = True
                return action(*arguments)
            finally:
                self._busy = False
                if self.closed:
                    self._finish_closing()

    def run_if_idle(self, action: Callable[[], object]) -> None:
        """For finalizers, which may run on any thread in the middle of anything."""
        if self._pid == os.getpid() and self._lock.acquire(blocking=False):
            try:
                if not self._busy:
                    self.run(action)
            finally:
                self._lock.release()

    def close(self) -> None:
        """A call that is under way stops waiting, and frees everything as it ends.

        It may be in user code that never returns, so it is not awaited for long.
        """
        self.closed = True
        if self._pid != os.getpid():
            self._reset()
        if self._lock.acquire(timeout=_CLOSE_SECONDS):
            try:
                if not self._busy:
                    self._finish_closing()
            finally:
                self._lock.release()

    def require_open(self) -> None:
        if self.closed:
            raise RuntimeError("This ShardLoader is closed. Make a new one.")

    def _finish_closing(self) -> None:
        on_close, self.on_close = self.on_close, None
        if on_close:
            on_close()

    def _reset(self) -> None:
        """After a fork, the thread that held the lock does not exist."""
        self._pid, self._lock, self._busy = os.getpid(), threading.RLock(), False
