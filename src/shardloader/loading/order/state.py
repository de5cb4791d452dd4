"""Where a loader stands, and where its next pass begins. Pure bookkeeping."""

from collections.abc import Mapping
from typing import Any, NamedTuple

# Version 2 differs only in `sampler_state`, so a state without one is still written as version 1.
STATE_VERSIONS = (1, 2)


class Position(NamedTuple):
    epoch: int = 0
    delivered: int = 0  # Samples, over all ranks. Under a user's sampler: batches, on each rank.
    finished: bool = False
    sampler_state: Any = None

    def resumed(self) -> "Position":
        """Where to go on from here."""
        return Position(self.epoch + 1, sampler_state=self.sampler_state) if self.finished else self


class Bookmark:
    """What a loader remembers between batches and between passes."""

    def __init__(self, seed: int | None, drawn_seed: int) -> None:
        self.seed = seed  # As given or loaded.
        self.drawn_seed = drawn_seed  # The default, where ranks need not agree.
        self.position = Position()  # What a checkpoint records.
        self.upcoming = Position()  # Where the next pass starts.
        self._loaded: Position | None = None
        self._chosen = True  # Whether the user said which epoch comes next.
        self._pass_complete = True

    def set_epoch(self, epoch: int) -> None:
        start = Position(epoch)
        if self._loaded and self._loaded.epoch == epoch:
            start = self._loaded
        elif self._loaded and self._loaded.resumed().epoch == epoch:
            start = self._loaded.resumed()
        self.position = self.upcoming = start
        self._chosen = True

    def load(self, position: Position, seed: int) -> None:
        self.position, self.seed = position, seed  # At once, for a checkpoint from a handler.
        self._loaded = position
        self.upcoming = position.resumed()
        self._chosen = True

    @property
    def would_skip_unasked(self) -> bool:
        """Whether the next pass leaves an unfinished one behind, with no word from the user."""
        return not (self._pass_complete or self._chosen)

    def begin_pass(self) -> None:
        self.position = self.upcoming
        self.upcoming, self._loaded = Position(self.position.epoch + 1), None
        self._chosen = self._pass_complete = False

    def advance(self, position: Position) -> None:
        if not self._chosen:  # A pass still running must not undo set_epoch or load_state_dict.
            self.position = position

    def complete_pass(self) -> None:
        self._pass_complete = True


def to_state(position: Position, seed: int, must_match: Mapping[str, Any]) -> dict[str, Any]:
    state = {"version": 1, "seed": seed, **position._asdict(), **must_match}
    if position.sampler_state is not None:
        # torch.distributed.checkpoint loads only those keys that a fresh loader's state has, nested
        # ones too. It does not look into a tuple.
        state.update(version=2, sampler_state=(position.sampler_state,))
    return state


def from_state(state: Mapping[str, Any], must_match: Mapping[str, Any]) -> tuple[Position, int]:
    """The position and seed in `state`, if it was saved with the same entries in `must_match`."""
    _require_version(state)
    for name, mine in must_match.items():
        if state.get(name) != mine:
            raise ValueError(
                f"The state was saved with {name} = {state.get(name)!r}, but this loader has "
                f"{name} = {mine!r}. Build the loader as it was then, or start a fresh epoch "
                "with set_epoch instead of loading the state."
            )
    for name in ("seed", "epoch", "delivered"):
        if not isinstance(state.get(name), int) or (name == "delivered" and state[name] < 0):
            raise ValueError(f"The state is damaged: {name} is {state.get(name)!r}.")
    finished, sampler_state = bool(state.get("finished")), state.get("sampler_state")
    if state["version"] == 2 and sampler_state is not None:
        if not (isinstance(sampler_state, tuple | list) and len(sampler_state) == 1):
            raise ValueError(f"The state is damaged: sampler_state is {sampler_state!r}.")
        (sampler_state,) = sampler_state
    return Position(state["epoch"], state["delivered"], finished, sampler_state), state["seed"]


def _require_version(state: Mapping[str, Any]) -> None:
    if "version" not in state:
        raise ValueError(
            f"A state with the keys {list(state)} is not from ShardLoader.state_dict()."
        )
    if state["version"] not in STATE_VERSIONS:
        raise ValueError(
            f"The state has version {state['version']!r}; this release reads up to "
            f"{STATE_VERSIONS[-1]}. Upgrade shardloader."
        )
