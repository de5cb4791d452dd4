"""Turn a table and some shards into the next version of a folder.

Every change ends here: a conversion, an update, a removal, and a change of container. A shard is
copied only if it holds a sample that the table lacks, or is not stored as the new version needs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.cohort import cells
from shardloader.conversion.previous_version import PreviousVersion
from shardloader.conversion.run.task import TaskRunner
from shardloader.conversion.write.copying import ShardUse, conforming, regrouped
from shardloader.conversion.write.folder import OutputFolder
from shardloader.conversion.write.workspace import Workspace
from shardloader.errors import SourceError
from shardloader.roles.guess import Hints, settled
from shardloader.schema import Array, Field, is_index, public
from shardloader.shards.encodings.choice import under_codec
from shardloader.shards.manifest import Manifest
from shardloader.shards.settling import StoredExtents
from shardloader.shards.table import STORED_ROW, write_table
from shardloader.shards.writer import WrittenShard, holding, merged_fields
from shardloader.storage.locations import as_store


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
    renamed: Collection[str] = ()  # The keys that their shards still have in another form.
    shard_size: int | None = None  # To cut the samples into shards anew.

    @classmethod
    def same_as(cls, version: PreviousVersion) -> NextVersion:
        """The start for a change that reads no source: a removal, or a copy."""
        manifest = version.manifest
        return cls(
            table=version.table,
            shards=version.shards,
            origin=version.folder,
            table_fields=version.table_fields,
            names=list(manifest.fields),
            container=manifest.container,
            codec=manifest.settings.get("codec"),
            classes=manifest.classes,
            settings=manifest.settings,
            source=manifest.source,
            hints=Hints().filled_from(manifest.fields),
            settled=manifest.fields,
        )


def commit(
    next_version: NextVersion, output: OutputFolder, workspace: Workspace, runner: TaskRunner
) -> Manifest:
    table = cells.tidied(next_version.table)
    stored = table[STORED_ROW].to_numpy()
    in_use = np.zeros(sum(written.shard.samples for written in next_version.shards), bool)
    in_use[stored] = True
    ends = np.cumsum([written.shard.samples for written in next_version.shards])
    parts = list(map(ShardUse, next_version.shards, np.split(in_use, ends[:-1])))
    table_fields = [name for name in next_version.table_fields if cells.has_column(table, name)]
    if "label" in table_fields and any(map(_holds_array_labels, parts)):
        # No column holds both numbers and arrays, so the numbers go back into their shards.
        parts = _with_labels(parts, table)
        table = cells.without(table, "label")
        table_fields = [name for name in table_fields if name != "label"]
    if next_version.renamed:
        parts = _with_keys(parts, table, next_version.renamed)
    _require_same_fields(table, table_fields, parts, ends.searchsorted(stored, "right"))
    used = [part for part in parts if part.kept.any()]
    fields = merged_fields([part.fields for part in used])
    fields = {name: under_codec(field, next_version.codec) for name, field in fields.items()}
    fields = _holding_all(fields, used, next_version.origin)
    groups = regrouped(used, next_version.shard_size)
    shards = conforming(
        groups, fields, next_version.origin, next_version.container, workspace, runner
    )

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


def _holds_array_labels(part: ShardUse) -> bool:
    label = part.written.fields.get("label")
    return bool(label and label.shape and part.kept.any())


def _cells_by_shard(parts: Sequence[ShardUse], table: pa.Table, name: str) -> Iterator[list[Any]]:
    """A column's cells for the kept samples of each shard, in stored order."""
    by_row = dict(zip(table[STORED_ROW].to_pylist(), cells.cells_of(table, name), strict=True))
    first = 0
    for part in parts:
        yield [by_row[first + row] for row in np.flatnonzero(part.kept).tolist()]
        first += len(part.kept)


def _with_labels(parts: Sequence[ShardUse], table: pa.Table) -> list[ShardUse]:
    """Each shard without labels gets those of the table, if that has one for all its samples."""
    labelled = []
    for part, labels in zip(parts, _cells_by_shard(parts, table, "label"), strict=True):
        takes_them = "label" not in part.fields and all(label is not None for label in labels)
        labelled.append(part.giving("label", labels) if takes_them and labels else part)
    return labelled


def _with_keys(
    parts: Sequence[ShardUse], table: pa.Table, renamed: Collection[str]
) -> list[ShardUse]:
    return [
        part.giving("key", keys) if any(key in renamed for key in keys) else part
        for part, keys in zip(parts, _cells_by_shard(parts, table, "key"), strict=True)
    ]


def _holding_all(
    fields: dict[str, Field], used: Sequence[ShardUse], origin: Path
) -> dict[str, Field]:
    """Only a shard of wide integers beside one of floats has to be read for this."""
    for part in used:
        fields = holding(fields, part.written.fields, part.written.samples(origin))
    return fields


def _require_same_fields(
    table: pa.Table, table_fields: Sequence[str], shards: Sequence[ShardUse], homes: Array
) -> None:
    """A split offers only the fields that all its samples have, so none may be lost in silence.

    `homes` has the shard of each row. Every row is compared with the first of its split.
    """
    # A mask's index may be missing, as it is in older shards.
    own = [{name for name in part.fields if not is_index(name)} for part in shards]
    kinds = list(dict.fromkeys(map(frozenset, own)))
    # Each has a value for every row, which must be the same throughout a split.
    traits = [np.array([kinds.index(frozenset(names)) for names in own])[homes]]
    traits += [table[name].is_valid().to_numpy() for name in table_fields]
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

    for trait in traits:
        if (odd := np.flatnonzero(trait != trait[leaders])).size:
            raise SourceError(
                f"In one split, {described(int(odd[0]))}, but {described(int(leaders[odd[0]]))}. "
                "Give them the same fields."
            )


def _with_class_counts(
    source: Mapping[str, Any], table: pa.Table, classes: Sequence[str]
) -> dict[str, Any]:
    others = {name: value for name, value in source.items() if name != "class_counts"}
    if classes and "label" in table.column_names and pa.types.is_integer(table["label"].type):
        labels = table["label"].drop_null().to_numpy().astype(np.int64)
        if labels.min() >= 0 and labels.max() < len(classes):
            return others | {"class_counts": np.bincount(labels, minlength=len(classes)).tolist()}
    return others
