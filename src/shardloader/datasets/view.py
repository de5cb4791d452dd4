"""What the user's shard-backed datasets share, and the way from any dataset to its Snapshot."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, Subset

from shardloader.datasets.cuts import Cut
from shardloader.datasets.fields import Sample
from shardloader.datasets.snapshot import Snapshot
from shardloader.ring.allocator import HEAP
from shardloader.roles.matching import differences
from shardloader.schema import Array

# Read off the class, so that a flag which Snapshot gains holds for its subsets too.
_SNAPSHOT_FLAGS = [name for name, default in vars(Snapshot).items() if isinstance(default, bool)]


class _Frozen(NamedTuple):
    settings: tuple[Any, ...]
    snapshot: Snapshot

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickled as None, since it may hold a transform that the dataset no longer has."""
        return type(None), ()


class ShardView(Dataset[Any]):
    """A dataset over shards. Its attributes may be changed at any time, and count from then on."""

    _frozen: _Frozen | None = None

    def __len__(self) -> int:
        return len(self.snapshot())

    def __getitem__(self, index: int) -> Any:
        snapshot = self.snapshot()
        indices = in_range([operator.index(index)], min(len(self), len(snapshot)))
        (sample,) = snapshot.read_samples(indices, None)
        sample = snapshot.transform(sample) if snapshot.transform else sample
        return snapshot.finish(sample, snapshot.presentation.casts)

    def __add__(self, other: Dataset[Any]) -> ConcatDataset[Any]:
        both = super().__add__(other)
        differing = list(dict.fromkeys(_class_lists(both)))
        if len(differing) > 1:
            warnings.warn(
                f"These datasets number their classes differently: {list(differing[0])} and "
                f"{list(differing[1])}. Joined with +, one label stands for two classes. Use "
                "ShardDataset([first_folder, second_folder]), which matches classes by name.",
                stacklevel=2,
            )
        fields = [part.fields for part in _snapshots(both) if part.transform is None]
        for reason in differences(fields, []):
            warnings.warn(
                f"These datasets {reason}. Joined with +, they stay so. Use "
                "ShardDataset([first_folder, second_folder]), which matches them by name.",
                stacklevel=2,
            )
        return both

    def collate(self, samples: Sequence[Any]) -> Any:
        """A `collate_fn` for the stock DataLoader that pads as ShardLoader does.

        Args:
            samples: The samples of one batch, as this dataset gave them.
        """
        return self.snapshot().collate(samples, HEAP)

    def snapshot(self) -> Snapshot:
        """For ShardLoader: the dataset as it is now. It is the same object until that changes."""
        settings = self._settings()
        if self._frozen is None or any(map(operator.is_not, settings, self._frozen.settings)):
            self._frozen = _Frozen(settings, self._freeze())
        return self._frozen.snapshot

    def _settings(self) -> tuple[Any, ...]:
        """Everything that `_freeze` looks at."""
        raise NotImplementedError

    def _freeze(self) -> Snapshot:
        """Check the settings, and make a Snapshot of them."""
        raise NotImplementedError


def snapshot_of(dataset: Any, previous: Snapshot | None = None) -> Snapshot | None:
    """The dataset as it is now, or `previous` if nothing has changed.

    None unless it is a ShardView, or Subsets of one.
    """
    view, index_lists = _peel(dataset)
    if not isinstance(view, ShardView):
        return None
    snapshot, length = view.snapshot(), len(view)  # A subclass may have a length of its own.
    if not index_lists and length >= len(snapshot):
        return snapshot
    if isinstance(previous, SubsetSnapshot) and previous.is_made_of(snapshot, length, index_lists):
        return previous
    if any(not _are_integers(indices) for indices in index_lists):
        return None
    return SubsetSnapshot(snapshot, length, index_lists)


def unwrap(dataset: Any) -> tuple[Any, Array | None]:
    """The dataset under any Subsets, and its index for each of theirs (None without a Subset)."""
    inner, index_lists = _peel(dataset, _are_integers)
    return inner, _composed(index_lists)


def is_customised(dataset: Any) -> bool:
    """Whether a dataset is a subclass that gives more than its Snapshot does."""
    view, _ = _peel(dataset)
    is_longer = len(view) > len(view.snapshot())
    return is_longer or type(view).__getitem__ is not ShardView.__getitem__


def in_range(indices: Any, length: int) -> Array:
    """`indices` as int64 from 0 to `length` - 1. Negative ones count from the end."""
    if not _are_integers(indices):
        raise TypeError(f"Shards are indexed by single integers, not by {indices!r}.")
    array = np.asarray(indices).astype(np.int64)
    outside = (array < -length) | (array >= length)
    if outside.any():
        raise IndexError(f"Index {array[outside][0]} is out of range for {length} samples.")
    return np.where(array < 0, array + length, array)


