"""The contract between a piece of work and whatever runs it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

Result = TypeVar("Result", covariant=True)
Transform: TypeAlias = Callable[[Any], Any]
Advance: TypeAlias = Callable[[int], None]


@dataclass(frozen=True)
class UserCode:
    """What may not survive pickling. Forked workers inherit it instead."""

    transform: Transform | None = None
    datasets: Mapping[str | None, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Crash:
    """How a worker died. `cause` continues a sentence that starts with its name."""

    cause: str
    was_killed: bool  # From outside, as when memory runs out.

    def blaming(self, subject: object) -> str:
        hint = "Try fewer --jobs" if self.was_killed else "The file may be damaged"
        return (
            f"{subject} crashed the process that read it, twice. The process {self.cause}. {hint}."
        )


def _ignore(done: int, is_reading: bool) -> None:
    """Nobody is watching."""


@dataclass(frozen=True)
class Attempt:
    """One try at a task, which works through numbered steps.

    The task calls `begin` before it reads a source and `end` after, so that a crash can be blamed
    on the right file. `watcher` hears how many steps are done, and whether the next is being read.
    `crashed` says how earlier tries died at which steps.
    """

    user: UserCode
    crashed: Mapping[int, Crash] = field(default_factory=dict)
    watcher: Callable[[int, bool], None] = _ignore

    def begin(self, step: int) -> None:
        self.watcher(step, True)

    def end(self, step: int) -> None:
        self.watcher(step + 1, False)

    def steps_that_never_crashed(self, count: int) -> Iterator[int]:
        """Each is begun and ended around the caller's turn with it."""
        for step in range(count):
            if step not in self.crashed:
                self.begin(step)
                yield step
                self.end(step)


class Task(Protocol[Result]):
    @property
    def steps(self) -> int: ...

    def __call__(self, attempt: Attempt) -> Result: ...


class TaskRunner(Protocol):
    def run(self, tasks: Sequence[Task[Result]], advance: Advance) -> list[Result]:
        """The tasks' results in order. `advance` hears how many steps are done."""
