"""The output folder: who may write there, what survives a crash, and what is never deleted.

    out/manifest.json                   replacing it is the only commit
    out/shard-00000-CHECKSUM.arrow      named after its bytes, and never changed
    out/table-CHECKSUM.feather          likewise
    out/.conversion/                    exists only while a change is unfinished
        lock, claim-*                   who is writing
        record.json                     which source, with which settings
        *.receipt                       one for each finished shard that a later run can use
        replaced                        the files of the version before, until they are deleted

Only files that have such a name, or that a manifest has named, are ever removed.
"""

from __future__ import annotations

import errno
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from shardloader.conversion.settings import differences
from shardloader.conversion.write.workspace import RECEIPT_SUFFIX, Workspace
from shardloader.errors import FormatError, NoSpace, ShardLoaderError, SourceError
from shardloader.shards.files import publish
from shardloader.shards.manifest import FORMAT_NAME, MANIFEST_NAME, Manifest
from shardloader.sizes import format_size

_WORK = ".conversion"
_LOCK, _RECORD, _REPLACED = "lock", "record.json", "replaced"
_LITTER = (".DS_Store", "Thumbs.db", "lost+found")
# A change that failed on bad data is kept for resuming only if it took a while to write.
_WORTH_RESUMING = 1_000_000_000
# A killed converter's workers may take a moment to go.
_SECONDS_TO_WAIT_FOR_LOCK = 1
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)
_WINDOWS_FILE_IN_USE = 32
_DISK_FULL = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))
_OUR_MANIFEST = re.compile(rb'"format":\s*"%s"' % FORMAT_NAME.encode())
_NAMED_FILE = re.compile(rb'"file":\s*"([\w.+-]+\.(?:arrow|h5|feather))"')
_OUR_FILE = re.compile(
    r"shard-\d+-[0-9a-f]{16}\.(arrow|h5)|table-[0-9a-f]{16}\.feather"
    r"|\.(table\.\w+|manifest\.json)\.partial"
)


def manifest_bytes(folder: Path) -> bytes:
    """Empty if the folder has no manifest of ours. A damaged or newer one counts."""
    with suppress(OSError), (folder / MANIFEST_NAME).open("rb") as file:
        if is_our_manifest(start := file.read(4096)):
            return start + file.read()
    return b""


def is_our_manifest(text: bytes) -> bool:
    return _OUR_MANIFEST.search(text[:4096]) is not None


def is_our_file(name: str) -> bool:
    """Whether a conversion would have given a file this name."""
    return _OUR_FILE.fullmatch(name) is not None


def is_unfinished(folder: Path) -> bool:
    return (folder / _WORK).is_dir()


def is_output(folder: Path) -> bool:
    """Whether a conversion, finished or not, has written this folder."""
    with suppress(OSError):
        return bool(manifest_bytes(folder)) or is_unfinished(folder)
    return False


def check_usable(folder: Path) -> None:
    with suppress(FileNotFoundError):
        names = [path.name for path in folder.iterdir()] if not folder.is_file() else [folder.name]
        # Asked after listing, so that another conversion's first files are not taken for a user's.
        if (others := sorted(set(names).difference(_LITTER, [_WORK]))) and not is_output(folder):
            raise ShardLoaderError(
                f"{folder} exists and is not a shard folder (it has {others[0]!r}), so it is left "
                "alone, even with --overwrite. Choose another place with -o."
            )


