"""Copy a shard folder into another container, compression or shard size. All else stays."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from shardloader.cohort.withdrawals import Withdrawals
from shardloader.conversion import summary
from shardloader.conversion.previous_version import PreviousVersion
from shardloader.conversion.run.task import TaskRunner
from shardloader.conversion.settings import ConversionSettings
from shardloader.conversion.summary import Summary
from shardloader.conversion.write import folder as output
from shardloader.conversion.write.next_version import NextVersion, commit
from shardloader.errors import ShardLoaderError
from shardloader.shards.folder import ShardFolder
from shardloader.shards.manifest import Manifest

_STORAGE_SETTINGS = ("to", "codec")


def repack(
    root: Path,
    folder: Path,
    settings: ConversionSettings,
    runner: TaskRunner,
    *,
    overwrite: bool,
    dry_run: bool,
) -> Summary:
    asked = settings.to_json()
    if unusable := [name for name in asked if name not in (*_STORAGE_SETTINGS, "shard_size")]:
        raise ValueError(
            f"{root} is a shard folder, whose samples are copied as they are, so "
            f"{', '.join(unusable)} cannot be used. Convert the original files, or give convert() "
            "a ShardDataset."
        )
    if dry_run:
        planned = _with_storage(ShardFolder(root).manifest, settings)
        return summary.of_manifest(folder, planned, "planned")
    with output.explaining_write_errors(folder), output.locked(folder) as out:
        version = PreviousVersion.load(root)
        wanted = _with_storage(version.manifest, settings)
        if existing := output.manifest_bytes(folder):
            if not overwrite:
                return _already_copied(folder, wanted, is_cut_anew=bool(settings.shard_size))
            _require_no_return(existing, version, folder)
        next_version = replace(
            NextVersion.same_as(version),
            container=wanted.container,
            codec=settings.codec,
            settings=wanted.settings,
            source={name: value for name, value in wanted.source.items() if name != "fingerprint"},
            shard_size=settings.shard_size,
        )
        workspace = out.begin({"source": str(root), **asked}, overwrite)
        manifest = commit(next_version, out, workspace, runner)
    return summary.of_manifest(folder, manifest)


def _with_storage(manifest: Manifest, settings: ConversionSettings) -> Manifest:
    """The other settings stay, so that the copy can be updated from the original files."""
    kept = {n: value for n, value in manifest.settings.items() if n not in _STORAGE_SETTINGS}
    return replace(manifest, container=settings.to, settings=kept | settings.to_json())


def _already_copied(folder: Path, wanted: Manifest, is_cut_anew: bool) -> Summary:
    found = ShardFolder(folder).manifest

    def contents(manifest: Manifest) -> tuple[object, ...]:
        shards = [shard.replaces or shard.checksum for shard in manifest.shards]
        return (
            manifest.samples if is_cut_anew else shards,
            manifest.settings,
            wanted.table and manifest.table,
        )

    if contents(found) != contents(wanted) or PreviousVersion.load(folder).broken_files():
        raise ShardLoaderError(
            f"{folder} already holds another conversion. Pass --overwrite, which erases that, or "
            "choose another place with -o."
        )
    return summary.of_manifest(folder, found, "unchanged")


def _require_no_return(existing: bytes, version: PreviousVersion, folder: Path) -> None:
    if Withdrawals.named_in(existing).digests - set(version.manifest.source.get("withdrawn", ())):
        raise ShardLoaderError(
            f"Subjects were removed from {folder} that {version.folder} may still hold. Remove "
            "them there too, or choose another place with -o."
        )
