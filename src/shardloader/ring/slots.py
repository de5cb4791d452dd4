"""Who may touch each slot. Only the training process changes a slot's state."""

from enum import IntEnum, auto


class State(IntEnum):
    FREE = auto()
    FILLING = auto()  # From the request to a worker until its reply, or until it is reaped.
    LEASED = auto()  # Some view of it may be alive.


class Event(IntEnum):
    ASSIGNED = auto()
    LENT = auto()
    RELEASED = auto()  # Copied out, or not wanted any more.
    RETURNED = auto()  # The last view died.


NEXT = {
    (State.FREE, Event.ASSIGNED): State.FILLING,
    (State.FILLING, Event.LENT): State.LEASED,
    (State.FILLING, Event.RELEASED): State.FREE,
    (State.LEASED, Event.RETURNED): State.FREE,
}


class Slots:
    def __init__(self, count: int) -> None:
        self.states = [State.FREE] * count
        # A stack: the slot used last is the likeliest to be in the CPU's cache still.
        self.free = list(reversed(range(count)))

    def assign(self) -> int | None:
        if not self.free:
            return None
        slot = self.free.pop()
        self.apply(slot, Event.ASSIGNED)
        return slot

    def apply(self, slot: int, event: Event) -> None:
        """Raises KeyError for a move that the table does not allow."""
        state = self.states[slot] = NEXT[self.states[slot], event]
        if state is State.FREE:
            self.free.append(slot)
