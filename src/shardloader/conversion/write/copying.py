"""Copy stored samples into new shards, where the old ones do not fit the next version."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.conversion.messages import log, progress_bar
from shardloader.conversion.plan.hashes import digest
from shardloader.conversion.previous_version import number_of, require_intact
from shardloader.conversion.run.task import Attempt, TaskRunner
from shardloader.conversion.write.folder import check_space, manifest_bytes
from shardloader.conversion.write.workspace import ShardResult, Workspace
from shardloader.errors import OVERWRITE, FormatError
from shardloader.schema import Array, Field, as_value
from shardloader.shards.manifest import SUFFIXES
from shardloader.shards.writer import ShardWriter, WrittenShard
from shardloader.sizes import format_size

_HOPED_FOR_COMPRESSION = 5


@dataclass(frozen=True)
class ShardUse:
    """A shard, which of its samples are `kept`, and the values that those are to be `given`."""

    written: WrittenShard
    kept: Array
    given: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    @property
    def fields(self) -> dict[str, Field]:
        given = {name: Field.of(as_value(values[0])) for name, values in self.given.items()}
        return self.written.fields | given

    @property
    def nbytes(self) -> int:
        return int(self.written.shard.nbytes * self.kept.mean())

    def giving(self, name: str, values: Sequence[Any]) -> ShardUse:
        return replace(self, given={**self.given, name: values})

    def samples(self, folder: Path) -> Iterator[dict[str, Any]]:
        for place, sample in enumerate(compress(self.written.samples(folder), self.kept)):
            yield sample | {name: values[place] for name, values in self.given.items()}


def regrouped(used: Sequence[ShardUse], shard_size: int | None) -> list[list[ShardUse]]:
    """What goes into each shard. Samples keep their order, and share one only with their like."""
    if shard_size is None:
        return [[part] for part in used]
    groups: list[list[ShardUse]] = []
    room = 0.0
    for part in used:
        rows = np.flatnonzero(part.kept)
        each = part.written.shard.nbytes / len(part.kept)
        while len(rows):
            if not groups or room < each or groups[-1][0].fields.keys() != part.fields.keys():
                groups.append([])
                room = shard_size
            count = min(max(int(room / each), 1), len(rows))
            groups[-1].append(replace(part, kept=np.isin(np.arange(len(part.kept)), rows[:count])))
            rows, room = rows[count:], room - count * each
    return groups


def conforming(
    groups: Sequence[Sequence[ShardUse]],
    fields: Mapping[str, Field],
    origin: Path,
    container: str,
    workspace: Workspace,
    runner: TaskRunner,
) -> list[WrittenShard]:
    """A shard in the output folder for each group, in the types of `fields`."""
    shards, tasks = {}, {}
    is_home, committed = origin == workspace.home, manifest_bytes(workspace.home)
    numbers = [number_of(group[0].written.shard.file) for group in groups]
    if len(set(numbers)) < len(numbers):  # A shard was cut in two.
        numbers = list(range(len(groups)))
    for place, (first, *others) in enumerate(groups):
        shard, wanted = first.written.shard, {name: fields[name] for name in first.fields}
        fits = (
            is_home
            and first.kept.all()
            and not (others or first.given)
            and shard.file.endswith(SUFFIXES[container])
            and shard.extents.keys() == wanted.keys()
            and all(one.stored_like(wanted[name]) for name, one in first.written.fields.items())
        )
        if fits:
            _require_present(origin, first.written)
            shards[place] = first.written
            continue
        is_new = is_home and shard.file.encode() not in committed
        number = numbers[place]
        task = _CopyTask(origin, [first, *others], number, wanted, container, workspace, is_new)
        if (done := workspace.finished(number, task.shard_hash)) and done.written:
            shards[place] = done.written
        else:
            tasks[place] = task
    if tasks:
        needed = sum(task.added_bytes for task in tasks.values())
        check_space(workspace.home, needed)
        if needed:
            log.info("copying about %s of shards", format_size(needed))
        with progress_bar("copying", len(tasks), "shards") as advance:
            shards.update(zip(tasks, runner.run(list(tasks.values()), advance), strict=True))
    return [shards[place] for place in range(len(groups))]


def _require_present(folder: Path, written: WrittenShard) -> None:
    path = folder / written.shard.file
    if not path.exists() or path.stat().st_size != written.shard.nbytes:
        raise FormatError(
            f"{path} is missing or has the wrong size, and its samples are not in the source. "
            f"Copy it again, or convert again with {OVERWRITE}."
        )


@dataclass(frozen=True)
class _CopyTask:
    """Writes one shard from `parts`. A lone part that `is_new` is in no version, and is deleted."""

    origin: Path
    parts: Sequence[ShardUse]
    number: int
    fields: dict[str, Field]
    container: str
    workspace: Workspace
    is_new: bool
    steps = 1

    @property
    def shard_hash(self) -> str:
        fields = {name: one.to_json() for name, one in self.fields.items()}
        parts = [
            (part.written.shard.checksum, np.packbits(part.kept).tobytes().hex(), part.given)
            for part in self.parts
        ]
        return digest([parts, fields, self.container])

    @property
    def added_bytes(self) -> int:
        """Low where compressing, since a full disk is a common reason to compress."""
        if self.is_new:
            return 0
        old = self.parts[0].written.fields
        shrinks = any(self.fields[n].is_encoded and not one.is_encoded for n, one in old.items())
        return sum(part.nbytes for part in self.parts) // (_HOPED_FOR_COMPRESSION if shrinks else 1)

    def __call__(self, attempt: Attempt) -> WrittenShard:
        self.workspace.check()
        for part in self.parts:
            require_intact(self.origin / part.written.shard.file, part.written.shard.checksum)
        (first, *others), copy = self.parts, self._copy()
        shard = first.written.shard
        if first.kept.all() and not (others or self.is_new):  # So that loader states still fit.
            copy = replace(
                copy, shard=replace(copy.shard, replaces=shard.replaces or shard.checksum)
            )
        result = self.workspace.deliver(ShardResult(copy), self.number, self.shard_hash)
        assert result.written is not None
        if self.is_new and result.written.shard.file != shard.file:
            (self.origin / shard.file).unlink()
        return result.written

    def _copy(self) -> WrittenShard:
        """A function of its own, so that the old shard is unmapped before it is deleted."""
        with ShardWriter(self.workspace.draft(self.number, self.container), self.fields) as writer:
            for part in self.parts:
                for sample in part.samples(self.origin):
                    writer.add(sample)
            return writer.finish()