class SubsetSnapshot(Snapshot):
    """Some of the first `length` samples of another snapshot.

    `index_lists` are those of nested Subsets, outermost first. Without any, it has all `length`.
    """

    def __init__(self, whole: Snapshot, length: int, index_lists: Sequence[Any]) -> None:
        super().__init__(whole.shards, whole.presentation, whole.fields, whole.transform)
        self._whole, self._length = whole, length
        self.kind, self.spacing = whole.kind, whole.spacing
        for flag in _SNAPSHOT_FLAGS:
            setattr(self, flag, getattr(whole, flag))
        # Copies, to notice a list that is shuffled in place.
        self._index_lists = [
            indices.copy() if type(indices) is list else np.asarray(indices).copy()
            for indices in index_lists
        ]
        chosen = _composed(self._index_lists)
        self._as_given = b"" if chosen is None else chosen.tobytes()
        self._indices = np.arange(length) if chosen is None else in_range(chosen, length)

    def is_made_of(self, whole: Snapshot, length: int, index_lists: Sequence[Any]) -> bool:
        is_same_whole = whole is self._whole and length == self._length
        if not is_same_whole or len(index_lists) != len(self._index_lists):
            return False
        return all(
            now == then if type(now) is type(then) is list else np.array_equal(now, then)
            for now, then in zip(index_lists, self._index_lists, strict=True)
        )

    def __len__(self) -> int:
        return len(self._indices)

    def rows(self, indices: Array) -> Array:
        return self._whole.rows(self._indices[indices])

    def cut(self, indices: Array, draws: Array | None) -> Cut:
        return self._whole.cut(self._indices[indices], draws)

    def in_batch(self, draws: Array, places: Array, batch_size: int) -> Array:
        return self._whole.in_batch(draws, places, batch_size)

    def alone(self, draws: Array) -> Array:
        return self._whole.alone(draws)

    def read_samples(self, indices: Array, draws: Array | None) -> list[Sample]:
        return self._whole.read_samples(self._indices[indices], draws)

    @property
    def runs_user_code(self) -> bool:
        return self._whole.runs_user_code

    @property
    def samples_at_once(self) -> int:
        return self._whole.samples_at_once

    @property
    def samples_id(self) -> bytes:
        return self.subset_bytes + self._whole.samples_id

    @property
    def options(self) -> str:
        return self._whole.options

    @property
    def subset_bytes(self) -> bytes:
        return self._as_given


def snapshot_with_stated_roles(dataset: Any) -> Snapshot | None:
    """For `first + second`: that of a part with stated roles, which then hold for every batch."""
    parts = _snapshots(dataset)
    stated = [part for part in parts if any(one.is_stated for one in part.fields.values())]
    for part in stated[1:]:
        for name, one in part.fields.items():
            if one.is_stated and stated[0].fields.get(name, one).role != one.role:
                raise ValueError(
                    f"{name!r} is {stated[0].fields[name].role} in one dataset and {one.role} in "
                    "another, so their batches cannot be augmented. Give both the same roles=."
                )
    return stated[0] if stated else None


def _snapshots(dataset: Any) -> list[Snapshot]:
    return [part.snapshot() for part in _parts(dataset) if isinstance(part, ShardView)]


def _parts(dataset: Any) -> Iterator[Any]:
    """The datasets that were joined with +, each without its Subsets."""
    dataset, _ = _peel(dataset)
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _parts(part)
    else:
        yield dataset


def _class_lists(dataset: Any) -> Iterator[tuple[str, ...]]:
    for part in _parts(dataset):
        if isinstance(part, ShardView):
            reader = part.snapshot().shards.reader
            if "label" in reader.fields:
                yield tuple(reader.classes)
        elif isinstance(classes := getattr(part, "classes", None), list | tuple):
            yield tuple(map(str, classes))


def _peel(dataset: Any, accepts: Callable[[Any], bool] = lambda _: True) -> tuple[Any, list[Any]]:
    """The dataset under the Subsets whose indices it `accepts`, and those, outermost first."""
    index_lists = []
    while type(dataset) is Subset and accepts(dataset.indices):
        index_lists.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, index_lists


def _composed(index_lists: Sequence[Any]) -> Array | None:
    """The one list of indices that nested Subsets amount to."""
    chosen = None
    for indices in index_lists:
        inner = np.asarray(indices).astype(np.int64)
        chosen = inner if chosen is None else inner[chosen]
    return chosen


def _are_integers(indices: Any) -> bool:
    array = np.asarray(indices)
    return not array.size or (array.ndim == 1 and array.dtype.kind in "iu")
