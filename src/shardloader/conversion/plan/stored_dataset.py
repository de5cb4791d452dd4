"""A ShardDataset as the source of a conversion: read as it is stored, and not as it is delivered.

Delivery widens types that torch lacks, and leaves out the source grid. Conversion does not import
torch, so the classes are looked up only among the modules that the user has imported.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.cohort import cells
from shardloader.conversion.plan.stages import Record, history_of
from shardloader.schema import SOURCE_AFFINE, SOURCE_SHAPE, Array, Field
from shardloader.shards.manifest import Manifest

_DESCRIPTIONS = ("bare_arrays", "channels", "mask_classes")


def stated_in(source: Any) -> dict[str, Field]:
    """The fields with a stated role or an ignore label, in the shards that `source` is made of.

    Such a statement still holds behind a transform, in slices, and in `first + second`.
    """
    if isinstance(source, StoredDataset):
        return stated_in(source.dataset)
    if (view := sys.modules.get("shardloader.datasets.view")) is None:
        return {}
    torch_data = sys.modules["torch.utils.data"]
    if isinstance(source, view.ShardView):
        fields = source.snapshot().shards.reader.fields
        return {
            name: Field(one.dtype, role=one.role, is_stated=one.is_stated, ignore=one.ignore)
            for name, one in fields.items()
            if one.is_stated or one.ignore is not None
        }
    if isinstance(source, torch_data.ConcatDataset):
        return {name: one for part in source.datasets for name, one in stated_in(part).items()}
    return stated_in(source.dataset) if isinstance(source, torch_data.Subset) else {}


@dataclass(frozen=True)
class StoredDataset:
    """The samples `rows` of a ShardDataset."""

    dataset: Any
    rows: Array

    @classmethod
    def of(cls, source: Any) -> Any:
        """`source` itself, unless it is a ShardDataset or a Subset of one."""
        ours = sys.modules.get("shardloader.datasets.shard_dataset")
        if ours is None:
            return source
        if type(source) is ours.ShardDataset:
            return cls(source, np.arange(len(source)))
        if type(source) is sys.modules["torch.utils.data"].Subset:
            inner = cls.of(source.dataset)
            if isinstance(inner, cls):
                return cls(inner.dataset, inner.rows[np.asarray(source.indices, np.int64)])
        return source

    @property
    def classes(self) -> list[str]:
        return list(self.dataset.classes)

    @property
    def fields(self) -> dict[str, Field]:
        """What they were settled as, unless a transform may have changed that."""
        stored = self.dataset.snapshot().shards.reader.fields
        return {} if self.dataset.transform else {n: stored[n] for n in self.dataset.fields}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Any:
        source, row = self.dataset.snapshot(), int(self.rows[index])
        reader = source.shards.reader
        if self.dataset.transform or self.dataset.augment or self.dataset.as_tuple:
            sample = self.dataset[row]
        else:
            casts = source.presentation.casts
            cast = self.dataset[row] if casts else {}
            stored = {name: reader.value(name, row) for name in self.dataset.fields}
            # Copies, as a transform may work in place.
            sample = {n: v.copy() if isinstance(v, np.ndarray) else v for n, v in stored.items()}
            sample |= {name: cast[name] for name in casts}
        if isinstance(sample, dict) and "affine" in sample and SOURCE_AFFINE in reader.fields:
            sample |= {name: reader.value(name, row) for name in (SOURCE_AFFINE, SOURCE_SHAPE)}
        return sample

    def columns(self) -> pa.Table:
        """The table's columns that are not fields, and so do not come with the samples."""
        table = cells.without(self.dataset.table, "key", "split", "label", *self.dataset.fields)
        return cells.plain(table.take(self.rows))

    def history(self) -> list[Record]:
        """The stages of preprocessing that its samples have been through."""
        first, *others = list(map(history_of, self._manifests())) or [[]]
        if any(other != first for other in others):
            return [{"unknown": True}]
        return [*first, {"transform": "of a ShardDataset"}] if self.dataset.transform else first

    def description(self) -> dict[str, Any]:
        """What the manifests say about the samples, where they agree, and who was withdrawn."""
        sources = [manifest.source for manifest in self._manifests()]
        described = {}
        if not self.dataset.transform:
            for name in _DESCRIPTIONS:
                values = [source.get(name) for source in sources]
                if any(values) and all(value == values[0] for value in values):
                    described[name] = values[0]
        if withdrawn := {digest for source in sources for digest in source.get("withdrawn", ())}:
            described["withdrawn"] = sorted(withdrawn)
        return described

    def _manifests(self) -> Iterator[Manifest]:
        """Of the folders that hold the dataset's samples, as it has opened them."""
        reader, index = self.dataset.snapshot().shards.reader, 0
        while index < len(reader):
            part, _ = reader.home(index)
            yield part.folder.manifest
            index += len(part)
