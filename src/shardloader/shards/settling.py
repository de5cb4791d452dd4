"""Settle the fields of a folder: as its manifest is written, or as an older one is opened."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from shardloader.errors import FormatError, StorageError
from shardloader.roles.guess import Hints, Origin, lead_field, same_in_most
from shardloader.roles.names import IMAGE, MASK, without_texts
from shardloader.schema import is_internal
from shardloader.shards.manifest import Manifest, Shard
from shardloader.shards.reader import ShardReader
from shardloader.shards.samples import Shape
from shardloader.storage.stores import Store

SAMPLES_COMPARED = 16


def hints_in(settings: Mapping[str, Any], source: Mapping[str, Any]) -> Hints:
    """From those parts of a manifest: what the user asked for, and what the conversion found."""
    origin: Origin = "files" if "layout" in source and "transform" not in settings else "python"
    patterns = without_texts(settings.get("fields", {}))
    channels = {name: _channel_names(own) for name, own in patterns.items() if len(own) > 1}
    channels.setdefault(IMAGE, tuple(source.get("channels", ())))
    classes, ignore = _mask_classes(source.get("mask_classes", {}))
    return Hints(
        settings.get("roles", {}),
        "arrays" if source.get("bare_arrays") else origin,
        lead_field(patterns, settings.get("roles", {})),
        channels,
        {MASK: classes},
        {MASK: ignore} if ignore is not None else {},
        settings.get("ignore_label"),
    )


def _channel_names(patterns: Sequence[str]) -> tuple[str, ...]:
    """The words that tell the patterns apart, such as t1 in {id}/t1.nii.gz."""
    words = [re.findall(r"[^\W_]+", re.sub(r"\{\w+\}", "", pattern)) for pattern in patterns]
    shared = set(words[0]).intersection(*words)
    return tuple("_".join(dict.fromkeys(w for w in own if w not in shared)) for own in words)


def _mask_classes(labels: Mapping[str, Any]) -> tuple[dict[int, str], int | None]:
    """From dataset.json's names by value. A value in nnU-Net's regions is named after them all."""
    names, ignore = defaultdict(list), None
    for values, name in labels.items():
        with suppress(TypeError, ValueError):
            for value in map(int, np.ravel(json.loads(values))):
                if str(name).lower() == "ignore":
                    ignore = value
                elif value > 0:
                    names[value].append(str(name))
    return {value: " + ".join(names[value]) for value in sorted(names)}, ignore


class StoredExtents:
    """Compares the extents of fields, in the first samples that have both. No voxels are read."""

    def __init__(self, store: Store, manifest: Manifest) -> None:
        self._store, self._manifest = store, manifest

    def __call__(self, name: str, other: str, rank: int) -> bool:
        one, two = self._manifest.fields[name], self._manifest.fields[other]
        pairs = zip(one.shape[::-1][:rank], two.shape[::-1], strict=False)
        if any(None not in pair and pair[0] != pair[1] for pair in pairs):
            return False
        largest = {name: one.max_shape, other: two.max_shape}
        examples = self._examples if one.varies or two.varies else []
        having_both = [shapes for shapes in examples if name in shapes and other in shapes]
        return same_in_most(having_both or [largest])(name, other, rank)

    @cached_property
    def _examples(self) -> list[dict[str, Shape]]:
        """A damaged sample has no say, so that the others still open."""
        wanted: dict[frozenset[str], int] = defaultdict(lambda: SAMPLES_COMPARED)
        examples = []
        for shard in self._manifest.shards:
            fields = frozenset(shard.extents)
            count = min(wanted[fields], shard.samples)
            wanted[fields] -= count
            try:
                examples += self._shapes_in(shard, count) if count else []
            except StorageError:
                raise
            except FormatError:
                continue
        return examples

    def _shapes_in(self, shard: Shard, count: int) -> list[dict[str, Shape]]:
        reader = ShardReader(self._store, self._manifest, [shard])
        samples = reader.select(np.arange(count))
        names = [name for name, one in reader.fields.items() if one.shape and not is_internal(name)]
        columns = {name: samples.shapes(name) for name in names}
        return [{name: columns[name][row] for name in names} for row in range(count)]
