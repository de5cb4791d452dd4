"""How the positions of an epoch are dealt to ranks, step by step.

With batch size 3 on 4 ranks, 25 samples go out as below. A last step of one sample would leave
three ranks waiting in a collective, so it borrows from the step before.

    step 0:   0  1  2 |  3  4  5 |  6  7  8 |  9 10 11
    step 1:  12 13 14 | 15 16    | 17 18    | 19 20
    step 2:  21       | 22       | 23       | 24
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias

# "pad" fills the last step with the epoch's first samples instead, as Accelerate expects.
Evenness: TypeAlias = bool | Literal["pad"]


@dataclass(frozen=True)
class Shares:
    """The steps that cover positions `start` to `total`."""

    total: int
    start: int
    batch_size: int
    world_size: int
    drop_last: bool = False
    even: Evenness = True

    @cached_property
    def full_steps(self) -> int:
        """How many leading steps give every rank a whole batch."""
        whole = (self.total - self.start) // self.global_batch
        last_step_borrows = len(self._tail) == 2
        return whole - 1 if last_step_borrows else whole

    @cached_property
    def steps(self) -> int:
        return self.full_steps + len(self._tail)

    @property
    def global_batch(self) -> int:
        return self.batch_size * self.world_size

    @property
    def repeats(self) -> int:
        """Samples seen twice so that every rank has a last batch."""
        if self._pads or not (self._tail and self.even):
            return 0
        return max(self.world_size - self._tail[-1], 0)

    def batches(self, rank: int) -> int:
        misses_last_step = self._tail and not self.positions(self.steps - 1, rank)
        return self.steps - 1 if misses_last_step else self.steps

    def samples(self, rank: int) -> int:
        tail = (len(self.positions(step, rank)) for step in range(self.full_steps, self.steps))
        return self.full_steps * self.batch_size + sum(tail)

    def end(self, step: int) -> int:
        """The count of positions that all ranks together have had after `step`."""
        full = min(step + 1, self.full_steps)
        return self.start + full * self.global_batch + sum(self._tail[: step + 1 - full])

    def positions(self, step: int, rank: int) -> range:
        """A rank's share of a step. Positions from `total` on stand for repeats: wrap them."""
        first = self.end(step - 1)
        count = self.global_batch if self._pads else self.end(step) - first
        each, extra = divmod(max(count, self.world_size) if self.even else count, self.world_size)
        first += rank * each + min(rank, extra)
        return range(first, first + each + (rank < extra))

    @property
    def _pads(self) -> bool:
        return self.even == "pad" and self.world_size > 1

    @cached_property
    def _tail(self) -> tuple[int, ...]:
        """The sizes of the last steps, where they are short."""
        whole, left = divmod(self.total - self.start, self.global_batch)
        if self.drop_last or not left:
            return ()
        if left < self.world_size and whole and self.batch_size > 1 and not self._pads:
            return (self.global_batch + left - self.world_size, self.world_size)
        return (left,)