def check_space(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise NoSpace(
            f"The shards need {format_size(needed)}, but {existing} has only {format_size(free)} "
            "of free space. Free some, or choose another place with -o."
        )


def has_leftovers(folder: Path) -> bool:
    """Whether a run has died and left things to tidy up, rather than shards to resume from."""
    work = folder / _WORK
    return work.is_dir() and ((work / _REPLACED).exists() or not _receipts(work))


def _receipts(work: Path) -> list[Path]:
    return list(work.glob(f"*{RECEIPT_SUFFIX}"))


@contextmanager
def explaining_write_errors(folder: Path, *, only_full_disk: bool = False) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if only_full_disk and error.errno not in _DISK_FULL:
            raise
        if getattr(error, "winerror", None) == _WINDOWS_FILE_IN_USE:
            raise ShardLoaderError(
                f"Windows cannot delete or replace {error.filename} while a program has it open. "
                "Nothing is lost; end that program, and run the same command again."
            ) from error
        cause = os.strerror(error.errno) if error.errno else error
        raise ShardLoaderError(
            f"Cannot write to {folder}: {cause}. Nothing is lost; make room or fix the "
            "permissions, and run the same command again."
        ) from error


class OutputFolder:
    """A locked output folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._work = path / _WORK

    def begin(self, record: Mapping[str, Any], overwrite: bool) -> Workspace:
        """Take over from any earlier run. `record` holds the source's path and the settings."""
        path = self._work / _RECORD
        earlier = record
        with suppress(OSError, ValueError):
            earlier = json.loads(path.read_bytes())
        is_first = not manifest_bytes(self.path)
        if is_first and _receipts(self._work) and earlier != record and not overwrite:
            raise ShardLoaderError(
                f"{self.path} holds an unfinished conversion with other settings: "
                f"{'; '.join(differences(earlier, record))}. Repeat that command to finish it, "
                "or pass --overwrite to erase it and start again."
            )
        self._clear_work(keep={_LOCK, _REPLACED, *(path.name for path in _receipts(self._work))})
        path.write_text(json.dumps(record))
        claim = self._work / f"claim-{secrets.token_hex(8)}"
        claim.touch()
        return Workspace(self._work, self.path, claim)

    def commit(self, workspace: Workspace, manifest: Manifest) -> None:
        """From here on the folder is the new version. The old one's files go on unlocking."""
        workspace.check()
        replaced = self._replaced() | files_named_in(manifest_bytes(self.path))
        partial = self._work / f"{_REPLACED}.partial"
        partial.write_text("\n".join(sorted(replaced)))
        publish(partial, self._work / _REPLACED)
        manifest.save(self.path)

    def delete_unused(self, spare: Set[str] = frozenset()) -> int:
        """Delete our files that the manifest does not name, and count the shards among them."""
        text = manifest_bytes(self.path)
        if text:
            try:
                Manifest.parse(text, MANIFEST_NAME)
            except FormatError:
                return 0  # It may have lost the names of files that can still be saved.
        # An unfinished conversion of format 1 named each receipt after its shard.
        known = self._replaced() | {receipt.stem for receipt in _receipts(self._work)}
        ours = {n for n in os.listdir(self.path) if n in known or is_our_file(n)}
        unused = ours - files_named_in(text) - spare
        for name in sorted(unused):
            (self.path / name).unlink()
        return sum(name.startswith("shard-") for name in unused)

    def tidy(self, error: BaseException | None) -> None:
        """After an error, keep the shards that the next run can use."""
        finished = Workspace.finished_files(self._work, self.path) if error else set()
        finished -= files_named_in(manifest_bytes(self.path))
        nbytes = sum((self.path / name).stat().st_size for name in finished)
        replacing = isinstance(error, SourceError) and manifest_bytes(self.path)
        if nbytes > (_WORTH_RESUMING if replacing else 0):
            self.delete_unused(spare=finished)
            self._clear_work(keep={_LOCK, _RECORD, *(p.name for p in _receipts(self._work))})
        else:
            self.delete_unused()
            self._clear_work(keep={_LOCK})

    def _replaced(self) -> set[str]:
        path = self._work / _REPLACED
        return set(path.read_text().split()) if path.exists() else set()

    def _clear_work(self, keep: Set[str]) -> None:
        # The list of replaced files goes last: it is the sign that there is more to delete.
        for path in sorted(self._work.iterdir(), key=lambda path: path.name == _REPLACED):
            if path.is_dir():
                shutil.rmtree(path)
            elif path.name not in keep:
                path.unlink(missing_ok=True)


def files_named_in(manifest: bytes) -> set[str]:
    """Found without parsing, so that a damaged or newer manifest can be replaced too."""
    return {name.decode() for name in _NAMED_FILE.findall(manifest)}


@contextmanager
def locked(folder: Path) -> Iterator[OutputFolder]:
    """Own `folder`. Afterwards, keep its work folder only if there is something to resume."""
    created, work = not folder.exists(), folder / _WORK
    lock = acquire(
        work / _LOCK,
        f"Another conversion is writing to {folder}. Wait for it, or choose another place with -o.",
        "Convert elsewhere and move the result.",
    )
    output = OutputFolder(folder)
    try:
        try:
            yield output
        except BaseException as error:
            with suppress(OSError):  # The first error says more.
                output.tidy(error)
            raise
        output.tidy(None)
    finally:
        # The lock file goes while it is held, as later it could be the next owner's.
        with suppress(OSError):
            (work / _LOCK).unlink()
        lock.release()
        if os.name == "nt":  # Windows deletes no file that is held, whoever holds it.
            with suppress(OSError):
                (work / _LOCK).unlink()
        with suppress(OSError):  # Each goes only if it is empty.
            work.rmdir()
        if created:
            with suppress(OSError):
                folder.rmdir()


def acquire(path: Path, if_held: str, if_no_locks: str) -> Any:
    """A lock on this file. The texts are for the errors."""
    import filelock

    deadline = time.monotonic() + _SECONDS_TO_WAIT_FOR_LOCK
    lock = filelock.FileLock(path)
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
            return lock
        except (filelock.Timeout, FileNotFoundError, FileExistsError):
            # A conversion that is ending removes the work folder, so make it again each time.
            if time.monotonic() > deadline:
                raise ShardLoaderError(if_held) from None
            time.sleep(0.05)
        except (NotImplementedError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise
            raise ShardLoaderError(
                f"The file system of {path.parent} has no locks. {if_no_locks}"
            ) from None
