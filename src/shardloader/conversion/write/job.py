"""Carry out a plan: decide what is left to do, do it, and write the manifest."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from shardloader.conversion import summary
from shardloader.conversion.messages import log, progress_bar, refusal, warn
from shardloader.conversion.plan.plan import ConversionPlan, FileSamples
from shardloader.conversion.run.task import TaskRunner
from shardloader.conversion.settings import ConversionSettings, differences
from shardloader.conversion.summary import Summary
from shardloader.conversion.write import folder as output
from shardloader.conversion.write.shard import CheckTask, ShardResult, ShardTask, Workspace
from shardloader.errors import FormatError, ShardLoaderError, SourceError
from shardloader.shards.manifest import Manifest
from shardloader.shards.writer import unify
from shardloader.sizes import format_size
from shardloader.sources.layouts.cases import Problem

# Up to this size, a tree with bad headers is also decoded, so that one run lists every fault.
_QUICK_TO_DECODE = 2_000_000_000
_DISK_FULL = (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC))


@dataclass(frozen=True)
class Conversion:
    """`root` is None for a Python source."""

    root: Path | None
    folder: Path
    settings: ConversionSettings
    overwrite: bool
    skip: bool

    def run(
        self,
        plan: ConversionPlan,
        runner: TaskRunner,
        stream: Callable[[Workspace], list[ShardResult]] | None = None,
    ) -> Summary:
        """Write the plan's shards, or those that `stream` makes from a source without a plan."""
        if not output.has_leftovers(self.folder) and (done := self._already_done(plan)):
            return done
        if plan.problems and not self.skip:
            raise self._refusal(plan, runner)
        try:
            with output.locked(self.folder) as out:
                if done := self._already_done(plan):
                    return done
                record = {"source": self.root and str(self.root), **self.settings.to_json()}
                workspace = out.begin(record, self.overwrite)
                outcomes = self._write(plan, runner, out, workspace)
                manifest = self._manifest(
                    plan, outcomes + (stream(workspace) if stream else []), workspace
                )
                out.commit(workspace, manifest)
        except OSError as error:
            if self.root is None and error.errno not in _DISK_FULL:
                raise  # It may well come from the user's own iterable.
            cause = os.strerror(error.errno) if error.errno else error
            raise ShardLoaderError(
                f"Cannot write to {self.folder}: {cause}. Finished shards are kept; make room or "
                "fix the permissions, and run the same command again."
            ) from error
        return summary.of_manifest(self.folder, manifest, "converted", plan)

    def _already_done(self, plan: ConversionPlan) -> Summary | None:
        """Raises unless a finished output may be replaced, or is just what was asked for."""
        if self.overwrite or not output.has_manifest(self.folder):
            return None
        try:
            manifest = Manifest.load(self.folder)
        except FormatError as error:
            raise FormatError(f"{error} To replace it, pass --overwrite.") from None
        done = summary.of_manifest(self.folder, manifest, "unchanged", plan)
        if changes := differences(manifest.settings, self.settings.to_json()):
            reason = f"its settings differ ({'; '.join(changes)})"
        elif "fingerprint" not in plan.source:
            reason = "there is no telling whether this source or transform has changed"
        elif manifest.source.get("fingerprint") != plan.source["fingerprint"]:
            reason = f"the source{' or transform' * bool(self.settings.transform)} has changed"
        elif broken := [s.file for s in manifest.shards if _size(self.folder / s.file) != s.nbytes]:
            reason = f"{broken[0]} is missing or has the wrong size"
        elif done.skipped and not self.skip:
            raise refusal([Problem(*entry) for entry in done.skipped])
        else:
            return done
        raise ShardLoaderError(
            f"{self.folder} already holds a conversion, and {reason}. Pass --overwrite to "
            "replace it, or choose another place with -o."
        )

    def _refusal(self, plan: ConversionPlan, runner: TaskRunner) -> SourceError:
        if plan.nbytes + sum(recipe.nbytes for recipe in plan.leftovers) > _QUICK_TO_DECODE:
            return refusal(
                plan.problems,
                "Only headers were read so far. Fix these, or pass --on-error skip to convert "
                "the rest.",
            )
        tasks = [CheckTask(shard.samples) for shard in plan.shards]
        tasks += [CheckTask(FileSamples([recipe])) for recipe in plan.leftovers]
        with progress_bar("checking", sum(task.steps for task in tasks), "samples") as advance:
            found = runner.run(tasks, advance)
        return refusal(sorted(plan.problems + [problem for some in found for problem in some]))

    def _write(
        self,
        plan: ConversionPlan,
        runner: TaskRunner,
        out: output.OutputFolder,
        workspace: Workspace,
    ) -> list[ShardResult]:
        outcomes = {
            shard.file: outcome
            for shard in plan.shards
            if (outcome := workspace.finished(shard)) and (self.skip or not outcome.problems)
        }
        if (stale := out.discard_except(workspace, outcomes.keys())) and self.root:
            warn([f"{self.folder}: the source or settings changed, so {stale} shards are redone."])
        if outcomes:
            log.info("resuming: %s of %s shards are finished", len(outcomes), len(plan.shards))
        todo = [shard for shard in plan.shards if shard.file not in outcomes]
        if not todo:
            return [outcomes[shard.file] for shard in plan.shards]
        needed = plan.likely_bytes(sum(shard.nbytes for shard in todo), self.settings.codec)
        try:
            output.check_space(self.folder, needed)
        except ShardLoaderError as error:
            if plan.exact:
                raise
            warn([f"By a rough estimate: {error}"])
        tasks = [
            ShardTask(shard, workspace, self.settings.preprocess, self.skip, self.settings.codec)
            for shard in todo
        ]
        total = sum(task.steps for task in tasks)
        log.info("converting %s samples, about %s", f"{total:,}", format_size(needed))
        with progress_bar("converting", total, "samples") as advance:
            results = runner.run(tasks, advance)
        outcomes.update(zip((shard.file for shard in todo), results, strict=True))
        return [outcomes[shard.file] for shard in plan.shards]

    def _manifest(
        self, plan: ConversionPlan, outcomes: Sequence[ShardResult], workspace: Workspace
    ) -> Manifest:
        late = [problem for outcome in outcomes for problem in outcome.problems]
        problems = plan.problems + late
        written = [outcome.written for outcome in outcomes if outcome.written]
        if problems and not self.skip:
            raise refusal(problems)
        if not written:
            if problems:
                raise refusal(problems, "That leaves no sample to convert.")
            raise SourceError("The source has no samples.")
        warn(f"skipped: {problem.message}" for problem in problems)
        fields, shards = unify(workspace.home, written)
        source = dict(plan.source)
        if late:
            source.pop("class_counts", None)  # They were counted before decoding.
        if problems:
            # Shards get shared, so they do not tell where the source lay.
            prefix = f"{self.root}{os.sep}" if self.root else ""
            source["skipped"] = [
                {"key": key, "reason": message.replace(prefix, "")} for key, message in problems
            ]
        settings = self.settings.to_json()
        return Manifest(self.settings.to, fields, shards, plan.classes, settings, source)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.exists() else None
