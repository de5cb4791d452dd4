"""Snapshot: a shard-backed dataset frozen for one pass. It is all that the loader knows of one.

A new kind of dataset subclasses Snapshot, and says how long it is, which stored sample each index
stands for, and what to cut from it. Reading, padding, casting and collating come from here.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import torch
import xxhash

from shardloader.datasets.collate import padded_collate
from shardloader.datasets.cuts import Cut
from shardloader.datasets.fields import Casts, FieldReader, Sample, delivered_type
from shardloader.datasets.filters import column_of
from shardloader.datasets.meta_tensors import MetaTensors
from shardloader.datasets.padding import Padding
from shardloader.kernels import streaming
from shardloader.ring.allocator import Allocator, aligned
from shardloader.sampling.order import permute
from shardloader.schema import Array, Field
from shardloader.shards.folder import FolderReader
from shardloader.shards.mixture import MixedReader
from shardloader.shards.samples import ALL

Transform: TypeAlias = Callable[[Sample], Any]

_READ_AT_ONCE_BYTES = 16 << 20  # Beyond this, the heap would not reuse the memory.


@dataclass(frozen=True, eq=False)
class Shards:
    """The stored samples under a snapshot. A *row* is an index into them."""

    paths: tuple[Path | str, ...]
    reader: FolderReader | MixedReader
    cache_bytes: int = 0  # The size of the node cache, if the shards are read through it.

    def __getstate__(self) -> dict[str, Any]:
        """Workers need nothing that grows with the number of rows."""
        return {k: v for k, v in vars(self).items() if k not in ("table", "rows_by_key")}

    @property
    def path(self) -> str:
        """For messages."""
        return " + ".join(map(str, self.paths))

    @cached_property
    def stored_id(self) -> bytes:
        """Saved states hold a hash of it, so it must not change between releases."""
        return self.reader.dataset_id.encode()

    @cached_property
    def table(self) -> pa.Table:
        return self.reader.table()

    def keys(self, rows: Array) -> list[str] | None:
        field = self.reader.fields.get("key")
        if field is None or field.dtype != "string":
            return None
        return [str(key) for key in self.reader.select(rows).texts("key")] if len(rows) else []

    @cached_property
    def rows_by_key(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.keys(np.arange(len(self.reader))) or ())}

    def groups(self, name: str, rows: Array) -> Array:
        """For each row, a number that stands for its value in a column of the table."""
        column = column_of(self.table, name).combine_chunks()
        if not pa.types.is_dictionary(column.type):
            column = column.dictionary_encode()
        groups: Array = column.indices.cast(pa.int64()).fill_null(-1).to_numpy()[rows]
        return groups

    def column(self, name: str, rows: Array) -> Array | None:
        """A field that has one number or text per sample, or None if there is no such field."""
        field = self.reader.fields.get(name)
        if field is None or field.shape:
            return None
        samples = self.reader.select(rows)
        return np.array(samples.texts(name)) if field.is_text else samples.gather(name)


@dataclass(frozen=True)
class Presentation:
    """How the user asked for samples to look: ShardDataset's fields, dtype, pad and so on."""

    names: tuple[str, ...]
    casts: Casts
    padding: Padding
    as_tuple: bool
    monai: MetaTensors | None = None

    def of(self, fields: Mapping[str, Field]) -> Presentation:
        """For samples that have been cut down to `fields`, where fewer shapes may vary."""
        varying = frozenset(name for name in self.padding.varying if fields[name].varies)
        return replace(self, padding=replace(self.padding, varying=varying))

    def arrange(self, sample: Mapping[str, Any]) -> Any:
        return tuple(sample[name] for name in self.names) if self.as_tuple else sample

    def by_key(self, values: Mapping[str, Any]) -> Mapping[Any, Any]:
        """Values by field name, keyed as an arranged batch is: by place, if that is a tuple."""
        if not self.as_tuple:
            return values
        return {place: values[name] for place, name in enumerate(self.names) if name in values}


