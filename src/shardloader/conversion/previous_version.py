"""The version that a shard folder holds now, from which the next one is made."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.conversion import cells
from shardloader.conversion.cells import COHORT_COLUMNS, FILES, SUBJECT_IDS, Row
from shardloader.errors import FormatError
from shardloader.shards.files import checksum
from shardloader.shards.folder import ShardFolder
from shardloader.shards.manifest import TABLE_SUFFIX, Manifest
from shardloader.shards.writer import WrittenShard
from shardloader.sources.subjects import subject_ids_of_sample

_NUMBER_IN_NAME = re.compile(r"(\d+)(?:-[0-9a-f]{16})?\.\w+$")


@dataclass(frozen=True)
class PreviousVersion:
    """Format 1 is described as it will be once migrated.

    `table_fields` are the columns that are fields of a sample. Each of `shards` lists the fields
    that belong in it, which for format 1 are fewer than its file has.
    """

    folder: Path
    manifest: Manifest
    table: pa.Table
    table_fields: list[str]
    shards: list[WrittenShard]

    @classmethod
    def load(cls, path: Path) -> PreviousVersion:
        """Raises FormatError if the manifest or the table is damaged."""
        folder = ShardFolder(path)
        manifest = folder.manifest
        # A copy, since Windows deletes no file that is mapped.
        table = cells.plain(folder.table).take(np.arange(manifest.samples))
        if manifest.table:
            require_intact(path / manifest.table.file, manifest.table.checksum)
        in_table = manifest.table.fields if manifest.table else _columns_to_move(manifest, table)
        moved = set(in_table) - {"key"}
        stored = {name: field.unsettled for name, field in manifest.fields.items()}
        shards = [
            WrittenShard(
                replace(shard, split=None),
                {n: f for n, f in stored.items() if n in shard.extents and n not in moved},
            )
            for shard in manifest.shards
        ]
        return cls(path, manifest, table, list(in_table), shards)

    @classmethod
    def salvage(
        cls, path: Path, manifest: bytes, settings: dict[str, Any]
    ) -> PreviousVersion | None:
        """The rows of a folder whose manifest is damaged, for their splits and folds. No shards.

        A table is named after its checksum, so it can be trusted without the manifest. `settings`
        stand in for the manifest's if those are unreadable too.
        """
        files = sorted(path.glob(f"table-*{TABLE_SUFFIX}"))
        files = [file for file in files if file.name.encode() in manifest] or files
        if len(files) != 1 or checksum(files[0]).partition(":")[2] not in files[0].name:
            return None
        table = pa.ipc.open_file(pa.py_buffer(files[0].read_bytes())).read_all()
        classes = []
        if "label" in table.column_names and pa.types.is_dictionary(table["label"].type):
            classes = table["label"].chunk(0).dictionary.to_pylist()
        settings = _legible_part(manifest, "settings") or settings
        remains = Manifest("", {}, [], classes, settings)
        return cls(path, remains, cells.plain(table), [], [])

    @property
    def next_number(self) -> int:
        return 1 + max(number_of(shard.file) for shard in self.manifest.shards)

    @property
    def needs_migration(self) -> bool:
        return self.manifest.table is None

    @property
    def knows_its_files(self) -> bool:
        """Whether its rows say which files they were made from."""
        return FILES in self.table.column_names

    def broken_files(self) -> list[str]:
        """The shards that are missing or have the wrong size."""
        paths = ((self.folder / shard.file, shard.nbytes) for shard in self.manifest.shards)
        return [path.name for path, n in paths if not path.exists() or path.stat().st_size != n]


def _legible_part(manifest: bytes, name: str) -> dict[str, Any]:
    text = manifest.decode(errors="replace").partition(f'"{name}":')[2].lstrip()
    try:
        part, _ = json.JSONDecoder().raw_decode(text)
    except (RecursionError, ValueError):
        return {}
    return part if isinstance(part, dict) else {}


def _columns_to_move(manifest: Manifest, table: pa.Table) -> list[str]:
    names = [] if "label" in manifest.fields and manifest.fields["label"].is_text else ["label"]
    if "layout" in manifest.source and "transform" not in manifest.settings:
        settings = manifest.settings
        names += ["key", *settings.get("columns", []), *settings.get("dicom_tags", [])]
    names = [name for name in names if name in table.column_names and name not in COHORT_COLUMNS]
    leaves_something = all(shard.extents.keys() - names for shard in manifest.shards)
    return names if leaves_something else []


def subject_ids_of(row: Row) -> list[str]:
    if SUBJECT_IDS in row:
        return [subject_id for subject_id in row[SUBJECT_IDS].split("\n") if subject_id]
    return subject_ids_of_sample(row.get("key"), row.get("subject"))


def number_of(file: str) -> int:
    match = _NUMBER_IN_NAME.search(file)
    return int(match[1]) if match else 0


def require_intact(path: Path, expected: str) -> None:
    """Damage that was copied would get a fresh checksum, and never be found."""
    found = checksum(path) if path.exists() else "none, as it is missing"
    if found != expected:
        raise FormatError(
            f"{path} is damaged: its checksum is {found}, and the manifest says {expected}. Copy "
            "it again, or convert again with --overwrite."
        )
