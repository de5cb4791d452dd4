"""What the other ranks mean for a loader's passes: its share of the samples, and its seed."""

import logging
import warnings
from dataclasses import dataclass

from shardloader.datasets.snapshot import Snapshot
from shardloader.loading import trainers
from shardloader.loading.order.ranks import find_rank
from shardloader.loading.order.schedule import PassSpec, Schedule
from shardloader.loading.order.state import Bookmark, Position

_log = logging.getLogger("shardloader")


@dataclass(eq=False)
class Distribution:
    """The ranks are looked up anew each time, since a loader may be made before they are joined."""

    schedule: Schedule
    rank: int | None
    world_size: int | None
    distributed: bool | None
    wants_spares: bool  # Whether a batch that is skipped whole would put the ranks out of step.
    announced: bool = False
    _from_lightning: tuple[int, int] | None = None  # Kept, for calls that do not come from it.

    def job_size(self) -> int:
        """How many processes the job has."""
        return find_rank(self.rank, self.world_size)[1]

    def ranks(self) -> tuple[int, int]:
        """This rank, and how many there are. Processes that share one model count as one."""
        found = find_rank(self.rank, self.world_size)
        if found[1] == 1 or self.rank is not None or self.world_size is not None:
            return found
        self._from_lightning = trainers.lightning_ranks() or self._from_lightning
        return self._from_lightning or found

    def seed(self, bookmark: Bookmark) -> int:
        if (seed := bookmark.seed) is not None:
            return seed
        return self.schedule.default_seed(bookmark.drawn_seed, self.job_size())

    def spec(self, start: Position, bookmark: Bookmark, snapshot: Snapshot | None) -> PassSpec:
        rank, world_size = self.ranks()
        may_split = self.job_size() > 1 and self.distributed is not False
        needs_spares = may_split and self.wants_spares
        spec = PassSpec(self.seed(bookmark), start, rank, world_size, needs_spares, snapshot)
        spec = self.schedule.fill_in(spec, may_split=may_split)
        was_asked = self.distributed is not None or self.rank is not None
        if spec.split and world_size > 1 and snapshot is None and not was_asked:
            raise ValueError(
                f"There are {world_size} ranks, and this {type(self.schedule.dataset).__name__} "
                "may be split among them already. Pass distributed=True to have it split, or "
                "distributed=False to read all of it on each rank."
            )
        return spec

    def announce(self, loader: object, spec: PassSpec, bookmark: Bookmark) -> None:
        """Log this rank's share once, and warn of what is odd about the pass that begins."""
        shares = self.schedule.shares(spec)
        if spec.world_size == 1:
            return
        is_first, self.announced = not self.announced, True
        if shares is None:
            if is_first and self.distributed is not False:
                trainers.warn_if_not_dealt(loader, self.schedule.users_order())
            return
        if is_first:
            share = f"its share, one of {spec.world_size}" if spec.split else "every sample"
            seed = f"The seed is {spec.seed}"
            if bookmark.seed is None:
                seed += ", the default on several ranks: pass seed= to vary order and augmentation"
            _log.info("Rank %d reads %s. %s.", spec.rank, share, seed)
            if spec.split:
                trainers.warn_if_unprepared(loader)
        if spec.split and bookmark.would_skip_unasked:
            warnings.warn(
                f"The last pass was left unfinished, and this one is epoch {spec.start.epoch}. "
                "Unless all ranks did the same, they now disagree. Call set_epoch on every rank.",
                stacklevel=6,
            )
        if repeats := shares.repeats:
            warnings.warn(
                f"{repeats} samples are repeated so that all {spec.world_size} ranks get a last "
                "batch. For exact metrics, pass even_batches=False.",
                stacklevel=6,
            )
