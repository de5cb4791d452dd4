"""The output folder: who may write there, what survives a crash, and what is never deleted.

    out/train-00000.arrow       a finished shard
    out/manifest.json           written last
    out/.conversion/            exists only while a conversion is unfinished
        lock, claim-*           who is converting
        record.json             which source, with which settings
        *.receipt               one for each finished shard
        new/                    with --overwrite, the new shards until all are there

Only files that a manifest or a receipt names are ever removed.
"""

from __future__ import annotations

import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardloader.conversion.settings import differences
from shardloader.conversion.write.shard import RECEIPT_SUFFIX, Workspace
from shardloader.errors import ShardLoaderError, SourceError
from shardloader.shards.manifest import FORMAT_NAME, MANIFEST_NAME, Manifest
from shardloader.sizes import format_size

_WORK = ".conversion"
_LOCK = "lock"
_LITTER = (".DS_Store", "Thumbs.db", "lost+found")
# A replacement that failed on bad data is kept for resuming only if it took a while to write.
_WORTH_RESUMING = 1_000_000_000
_OUR_MANIFEST = re.compile(rb'"format":\s*"%s"' % FORMAT_NAME.encode())
_SHARD_FILE = re.compile(rb'"file":\s*"([\w.+-]+\.(?:arrow|h5))"')


def has_manifest(folder: Path) -> bool:
    with suppress(OSError), (folder / MANIFEST_NAME).open("rb") as file:
        return _OUR_MANIFEST.search(file.read(4096)) is not None
    return False


def is_output(folder: Path) -> bool:
    """Whether a conversion, finished or not, has written this folder."""
    with suppress(OSError):
        return has_manifest(folder) or (folder / _WORK).is_dir()
    return False


def check_usable(folder: Path) -> None:
    if folder.exists() and not is_output(folder):
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else [folder.name]
        if others := sorted(set(names).difference(_LITTER)):
            raise ShardLoaderError(
                f"{folder} exists and is not a shard folder (it has {others[0]!r}), so it is left "
                "alone, even with --overwrite. Choose another place with -o."
            )


def check_space(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise ShardLoaderError(
            f"The shards need {format_size(needed)}, but {existing} has only {format_size(free)} "
            "of free space. Free some, or choose another place with -o."
        )


def has_leftovers(folder: Path) -> bool:
    """Whether a conversion died between writing the manifest and tidying up."""
    new = folder / _WORK / "new"
    return (folder / _WORK).is_dir() and (not new.exists() or has_manifest(new) or _is_empty(new))


def _is_empty(folder: Path) -> bool:
    return not any(folder.iterdir())


class OutputFolder:
    """A locked output folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._work = folder / _WORK
        self._new = self._work / "new"

    def begin(self, record: Mapping[str, Any], overwrite: bool) -> Workspace:
        """Take over from any earlier run. `record` holds the source's path and the settings."""
        home = self._new if has_manifest(self.folder) else self.folder
        path = self._work / "record.json"
        earlier = record
        with suppress(OSError, ValueError):
            earlier = json.loads(path.read_bytes())
        resumable = earlier.get("source") and self._delivered(home)
        if resumable and earlier != record and not overwrite:
            raise ShardLoaderError(
                f"{self.folder} holds an unfinished conversion with other settings: "
                f"{'; '.join(differences(earlier, record))}. Repeat that command to finish it, "
                "or pass --overwrite to start again."
            )
        for leftover in self._work.iterdir():
            if leftover.is_file() and leftover.name != _LOCK and leftover.suffix != RECEIPT_SUFFIX:
                leftover.unlink()
        home.mkdir(exist_ok=True)
        for partial in home.glob(".*.partial"):
            partial.unlink()
        path.write_text(json.dumps(record))
        claim = self._work / f"claim-{secrets.token_hex(8)}"
        claim.touch()
        return Workspace(self._work, home, claim)

    def discard_except(self, workspace: Workspace, kept: Set[str]) -> int:
        """Remove the earlier run's shards that this one cannot use, and count them."""
        stale = [path for path in self._delivered(workspace.home) if path.name not in kept]
        for path in stale:
            path.unlink()
            (self._work / (path.name + RECEIPT_SUFFIX)).unlink()
        return len(stale)

    def commit(self, workspace: Workspace, manifest: Manifest) -> None:
        if workspace.home == self._new:
            self._spare_strangers({shard.file for shard in manifest.shards})
        manifest.save(workspace.home)
        self.finish_replacing()

    def _spare_strangers(self, names: Set[str]) -> None:
        path = self.folder / MANIFEST_NAME
        try:
            json.loads(path.read_bytes())
        except ValueError:
            return  # A damaged manifest may have lost the names of its own shards.
        for name in sorted(names - _shards_named_in(path)):
            if (self.folder / name).exists():
                raise ShardLoaderError(
                    f"{self.folder / name} is not one of the old shards, but a new one needs its "
                    "name. Move it away and run the same command again."
                )

    def finish_replacing(self) -> None:
        """Swap complete new shards for the old. Any step can be repeated after a crash.

        The folder has no manifest meanwhile, so nobody reads a mixture.
        """
        if not has_manifest(self._new):
            return
        old = self._work / "replaced.json"
        with suppress(FileNotFoundError):
            (self.folder / MANIFEST_NAME).replace(old)
        if old.exists():
            for name in _shards_named_in(old):
                (self.folder / name).unlink(missing_ok=True)
            old.unlink()
        for name in (*sorted(_shards_named_in(self._new / MANIFEST_NAME)), MANIFEST_NAME):
            with suppress(FileNotFoundError):
                (self._new / name).replace(self.folder / name)

    def worth_resuming(self, error: BaseException) -> bool:
        if not has_manifest(self.folder):
            return bool(self._delivered(self.folder)) or has_manifest(self._new)
        nbytes = sum(path.stat().st_size for path in self._delivered(self._new))
        return nbytes > (_WORTH_RESUMING if isinstance(error, SourceError) else 0)

    def _delivered(self, home: Path) -> list[Path]:
        receipts = self._work.glob(f"*{RECEIPT_SUFFIX}")
        return [home / receipt.stem for receipt in receipts if (home / receipt.stem).exists()]


def _shards_named_in(manifest: Path) -> set[str]:
    """Found without parsing, so that a damaged or newer manifest can be replaced too."""
    return {name.decode() for name in _SHARD_FILE.findall(manifest.read_bytes())}


@contextmanager
def locked(folder: Path) -> Iterator[OutputFolder]:
    """Own `folder`. Afterwards, keep its work folder only if there is something to resume."""
    import filelock

    created, work = not folder.exists(), folder / _WORK
    work.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(work / _LOCK)
    try:
        lock.acquire(timeout=1)  # A killed converter's workers may take a moment to go.
    except filelock.Timeout:
        raise ShardLoaderError(
            f"Another conversion is writing to {folder}. Wait for it, or choose another place "
            "with -o."
        ) from None
    except NotImplementedError:
        raise ShardLoaderError(
            f"The file system of {folder} has no locks. Convert elsewhere and move the result."
        ) from None
    output, keep = OutputFolder(folder), False
    try:
        output.finish_replacing()
        yield output
    except BaseException as error:
        keep = output.worth_resuming(error)
        raise
    finally:
        for claim in work.glob("claim-*"):
            claim.unlink()
        if not keep:
            shutil.rmtree(work, ignore_errors=True)
        lock.release()
        if not keep:
            # Windows cannot delete the lock while it is held.
            for remove in ((work / _LOCK).unlink, work.rmdir, *[folder.rmdir] * created):
                with suppress(OSError):
                    remove()
