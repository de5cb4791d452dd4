"""`remove`: erase subjects or samples from a shard folder, for good."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

from shardloader.conversion import cells, summary
from shardloader.conversion.cells import CLUES, FILES, SOURCE
from shardloader.conversion.changes import Changes
from shardloader.conversion.run.pool import InProcess
from shardloader.conversion.run.task import UserCode
from shardloader.conversion.settings import as_list
from shardloader.conversion.stored import StoredVersion, clues_of
from shardloader.conversion.summary import Summary
from shardloader.conversion.withdrawals import Withdrawals
from shardloader.conversion.write import folder as output
from shardloader.conversion.write.revision import Revision, commit
from shardloader.conversion.write.upload import Upload, destination
from shardloader.errors import SourceError
from shardloader.shards.manifest import Manifest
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
        subjects: Names from the table's column `subject`. Scans that these subjects get later are
            left out too.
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
        return erase(Path(os.path.abspath(os.path.expanduser(path))))
    upload = Upload(store, staging, repr((subjects, keys)), reads_shards=not dry_run)
    return upload.dry_run(erase) if dry_run else upload.run(erase)


def _remove_from(folder: Path, subjects: list[str], keys: list[str], dry_run: bool) -> Summary:
    manifest = Manifest.load(folder)  # Before a lock makes a work folder in a stranger's.
    if dry_run:
        _, changes = _without(StoredVersion.load(folder), subjects, keys)
        return summary.of_manifest(folder, manifest, "planned", changes=changes)
    with output.explaining_write_errors(folder), output.locked(folder) as out:
        version = StoredVersion.load(folder)
        revision, changes = _without(version, subjects, keys)
        if not changes.removed and revision.source == version.manifest.source:
            return summary.of_manifest(folder, version.manifest, "unchanged", changes=changes)
        workspace = out.begin({}, overwrite=True)
        manifest = commit(revision, out, workspace, InProcess(UserCode()))
    return summary.of_manifest(folder, manifest, "updated", changes=changes)


def _without(
    version: StoredVersion, subjects: Sequence[str], keys: Sequence[str]
) -> tuple[Revision, Changes]:
    table, manifest = version.table, version.manifest
    all_keys, all_subjects = _texts(table, "key"), _subjects(table)
    withdrawn = Withdrawals(frozenset(manifest.source.get("withdrawn", ())))
    skipped = manifest.source.get("skipped", [])
    bad_keys = [entry["key"] for entry in skipped]
    bad_subjects = [name for key in bad_keys for name in (subject_in(key), *key.split("/"))]
    _require_known("subject", subjects, all_subjects + bad_subjects, withdrawn, version)
    _require_known("key", keys, all_keys + bad_keys, withdrawn, version)
    of_subject = list(map(set(subjects).__contains__, all_subjects))
    chosen = [
        a or b for a, b in zip(of_subject, map(set(keys).__contains__, all_keys), strict=True)
    ]
    if all(chosen):
        raise SourceError(f"That would leave no sample in {version.folder}. Delete the folder.")

    marks = table.select(
        [n for n in ("key", "subject", SOURCE, FILES, CLUES) if n in table.schema.names]
    )
    erased = cells.rows_of(marks.filter(chosen))
    # Only a stamp that no other sample has can stand for a sample that is moved later.
    uses = Counter(_texts(table, FILES))
    withdrawn = (
        withdrawn.adding("subject", subjects)
        .adding("clue", map(subject_in, set(subjects) - set(all_subjects)))
        .adding(
            "clue", (c for row in cells.rows_of(marks.filter(of_subject)) for c in clues_of(row))
        )
        .adding("key", [*keys, *(row.get("key") for row in erased)])
        .adding("source", (row.get(SOURCE) for row in erased))
        .adding("files", (row.get(FILES) for row in erased if uses[row.get(FILES)] == 1))
    )
    removed = [str(row.get("key", row.get("subject"))) for row in erased]
    names = [*subjects, *keys, *removed, *(row[SOURCE] for row in erased if SOURCE in row)]
    mention = re.compile(rf"(?<![^\W_])(?:{'|'.join(map(re.escape, names))})(?![^\W_])")
    source: dict[str, Any] = manifest.source | {
        "withdrawn": sorted(withdrawn.digests),
        "skipped": [
            entry | {"reason": mention.sub("(removed)", entry["reason"])}
            for entry in skipped
            if not withdrawn.mentioned_in(entry["key"])
        ],
        "fingerprint": None,
    }
    revision = Revision(
        table.filter([not one for one in chosen]),
        version.shards,
        version.folder,
        version.table_fields,
        list(manifest.fields),
        manifest.container,
        manifest.settings.get("codec"),
        manifest.classes,
        manifest.settings,
        {name: value for name, value in source.items() if value},
    )
    return revision, Changes(removed=removed, migrated=manifest.table is None)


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
    version: StoredVersion,
) -> None:
    """A name that was removed before is fine, so that an interrupted removal can be repeated."""
    present = dict.fromkeys(name for name in known if name is not None)
    if unknown := [name for name in names if name not in present and not withdrawn.has(kind, name)]:
        examples = f"It has {some(present, 5)}." if present else f"Its samples have no {kind}s."
        if kind == "subject" and version.manifest.table is None:
            examples += " Format 1 records no subjects: convert with --update first, or use --key."
        raise SourceError(
            f"{version.folder} has no {kind} {some(map(repr, unknown))}, so nothing was removed. "
            + examples
        )
