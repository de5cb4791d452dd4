"""Where tasks write their shards, and the receipts from which a later run resumes."""

from __future__ import annotations

import json
import secrets
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

import shardloader
from shardloader.conversion.plan.hashes import digest
from shardloader.errors import ShardLoaderError
from shardloader.shards.files import checksum
from shardloader.shards.manifest import SUFFIXES
from shardloader.shards.writer import WrittenShard
from shardloader.sources.layouts.cases import Problem

RECEIPT_SUFFIX = ".receipt"


@dataclass(frozen=True)
class ShardResult:
    """`cells` has a row for each stored sample, and `names` lists their fields in order."""

    written: WrittenShard | None
    problems: list[Problem] = field(default_factory=list)
    cells: pa.Table = field(default_factory=lambda: pa.table({}))
    names: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Workspace:
    """Shards are written in `work` and moved to `home` when finished.

    The file `claim` exists while this conversion owns the folder.
    """

    work: Path
    home: Path
    claim: Path

    def check(self) -> None:
        if not self.claim.exists():
            raise ShardLoaderError(
                f"{self.claim} is gone: another conversion has taken over, or this worker does "
                "not share the file system. Workers must see both folders at the same paths."
            )

    def draft(self, number: int, container: str) -> Path:
        """Where to write a shard. Each attempt has its own place, as an old one may still run."""
        return self.work / f"shard-{number:05d}.{secrets.token_hex(4)}{SUFFIXES[container]}"

    def deliver(self, result: ShardResult, number: int, shard_hash: str | None) -> ShardResult:
        """Name a finished shard after its bytes, and move it home."""
        assert result.written is not None
        shard = result.written.shard
        draft = self.work / shard.file
        if not self.claim.exists():
            draft.unlink(missing_ok=True)
            self.check()
        final = self.home / f"shard-{number:05d}-{shard.checksum.partition(':')[2]}{draft.suffix}"
        if final.exists() and checksum(final) == shard.checksum:
            draft.unlink()  # A running job may have that file open.
        else:
            draft.replace(final)
        written = replace(result.written, shard=replace(shard, file=final.name))
        if shard_hash:
            notes = {
                "modified": final.stat().st_mtime_ns,
                "written": written.to_json(),
                "problems": result.problems,
                "names": result.names,
                "doubts": result.doubts,
            }
            table = result.cells.replace_schema_metadata({"notes": json.dumps(notes)})
            path = self._receipt(number, shard_hash)
            with path.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
                writer.write_table(table)
        return replace(result, written=written)

    def finished(self, number: int, shard_hash: str | None) -> ShardResult | None:
        """What an earlier run made of this very shard, if the file is as it was left."""
        return _read_receipt(self._receipt(number, shard_hash), self.home) if shard_hash else None

    @staticmethod
    def finished_files(work: Path, home: Path) -> set[str]:
        results = (_read_receipt(path, home) for path in work.glob(f"*{RECEIPT_SUFFIX}"))
        return {result.written.shard.file for result in results if result and result.written}

    def _receipt(self, number: int, shard_hash: str) -> Path:
        name = digest([number, shard_hash, shardloader.__version__])
        return self.work / (name + RECEIPT_SUFFIX)


def _read_receipt(path: Path, home: Path) -> ShardResult | None:
    with suppress(OSError, KeyError, TypeError, ValueError):
        table = pa.ipc.open_file(pa.py_buffer(path.read_bytes())).read_all()
        notes: dict[str, Any] = json.loads(table.schema.metadata[b"notes"])
        written = WrittenShard.from_json(notes["written"])
        stat = (home / written.shard.file).stat()
        if (stat.st_size, stat.st_mtime_ns) == (written.shard.nbytes, notes["modified"]):
            problems = [Problem(*entry) for entry in notes["problems"]]
            cells = table.replace_schema_metadata()
            return ShardResult(written, problems, cells, notes["names"], notes["doubts"])
    return None
