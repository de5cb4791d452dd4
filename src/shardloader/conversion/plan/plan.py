"""A conversion's plan, and how samples are cut into shards. Nothing here depends on --jobs."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from shardloader.cohort.cells import Row
from shardloader.cohort.changes import Changes
from shardloader.cohort.cohort import Cohort
from shardloader.conversion.plan.headers import FileState
from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.preprocess.finishing import Finisher
from shardloader.conversion.previous_version import Previous
from shardloader.conversion.run.task import UserCode
from shardloader.errors import SourceError
from shardloader.schema import INTERNAL_PREFIX, Field
from shardloader.sources.formats.item import Kind
from shardloader.sources.layouts.cases import Problem

LARGEST_DEFAULT_SHARD = 512_000_000
_SMALLEST_DEFAULT_SHARD = 16_000_000
# A shard is the unit of work, so a small dataset gets enough of them to keep many cores busy.
_WANTED_SHARDS = 128

# While shards are written, this cell says which planned case a sample is. A transform may change
# the sample's own key.
CASE = INTERNAL_PREFIX + "case"


class Source(Protocol):
    """A folder of files, or Python objects."""

    @property
    def path(self) -> str:
        """Where it lies, if anywhere."""

    def plan(self, previous: Previous) -> ConversionPlan:
        """List and describe its samples as far as that takes no reading, and say which to write."""

    def outcome(
        self,
        plan: ConversionPlan,
        previous: Previous,
        written: pa.Table,
        names: Collection[str],
        has_failures: bool,
    ) -> Outcome:
        """`written` has the cells of the samples that were written, in stored order."""


class Outcome(NamedTuple):
    """The next table. `leaving` are the stored rows that it lacks, but for withdrawn subjects'."""

    table: pa.Table
    changes: Changes
    leaving: Sequence[Row] = ()


class UnreadSamples(Protocol):
    """The samples of one shard, not yet read."""

    def __len__(self) -> int: ...

    def name(self, step: int) -> tuple[str, str]:
        """The sample's key, and what messages call it."""

    def cells(self, step: int) -> Row:
        """What the sample's row holds that the sample itself does not say."""

    def load(self, step: int, user: UserCode) -> tuple[Any, Kind | None]:
        """Raises SourceError naming the sample."""


@dataclass(frozen=True)
class FileSamples:
    """`states` has each sample's files, as they were when their headers were read."""

    recipes: Sequence[Recipe]
    states: Sequence[Sequence[tuple[Path, FileState]]] = ()

    def __len__(self) -> int:
        return len(self.recipes)

    def name(self, step: int) -> tuple[str, str]:
        recipe = self.recipes[step]
        first, *others = (str(item.path) for item in recipe.items)
        return recipe.key, f"{first} (with {', '.join(others)})" if others else first

    def cells(self, step: int) -> Row:
        return {CASE: self.recipes[step].key}

    def load(self, step: int, user: UserCode) -> tuple[Any, Kind]:
        try:
            return self.recipes[step].load(), self.recipes[step].kind
        finally:
            self._require_unchanged(step)

    def _require_unchanged(self, step: int) -> None:
        """New voxels must not be stored with the old header's affine."""
        for path, before in self.states[step] if self.states else ():
            if not os.path.exists(path) or FileState.of(path) != before:
                raise SourceError(
                    f"{path} changed while it was being converted. Run the same command again."
                )


@dataclass(frozen=True)
class PlannedShard:
    """`shard_hash` covers all that decides the shard's bytes; None if that cannot be known.

    `in_table` are the fields that the plan has put in the table, so that the shard needs no copy.
    """

    number: int
    samples: UnreadSamples
    nbytes: int
    fields: dict[str, Field] | None = None
    shard_hash: str | None = None
    form: dict[str, str] | None = None
    in_table: frozenset[str] = frozenset()


@dataclass
class ConversionPlan:
    """`source` goes into the manifest. `exact` says whether `nbytes` can be relied on."""

    finisher: Finisher  # Its steps have the figures of the training split.
    cohort: Cohort | None = None  # None if the samples are known only once they have been read.
    shards: list[PlannedShard] = field(default_factory=list)
    streams: Mapping[str | None, Any] = field(default_factory=dict)  # Sources without a length.
    fields: dict[str, Field] = field(default_factory=dict)
    table_fields: list[str] = field(default_factory=list)
    classes: list[str] = field(default_factory=list)
    source: dict[str, Any] = field(default_factory=dict)
    structures: dict[str, int] = field(default_factory=dict)  # How many cases have each.
    problems: list[Problem] = field(default_factory=list)
    leftovers: list[FileSamples] = field(default_factory=list)  # Readable files of refused cases.
    ignored: list[tuple[Path, str]] = field(default_factory=list)
    forecast: dict[str, Field] = field(default_factory=dict)  # `fields`, settled from headers.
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


def split_order(split: str | None) -> tuple[int, str]:
    """Sorts training first, then validation, then tests, and then the others by name."""
    name, starts = split or "", ("train", "val", "test", "")
    return next(rank for rank, start in enumerate(starts) if name.startswith(start)), name
