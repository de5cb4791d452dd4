"""ShardDataset: a shard folder as an ordinary map-style dataset."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch.utils.data import Dataset

from shardloader.loading.collation import Padding
from shardloader.loading.reading import FieldReader, delivered_type
from shardloader.loading.subsets import in_range
from shardloader.loading.tensors import NUMPY_TYPES
from shardloader.ring.layout import Room
from shardloader.schema import Array, Field, exact_cast, public
from shardloader.shards.manifest import Manifest, Shard
from shardloader.shards.reader import ShardReader

Sample = dict[str, Any]
Transform = Callable[[Sample], Any]


class ShardBacked(Dataset[Any]):
    """What the loader needs from ShardDataset and the patch datasets."""

    transform: Transform | None
    _shards: ShardDataset

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: int) -> Any:
        sample = self._untransformed(int(in_range([operator.index(index)], len(self))[0]), None)
        return self._finish(
            self.transform(sample) if self.transform else sample, self._shards._casts
        )

    def collate(self, samples: Sequence[Any]) -> Any:
        """A `collate_fn` for the stock DataLoader that pads as ShardLoader does."""
        return self._collate(samples, Room())

    @property
    def _runs_user_code(self) -> bool:
        return self.transform is not None or self._shards.transform is not None

    def _batch(
        self, indices: Array, draws: Array | None, room: Room, casts: Mapping[str, torch.dtype]
    ) -> Sample:
        """Read a batch straight into `room`. `draws` holds a random uint64 for each sample."""
        raise NotImplementedError

    def _untransformed(self, index: int, draw: int | None) -> Sample:
        raise NotImplementedError

    def _rows(self, indices: Array) -> Array:
        """The stored samples behind `indices`."""
        raise NotImplementedError

    def _max_batch_bytes(self, batch_size: int, casts: Mapping[str, torch.dtype]) -> int:
        raise NotImplementedError

    def _finish(self, sample: Any, casts: Mapping[str, torch.dtype]) -> Any:
        if not isinstance(sample, Mapping):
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
        return self._arrange(sample)

    def _arrange(self, sample: Mapping[str, Any]) -> Any:
        if not self._shards.as_tuple:
            return sample
        return tuple(sample[name] for name in self._shards.fields)

    def _collate(self, samples: Sequence[Any], room: Room) -> Any:
        return self._shards._padding.collate(samples, room, self._shards.fields)


class ShardDataset(ShardBacked):
    """The samples in a shard folder, as dicts of tensors and strings.

    Args:
        path: The folder that `convert-dataset` wrote.
        fields: The keys to read, in order. Default: all.
        transform: Takes a sample and returns one. It may work in place.
        dtype: Casts by field, such as `{"image": torch.float32}`, applied after `transform`.
        split: Which split to read, or "all" for the fields they share. Needed if there are several.
        pad: Padding values by field (default 0), or False to make differing shapes an error.
        as_tuple: Give the values of `fields` as a tuple.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        fields: Sequence[str] | None = None,
        transform: Transform | None = None,
        dtype: Mapping[str, torch.dtype] | None = None,
        split: str | None = None,
        pad: Mapping[str, float] | Literal[False] | None = None,
        as_tuple: bool = False,
    ) -> None:
        self.path = Path(path).absolute()
        manifest = Manifest.load(self.path)
        shards = _shards_of(manifest, split, self.path)
        self._reader = ShardReader(self.path, manifest, shards)
        self._checksums = [shard.checksum for shard in shards]
        stored = public(self._reader.fields)
        self.classes = manifest.classes
        self.fields = tuple([fields] if isinstance(fields, str) else fields or stored)
        self.transform, self.split, self.as_tuple = transform, split, as_tuple
        self._casts = dict(_by_field("dtype", dtype))
        padding = None if pad is False else dict(_by_field("pad", pad))
        self._require("fields", self.fields, stored)
        if transform is None:  # A transform may add fields of its own.
            arrays = [name for name in self.fields if not stored[name].is_text]
            self._require("dtype", self._casts, arrays)
            self._require("pad", padding or {}, arrays)
        self._check_types(stored, padding or {})
        self._has_channel_axis = not manifest.source.get("bare_arrays")
        self._padding = Padding(
            padding,
            frozenset(name for name in stored if self._is_channels_first(name, stored)),
            frozenset(name for name in self.fields if stored[name].varies),
        )
        self._fields = FieldReader({name: stored[name] for name in self.fields}, self._padding)

    def __len__(self) -> int:
        return len(self._reader)

    def __repr__(self) -> str:
        return f"ShardDataset({str(self.path)!r}, {len(self)} samples, fields={self.fields})"

    @property
    def _shards(self) -> ShardDataset:  # type: ignore[override]
        return self

    def _batch(
        self, indices: Array, draws: Array | None, room: Room, casts: Mapping[str, torch.dtype]
    ) -> Sample:
        return self._fields.batch(self._reader.select(indices), room, casts)

    def _untransformed(self, index: int, draw: int | None) -> Sample:
        return self._fields.sample(self._reader.select(np.array([index], np.int64)))

    def _rows(self, indices: Array) -> Array:
        return indices

    def _max_batch_bytes(self, batch_size: int, casts: Mapping[str, torch.dtype]) -> int:
        return self._fields.max_bytes(batch_size, casts)

    def _keys(self, rows: Array) -> list[str] | None:
        field = self._reader.fields.get("key")
        if field is None or field.dtype != "string":
            return None
        return [str(key) for key in self._reader.select(rows).texts("key")] if len(rows) else []

    @cached_property
    def _rows_by_key(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self._keys(np.arange(len(self))) or ())}

    def _pad_needs_cast(self, name: str) -> bool:
        """Whether the padding value fits only the type it is cast to, as -1 for a uint8 mask."""
        field = self._reader.fields.get(name)
        return field is not None and not _fits(self._padding.value(name), delivered_type(field))

    def _is_channels_first(self, name: str, stored: Mapping[str, Field]) -> bool:
        rank = len(stored[name].shape)
        imagelike = name in ("image", "mask") or "affine" in stored
        return self._has_channel_axis and imagelike and rank >= 3

    def _require(self, option: str, names: Any, known: Any) -> None:
        for name in names:
            if name not in known:
                where = f"split {self.split!r} of {self.path}" if self.split else self.path
                raise ValueError(f"{option} names {name!r}, but {where} offers only {list(known)}.")

    def _check_types(self, stored: Mapping[str, Field], padding: Mapping[str, Any]) -> None:
        for name, cast in self._casts.items():
            if not isinstance(cast, torch.dtype):
                raise TypeError(f"dtype[{name!r}] is {cast!r}. Give one such as torch.float32.")
        for name, value in padding.items() if self.transform is None else ():
            final = delivered_type(stored[name])
            if name in self._casts:
                final = NUMPY_TYPES.get(self._casts[name], np.dtype(np.float32))
            if not _fits(value, final):
                raise ValueError(
                    f"pad[{name!r}] is {value}, which {final} cannot hold. Choose another value, "
                    f"or a wider type with dtype={{{name!r}: ...}}."
                )


def _shards_of(manifest: Manifest, split: str | None, path: Path) -> list[Shard]:
    splits = manifest.splits
    if split == "all" or (split is None and len(splits) <= 1):
        return manifest.shards
    if split is None or split not in splits:
        listed = ", ".join(f"{name!r} ({count} samples)" for name, count in splits.items() if name)
        have = f"has the splits {listed}. Pass one of them" if listed else "is not split. Pass None"
        raise ValueError(f"split is {split!r}, but {path} {have}, or 'all'.")
    return [shard for shard in manifest.shards if shard.split == split]


def _by_field(option: str, values: object) -> Mapping[str, Any]:
    if values is not None and not isinstance(values, Mapping):
        raise TypeError(f"{option} is {values!r}. Give it by field, as in {{'image': {values!r}}}.")
    return values or {}


def _fits(value: object, dtype: np.dtype[Any]) -> bool:
    try:
        exact_cast(np.array([value]), dtype)
    except ValueError:
        return False
    return True
