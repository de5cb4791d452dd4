"""Write to a URL: copy what is there to a staging folder, change it, and upload what is new.

    STAGING/shardloader-upload-HASH/
        lock
        begun       which command began this, and on which manifest
        replaced    the files of the versions before, until the URL has lost them
        shards/     an ordinary output folder

Uploading the manifest is the only commit, just as renaming it is on a disk.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import xxhash

from shardloader.conversion.messages import log, progress_bar
from shardloader.conversion.settings import local_path
from shardloader.conversion.summary import Summary
from shardloader.conversion.write import folder as output
from shardloader.errors import FormatError, NoSpace, ShardLoaderError
from shardloader.shards.files import checksum
from shardloader.shards.manifest import MANIFEST_NAME, Manifest, Shard, TableEntry
from shardloader.storage.copies import download
from shardloader.storage.locations import Location, open_store, url_of
from shardloader.storage.stores import make_private_folder
from shardloader.storage.threads import at_once
from shardloader.storage.urls import UrlStore

_UPLOADS_AT_ONCE = 4  # The client holds up to a whole file in memory for each.

Work = Callable[[Path], Summary]


def destination(
    location: Location | None, staging: Location | None, storage_options: Mapping[str, Any] | None
) -> UrlStore | None:
    """The store to upload to, or None if the output is a folder."""
    if location is None or url_of(location) is None:
        if staging is not None or storage_options:
            raise ValueError("staging and storage_options are for an output that is a URL.")
        return None
    store = open_store(location, storage_options=storage_options)
    assert isinstance(store, UrlStore)
    return store


@dataclass(frozen=True)
class Upload:
    """One command's change to a URL.

    `command` tells it from other commands, and is None if it cannot tell whether its source has
    changed. `reads_shards` says whether it needs the stored voxels, and `overwrite` that it makes
    every file anew.
    """

    store: UrlStore
    staging: Location | None
    command: str | None
    reads_shards: bool
    overwrite: bool = False

    def dry_run(self, work: Work) -> Summary:
        with tempfile.TemporaryDirectory(prefix="shardloader-", dir=self._parent()) as name:
            before, _ = self._inspect()
            self._stage(Path(name), before)
            return self._work_in(Path(name), work)

    def run(self, work: Work) -> Summary:
        before, _ = self._inspect()
        with self._locked() as home:
            folder = home / "shards"
            try:
                done = self._staged_work(home, before, work)
                is_new = output.manifest_bytes(folder) != before
                if is_new or self.overwrite:
                    self._commit(folder, before)
                self._delete_unused(home)
            except BaseException:
                # Keep the staged folder only if it holds work that the next run can go on from.
                if output.manifest_bytes(folder) == before and not output.is_unfinished(folder):
                    shutil.rmtree(folder, ignore_errors=True)
                raise
            shutil.rmtree(folder)
            (home / "replaced").unlink()
        if is_new and done.status == "unchanged":  # An earlier run did all but the upload.
            return replace(done, status="updated" if before else "converted")
        return done

    def _inspect(self) -> tuple[bytes, list[str]]:
        """The manifest, which is empty if there is none, and the names of all files."""
        names = self.store.names()
        text = self.store.read(MANIFEST_NAME) if MANIFEST_NAME in names else b""
        if not output.is_our_manifest(text):
            if others := [name for name in names if not output.is_our_file(name)]:
                raise ShardLoaderError(
                    f"{self.store.path} is not a shard folder (it has {others[0]!r}), so it is "
                    "left alone, even with --overwrite. Choose another place with -o."
                )
            return b"", names
        return text, names

    def _staged_work(self, home: Path, before: bytes, work: Work) -> Summary:
        self._begin(home, before)
        if output.manifest_bytes(home / "shards") != before:
            try:
                return self._work_in(home / "shards", work)
            except ShardLoaderError:
                log.info("the shards that were waiting for their upload are out of date")
            (home / "begun").unlink()
            self._begin(home, before)
        return self._work_in(home / "shards", work)

    def _begin(self, home: Path, before: bytes) -> None:
        """Go on from an earlier run of the same command on the same manifest, or start afresh."""
        folder = home / "shards"
        begun = xxhash.xxh3_128_digest(f"{self.command}".encode() + before)
        with output.explaining_write_errors(home):
            with (home / "replaced").open("a") as file:
                file.writelines(f"{name}\n" for name in output.files_named_in(before))
            is_same = (home / "begun").exists() and (home / "begun").read_bytes() == begun
            is_finished = output.manifest_bytes(folder) != before
            if is_same and folder.exists() and (self.command or not is_finished):
                return
            (home / "begun").unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            self._stage(folder, before)
            (home / "begun").write_bytes(begun)

    def _stage(self, folder: Path, text: bytes) -> None:
        """Where only their sizes matter, empty files stand in for the shards."""
        if not text:
            return
        (folder / MANIFEST_NAME).write_bytes(text)
        try:
            manifest = Manifest.parse(text, MANIFEST_NAME)
        except FormatError:
            return  # The work says so, or replaces it.
        sizes = self._sizes(manifest.files)
        needed = set(manifest.files if self.reads_shards else manifest.table_files)
        wanted = [name for name in sizes if name in needed]
        output.check_space(folder, sum(sizes[name] for name in wanted))
        for name in sizes.keys() - wanted:
            with (folder / name).open("wb") as file:
                file.truncate(sizes[name])
        with progress_bar("downloading", len(wanted), "files") as advance:
            for done, name in enumerate(wanted, 1):
                download(self.store, name, folder)
                advance(done)

    def _work_in(self, folder: Path, work: Work) -> Summary:
        try:
            return replace(work(folder), path=self.store.path)
        except ShardLoaderError as error:
            if isinstance(error, NoSpace) or isinstance(error.__cause__, OSError):
                message = f"{error} The shards wait there for their upload; --staging moves that."
            else:
                message = str(error).replace(str(folder), self.store.path)
            error.args = (message,)
            raise

    def _commit(self, folder: Path, before: bytes) -> None:
        manifest = Manifest.load(folder)
        entries: list[Shard | TableEntry] = [*manifest.shards, *filter(None, [manifest.table])]
        sizes = self._sizes(manifest.files)
        # A name stands for its bytes. But --overwrite is also how a damaged object is mended.
        distrusted = output.files_named_in(before) if self.overwrite else set()
        todo = [e for e in entries if sizes.get(e.file) != e.nbytes or e.file in distrusted]
        if len(todo) < len(entries):
            log.info("%s of %s files are uploaded already", len(entries) - len(todo), len(entries))
        with progress_bar("uploading", len(todo), "files") as advance:
            for first in range(0, len(todo), _UPLOADS_AT_ONCE):
                some = todo[first : first + _UPLOADS_AT_ONCE]
                at_once([partial(self._upload, folder, entry) for entry in some])
                advance(first + len(some))
        now, names = self._inspect()
        if now != before or not set(manifest.files).issubset(names):
            raise ShardLoaderError(
                f"Another writer has changed {self.store.path} meanwhile, so this change was not "
                "made. Run the command again."
            )
        self.store.upload(folder / MANIFEST_NAME, MANIFEST_NAME)

    def _upload(self, folder: Path, entry: Shard | TableEntry) -> None:
        path = folder / entry.file
        if not path.exists() or checksum(path) != entry.checksum:
            (folder.parent / "begun").unlink(missing_ok=True)
            raise FormatError(f"{path} was damaged before its upload. Run the command again.")
        self.store.upload(path, entry.file)

    def _delete_unused(self, home: Path) -> None:
        now, names = self._inspect()
        if now != output.manifest_bytes(home / "shards"):
            return  # Another writer's files are not ours to judge.
        replaced = set((home / "replaced").read_text().split())
        ours = {name for name in names if name in replaced or output.is_our_file(name)}
        at_once([partial(self.store.remove, name) for name in ours - output.files_named_in(now)])

    def _sizes(self, wanted: list[str]) -> dict[str, int]:
        """Of those files that are there."""
        present = sorted(set(wanted).intersection(self.store.names()))
        statuses = at_once([partial(self.store.status, name) for name in present])
        return {name: status.nbytes for name, status in zip(present, statuses, strict=True)}

    def _parent(self) -> Path:
        parent = local_path(self.staging or tempfile.gettempdir())
        with output.explaining_write_errors(parent):
            parent.mkdir(parents=True, exist_ok=True)
        return parent

    @contextmanager
    def _locked(self) -> Iterator[Path]:
        name = xxhash.xxh3_64_hexdigest(f"{Path.home()} {self.store.path}".encode())
        home = self._parent() / f"shardloader-upload-{name}"
        with output.explaining_write_errors(home):
            make_private_folder(home)
            lock = output.acquire(
                home / "lock",
                f"Another command is writing to {self.store.path}. Wait for it to end.",
                "Give --staging a folder on a local disk.",
            )
        try:
            yield home
        finally:
            replaced = home / "replaced"
            has_files_to_delete = replaced.exists() and replaced.stat().st_size > 0
            if not ((home / "shards").exists() or has_files_to_delete):
                shutil.rmtree(home, ignore_errors=True)
            lock.release()
