"""State that holds threads, locks or connections, which no other process can use."""

import os
from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class PerProcess(Generic[_T]):
    """A value that each process makes for itself: after a fork, and after unpickling.

    A forked child keeps its parent's value unused, since freeing it could close a connection
    that the parent still needs.
    """

    def __init__(self) -> None:
        self._values: dict[int, _T] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PerProcess, ()

    def get(self, make: Callable[[], _T]) -> _T:
        pid = os.getpid()
        if pid not in self._values:
            self._values.setdefault(pid, make())  # If two threads race, both get the first.
        return self._values[pid]
