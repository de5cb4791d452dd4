"""Check ShardLoader's arguments, and turn them into a dataset and a schedule."""

from __future__ import annotations

import numbers
import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch.utils.data import IterableDataset

from shardloader.datasets.shard_dataset import ShardDataset
from shardloader.datasets.view import snapshot_of
from shardloader.loading import trainers
from shardloader.loading.order.schedule import (
    ComputedSchedule,
    SamplerSchedule,
    Schedule,
    StreamSchedule,
)
from shardloader.loading.order.weights import Weights
from shardloader.machine import usable_cores
from shardloader.shards.manifest import MANIFEST_NAME
from shardloader.sizes import parse_size


def as_given(constructor_locals: Mapping[str, Any]) -> dict[str, Any]:
    """ShardLoader's arguments, without those that were used up in making its dataset and seed."""
    used_up = ("self", "__class__", "source", "dataset", "dataset_options", "seed")
    return {name: value for name, value in constructor_locals.items() if name not in used_up}


def open_source(source: Any, dataset_options: Mapping[str, Any]) -> Any:
    if isinstance(source, str | os.PathLike):
        return ShardDataset(source, **dataset_options)
    if isinstance(source, list | tuple) and source and _is_shard_folder(source[0]):
        advice = "To read the folders, give ShardLoader ShardDataset([first, second], ...)."
        if dataset_options:
            raise TypeError(f"The source is a list, which takes no {[*dataset_options]}. {advice}")
        warnings.warn(
            f"The source is a list of shard folders, so batches will hold their names. {advice}",
            stacklevel=3,
        )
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


def _is_shard_folder(item: Any) -> bool:
    name = os.fsdecode(item) if isinstance(item, str | os.PathLike) else None
    if not name:
        return False
    return name.rstrip("/").endswith(".shards") or os.path.isfile(os.path.join(name, MANIFEST_NAME))


def require_count(name: str, value: Any, least: int) -> None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (whole and value >= least):
        raise ValueError(f"{name} is {value!r}. Give an integer of {least} or more.")


def warn_of_many_workers(count: int | None) -> None:
    if count and count > (cores := usable_cores()):
        warnings.warn(
            f"This ShardLoader will create {count} worker processes in total, but may use only "
            f"{cores} of the cores. Unless the workers mostly wait, lower num_workers.",
            stacklevel=trainers.users_stacklevel(),
        )


def parse_worker_memory(worker_memory: int | str | None, dataset: Any) -> int | None:
    if worker_memory is None:
        return None
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            "worker_memory needs a map-style dataset. A worker of an IterableDataset cannot be "
            "replaced, since only it knows how far it has read. Leave worker_memory out."
        )
    return parse_size(worker_memory)


def make_schedule(
    dataset: Any,
    *,
    batch_size: int | None,
    shuffle: Any,
    sampler: Any,
    batch_sampler: Any,
    weights: Any,
    drop_last: bool,
    even_batches: bool,
    distributed: bool | None,
) -> Schedule:
    require_count("batch_size", batch_size, 1)
    orders = {"sampler": sampler, "batch_sampler": batch_sampler, "weights": weights}
    given = [name for name, value in orders.items() if value is not None]
    if shuffle and given != ["weights"]:  # Weighted draws are shuffled anyway.
        given.append("shuffle")
    if isinstance(dataset, IterableDataset) and given:
        raise ValueError(f"An IterableDataset sets its own order. Leave out {given[0]}.")
    in_blocks = isinstance(shuffle, str) and _is_blocks(shuffle, dataset, weights)
    if len(given) > 1:
        raise ValueError(f"{given[0]} is mutually exclusive with {given[1]}. Leave one out.")
    if batch_sampler is not None:
        if batch_size != 1 or drop_last:
            raise ValueError("batch_sampler is mutually exclusive with batch_size and drop_last.")
        return SamplerSchedule(dataset, None, False, batch_sampler)
    if batch_size is None and drop_last:
        raise ValueError("batch_size=None turns batching off, and excludes drop_last.")
    size = int(batch_size or 1)
    if isinstance(dataset, IterableDataset):
        if distributed:
            raise ValueError("An IterableDataset is never split by rank. Split it in __iter__.")
        return StreamSchedule(dataset, size, drop_last)
    if sampler is not None:
        return SamplerSchedule(dataset, size, drop_last, sampler)
    drawn_by = None if weights is None else Weights(weights, dataset)
    return ComputedSchedule(
        dataset, size, drop_last, "blocks" if in_blocks else bool(shuffle), drawn_by, even_batches
    )


def _is_blocks(shuffle: str, dataset: Any, weights: Any) -> bool:
    if shuffle != "blocks":  # It has always counted as true or false, as under the stock loader.
        message = f"shuffle={shuffle!r} counts as {bool(shuffle)}. Give True, False or 'blocks'."
        warnings.warn(message, stacklevel=4)
        return False
    snapshot = snapshot_of(dataset)
    if snapshot is None or len(snapshot) != len(dataset):
        raise ValueError(
            f"shuffle='blocks' follows the order of samples in shards, which this "
            f"{type(dataset).__name__} does not show. Use shuffle=True."
        )
    if weights is not None:
        raise ValueError("weights draws from the whole dataset, so it excludes shuffle='blocks'.")
    return True


def skips_errors(on_error: str, dataset: Any) -> bool:
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error is {on_error!r}. Give 'raise' or 'skip'.")
    if on_error == "skip" and isinstance(dataset, IterableDataset):
        raise ValueError("on_error='skip' needs a map-style dataset. Catch errors in __iter__.")
    return on_error == "skip"
