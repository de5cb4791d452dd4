"""Which way a dataset's batches are built. This is the only place that decides it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset

from shardloader.datasets.fields import Casts
from shardloader.datasets.snapshot import Snapshot
from shardloader.datasets.view import ShardView, is_customised, unwrap
from shardloader.loading.batch.build import Builder, Collate
from shardloader.loading.batch.from_dataset import IterableDatasetBuilder, MapDatasetBuilder
from shardloader.loading.batch.from_shards import ShardBatchBuilder, ShardSampleBuilder


@dataclass(frozen=True)
class Batching:
    """The loader's arguments that decide what a batch holds."""

    batch_size: int | None  # 1 under a batch sampler, and None if batching is off.
    drop_last: bool
    collate_fn: Collate | None
    skip: bool


def choose_builder(
    dataset: Any, snapshot: Snapshot | None, batching: Batching, late_casts: Casts
) -> Builder:
    """`snapshot` is None unless the dataset is shard-backed. `late_casts` wait for the device."""
    batched = batching.batch_size is not None
    collate_fn = _users_collate(batching.collate_fn, snapshot) if batched else batching.collate_fn
    if isinstance(dataset, IterableDataset):
        return IterableDatasetBuilder(dataset, collate_fn, batching.batch_size, batching.drop_last)
    if snapshot is None or is_customised(dataset):
        return MapDatasetBuilder(dataset, snapshot, collate_fn, batched, batching.skip)
    casts = snapshot.presentation.casts
    casts = {name: cast for name, cast in casts.items() if name not in late_casts}
    in_one_copy = batched and collate_fn is None and not snapshot.runs_user_code
    builder = ShardBatchBuilder if in_one_copy else ShardSampleBuilder
    if in_one_copy:
        snapshot.prepare_copies(batching.batch_size or 1)
    return builder(dataset, snapshot, casts, collate_fn, batched, batching.skip)


def casts_that_can_wait(dataset: Any, snapshot: Snapshot | None, batching: Batching) -> Casts:
    """Those that give the same result on the device, so that fewer bytes need to cross the bus."""
    if snapshot is None or is_customised(dataset) or _users_collate(batching.collate_fn, snapshot):
        return {}
    early = set(snapshot.casts_before_padding)
    if snapshot.runs_user_code:  # There is no telling which types it makes.
        early.update(snapshot.presentation.padding.values or ())
    return {name: cast for name, cast in snapshot.presentation.casts.items() if name not in early}


def default_collate_fn(dataset: Any, *, batched: bool) -> Collate:
    """The function that does with samples what the loader does without a `collate_fn`."""
    if not batched:
        return torch.utils.data.default_convert
    view, _ = unwrap(dataset)
    return view.collate if isinstance(view, ShardView) else torch.utils.data.default_collate


def _users_collate(collate_fn: Collate | None, snapshot: Snapshot | None) -> Collate | None:
    """None where `collate_fn` is just what the loader would do anyway."""
    if collate_fn is torch.utils.data.default_collate:
        return None
    if snapshot is not None and getattr(collate_fn, "__func__", None) is ShardView.collate:
        owner: ShardView = collate_fn.__self__  # type: ignore[union-attr]
        if owner.snapshot().presentation == snapshot.presentation:
            return None
    return collate_fn
