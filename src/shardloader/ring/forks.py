"""Know when a forked child, which inherits every batch that its parent holds, is gone.

Each child inherits the writing end of a pipe. The pipe ends when that child and all of its own
children have exited or started another program, however they were made and whoever reaps them.
"""

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol


class ForkedChild:
    """Made just before the fork."""

    def __init__(self) -> None:
        self._reading: int | None = None
        self._writing: int | None = None
        with suppress(OSError):  # Out of descriptors. The child then counts as alive for good.
            self._reading, self._writing = os.pipe()
            os.set_blocking(self._reading, False)
            weakref.finalize(self, os.close, self._reading).atexit = False

    def leave_pipe_to_child(self) -> None:
        if self._writing is not None:
            os.close(self._writing)

    def is_alive(self) -> bool:
        try:
            return self._reading is None or bool(os.read(self._reading, 1))
        except BlockingIOError:
            return True


class Lender(Protocol):
    def before_fork(self, child: Callable[[], ForkedChild]) -> None:
        """Call `child` only if it will inherit something."""


lenders: weakref.WeakSet[Lender] = weakref.WeakSet()
_forking = threading.local()


def _child() -> ForkedChild:
    if _forking.child is None:
        _forking.child = ForkedChild()
    child: ForkedChild = _forking.child
    return child


def _before_fork() -> None:
    _forking.child = None
    for lender in list(lenders):
        lender.before_fork(_child)


def _after_fork_in_parent() -> None:
    child, _forking.child = getattr(_forking, "child", None), None
    if child is not None:
        child.leave_pipe_to_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=lenders.clear
    )
