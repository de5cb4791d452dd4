"""The `weights` argument, as a running total to draw from."""

from typing import Any

import numpy as np

from shardloader.datasets.snapshot import Snapshot
from shardloader.datasets.view import in_range, snapshot_of, unwrap
from shardloader.schema import Array


class Weights:
    """Weights that follow the dataset as it is now, if they come from its labels."""

    def __init__(self, weights: Any, dataset: Any) -> None:
        self._dataset, self._balanced = dataset, isinstance(weights, str)
        self._known: tuple[Snapshot | None, Array] | None = None
        self._column = ""
        if self._balanced:
            word, _, self._column = str(weights).partition(":")
            if word != "balanced":
                raise ValueError(
                    f"weights is {weights!r}. Give 'balanced', 'balanced:COLUMN', or one weight "
                    "per sample."
                )
        else:
            self._known = None, _running_total(weights)
        self.cumulative()  # Refuses wrong weights now.

    def cumulative(self) -> Array:
        known = self._known
        if self._balanced:
            snapshot = snapshot_of(self._dataset, known[0] if known else None)
            if known is None or snapshot is None or snapshot is not known[0]:
                known = self._known = snapshot, _running_total(_balanced(self._labels(snapshot)))
        assert known is not None
        if len(known[1]) != len(self._dataset):
            raise ValueError(
                f"There are {len(known[1])} weights, but {len(self._dataset)} samples. "
                "Give one weight per sample."
            )
        return known[1]

    def _labels(self, snapshot: Snapshot | None) -> Array:
        """Without calling __getitem__, which would load every sample."""
        if snapshot is not None:
            rows = snapshot.rows(np.arange(len(snapshot)))
            if self._column:
                return snapshot.shards.groups(self._column, rows)
            labels = snapshot.shards.column("label", rows)
        elif self._column:
            raise ValueError(
                f"weights='balanced:{self._column}' needs the table of a ShardDataset. For a "
                f"{type(self._dataset).__name__}, give the weights themselves."
            )
        else:
            labels = _listed_labels(self._dataset)
        if labels is None:
            raise ValueError(
                "weights='balanced' needs one label per sample: a field 'label' in shards, or an "
                "attribute `targets` or `labels` on another dataset. Or give the weights "
                "themselves."
            )
        return labels


def _listed_labels(dataset: Any) -> Array | None:
    whole, subset = unwrap(dataset)
    listed = getattr(whole, "targets", getattr(whole, "labels", None))
    if listed is None or (labels := np.asarray(listed)).shape != (len(whole),):
        return None
    return labels if subset is None else labels[in_range(subset, len(labels))]


def _balanced(labels: Array) -> Array:
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return np.asarray(1 / counts[classes])


def _running_total(weights: Any) -> Array:
    values = np.asarray(weights, np.float64)
    if values.ndim != 1:
        raise ValueError(f"weights has the shape {values.shape}. Give one weight per sample.")
    if (wrong := ~np.isfinite(values) | (values < 0)).any():
        index = int(wrong.argmax())
        raise ValueError(f"weights[{index}] is {values[index]}. Give finite weights of 0 or more.")
    if not values.any():
        raise ValueError("All weights are 0. Give at least one sample a positive weight.")
    return np.cumsum(values / values.max())
