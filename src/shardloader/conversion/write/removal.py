"""`remove`: erase subjects or samples from a shard folder, for good."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.cohort import cells
from shardloader.cohort.cells import FILES, ITEMS, SOURCE, SUBJECT_IDS, Row
from shardloader.cohort.changes import Changes
from shardloader.cohort.dealing import former_subjects
from shardloader.cohort.subjects import subject_ids_of
from shardloader.cohort.withdrawals import MatchKeys, Withdrawals
from shardloader.conversion import summary
from shardloader.conversion.previous_version import PreviousVersion
from shardloader.conversion.run.pool import InProcess
from shardloader.conversion.run.task import UserCode
from shardloader.conversion.settings import as_list, local_path
from shardloader.conversion.summary import Summary
from shardloader.conversion.write import folder as output
from shardloader.conversion.write.next_version import NextVersion, commit
from shardloader.conversion.write.upload import Upload, destination
from shardloader.errors import SourceError
from shardloader.schema import Array
from shardloader.shards.manifest import Manifest
from shardloader.sources.formats.item import digest_of
from shardloader.sources.layouts.words import subject_in
from shardloader.sources.listing import some


def remove(
    path: str | os.PathLike[str],
    *,
    subjects: str | Sequence[str] = (),
    keys: str | Sequence[str] = (),
    dry_run: bool = False,
    staging: str | os.PathLike[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Summary:
    """Erase subjects or single samples from a shard folder. No later update brings them back.

    Their bytes, keys and names are left in no file of the folder. If this is interrupted, the
    folder opens as it was or as it will be, and calling it again finishes the work.

    Args:
        path: The shard folder, or its URL. Then all of it is downloaded first.
        subjects: Names from the table's column `subject`, or DICOM PatientIDs. Scans that these
            subjects get later are left out too.
        keys: Keys of single samples.
        dry_run: Only say what would be erased.
        staging: For a URL, the folder to download to. The default is the temporary folder.
        storage_options: For a URL, what its fsspec file system takes.

    Returns:
        A Summary of the folder. Its `changes.removed` lists the erased keys.

    Raises:
        SourceError: A name is not in the folder, or no sample would be left. Nothing is erased.
        ShardLoaderError: The folder is damaged, or cannot be written.
    """
    subjects, keys = list(map(str, as_list(subjects))), list(map(str, as_list(keys)))
    if not (subjects or keys):
        raise ValueError("Say what to remove, with --subject or --key.")
    erase = partial(_remove_from, subjects=subjects, keys=keys, dry_run=dry_run)
    if (store := destination(path, staging, storage_options)) is None:
        return erase(local_path(path))
    upload = Upload(store, staging, repr((subjects, keys)), reads_shards=not dry_run)
    return upload.dry_run(erase) if dry_run else upload.run(erase)


def _remove_from(folder: Path, subjects: list[str], keys: list[str], dry_run: bool) -> Summary:
    Manifest.load(folder)  # Before a lock makes a work folder in a stranger's.
    if dry_run:
        version = PreviousVersion.load(folder)
        _, changes = _without(version, subjects, keys)
        return summary.of_manifest(folder, version.manifest, "planned", changes=changes)
    with output.explaining_write_errors(folder), output.locked(folder) as out:
        version = PreviousVersion.load(folder)
        next_version, changes = _without(version, subjects, keys)
        if not changes.removed and next_version.source == version.manifest.source:
            return summary.of_manifest(folder, version.manifest, "unchanged", changes=changes)
        workspace = out.begin({}, overwrite=True)
        manifest = commit(next_version, out, workspace, InProcess(UserCode()))
    return summary.of_manifest(folder, manifest, "updated", changes=changes)


def _without(
    version: PreviousVersion, subjects: Sequence[str], keys: Sequence[str]
) -> tuple[NextVersion, Changes]:
    table, manifest = version.table, version.manifest
    all_keys, all_subjects = _texts(table, "key"), _subjects(table)
    withdrawn = Withdrawals(frozenset(manifest.source.get("withdrawn", ())))
    skipped = manifest.source.get("skipped", [])
    bad_keys = [entry["key"] for entry in skipped]
    bad_subjects = [name for key in bad_keys for name in (subject_in(key), *key.split("/"))]
    # A patient id stands for its whole subject, unless a subject has that very name.
    patients = _rows_of_patients(table, set(subjects).difference(all_subjects))
    _require_known(
        "subject", subjects, [*all_subjects, *bad_subjects, *patients], withdrawn, version
    )
    _require_known("key", keys, all_keys + bad_keys, withdrawn, version)
    of_patients = [all_subjects[row] for rows in patients.values() for row in rows]
    with_subject = _among(all_subjects, [*subjects, *filter(None, of_patients)])
    chosen = with_subject | _among(all_keys, keys)
    if chosen.all():
        raise SourceError(f"That would leave no sample in {version.folder}. Delete the folder.")

    erased, of_subjects = (cells.rows_of(table.filter(rows)) for rows in (chosen, with_subject))
    uses = Counter(_texts(table, FILES))

    def match_keys(row: Row) -> MatchKeys:
        """Only files that no other sample shares can stand for this one after a move."""
        files = row.get(FILES)
        return row.get("key"), row.get(SOURCE), files if uses[files] == 1 else None

    never_stored = set(subjects).difference(all_subjects)
    withdrawn = (
        withdrawn.adding("subject", subjects)
        .adding("key", keys)
        .adding("clue", map(digest_of, patients))
        .adding("clue", map(subject_in, never_stored))
        .adding("clue", (subject_id for row in of_subjects for subject_id in subject_ids_of(row)))
        .adding_samples("with subject", map(match_keys, of_subjects))
        .adding_samples("alone", map(match_keys, erased))
    )
    removed = [str(row.get("key", row.get("subject"))) for row in erased]
    names = [*subjects, *keys, *removed, *(row[SOURCE] for row in erased if SOURCE in row)]
    source = manifest.source | {
        "withdrawn": sorted(withdrawn.digests),
        "skipped": _scrubbed(skipped, names, withdrawn),
        "fingerprint": None,  # Format 1's, which no longer holds.
    }
    if {"split", "folds"} & manifest.settings.keys():
        alone = cells.rows_of(table.filter(chosen & ~with_subject))
        known = manifest.source.get("former_subjects", {})
        source["former_subjects"] = former_subjects(known, alone, table.filter(~chosen))
    next_version = replace(
        NextVersion.same_as(version),
        table=table.filter(~chosen),
        source={name: value for name, value in source.items() if value},
    )
    return next_version, Changes(removed=removed, migrated=version.needs_migration)


def _rows_of_patients(table: pa.Table, names: Iterable[str]) -> dict[str, list[int]]:
    """For those names that are a DICOM PatientID. The table has only their digests."""
    pairs = zip(_texts(table, SUBJECT_IDS), _texts(table, ITEMS), strict=True)
    notes = [f"{ids}{items}" for ids, items in pairs]
    digests = {name: digest_of(name) for name in names}
    return {
        name: rows
        for name, digest in digests.items()
        if (rows := [row for row, note in enumerate(notes) if digest in note])
    }


def _among(column: Sequence[str | None], names: Sequence[str]) -> Array:
    wanted = set(names)
    return np.array([cell in wanted for cell in column], bool)


def _scrubbed(
    skipped: Sequence[dict[str, str]], names: Sequence[str], withdrawn: Withdrawals
) -> list[dict[str, str]]:
    """The manifest's list of bad files, without those of the withdrawn, and without `names`."""
    mention = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, names))})(?![^\W_])")
    return [
        entry | {"reason": mention.sub("(removed)", entry["reason"])}
        for entry in skipped
        if not withdrawn.mentioned_in(entry["key"])
    ]


def _texts(table: pa.Table, name: str) -> list[str | None]:
    return [cell if cell is None else str(cell) for cell in cells.cells_of(table, name)]


def _subjects(table: pa.Table) -> list[str | None]:
    """Format 1 kept no subjects, so there only the keys can tell."""
    if "subject" in table.column_names:
        return _texts(table, "subject")
    return [key and (subject_in(key) or key) for key in _texts(table, "key")]


def _require_known(
    kind: str,
    names: Sequence[str],
    known: Sequence[str | None],
    withdrawn: Withdrawals,
    version: PreviousVersion,
) -> None:
    """A name that was removed before is fine, so that an interrupted removal can be repeated."""
    present = dict.fromkeys(name for name in known if name is not None)
    if unknown := [name for name in names if name not in present and not withdrawn.has(kind, name)]:
        examples = f"It has {some(present, 5)}." if present else f"Its samples have no {kind}s."
        if kind == "subject" and version.needs_migration:
            examples += " Format 1 records no subjects: convert with --update first, or use --key."
        raise SourceError(
            f"{version.folder} has no {kind} {some(map(repr, unknown))}, so nothing was removed. "
            + examples
        )
