"""How Accelerate would deal a loader's samples to its processes, as ShardLoader's arguments."""

from collections.abc import Sized
from typing import Any

from accelerate.data_loader import prepare_data_loader
from accelerate.utils import synchronize_rng_states
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from shardloader.loading.loader import ShardLoader
from shardloader.loading.order.stand_ins import OwnSampler

_UNKNOWN = -1  # Accelerate's word for "do not trim the last batch".


class AccelerateSplit:
    """Accelerate is asked, by preparing stock DataLoaders that are never run.

    `changes` holds the arguments in which one process's loader differs from `loader`.
    """

    def __init__(self, accelerator: Any, loader: ShardLoader) -> None:
        self._accelerator, self._loader = accelerator, loader
        # The user's own, or None.
        self._sampler = None if isinstance(loader.sampler, OwnSampler) else loader.sampler
        self._given_batches = loader.batch_sampler if loader.batch_size is None else None
        self._batch_sampler = self._given_batches
        if loader.batch_size is None and isinstance(self._sampler, BatchSampler):
            self._batch_sampler = self._sampler  # The dataset takes a batch's indices at once.
        rank, world_size = self._place()
        self._stock = stock = self._prepared(loader.dataset, **self._stock_order())

        batch_size = loader.batch_size or getattr(self._batch_sampler, "batch_size", None) or 1
        if accelerator.split_batches:
            batch_size //= world_size
        own_batch_size = None if loader.batch_size is None else batch_size
        self.batch_size, self.total_batch_size = batch_size, batch_size * world_size

        self.delivered_per_batch = 1  # What a batch adds to `delivered` in the loader's state.
        self.must_share_seed = False
        self.changes: dict[str, Any] = {"rank": rank, "world_size": world_size}
        if accelerator.device_placement:
            self.changes.update(device=accelerator.device)
        if isinstance(loader.dataset, IterableDataset):
            self.changes.update(source=stock.dataset, batch_size=own_batch_size, distributed=False)
        elif self._sampler is None and self._given_batches is None:
            even = "pad" if accelerator.even_batches else False
            self.changes.update(batch_size=own_batch_size, distributed=True, even_batches=even)
            self.delivered_per_batch = self.total_batch_size
            # Processes that form a single rank would each draw a default seed of their own.
            self.must_share_seed = world_size == 1 and accelerator.num_processes > 1
        elif stock.batch_sampler is None:  # Each item of the sampler is a whole batch.
            self.changes.update(sampler=stock.sampler)
        else:
            self.changes.update(batch_sampler=stock.batch_sampler, sampler=None)
            self.changes.update(batch_size=1, drop_last=False)

    def begin_epoch(self, epoch: int) -> None:
        """Have a user's sampler draw the same order in every process, as Accelerate does."""
        self._stock.set_epoch(epoch)
        if self._stock.rng_types:
            synchronize_rng_states(self._stock.rng_types, self._stock.synchronized_generator)

    @property
    def remainder(self) -> int:
        """How many samples of the last batch, over all processes, are not padding. 0 means all."""
        loader, batches = self._loader, self._batch_sampler
        samples, drop_last = loader.dataset, loader.drop_last
        if batches is not None:
            samples = getattr(batches, "sampler", None)
            drop_last = getattr(batches, "drop_last", False)
        elif self._sampler is not None:
            samples = self._sampler
        if drop_last or not isinstance(samples, Sized):
            return _UNKNOWN
        return len(samples) % self.total_batch_size

    def _place(self) -> tuple[int, int]:
        """Under tensor or context parallelism, a group of processes counts as one rank."""
        count = self._accelerator.num_processes
        shard = self._prepared(range(count), batch_size=count).batch_sampler
        return getattr(shard, "process_index", 0), getattr(shard, "num_processes", 1)

    def _stock_order(self) -> dict[str, Any]:
        loader = self._loader
        if self._given_batches is not None:
            return {"batch_sampler": self._given_batches}
        batch_size = loader.batch_size
        if batch_size is None and self._sampler is None:
            batch_size = 1  # Accelerate deals out only batches.
        return {"batch_size": batch_size, "sampler": self._sampler, "drop_last": loader.drop_last}

    def _prepared(self, dataset: Any, **order: Any) -> Any:
        accelerator = self._accelerator
        mesh = accelerator._prepare_device_mesh()  # DeepSpeed has its own.
        group = 1
        if mesh is None and (deepspeed := accelerator.deepspeed_plugin):
            # Its mesh is made only inside `prepare`, which may come later.
            group = deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size") or 1
        return prepare_data_loader(
            DataLoader(dataset, **order),
            num_processes=accelerator.num_processes // group,
            process_index=accelerator.process_index // group,
            split_batches=accelerator.split_batches,
            rng_types=list(accelerator.rng_types),
            dispatch_batches=False,
            even_batches=accelerator.even_batches,
            torch_device_mesh=mesh,
        )
