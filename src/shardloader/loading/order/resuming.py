"""Whether a saved state fits a loader, and whether the loader can go on from it exactly."""

from collections.abc import Mapping
from typing import Any

import xxhash
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from shardloader.datasets.snapshot import Snapshot
from shardloader.datasets.view import unwrap


def describe_dataset(dataset: Any, snapshot: Snapshot | None) -> str:
    """Tells one dataset from another in a saved state. It must not change between releases."""
    length = f"{len(dataset)} samples" if hasattr(dataset, "__len__") else "unknown length"
    if snapshot is not None:
        return f"{snapshot.dataset_id()}, {length}"
    whole, subset = unwrap(dataset)
    part = "" if subset is None else f", subset {xxhash.xxh3_64_hexdigest(subset.tobytes())}"
    return f"{type(whole).__name__}{part}, {length}"


def why_inexact(state: Mapping[str, Any], order: Any, snapshot: Snapshot | None) -> str | None:
    """Why the rest of the state's epoch will not be just what it would have been, if so.

    `order` is the user's sampler or batch sampler, or None.
    """
    if _draws_anew(order):
        return (
            "This sampler draws a new order in every pass, so the resumed epoch may repeat "
            "and miss samples. Use shuffle=True or weights= instead."
        )
    if state.get("resumable") is False:
        return (
            "The state was saved mid-epoch with in_order=False, so the resumed epoch may "
            "repeat and miss a few batches. Save at the end of an epoch, or use in_order=True."
        )
    if snapshot is not None and state.get("options", snapshot.options) != snapshot.options:
        return (
            f"The state was saved with {state['options']}, but the dataset now has "
            f"{snapshot.options}, so the rest of the epoch holds other samples."
        )
    return None


def _draws_anew(order: Any) -> bool:
    batches = getattr(order, "batch_sampler", order)  # Accelerate wraps it, to take a rank's share.
    sampler = getattr(batches, "sampler", batches)
    return isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
