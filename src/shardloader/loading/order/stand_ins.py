"""What `loader.sampler` and `loader.batch_sampler` are where the user gave none.

Scripts and trainers read them as they would a DataLoader's. The loader itself never does.
"""

import warnings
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
        self._watch = _SameOrderWatch()

    def __iter__(self) -> Iterator[Any]:
        return self._schedule.indices(self._watch.checked(self._schedule, self._next_pass()))

    def __len__(self) -> int:
        """The samples of a full epoch on this rank."""
        spec = self._next_pass().from_the_start()
        if shares := self._schedule.shares(spec):
            return shares.samples(spec.share)
        return len(self._schedule.dataset)


class OwnBatchSampler(BatchSampler):
    """The indices of each batch of the next pass on this rank."""

    def __init__(self, sampler: Any, schedule: Schedule, next_pass: Callable[[], PassSpec]) -> None:
        super().__init__(sampler, schedule.batch_size or 1, bool(schedule.drop_last))
        self._schedule, self._next_pass = schedule, next_pass
        self._watch = _SameOrderWatch()

    def __iter__(self) -> Iterator[list[Any]]:
        batches = self._schedule.batches(self._watch.checked(self._schedule, self._next_pass()))
        return super().__iter__() if batches is None else batches

    def __len__(self) -> int:
        return self._schedule.length(self._next_pass().from_the_start())


class _SameOrderWatch:
    """Lent to another loader, a stand-in would give it one order for ever."""

    _last_epoch: int | None = None

    def checked(self, schedule: Schedule, spec: PassSpec) -> PassSpec:
        if schedule.is_random and spec.start.epoch == self._last_epoch:
            warnings.warn(
                "A ShardLoader's sampler gives the same order again: that of the loader's next "
                "pass. To shuffle anew, call the loader's set_epoch, or use a RandomSampler.",
                stacklevel=3,
            )
        self._last_epoch = spec.start.epoch
        return spec
