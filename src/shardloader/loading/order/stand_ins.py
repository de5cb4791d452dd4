"""What `loader.sampler` and `loader.batch_sampler` are where the user gave none.

Scripts and trainers read them as they would a DataLoader's. The loader itself never does.
"""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler

from shardloader.loading.order.schedule import PassSpec, Schedule


class OwnSampler:
    """The indices of the next pass on this rank. Lightning sets the epoch only through this."""

    def __init__(
        self,
        schedule: Schedule,
        next_pass: Callable[[], PassSpec],
        set_epoch: Callable[[int], None],
    ) -> None:
        self._schedule, self._next_pass, self.set_epoch = schedule, next_pass, set_epoch

    def __iter__(self) -> Iterator[Any]:
        return self._schedule.indices(self._next_pass())

    def __len__(self) -> int:
        """The samples of a full epoch on this rank."""
        spec = self._next_pass().from_the_start()
        if shares := self._schedule.shares(spec):
            return shares.samples(spec.rank if spec.split else 0)
        return len(self._schedule.dataset)


class OwnBatchSampler(BatchSampler):
    """The indices of each batch of the next pass on this rank."""

    def __init__(self, sampler: Any, schedule: Schedule, next_pass: Callable[[], PassSpec]) -> None:
        super().__init__(sampler, schedule.batch_size or 1, bool(schedule.drop_last))
        self._schedule, self._next_pass = schedule, next_pass

    def __iter__(self) -> Iterator[list[Any]]:
        batches = self._schedule.batches(self._next_pass())
        return super().__iter__() if batches is None else batches

    def __len__(self) -> int:
        return self._schedule.length(self._next_pass().from_the_start())
