"""What `shardloader inspect` tells of a folder's version and table."""

from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from shardloader.schema import is_internal
from shardloader.shards.folder import ShardFolder
from shardloader.shards.quality import count_findings


@dataclass(frozen=True)
class Overview:
    """`folds` and `findings` count samples. `subjects` is None if the table names none."""

    version: int
    writer: str | None
    columns: list[str] = field(default_factory=list)
    subjects: int | None = None
    folds: dict[int, int] = field(default_factory=dict)
    findings: dict[str, int] = field(default_factory=dict)

    @property
    def about_format(self) -> str:
        if self.version == 1:
            return "format 1, which has no table; convert-dataset --update adds one"
        return f"format {self.version}, written by shardloader {self.writer}"


def overview_of(folder: ShardFolder) -> Overview:
    manifest = folder.manifest
    if manifest.table is None:  # Making up a table would read from every shard.
        return Overview(manifest.version, manifest.writer)
    table, subjects, folds = folder.table, None, {}
    if "subject" in table.column_names:
        subjects = len(table["subject"].unique().drop_null())
    if "fold" in table.column_names and pa.types.is_integer(table["fold"].type):
        numbers, counts = np.unique(table["fold"].drop_null().to_numpy(), return_counts=True)
        folds = dict(zip(numbers.tolist(), counts.tolist(), strict=True))
    columns = [name for name in table.column_names if not is_internal(name)]
    return Overview(
        manifest.version, manifest.writer, columns, subjects, folds, count_findings(table)
    )
