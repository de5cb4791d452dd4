"""The version that a shard folder holds now, from which the next one is made."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import shardloader
from shardloader.cohort import cells
from shardloader.cohort.cells import COHORT_COLUMNS, FILES, ITEMS, Row
from shardloader.cohort.dealing import Dealer
from shardloader.cohort.reconcile import Mode, Stored
from shardloader.cohort.splits import SplitRules
from shardloader.cohort.subjects import subject_ids_of
from shardloader.cohort.withdrawals import Withdrawals
from shardloader.conversion.settings import ConversionSettings, changed_settings
from shardloader.errors import OVERWRITE, FormatError
from shardloader.schema import MODALITY_PRESENT, Field, public
from shardloader.shards.files import checksum
from shardloader.shards.folder import ShardFolder
from shardloader.shards.manifest import TABLE_SUFFIX, Manifest
from shardloader.shards.table import STORED_ROW
from shardloader.shards.writer import WrittenShard
from shardloader.sources.layouts.cases import SettledLayout

# The keys of a manifest's `source` that every change works out anew.
RENEWED = ("class_counts", "skipped", "withdrawn", "former_subjects", "fingerprint")
_NOT_FROM_FILES = {"affine", "label", MODALITY_PRESENT}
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
        stored = {name: one.unsettled for name, one in manifest.fields.items()}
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

    def has_same_label(self, settings: ConversionSettings) -> bool:
        """Naming the column that was guessed before changes nothing."""
        now = settings.to_json().get("label_column")
        return bool(self.manifest.settings.get("label_column", now) == now)

    def broken_files(self) -> list[str]:
        """The shards that are missing or have the wrong size."""
        paths = ((self.folder / shard.file, shard.nbytes) for shard in self.manifest.shards)
        return [path.name for path, n in paths if not path.exists() or path.stat().st_size != n]


@dataclass(frozen=True)
class Previous:
    """What the output folder holds already, and what is to become of it.

    Its splits, folds and withdrawals always count. Its samples are `kept` unless it is overwritten.
    Without `is_asked_for`, an update is only planned to see whether the folder is up to date.
    """

    version: PreviousVersion | None = None
    withdrawn: Withdrawals = field(default_factory=Withdrawals)
    mode: Mode = "overwrite"
    is_asked_for: bool = False

    @property
    def kept(self) -> PreviousVersion | None:
        return None if self.mode == "overwrite" else self.version

    @property
    def first_number(self) -> int:
        """For the first new shard."""
        return self.kept.next_number if self.kept else 0

    @property
    def first_row(self) -> int:
        """The stored row of the first new sample. New shards follow those that are kept."""
        return self.kept.manifest.samples if self.kept else 0

    @cached_property
    def rows(self) -> list[Row]:
        """Only those whose voxels are kept say where these lie."""
        if self.version is None:
            return []
        return cells.rows_of(
            self.version.table if self.kept else cells.without(self.version.table, STORED_ROW)
        )

    @property
    def classes(self) -> list[str]:
        return self.version.manifest.classes if self.version else []

    @property
    def fields(self) -> Mapping[str, Field]:
        return self.kept.manifest.fields if self.kept else {}

    @property
    def has_our_headers(self) -> bool:
        """Another release may read a header otherwise."""
        return self.kept is not None and self.kept.manifest.writer == shardloader.__version__

    @property
    def layout(self) -> SettledLayout:
        source = self.source_with({})
        from_folders = "layout" in source and "table" not in source
        is_guessed = source.get("layout") in ("subjects", "pairs", "bids")
        return SettledLayout(
            self.classes if from_folders else (), source.get("channels", ()) if is_guessed else ()
        )

    def source_with(self, found: Mapping[str, Any]) -> dict[str, Any]:
        """The manifest's `source`: what is known now, and else what was known before."""
        before = self.kept.manifest.source if self.kept else {}
        source = {name: value for name, value in before.items() if name not in RENEWED}
        found = dict(found)
        # Once dataset.json has been deleted, channels are only numbered and classes have no names.
        channels = found.get("channels", ())
        if all(map(str.isdigit, channels)) and len(channels) == len(source.get("channels", ())):
            found.pop("channels", None)
        if not found.get("mask_classes"):
            found.pop("mask_classes", None)
        return source | found

    def described(self, stored: list[Stored]) -> list[Stored]:
        """With what their shards hold, and whether those are still there."""
        if not (kept := self.kept):
            return stored
        homes = np.repeat(np.arange(len(kept.shards)), [one.shard.samples for one in kept.shards])
        broken = set(kept.broken_files())
        arrays = [
            {name for name, one in public(shard.fields).items() if one.shape} - _NOT_FROM_FILES
            for shard in kept.shards
        ]
        for one in stored:
            home = homes[one.row[STORED_ROW]]
            one.arrays, one.is_lost = arrays[home], kept.shards[home].shard.file in broken
        _add_channels(kept, stored)
        return stored

    def hidden_subject_ids(self) -> set[str]:
        """Those of the kept samples that the layout is not shown.

        It is shown a sample only in a plain update, and only if the row remembers its files.
        """
        if not self.kept:
            return set()
        rows = (row for row in self.rows if self.mode != "update" or ITEMS not in row)
        return {one for row in rows for one in subject_ids_of(row)}

    def known_classes(self, settings: ConversionSettings, labels: Collection[object]) -> list[str]:
        """The classes that keep their numbers. --overwrite drops them only for another task."""
        if not (self.version and self.version.has_same_label(settings)):
            return []
        return self.classes if self.kept or not set(self.classes).isdisjoint(labels) else []

    def dealer(self, settings: ConversionSettings) -> Dealer:
        rules = SplitRules(settings.split, settings.folds, settings.seed, mend=not self.kept)
        manifest = self.version and self.version.manifest
        changed = changed_settings(manifest.settings if manifest else {}, settings.to_json())
        same_split = {"split", "seed"}.isdisjoint(changed)
        former = manifest.source.get("former_subjects", {}) if manifest and same_split else {}
        keeps_splits = same_split and bool(settings.split)
        keeps_folds = same_split and "folds" not in changed
        return Dealer(rules, settings.stratify_columns, keeps_splits, keeps_folds, former)


def channels_as_arrays(present: Iterable[Any]) -> set[str]:
    """So that losing a modality counts like losing a mask."""
    return {f"channel {place}" for place, is_there in enumerate(present) if is_there}


def _add_channels(version: PreviousVersion, stored: Sequence[Stored]) -> None:
    """Rows of earlier releases do not list their files, so the shards must tell."""
    count = len(version.manifest.source.get("channels", ()))
    unlisted = [(row, one) for row, one in enumerate(stored) if ITEMS not in one.row]
    if count < 2 or not unlisted or "layout" not in version.manifest.source:
        return
    reader = ShardFolder(version.folder).reader()
    for row, one in unlisted:
        has_gaps = MODALITY_PRESENT in reader.fields and not one.is_lost
        present: Any = (
            reader.value(MODALITY_PRESENT, row) if has_gaps else [not one.is_lost] * count
        )
        one.arrays = {*one.arrays, *channels_as_arrays(present)}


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


def number_of(file: str) -> int:
    match = _NUMBER_IN_NAME.search(file)
    return int(match[1]) if match else 0


def require_intact(path: Path, expected: str) -> None:
    """Damage that was copied would get a fresh checksum, and never be found."""
    found = checksum(path) if path.exists() else "none, as it is missing"
    if found != expected:
        raise FormatError(
            f"{path} is damaged: its checksum is {found}, and the manifest says {expected}. Copy "
            f"it again, or convert again with {OVERWRITE}."
        )
