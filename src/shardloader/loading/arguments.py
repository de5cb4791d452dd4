"""Check ShardLoader's arguments, and turn them into a dataset, a schedule and a maker."""

from __future__ import annotations

import numbers
import os
from collections.abc import Mapping
from typing import Any

import torch
import xxhash
from torch.utils.data import IterableDataset

from shardloader.loading.dataset import ShardBacked, ShardDataset
from shardloader.loading.makers import Collate, Maker, MapMaker, StreamMaker
from shardloader.loading.schedule import ComputedSchedule, SamplerSchedule, Schedule, StreamSchedule
from shardloader.loading.shard_maker import ShardMaker
from shardloader.loading.subsets import in_range, unwrap
from shardloader.loading.weights import cumulative_weights


def open_source(source: Any, dataset_options: Mapping[str, Any]) -> Any:
    if isinstance(source, str | os.PathLike):
        return ShardDataset(source, **dataset_options)
    if dataset_options:
        raise TypeError(
            f"ShardLoader got the unexpected keywords {list(dataset_options)}. ShardDataset's "
            "keywords apply only when the source is a path; otherwise give them to the dataset."
        )
    if not (isinstance(source, IterableDataset) or hasattr(source, "__getitem__")):
        raise TypeError(
            f"The source is a {type(source).__name__}. Give a shard folder, an object with "
            "__len__ and __getitem__, or an IterableDataset."
        )
    return source


def require_count(name: str, value: Any, least: int) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (whole and value >= least):
        raise ValueError(f"{name} is {value!r}. Give an integer of {least} or more.")


def make_schedule(
    dataset: Any,
    *,
    batch_size: int | None,
    shuffle: bool,
    sampler: Any,
    batch_sampler: Any,
    weights: Any,
    drop_last: bool,
    even_batches: bool,
) -> Schedule:
    require_count("batch_size", batch_size, 1)
    orders = {"sampler": sampler, "batch_sampler": batch_sampler, "weights": weights}
    given = [name for name, value in orders.items() if value is not None]
    if shuffle and given != ["weights"]:  # Weighted draws are shuffled anyway.
        given.append("shuffle")
    if isinstance(dataset, IterableDataset) and given:
        raise ValueError(f"An IterableDataset sets its own order. Leave out {given[0]}.")
    if len(given) > 1:
        raise ValueError(f"{given[0]} is mutually exclusive with {given[1]}. Leave one out.")
    if batch_sampler is not None:
        if batch_size != 1 or drop_last:
            raise ValueError("batch_sampler is mutually exclusive with batch_size and drop_last.")
        return SamplerSchedule(batch_sampler, None, False)
    if batch_size is None and drop_last:
        raise ValueError("batch_size=None turns batching off, and excludes drop_last.")
    size = int(batch_size or 1)
    if isinstance(dataset, IterableDataset):
        return StreamSchedule(dataset, size, drop_last)
    if sampler is not None:
        return SamplerSchedule(sampler, size, drop_last)
    cumulative = None if weights is None else cumulative_weights(weights, dataset)
    return ComputedSchedule(dataset, size, shuffle, cumulative, drop_last, even_batches)


def make_maker(
    dataset: Any, collate_fn: Collate | None, batch_size: int | None, drop_last: bool, on_error: str
) -> Maker:
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error is {on_error!r}. Give 'raise' or 'skip'.")
    skip, batched = on_error == "skip", batch_size is not None
    if isinstance(dataset, IterableDataset):
        if skip:
            raise ValueError("on_error='skip' needs a map-style dataset. Catch errors in __iter__.")
        return StreamMaker(dataset, collate_fn, batch_size, drop_last)
    source, subset = unwrap(dataset)
    if not isinstance(source, ShardBacked):
        return MapMaker(dataset, collate_fn, batched, skip)
    subset = None if subset is None else in_range(subset, len(source))
    return ShardMaker(dataset, source, subset, collate_fn, batched, skip, source._shards._casts)


def defer_casts(maker: Maker) -> dict[Any, torch.dtype]:
    """Take from `maker` the casts that can wait for the device. Keys index the batch."""
    if not (isinstance(maker, ShardMaker) and maker.gives_named_fields):
        return {}
    shards = maker.source._shards
    late = {name: cast for name, cast in maker.casts.items() if not shards._pad_needs_cast(name)}
    maker.casts = {name: cast for name, cast in maker.casts.items() if name not in late}
    if shards.as_tuple:
        return {place: late[name] for place, name in enumerate(shards.fields) if name in late}
    return late


def describe_dataset(dataset: Any) -> str:
    """Tells one dataset from another in a saved state. It must not change between releases."""
    source, subset = unwrap(dataset)
    length = f"{len(dataset)} samples" if hasattr(dataset, "__len__") else "unknown length"
    digest = xxhash.xxh3_64(b"" if subset is None else subset.tobytes())
    if isinstance(source, ShardBacked):
        digest.update(" ".join(source._shards._checksums).encode())
        if source is source._shards:
            return f"shards {digest.hexdigest()}, {length}"
        _, volumes = unwrap(source.dataset)  # type: ignore[attr-defined]
        digest.update(b"" if volumes is None else volumes.tobytes())
        return f"patches of shards {digest.hexdigest()}, {length}"
    part = "" if subset is None else f", subset {digest.hexdigest()}"
    return f"{type(source).__name__}{part}, {length}"
