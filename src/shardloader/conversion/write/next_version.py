"""Turn a table and some shards into the next version of a folder.

Every change ends here: a conversion, an update, a removal, and a change of container. A shard is
copied only if it holds a sample that the table lacks, or is not stored as the new version needs.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.conversion import cells
from shardloader.conversion.messages import log, progress_bar
from shardloader.conversion.plan.hashes import digest
from shardloader.conversion.previous_version import number_of, require_intact
from shardloader.conversion.run.task import Attempt, TaskRunner
from shardloader.conversion.write.folder import OutputFolder, check_space, manifest_bytes
from shardloader.conversion.write.workspace import ShardResult, Workspace
from shardloader.errors import FormatError, SourceError
from shardloader.roles.guess import Hints, settled
from shardloader.schema import Array, Field, is_index, public
from shardloader.shards.encodings.choice import under_codec
from shardloader.shards.manifest import SUFFIXES, Manifest
from shardloader.shards.settling import StoredExtents
from shardloader.shards.table import STORED_ROW, write_table
from shardloader.shards.writer import ShardWriter, WrittenShard, merged_fields
from shardloader.sizes import format_size
from shardloader.storage.locations import as_store

_HOPED_FOR_COMPRESSION = 5


@dataclass(frozen=True)
class NextVersion:
    """`table` is in sample order. Its stored rows count through `shards`, which lie in `origin`.

    `table_fields` are the columns that are fields of a sample, and `names` orders all fields. Those
    that are `settled` already keep their meaning, and `hints` has what is known of the others.
    """

    table: pa.Table
    shards: Sequence[WrittenShard]
    origin: Path
    table_fields: Sequence[str]
    names: Sequence[str]
    container: str
    codec: str | None
    classes: list[str]
    settings: dict[str, Any]
    source: dict[str, Any]
    hints: Hints
    settled: Mapping[str, Field]


@dataclass(frozen=True)
class _ShardUse:
    """A shard, which of its samples are `kept`, and any `labels` that they are to be given."""

    written: WrittenShard
    kept: Array
    labels: Array | None = None

    @property
    def fields(self) -> dict[str, Field]:
        if self.labels is None:
            return self.written.fields
        return {**self.written.fields, "label": Field(self.labels.dtype.name)}

    @property
    def holds_array_labels(self) -> bool:
        label = self.written.fields.get("label")
        return bool(label and label.shape and self.kept.any())


def commit(
    next_version: NextVersion, output: OutputFolder, workspace: Workspace, runner: TaskRunner
) -> Manifest:
    table = cells.tidied(next_version.table)
    stored = table[STORED_ROW].to_numpy()
    in_use = np.zeros(sum(written.shard.samples for written in next_version.shards), bool)
    in_use[stored] = True
    ends = np.cumsum([written.shard.samples for written in next_version.shards])
    parts = list(map(_ShardUse, next_version.shards, np.split(in_use, ends[:-1])))
    table_fields = [name for name in next_version.table_fields if name in table.column_names]
    if "label" in table_fields and any(part.holds_array_labels for part in parts):
        # No column holds both numbers and arrays, so the numbers go back into their shards.
        parts = _with_labels(parts, table)
        table = cells.without(table, "label")
        table_fields = [name for name in table_fields if name != "label"]
    _require_same_fields(table, table_fields, parts, ends.searchsorted(stored, "right"))
    used = [part for part in parts if part.kept.any()]
    fields = merged_fields([part.fields for part in used])
    fields = {name: under_codec(field, next_version.codec) for name, field in fields.items()}
    shards = _conforming(used, fields, next_version, workspace, runner)

    table = cells.with_column(table, STORED_ROW, pa.array((in_use.cumsum() - 1)[stored]))
    label_is_text = "label" in table.column_names and table["label"].type == pa.large_string()
    classes = [] if label_is_text else next_version.classes
    entry, types = write_table(output.path, table, table_fields, classes)
    # Copying may have chosen another encoding.
    fields = merged_fields([written.fields for written in shards])
    fields |= types
    manifest = Manifest(
        next_version.container,
        {name: fields[name] for name in [*next_version.names, *fields] if name in fields},
        [written.shard for written in shards],
        next_version.classes,
        next_version.settings,
        _with_class_counts(next_version.source, table, next_version.classes),
        entry,
    )
    manifest = replace(manifest, fields=_settled(manifest, next_version, output.path))
    output.commit(workspace, manifest)
    return manifest


def _settled(manifest: Manifest, next_version: NextVersion, folder: Path) -> dict[str, Field]:
    same_extent = StoredExtents(as_store(folder), manifest)
    fields = settled(manifest.fields, next_version.hints, same_extent)
    for name, now in fields.items():
        if before := next_version.settled.get(name):
            kept = now.meaning_as(before)
            kept = replace(kept, channels=now.channels, classes=now.classes, ignore=now.ignore)
            if len(before.shape) == len(now.shape) and kept.is_consistent:
                fields[name] = kept
    return fields


def _with_labels(parts: Sequence[_ShardUse], table: pa.Table) -> list[_ShardUse]:
    """Each shard without labels gets those of the table, if that has one for all its samples."""
    by_row = dict(zip(table[STORED_ROW].to_pylist(), cells.cells_of(table, "label"), strict=True))
    labelled, first = [], 0
    for part in parts:
        labels = [by_row[first + row] for row in np.flatnonzero(part.kept).tolist()]
        takes_them = "label" not in part.fields and all(label is not None for label in labels)
        labelled.append(replace(part, labels=np.array(labels)) if takes_them else part)
        first += len(part.kept)
    return labelled


def _require_same_fields(
    table: pa.Table, table_fields: Sequence[str], shards: Sequence[_ShardUse], homes: Array
) -> None:
    """A split offers only the fields that all its samples have, so none may be lost in silence.

    `homes` has the shard of each row. Every row is compared with the first of its split.
    """
    # A mask's index may be missing, as it is in older shards.
    own = [{name for name in part.fields if not is_index(name)} for part in shards]
    kinds = list(dict.fromkeys(map(frozenset, own)))
    marks = [np.array([kinds.index(frozenset(names)) for names in own])[homes]]
    marks += [table[name].is_valid().to_numpy() for name in table_fields]
    splits = np.zeros(table.num_rows, np.int32)
    if "split" in table.column_names:
        encoded = table["split"].combine_chunks().dictionary_encode()
        splits = encoded.indices.fill_null(-1).to_numpy()
    _, firsts, places = np.unique(splits, return_index=True, return_inverse=True)
    leaders = firsts[places]

    def described(row: int) -> str:
        names = [*public(shards[homes[row]].fields)]
        names += [name for name in table_fields if table[name][row].is_valid]
        title = table["key"][row] if "key" in table.column_names else f"sample {row}"
        return f"{title} has the fields {sorted(set(names))}"

    for mark in marks:
        if (odd := np.flatnonzero(mark != mark[leaders])).size:
            raise SourceError(
                f"In one split, {described(int(odd[0]))}, but {described(int(leaders[odd[0]]))}. "
                "Give them the same fields."
            )


def _conforming(
    used: Sequence[_ShardUse],
    fields: Mapping[str, Field],
    next_version: NextVersion,
    workspace: Workspace,
    runner: TaskRunner,
) -> list[WrittenShard]:
    """The shards in the folder, holding only samples in use, in the types of `fields`."""
    shards, tasks = [part.written for part in used], {}
    committed = manifest_bytes(workspace.home)
    for place, part in enumerate(used):
        written = part.written
        shard, wanted = written.shard, {name: fields[name] for name in part.fields}
        is_home = next_version.origin == workspace.home
        fits = (
            is_home
            and part.kept.all()
            and shard.file.endswith(SUFFIXES[next_version.container])
            and shard.extents.keys() == wanted.keys()
            and all(field.stored_like(wanted[name]) for name, field in written.fields.items())
        )
        if fits:
            _require_present(next_version.origin, written)
            continue
        is_new = is_home and shard.file.encode() not in committed
        task = _CopyTask(
            next_version.origin,
            written,
            part.kept,
            part.labels,
            wanted,
            next_version.container,
            workspace,
            is_new,
        )
        if (done := workspace.finished(task.number, task.shard_hash)) and done.written:
            shards[place] = done.written
        else:
            tasks[place] = task
    if tasks:
        needed = sum(task.added_bytes for task in tasks.values())
        check_space(workspace.home, needed)
        if needed:
            log.info("copying about %s of shards", format_size(needed))
        with progress_bar("copying", len(tasks), "shards") as advance:
            for place, copy in zip(tasks, runner.run(list(tasks.values()), advance), strict=True):
                shards[place] = copy
    return shards


def _require_present(folder: Path, written: WrittenShard) -> None:
    path = folder / written.shard.file
    if not path.exists() or path.stat().st_size != written.shard.nbytes:
        raise FormatError(
            f"{path} is missing or has the wrong size, and its samples are not in the source. "
            "Copy it again, or convert again with --overwrite."
        )


@dataclass(frozen=True)
class _CopyTask:
    """Copies the `kept` samples of a shard. One that `is_new` is in no version, and is deleted."""

    origin: Path
    written: WrittenShard
    kept: Array
    labels: Array | None
    fields: dict[str, Field]
    container: str
    workspace: Workspace
    is_new: bool
    steps = 1

    @property
    def number(self) -> int:
        return number_of(self.written.shard.file)

    @property
    def shard_hash(self) -> str:
        fields = {name: field.to_json() for name, field in self.fields.items()}
        rows = np.packbits(self.kept).tobytes().hex()
        labels = [] if self.labels is None else [self.labels.tobytes().hex()]
        return digest([self.written.shard.checksum, rows, fields, self.container, *labels])

    @property
    def added_bytes(self) -> int:
        """Low where compressing, since a full disk is a common reason to compress."""
        if self.is_new:
            return 0
        old = self.written.fields
        shrinks = any(
            self.fields[n].is_encoded and not field.is_encoded for n, field in old.items()
        )
        nbytes = int(self.written.shard.nbytes * self.kept.mean())
        return nbytes // _HOPED_FOR_COMPRESSION if shrinks else nbytes

    def __call__(self, attempt: Attempt) -> WrittenShard:
        self.workspace.check()
        shard = self.written.shard
        require_intact(self.origin / shard.file, shard.checksum)
        copy = self._copy()
        if self.kept.all() and not self.is_new:  # So that saved loader states still fit.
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
            kept = compress(self.written.samples(self.origin), self.kept)
            for place, sample in enumerate(kept):
                writer.add(
                    sample if self.labels is None else {**sample, "label": self.labels[place]}
                )
            return writer.finish()


def _with_class_counts(
    source: Mapping[str, Any], table: pa.Table, classes: Sequence[str]
) -> dict[str, Any]:
    others = {name: value for name, value in source.items() if name != "class_counts"}
    if classes and "label" in table.column_names and pa.types.is_integer(table["label"].type):
        labels = table["label"].drop_null().to_numpy().astype(np.int64)
        if labels.min() >= 0 and labels.max() < len(classes):
            return others | {"class_counts": np.bincount(labels, minlength=len(classes)).tolist()}
    return others
