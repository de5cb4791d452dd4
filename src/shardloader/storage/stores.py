"""Store: the files of one shard folder, on a mounted disk or behind a URL."""

from __future__ import annotations

import os
import stat
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from shardloader.errors import FormatError, StorageError


@dataclass(frozen=True)
class CacheOptions:
    """What the user asked of the node cache. None stands for the default."""

    folder: Path | None = None
    nbytes: int | None = None


class StoredFile(Protocol):
    """What a manifest says of one file. Format 1 has no page checksums."""

    @property
    def file(self) -> str: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def checksum(self) -> str: ...
    @property
    def page_checksums(self) -> str | None: ...


class FileStatus(NamedTuple):
    nbytes: int
    version: str  # Differs once the file has been written again. Empty if the store cannot tell.


class Store(ABC):
    """A missing file raises FileNotFoundError, and any other failure StorageError.

    Attributes:
        path: The folder's path, or its URL. It holds no credential.
        folder: The folder's path if it is on a mounted disk, and otherwise None.
        cache: The cache through which shards are read, or None to read them in place.
    """

    path: Path | str
    folder: Path | None = None
    cache: CacheOptions | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    @abstractmethod
    def describe(self, name: str) -> str:
        """A file's path or URL, for messages."""

    @abstractmethod
    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        """Fewer bytes come back if the file ends before `stop`."""

    @abstractmethod
    def status(self, name: str) -> FileStatus: ...

    @abstractmethod
    def names(self) -> list[str]:
        """What the folder holds. A folder that does not exist holds nothing."""

    def checked_status(self, file: StoredFile) -> FileStatus:
        """Raises FormatError unless the file is there and has its size."""
        try:
            status = self.status(file.file)
        except FileNotFoundError:
            raise missing_file(self.describe(file.file)) from None
        if status.nbytes != file.nbytes:
            reason = f"it has {status.nbytes} bytes and not {file.nbytes}"
            raise replaced_file(self.describe(file.file), reason)
        return status


class FolderStore(Store):
    folder: Path

    def __init__(self, folder: Path, cache: CacheOptions | None = None) -> None:
        self.path = self.folder = folder
        self.cache = cache

    def describe(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def read(self, name: str, start: int = 0, stop: int | None = None) -> bytes:
        try:
            with open(self.describe(name), "rb") as file:
                file.seek(start)
                return file.read(-1 if stop is None else stop - start)
        except OSError as error:
            raise self._explained(name, error) from None

    def status(self, name: str) -> FileStatus:
        try:
            status = os.stat(self.describe(name))
        except OSError as error:
            raise self._explained(name, error) from None
        return FileStatus(status.st_size, str(status.st_mtime_ns))

    def names(self) -> list[str]:
        return sorted(os.listdir(self.folder)) if self.folder.is_dir() else []

    def _explained(self, name: str, error: OSError) -> Exception:
        if isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError):
            return FileNotFoundError(self.describe(name))
        return StorageError(
            f"{self.describe(name)} cannot be read ({error.strerror}). Check its permissions, and "
            "that its file system is mounted."
        )


def missing_file(path: str) -> FormatError:
    return FormatError(
        f"{path} is missing. If the folder was updated meanwhile, open it again. "
        "Otherwise copy or convert it again."
    )


def replaced_file(path: str, reason: str) -> FormatError:
    return FormatError(
        f"{path} is not the file that the manifest describes: {reason}. If it was "
        "replaced meanwhile, open the folder again. Otherwise copy or convert it again."
    )


def make_private_folder(folder: Path) -> None:
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    is_ours = sys.platform == "win32" or status.st_uid == os.getuid()
    if not (is_ours and stat.S_ISDIR(status.st_mode)):
        raise StorageError(
            f"{folder} is a link, or belongs to another user, so it cannot be kept private. "
            f"Remove it, or choose another folder than {folder.parent}."
        )
    if status.st_mode & 0o077:
        folder.chmod(0o700)
