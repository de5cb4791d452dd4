"""Which way a dataset's batches are built. This is the only place that decides it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch.utils.data
from torch.utils.data import IterableDataset

from shardloader.datasets.fields import Casts
from shardloader.datasets.source import Source
from shardloader.datasets.view import ShardView, is_customised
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
    dataset: Any, source: Source | None, batching: Batching, late_casts: Casts
) -> Builder:
    """`source` is the dataset's snapshot, if it has one. `late_casts` are left for the device."""
    batched = batching.batch_size is not None
    collate_fn = _users_collate(batching.collate_fn, source) if batched else batching.collate_fn
    if isinstance(dataset, IterableDataset):
        return IterableDatasetBuilder(dataset, collate_fn, batching.batch_size, batching.drop_last)
    if source is None or is_customised(dataset):
        return MapDatasetBuilder(dataset, source, collate_fn, batched, batching.skip)
    casts = source.presentation.casts
    casts = {name: cast for name, cast in casts.items() if name not in late_casts}
    in_one_copy = batched and collate_fn is None and not source.runs_user_code
    builder = ShardBatchBuilder if in_one_copy else ShardSampleBuilder
    return builder(dataset, source, casts, collate_fn, batched, batching.skip)


def casts_that_can_wait(dataset: Any, source: Source | None, batching: Batching) -> Casts:
    """Those that give the same result on the device, so that fewer bytes need to cross the bus."""
    if source is None or is_customised(dataset) or _users_collate(batching.collate_fn, source):
        return {}
    early = set(source.casts_before_padding)
    if source.runs_user_code:  # There is no telling which types it makes.
        early.update(source.presentation.padding.values or ())
    return {name: cast for name, cast in source.presentation.casts.items() if name not in early}


def _users_collate(collate_fn: Collate | None, source: Source | None) -> Collate | None:
    """None where `collate_fn` is just what the loader would do anyway."""
    if collate_fn is torch.utils.data.default_collate:
        return None
    if source is not None and getattr(collate_fn, "__func__", None) is ShardView.collate:
        owner: ShardView = collate_fn.__self__  # type: ignore[union-attr]
        if owner.snapshot().presentation == source.presentation:
            return None
    return collate_fn
