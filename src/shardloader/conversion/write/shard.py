"""Write one shard. The same task runs in a local worker, on an executor or on Dask."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardloader.conversion.plan.plan import FileSamples, PlannedShard, UnreadSamples
from shardloader.conversion.preprocess.finishing import check_form, finish
from shardloader.conversion.preprocess.steps import Preprocess
from shardloader.conversion.run.task import Attempt, crash_message
from shardloader.conversion.write.picture_files import with_picture_files
from shardloader.errors import ShardLoaderError, SourceError
from shardloader.shards.writer import ShardWriter, Written
from shardloader.sources.formats.item import Kind
from shardloader.sources.layouts.cases import Problem

RECEIPT_SUFFIX = ".receipt"


@dataclass(frozen=True)
class ShardResult:
    written: Written | None
    problems: list[Problem]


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

    def deliver(self, outcome: ShardResult, fingerprint: str | None) -> None:
        """The receipt comes first, so that no shard under its final name is ever without one."""
        assert outcome.written is not None
        self.check()
        name = outcome.written.shard.file
        receipt = {
            "fingerprint": fingerprint,
            "modified": (self.work / name).stat().st_mtime_ns,
            "written": outcome.written.to_json(),
            "problems": outcome.problems,
        }
        (self.work / (name + RECEIPT_SUFFIX)).write_text(json.dumps(receipt))
        (self.work / name).replace(self.home / name)

    def finished(self, shard: PlannedShard) -> ShardResult | None:
        """What an earlier run made of this very shard, if the file is as it was left."""
        with suppress(OSError, KeyError, TypeError, ValueError):
            receipt = json.loads((self.work / (shard.file + RECEIPT_SUFFIX)).read_bytes())
            written, stat = Written.from_json(receipt["written"]), (self.home / shard.file).stat()
            expected = (receipt["fingerprint"], written.shard.nbytes, receipt["modified"])
            if shard.fingerprint and expected == (
                shard.fingerprint,
                stat.st_size,
                stat.st_mtime_ns,
            ):
                return ShardResult(written, [Problem(*entry) for entry in receipt["problems"]])
        return None


@dataclass(frozen=True)
class ShardTask:
    """With `skip`, bad samples are left out. Without, the shard is dropped, but all are found."""

    shard: PlannedShard
    workspace: Workspace
    preprocess: Preprocess | None
    skip: bool
    codec: str | None

    @property
    def steps(self) -> int:
        return len(self.shard.samples)

    def __call__(self, attempt: Attempt) -> ShardResult:
        self.workspace.check()
        shard, problems = self.shard, []
        path = self.workspace.work / shard.file
        with ShardWriter(path, shard.fields, shard.split, self.codec) as writer:
            for step in range(self.steps):
                try:
                    self._store(step, attempt, writer)
                except SourceError as error:
                    attempt.mark(~step)
                    if not self.skip and not isinstance(shard.samples, FileSamples):
                        raise  # A dataset's bug would otherwise be listed once per sample.
                    problems.append(Problem(shard.samples.name(step)[0], str(error)))
            if not writer.samples or (problems and not self.skip):
                return ShardResult(None, problems)
            outcome = ShardResult(writer.finish(), problems)
        self.workspace.deliver(outcome, shard.fingerprint)
        return outcome

    def _store(self, step: int, attempt: Attempt, writer: ShardWriter) -> None:
        sample, kind = _load(self.shard.samples, step, attempt)
        try:
            sample = finish(sample, kind, self.preprocess, attempt.user.transform)
            attempt.mark(~step)
            check_form(sample, self.shard.form)
            if self.codec and isinstance(self.shard.samples, FileSamples):
                sample = with_picture_files(sample, self.shard.samples.recipes[step])
            writer.add(sample)
        except SourceError as error:
            raise SourceError(f"{self.shard.samples.name(step)[1]}: {error}") from error.__cause__


@dataclass(frozen=True)
class CheckTask:
    """Decodes samples and keeps nothing, to find the faults that headers do not show."""

    samples: UnreadSamples

    @property
    def steps(self) -> int:
        return len(self.samples)

    def __call__(self, attempt: Attempt) -> list[Problem]:
        problems = []
        for step in range(self.steps):
            try:
                _load(self.samples, step, attempt)
            except SourceError as error:
                problems.append(Problem(self.samples.name(step)[0], str(error)))
        return problems


def _load(samples: UnreadSamples, step: int, attempt: Attempt) -> tuple[Any, Kind | None]:
    if step in attempt.crashed:
        raise SourceError(crash_message(samples.name(step)[1], attempt.crashed[step]))
    attempt.mark(step)
    return samples.load(step, attempt.user)
