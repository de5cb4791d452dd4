"""All that the training process and a worker say to each other.

    worker: HELLO      loader: Fill, Fill, ...      worker: one Filled per Fill, in order
                       loader: STOP

They travel as plain tuples, which pickle several times faster than named ones.
"""

from typing import Any, NamedTuple, Protocol

from shardloader.schema import Array

HELLO = "hello"
STOP = None

# Beside the messages, one shared page of int64: tickets below CANCEL_BELOW are to be skipped, and
# entry BUSY_WITH + n is the ticket that worker n is working on, which outlives a crash.
CANCEL_BELOW = 0
BUSY_WITH = 1
IDLE = 0
STARTING = -1  # In place of a ticket, until `Filler.start` has returned.


class Fill(NamedTuple):
    ticket: int
    job: Any
    arena_bytes: int = 0
    slot_start: int = 0
    slot_bytes: int = 0  # With no slot, the whole result comes in the reply.


class Filled(NamedTuple):
    ticket: int
    result: Any  # None if cancelled.


class Filler(Protocol):
    """The work itself. `start` and `fill` run in a worker and report errors as results."""

    def start(self, worker: int, workers: int) -> None: ...

    def fill(self, job: Any, slot: Array | None) -> Any: ...

    def describe(self, job: Any) -> str: ...
