"""A conversion's plan, and how samples are cut into shards. Nothing here depends on --jobs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.run.task import UserCode
from shardloader.schema import Field
from shardloader.shards.manifest import SUFFIXES
from shardloader.sources.formats.item import Kind
from shardloader.sources.layouts.cases import Problem

LARGEST_DEFAULT_SHARD = 512_000_000
_SMALLEST_DEFAULT_SHARD = 16_000_000
# A shard is the unit of work, so a small dataset gets enough of them to keep many cores busy.
_WANTED_SHARDS = 128


class UnreadSamples(Protocol):
    """The samples of one shard, not yet read."""

    def __len__(self) -> int: ...

    def name(self, step: int) -> tuple[str, str]:
        """The sample's key, and what messages call it."""

    def load(self, step: int, user: UserCode) -> tuple[Any, Kind | None]:
        """Raises SourceError naming the sample."""


@dataclass(frozen=True)
class FileSamples:
    recipes: Sequence[Recipe]

    def __len__(self) -> int:
        return len(self.recipes)

    def name(self, step: int) -> tuple[str, str]:
        recipe = self.recipes[step]
        paths = [str(part.item.path) for parts in recipe.parts.values() for part in parts]
        return recipe.key, paths[0] + (f" (with {', '.join(paths[1:])})" if paths[1:] else "")

    def load(self, step: int, user: UserCode) -> tuple[Any, Kind]:
        return self.recipes[step].load(), self.recipes[step].kind


@dataclass(frozen=True)
class PlannedShard:
    """`fingerprint` covers all that decides the shard's bytes; None if that cannot be known."""

    file: str
    split: str | None
    samples: UnreadSamples
    nbytes: int
    fields: dict[str, Field] | None = None
    fingerprint: str | None = None
    form: dict[str, str] | None = None


@dataclass
class ConversionPlan:
    """`source` goes into the manifest. `exact` says whether `nbytes` can be relied on."""

    shards: list[PlannedShard] = field(default_factory=list)
    fields: dict[str, Field] = field(default_factory=dict)
    classes: list[str] = field(default_factory=list)
    source: dict[str, Any] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    leftovers: list[Recipe] = field(default_factory=list)  # Readable files of refused cases.
    ignored: list[tuple[Path, str]] = field(default_factory=list)
    exact: bool = False
    largest_sample: int = 0
    source_bytes: int = 0  # Of the files that samples are made from.

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.shards)

    def likely_bytes(self, raw_bytes: int, codec: str | None) -> int:
        """What part of the plan will take on disk. Compressed, it is like its source files."""
        if codec and 0 < self.source_bytes < self.nbytes:
            return raw_bytes * self.source_bytes // self.nbytes
        return raw_bytes


def default_shard_size(total: int) -> int:
    return min(max(total // _WANTED_SHARDS, _SMALLEST_DEFAULT_SHARD), LARGEST_DEFAULT_SHARD)


def cut(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Consecutive runs of at most `limit` bytes each. A larger sample is a run of its own."""
    start = filled = 0
    for index, size in enumerate(sizes):
        if index > start and filled + size > limit:
            yield slice(start, index)
            start, filled = index, 0
        filled += size
    if sizes:
        yield slice(start, len(sizes))


def shard_name(split: str | None, number: int, container: str) -> str:
    """`number` counts across splits, so names differ even where the file system ignores case."""
    prefix = re.sub(r"[^A-Za-z0-9_-]", "_", split or "shard")[:60]
    return f"{prefix}-{number:05d}{SUFFIXES[container]}"


def split_order(split: str | None) -> tuple[int, str]:
    starts = ("train", "val", "test", "")
    return next(i for i, start in enumerate(starts) if (split or "").startswith(start)), split or ""