class Snapshot(ABC):
    """`indices` are int64, from 0 to len - 1. `draws` holds a random uint64 for each index.

    Without draws, a random snapshot follows torch's generator, like any augmentation.
    """

    kind = "shards"  # What a saved state calls it.
    is_random = False
    is_augmented = False
    is_cut = False  # Whether its samples are parts of the stored ones: patches or slices.
    does_real_work = False  # Whether a cut costs far more than a copy, so that workers pay.
    pads_samples = False  # Whether even a single sample may hold padding, as a patch does.
    spacing: tuple[float, ...] | None = None  # In millimetres, if volumes are resampled when read.

    def __init__(
        self,
        shards: Shards,
        presentation: Presentation,
        fields: Mapping[str, Field],
        transform: Transform | None,
    ) -> None:
        """`fields` describes what comes out of a cut, and `transform` runs on that."""
        self.shards, self.presentation, self.transform = shards, presentation, transform
        self.fields = fields
        self._reader = FieldReader(fields)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self, indices: Array) -> Array:
        """The stored sample behind each index."""

    @abstractmethod
    def cut(self, indices: Array, draws: Array | None) -> Cut:
        """Locate the samples, and settle what to take from each."""

    def in_batch(self, draws: Array, places: Array, batch_size: int) -> Array:
        """The draws of the samples at these places of a batch, should their place matter."""
        return draws

    def alone(self, draws: Array) -> Array:
        """The draws of samples whose batch is not known."""
        return draws

    def shuffled(self, positions: Array, key: int) -> Array:
        """The indices at `positions` of a random order of all the samples."""
        return permute(positions, len(self), key)

    @property
    def decodes(self) -> bool:
        """Whether any of its fields is stored compressed."""
        stored = self.shards.reader.fields
        return any(stored[name].is_encoded for name in self.fields if name in stored)

    @property
    def runs_user_code(self) -> bool:
        return self.transform is not None or self.presentation.monai is not None

    def read_batch(self, cut: Cut, allocator: Allocator, casts: Casts, span: slice = ALL) -> Any:
        """A whole batch in one copy. Only for a snapshot that runs no user code."""
        return self.presentation.arrange(self._reader.batch(cut, span, allocator, casts))

    def prepare_copies(self, batch_size: int) -> None:
        """Compile what `read_batch` may use, so that forked workers need not."""
        if self.pads_samples:  # Those are not copied as whole rows.
            return
        for field in self.fields.values():
            if not (field.is_text or field.is_encoded or field.varies):
                streaming.prepare(field.max_nbytes, batch_size)

    def prefetch(self, indices: Array, draws: Array | None) -> None:
        """Fetch what reading these will need, and read nothing."""
        cut = self.cut(indices, draws)
        for name in self._stored_fields:
            if name in cut.reshaped:
                cut.samples.prefetch(name, {row: cut.box(name, row) for row in range(len(cut))})
            else:
                cut.samples.prefetch(name, dict.fromkeys(range(len(cut)), ()))

    def prefetch_whole(self, indices: Array) -> None:
        """Fetch all of the stored samples behind these, whatever will be cut from them."""
        samples = self.shards.reader.select(np.unique(self.rows(indices)))
        for name in self._stored_fields:
            samples.prefetch(name, dict.fromkeys(range(len(samples)), ()))

    @property
    def _stored_fields(self) -> list[str]:
        return [name for name in self.fields if name in self.shards.reader.fields]

    def read_samples(self, indices: Array, draws: Array | None) -> list[Sample]:
        """Each sample as `transform` gets it. Read `samples_at_once` at most."""
        casts = self.casts_before_padding if self.pads_samples else {}
        samples = self._reader.samples(self.cut(indices, draws), casts)
        monai = self.presentation.monai
        return list(map(monai.wrap, samples)) if monai else samples

    def finish(self, sample: Any, casts: Casts) -> Any:
        """What is left to do to a sample after `transform`."""
        if monai := self.presentation.monai:
            if type(sample) is list and all(isinstance(crop, Mapping) for crop in sample):
                return [self.finish(crop, casts) for crop in sample]
            sample = monai.finish(sample) if isinstance(sample, Mapping) else sample
        if type(sample) is not dict and not isinstance(sample, Mapping):
            if sample is None:
                raise TypeError("The transform returned None. Return the sample from it.")
            if casts:
                raise TypeError("dtype= names fields, so the transform must return a dict of them.")
            return sample
        if casts:
            sample = {
                name: torch.as_tensor(value).to(casts[name]) if name in casts else value
                for name, value in sample.items()
            }
        return self.presentation.arrange(sample)

    def collate(self, samples: Sequence[Any], allocator: Allocator) -> Any:
        padding, names = self.presentation.padding, self.presentation.names
        if monai := self.presentation.monai:
            stack = partial(padded_collate, allocator=allocator, padding=padding, names=names)
            return monai.collate(samples, stack)
        return padded_collate(samples, allocator, padding, names)

    @cached_property
    def casts_before_padding(self) -> Casts:
        """Those that cannot wait, since only the new type holds the padding: -1 in a uint8 mask."""
        return {
            name: cast
            for name, cast in self.presentation.casts.items()
            if name in self.fields
            and not self.presentation.padding.fits(name, delivered_type(self.fields[name]))
        }

    @property
    def samples_at_once(self) -> int:
        sample_bytes = self.batch_bytes(1, {}) + self.text_bytes
        return max(_READ_AT_ONCE_BYTES // max(sample_bytes, 1), 1)

    @property
    def has_fixed_shapes(self) -> bool:
        return not any(field.varies for field in self.fields.values())

    def batch_bytes(self, batch_size: int, casts: Casts) -> int:
        """The size of a batch's arrays: exact if shapes are fixed, and else an upper bound."""
        sizes = self._reader.array_bytes(casts)
        sizes += [8 * len(self.fields[name].shape) for name in self.presentation.padding.varying]
        return sum(aligned(batch_size * size) for size in sizes)

    @cached_property
    def text_bytes(self) -> int:
        """The mean size of one sample's strings and bytes."""
        texts = [name for name, field in self.fields.items() if field.is_text]
        return sum(map(self.shards.reader.mean_bytes, texts))

    def dataset_id(self) -> str:
        """Tells one dataset from another in a saved state. It must not change between releases."""
        return f"{self.kind} {xxhash.xxh3_64_hexdigest(self.samples_id)}"

    @property
    def samples_id(self) -> bytes:
        """For `dataset_id`: which stored samples these are."""
        return self.shards.stored_id

    @property
    def options(self) -> str:
        """What else a resumed run should agree on, such as the patch size."""
        return ""

    @property
    def subset_bytes(self) -> bytes:
        """For `dataset_id`: the indices of a Subset, if this is one."""
        return b""


class WholeSamples(Snapshot):
    """Each stored sample, uncut."""

    def __len__(self) -> int:
        return len(self.shards.reader)

    def rows(self, indices: Array) -> Array:
        return indices

    def cut(self, indices: Array, draws: Array | None) -> Cut:
        return Cut(self.shards.reader.select(indices), self.presentation.padding)


class VolumeParts(Snapshot):
    """Patches or slices of the samples of `volumes`."""

    is_cut = True
    volumes: Snapshot

    @abstractmethod
    def volume_indices(self, indices: Array) -> Array:
        """For each part, its volume's index in `volumes`."""

    def rows(self, indices: Array) -> Array:
        return self.volumes.rows(self.volume_indices(indices))

    @property
    def samples_id(self) -> bytes:
        return self.shards.stored_id + self.volumes.subset_bytes
