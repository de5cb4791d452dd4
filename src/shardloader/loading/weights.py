"""The `weights` argument, as a running total to draw from."""

from typing import Any

import numpy as np

from shardloader.loading.dataset import ShardBacked
from shardloader.loading.subsets import in_range, unwrap
from shardloader.schema import Array


def cumulative_weights(weights: Any, dataset: Any) -> Array:
    if isinstance(weights, str):
        if weights != "balanced":
            raise ValueError(f"weights is {weights!r}. Give 'balanced', or one weight per sample.")
        _, classes, counts = np.unique(_labels(dataset), return_inverse=True, return_counts=True)
        weights = 1 / counts[classes]
    values = np.asarray(weights, np.float64)
    if values.shape != (len(dataset),):
        raise ValueError(
            f"weights has the shape {values.shape}, but there are {len(dataset)} samples. "
            "Give one weight per sample."
        )
    if (wrong := ~np.isfinite(values) | (values < 0)).any():
        index = int(wrong.argmax())
        raise ValueError(f"weights[{index}] is {values[index]}. Give finite weights of 0 or more.")
    if not values.any():
        raise ValueError("All weights are 0. Give at least one sample a positive weight.")
    return np.cumsum(values / values.max())


def _labels(dataset: Any) -> Array:
    """Without calling __getitem__, which would load every sample."""
    source, subset = unwrap(dataset)
    labels = None
    if isinstance(source, ShardBacked):
        reader = source._shards._reader
        field = reader.fields.get("label")
        if field and not field.shape:
            selection = reader.select(source._rows(np.arange(len(source))))
            if field.is_text:
                labels = np.array(selection.texts("label"))
            else:
                labels = selection.gather("label")
    else:
        listed = getattr(source, "targets", getattr(source, "labels", None))
        labels = None if listed is None else np.asarray(listed)
    if labels is None or labels.shape != (len(source),):
        raise ValueError(
            "weights='balanced' needs one label per sample: a field 'label' in shards, or an "
            "attribute `targets` or `labels` on another dataset. Or give the weights themselves."
        )
    return labels if subset is None else labels[in_range(subset, len(labels))]
