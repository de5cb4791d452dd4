"""All that the training process and a worker say to each other.

    worker: HELLO      loader: Fill, Fill, ...      worker: one Filled per Fill, in order
                       loader: STOP

A worker whose result does not fit its slot first sends NeedsRoom, and waits for Room. So nothing
large ever travels, or queues, in a socket. A worker that has grown past its limit says so in
Filled, and takes no further job.

Fill and Filled travel as plain tuples, which pickle several times faster than named ones.
"""

from typing import Any, NamedTuple, Protocol

from shardloader.ring.allocator import WorkerAllocator

HELLO = "hello"
STOP = None

# Beside the messages, one shared page of int64: tickets below CANCEL_BELOW are to be skipped, and
# entry BUSY_WITH + n is the ticket that worker n is working on, which outlives a crash.
CANCEL_BELOW = 0
BUSY_WITH = 1
IDLE = 0
STARTING = -1  # In place of a ticket, until `Filler.start` has returned.


class Place(NamedTuple):
    """Where a slot lies in the arena."""

    offset: int
    nbytes: int
    slots_dropped: int  # When this changes, a worker lets go of the slots that it has mapped.


class Fill(NamedTuple):
    ticket: int
    job: Any
    place: tuple[int, int, int]


class NeedsRoom(NamedTuple):
    nbytes: int


class Room(NamedTuple):
    place: Place | None  # None if the result is not wanted any more.


class Filled(NamedTuple):
    ticket: int
    result: Any  # None if cancelled.
    growth: int  # Of the worker's private memory, in bytes.


class Filler(Protocol):
    """The work itself. All but `describe` run in a worker, and report errors as results."""

    def start(self, worker: int, workers: int, renewals: int) -> None:
        """`renewals` counts the workers of this number that have outgrown their limit."""

    def stop(self) -> None: ...

    def fill(self, job: Any, slot: WorkerAllocator) -> Any: ...

    def describe(self, job: Any) -> str: ...
