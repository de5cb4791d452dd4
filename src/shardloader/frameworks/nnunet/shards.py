"""Keep shards of nnU-Net's preprocessed cases: made once, and again when those change.

NAME-STATE.shards        STATE stands for the codec, and the sizes and times of the files
NAME-STATE.TOKEN.use     locked by a training that reads those shards, so that they stay
NAME.lock                locked by whoever converts or deletes
"""

from __future__ import annotations

import os
import secrets
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import xxhash
from filelock import FileLock, Timeout

from shardloader.conversion import convert
from shardloader.errors import FormatError, SourceError
from shardloader.frameworks.nnunet.cases import LAYOUT, ROLES, Cases
from shardloader.shards.audit import require_every_shard
from shardloader.shards.folder import ShardFolder
from shardloader.sizes import format_size


@dataclass(frozen=True)
class Storage:
    """for_nnunet's keywords."""

    folder: str | os.PathLike[str] | None = None
    compress: bool = False
    codec: Literal["zstd", "lz4"] | None = None


class CaseShards:
    """Makes `folder` if need be. No other training deletes it while this object lives."""

    def __init__(
        self, cases: Cases, storage: Storage, jobs: int, say: Callable[[str], None]
    ) -> None:
        home = Path(storage.folder) if storage.folder else cases.folder.parent / "shardloader"
        codec: Any = storage.codec or ("zstd" if storage.compress else None)
        # Without the roots of the paths, so that a dataset can be moved with its shards.
        origin = cases.folder.parts[-2:], cases.previous and cases.previous.parts[-3:]
        self._name = f"{cases.folder.name}-{_digest(origin)}"
        self.folder = home / f"{self._name}-{_digest([LAYOUT, codec, *cases.stamps()])}.shards"
        self._use = FileLock(self.folder.with_suffix(f".{secrets.token_hex(4)}.use"))
        try:
            home.mkdir(parents=True, exist_ok=True)
            held = self._lock(say)
        except OSError as error:
            if _is_whole(self.folder):  # Somebody else's, which may be read all the same.
                return
            raise SourceError(
                f"The shards cannot be written to {home}: {error.strerror}. Choose another place "
                "with --shards (in Python, shards=)."
            ) from None
        with held:
            self._delete_unused()
            if not _is_whole(self.folder):
                size = f"{'less than' if codec else 'about'} {format_size(cases.plain_bytes())}"
                say(
                    f"shardloader is converting {len(cases)} cases to {self.folder}. That takes "
                    f"{size} of disk, and is done once."
                )
                shutil.rmtree(self.folder, ignore_errors=True)
                convert(cases, self.folder, roles=ROLES, codec=codec, jobs=jobs)
            self._use.acquire()

    @property
    def nbytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.iterdir() if file.is_file())

    def _lock(self, say: Callable[[str], None]) -> Any:
        lock = FileLock(self.folder.with_name(f"{self._name}.lock"))
        try:
            return lock.acquire(timeout=1)
        except Timeout:
            say(f"shardloader is waiting for another process to make {self.folder}.")
            return lock.acquire()

    def _delete_unused(self) -> None:
        """Older states of these cases, and the marks of trainings that have ended."""
        files = [one for one in self.folder.parent.iterdir() if one.name.startswith(self._name)]
        wanted = {self.folder.stem}
        for mark in (file for file in files if file.suffix == ".use"):
            try:
                FileLock(mark).acquire(timeout=0).lock.release()
            except OSError:  # It is locked, or another user's.
                wanted.add(Path(mark.stem).stem)
            else:
                with suppress(OSError):
                    mark.unlink()
        for folder in files:
            if folder.suffix == ".shards" and folder.stem not in wanted:
                shutil.rmtree(folder, ignore_errors=True)


def _is_whole(folder: Path) -> bool:
    """Scratch disks are purged file by file."""
    try:
        require_every_shard(ShardFolder(folder))
    except (FormatError, OSError):
        return False
    return True


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(repr(value).encode())[:10]
