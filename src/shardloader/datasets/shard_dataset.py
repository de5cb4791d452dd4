"""ShardDataset: a shard folder as an ordinary map-style dataset."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch

from shardloader.augmentation.augment import Augment
from shardloader.datasets.augmented import AugmentedSamples
from shardloader.datasets.cuts import Cut
from shardloader.datasets.fields import delivered_type
from shardloader.datasets.padding import Padding
from shardloader.datasets.source import Presentation, Shards, Source, Transform
from shardloader.datasets.view import ShardView
from shardloader.schema import Array, Field, public
from shardloader.shards.manifest import Manifest, Shard
from shardloader.shards.reader import ShardReader


class ShardDataset(ShardView):
    """The samples in a shard folder, as dicts of tensors and strings.

    Args:
        path: The folder that `convert-dataset` wrote.
        fields: The keys to read, in order. Default: all.
        transform: Takes a sample and returns one. It may work in place.
        dtype: Casts by field, such as `{"image": torch.float32}`, applied after `transform`.
        split: Which split to read, or "all" for the fields they share. Needed if there are several.
        pad: Padding values by field (default 0), or False to make differing shapes an error.
        as_tuple: Give the values of `fields` as a tuple.
        augment: Random changes to each sample, made while it is read and before `transform`.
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
        augment: Augment | None = None,
    ) -> None:
        self.path = Path(path).absolute()
        manifest = Manifest.load(self.path)
        shards = _shards_of(manifest, split, self.path)
        self._shards = Shards(
            self.path,
            ShardReader(self.path, manifest, shards),
            fingerprint=" ".join(shard.checksum for shard in shards).encode(),
            has_channel_axis=not manifest.source.get("bare_arrays"),
        )
        self.classes = manifest.classes
        stored = public(self._shards.reader.fields)
        self.fields = tuple([fields] if isinstance(fields, str) else fields or stored)
        self.transform, self.split, self.as_tuple = transform, split, as_tuple
        self.augment = augment
        self._casts = dict(_by_field("dtype", dtype))
        self._pad = None if pad is False else dict(_by_field("pad", pad))
        self.snapshot()  # Refuses wrong options now.

    def __repr__(self) -> str:
        return f"ShardDataset({str(self.path)!r}, {len(self)} samples, fields={self.fields})"

    def _settings(self) -> tuple[Any, ...]:
        return self._shards, self.fields, self.transform, self.as_tuple, self.augment

    def _freeze(self) -> Source:
        stored = public(self._shards.reader.fields)
        self._require("fields", self.fields, stored)
        fields = {name: stored[name] for name in self.fields}
        padding = Padding(
            self._pad,
            frozenset(name for name in stored if self._is_channels_first(name, stored)),
            frozenset(name for name, field in fields.items() if field.varies),
        )
        for name, cast in self._casts.items():
            if not isinstance(cast, torch.dtype):
                raise TypeError(f"dtype[{name!r}] is {cast!r}. Give one such as torch.float32.")
        if self.transform is None:  # A transform may add fields of its own, or change their types.
            arrays = [name for name, field in fields.items() if not field.is_text]
            self._require("dtype", self._casts, arrays)
            self._require("pad", self._pad or {}, arrays)
            for name in self._pad or {}:
                padding.value(name, self._casts.get(name, delivered_type(fields[name])))
        presentation = Presentation(tuple(self.fields), self._casts, padding, self.as_tuple)
        if self.augment is not None:
            return AugmentedSamples(
                self._shards, presentation, fields, self.transform, self.augment
            )
        return WholeSamples(self._shards, presentation, fields, self.transform)

    def _is_channels_first(self, name: str, stored: Mapping[str, Field]) -> bool:
        rank = len(stored[name].shape)
        imagelike = name in ("image", "mask") or "affine" in stored
        return self._shards.has_channel_axis and imagelike and rank >= 3

    def _require(self, option: str, names: Iterable[str], known: Collection[str]) -> None:
        for name in names:
            if name not in known:
                where = f"split {self.split!r} of {self.path}" if self.split else self.path
                raise ValueError(f"{option} names {name!r}, but {where} offers only {list(known)}.")


class WholeSamples(Source):
    """Each stored sample, uncut."""

    def __len__(self) -> int:
        return len(self.shards.reader)

    def rows(self, indices: Array) -> Array:
        return indices

    def cut(self, indices: Array, draws: Array | None) -> Cut:
        return Cut(self.shards.reader.select(indices), self.presentation.padding)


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
