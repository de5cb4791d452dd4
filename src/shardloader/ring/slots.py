"""A slot is room for one batch. Only the training process changes a slot's state."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum, auto

from shardloader.ring.forks import ForkedChild
from shardloader.ring.pages import Pages
from shardloader.schema import Array


class State(IntEnum):
    FREE = auto()
    FILLING = auto()  # From the request to a worker until its reply, or until it is reaped.
    LENT = auto()  # Some view of it may be alive, here or in a forked child.


class Event(IntEnum):
    ASSIGNED = auto()
    LENT = auto()
    RELEASED = auto()  # Copied out, or not wanted any more.
    RETURNED = auto()  # The last view died.


NEXT = {
    (State.FREE, Event.ASSIGNED): State.FILLING,
    (State.FILLING, Event.LENT): State.LENT,
    (State.FILLING, Event.RELEASED): State.FREE,
    (State.LENT, Event.RETURNED): State.FREE,
}


@dataclass(eq=False)
class Slot:
    offset: int  # In the arena.
    pages: Pages
    state: State = State.FREE
    lease: Callable[[], Array | None] | None = None  # Weak. Set while the user may have views.
    children: set[ForkedChild] = field(default_factory=set)  # Forked while it was lent.
    unpin: Callable[[], None] | None = None  # Set while a driver has it page-locked.

    @property
    def memory(self) -> Array:
        return self.pages.memory

    @property
    def nbytes(self) -> int:
        return len(self.memory)

    def apply(self, event: Event) -> None:
        """Raises KeyError for a move that the table does not allow."""
        self.state = NEXT[self.state, event]

    def is_held_by_a_child(self) -> bool:
        # In place, since another thread may be adding the child that it is about to fork.
        self.children.difference_update([one for one in self.children.copy() if not one.is_alive()])
        return bool(self.children)
