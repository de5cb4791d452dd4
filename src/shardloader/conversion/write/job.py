"""Carry out a conversion: decide what is left to do, do it, and commit the result."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shardloader.cohort import cells
from shardloader.cohort.cells import SAMPLE_HASH
from shardloader.cohort.changes import Changes
from shardloader.cohort.withdrawals import Withdrawals
from shardloader.conversion import summary
from shardloader.conversion.messages import log, progress_bar, refusal, warn
from shardloader.conversion.plan.plan import ConversionPlan, Source
from shardloader.conversion.preprocess.finishing import doubts_about
from shardloader.conversion.previous_version import Previous, PreviousVersion
from shardloader.conversion.run.task import TaskRunner
from shardloader.conversion.settings import ConversionSettings, differences, obstacles_to_update
from shardloader.conversion.summary import Summary
from shardloader.conversion.write import folder as output
from shardloader.conversion.write import freshness, migration
from shardloader.conversion.write.next_version import NextVersion, commit
from shardloader.conversion.write.shard import CheckTask, ShardRules, ShardTask
from shardloader.conversion.write.stream import write_iterables
from shardloader.conversion.write.workspace import ShardResult
from shardloader.errors import OVERWRITE, FormatError, ShardLoaderError, SourceError
from shardloader.roles.guess import require_fields
from shardloader.shards.quality import count_findings
from shardloader.sizes import format_size
from shardloader.sources.layouts.cases import Problem

# Up to this size, a tree with bad headers is also decoded, so that one run lists every fault.
_QUICK_TO_DECODE = 2_000_000_000


@dataclass(frozen=True)
class Conversion:
    source: Source
    folder: Path
    settings: ConversionSettings
    overwrite: bool
    update: bool
    prune: bool
    skip: bool

    def dry_run(self) -> Summary:
        job = self if self.update else replace(self, overwrite=True)
        previous = job._previous(output.manifest_bytes(self.folder))
        plan = self.source.plan(previous)
        try:
            output.check_space(self.folder, plan.likely_bytes(plan.nbytes, self.settings.codec))
        except ShardLoaderError as error:
            warn([str(error)])
        warn(doubts_about(plan.forecast, plan.finisher.steps))
        return summary.of_plan(self.folder, plan, previous, self.settings)

    def run(self, runner: TaskRunner) -> Summary:
        """Planning takes no lock, so that a folder that is up to date may be read-only."""
        seen = output.manifest_bytes(self.folder)
        previous, plan, done = self._planned(seen, runner)
        if done and not output.has_leftovers(self.folder):
            return done
        # Any other OSError may well come from the user's own iterable.
        explaining = output.explaining_write_errors(self.folder, only_full_disk=bool(plan.streams))
        with explaining, output.locked(self.folder) as out:
            if (now := output.manifest_bytes(self.folder)) != seen:  # Another run has finished.
                previous, plan, done = self._planned(now, runner)
            return done or self._convert(plan, previous, out, runner)

    def _previous(self, manifest: bytes) -> Previous:
        """Raises unless the folder may be replaced or updated, or might be up to date."""
        if not manifest:
            return Previous()
        withdrawn = Withdrawals.named_in(manifest)
        try:
            version = PreviousVersion.load(self.folder)
        except FormatError as error:
            if output.manifest_bytes(self.folder) != manifest:
                raise ShardLoaderError(
                    f"Another conversion has just changed {self.folder}. Run the command again."
                ) from None
            if not self.overwrite:
                raise FormatError(f"{error} To replace the folder, pass {OVERWRITE}.") from None
            return Previous(self._salvaged(manifest), withdrawn)
        if not self.overwrite:
            self._require_compatible(version.manifest.settings)
            return Previous(version, withdrawn, "prune" if self.prune else "update", self.update)
        return Previous(version, withdrawn)

    def _salvaged(self, manifest: bytes) -> PreviousVersion | None:
        version = PreviousVersion.salvage(self.folder, manifest, self.settings.to_json())
        if version is None and self.settings.deals:
            warn(
                [
                    f"{self.folder} is damaged, and its splits and folds cannot be read. They are "
                    "dealt afresh, which moves subjects if the cohort has ever changed. Stop now "
                    "if you have a copy of the folder. Otherwise train again before you test."
                ]
            )
        if b'"shards"' not in manifest:  # They follow the withdrawals.
            warn(
                [
                    f"The manifest of {self.folder} is cut short. If you have removed subjects "
                    "from it, they may return: remove them again."
                ]
            )
        return version

    def _require_compatible(self, before: dict[str, Any]) -> None:
        now = self.settings.to_json()
        obstacles = obstacles_to_update(before, now)
        if self.update and obstacles:
            raise ShardLoaderError(
                f"{self.folder} cannot be updated with other settings ({'; '.join(obstacles)}). "
                "Leave those out to use the stored ones, and give a transform its stored name. "
                f"To replace the folder, pass {OVERWRITE}."
            )
        if not self.update and (changed := differences(before, now)):
            reason = f"its settings differ ({'; '.join(changed)})"
            raise self._occupied(reason, can_update=not obstacles)

    def _occupied(self, reason: str, *, can_update: bool) -> ShardLoaderError:
        update = "Pass --update to take in the changes. " if can_update else ""
        return ShardLoaderError(
            f"{self.folder} already holds a conversion, and {reason}. {update}To replace it, pass "
            f"{OVERWRITE}. Or choose another place with -o."
        )

    def _planned(
        self, manifest: bytes, runner: TaskRunner
    ) -> tuple[Previous, ConversionPlan, Summary | None]:
        """The third is the result, if there is nothing to do."""
        previous = self._previous(manifest)
        plan = self.source.plan(previous)
        done = self._up_to_date(previous.kept, plan) if previous.kept else None
        if plan.problems and not self.skip and not done:
            raise self._refusal(plan, runner)
        return previous, plan, done

    def _up_to_date(self, version: PreviousVersion, plan: ConversionPlan) -> Summary | None:
        reason, changes = freshness.why_stale(version, plan, self.settings, self.update)
        if reason and self.update:
            return None
        if reason:
            raise self._occupied(reason, can_update=True)
        done = summary.of_manifest(self.folder, version.manifest, "unchanged", plan, changes)
        if done.skipped and not self.skip:
            raise refusal([Problem(*entry) for entry in done.skipped])
        if self.settings.transform:
            log.info("%s", freshness.NOT_WATCHED)
        return done

    def _refusal(self, plan: ConversionPlan, runner: TaskRunner) -> SourceError:
        leftover_bytes = sum(one.nbytes for samples in plan.leftovers for one in samples.recipes)
        if plan.nbytes + leftover_bytes > _QUICK_TO_DECODE:
            return refusal(
                plan.problems,
                "Only headers were read so far. Fix these, or pass --on-error skip to convert "
                "the rest.",
            )
        tasks = [CheckTask(shard.samples) for shard in plan.shards]
        tasks += [CheckTask(samples) for samples in plan.leftovers]
        with progress_bar("checking", sum(task.steps for task in tasks), "samples") as advance:
            found = runner.run(tasks, advance)
        return refusal(sorted(plan.problems + [problem for own in found for problem in own]))

    def _convert(
        self, plan: ConversionPlan, previous: Previous, out: output.OutputFolder, runner: TaskRunner
    ) -> Summary:
        record = {"source": self.source.path or None, **self.settings.to_json()}
        workspace = out.begin(record, self.overwrite)
        # A plan that knows its samples has left the withdrawn out already.
        withdrawn = Withdrawals() if plan.cohort else previous.withdrawn
        settings = replace(self.settings, transform=None)
        rules = ShardRules(workspace, settings, plan.finisher, self.skip, withdrawn)
        results = self._write(plan, rules, out, runner)
        transform = self.settings.transform
        results += write_iterables(plan.streams, rules, transform, previous.first_number)
        next_version, changes = self._next_version(plan, previous, results)
        manifest = commit(migration.linked(next_version, previous), out, workspace, runner)
        warn(doubt for result in results for doubt in result.doubts)
        warn(doubts_about(manifest.fields, plan.finisher.steps))
        _warn_of_moves(changes)
        if previous.kept:
            changes.migrated = previous.kept.needs_migration
            made = summary.of_manifest(self.folder, manifest, "updated", plan, changes)
        else:
            made = summary.of_manifest(self.folder, manifest, "converted", plan)
        return replace(made, findings=count_findings(next_version.table))

    def _write(
        self, plan: ConversionPlan, rules: ShardRules, out: output.OutputFolder, runner: TaskRunner
    ) -> list[ShardResult]:
        results = {
            shard.number: result
            for shard in plan.shards
            if (result := rules.workspace.finished(shard.number, shard.shard_hash))
            and (self.skip or not result.problems)
        }
        out.delete_unused(spare={r.written.shard.file for r in results.values() if r.written})
        if results:
            log.info("resuming: %s of %s shards are finished", len(results), len(plan.shards))
        if todo := [shard for shard in plan.shards if shard.number not in results]:
            needed = plan.likely_bytes(sum(shard.nbytes for shard in todo), self.settings.codec)
            try:
                output.check_space(self.folder, needed)
            except ShardLoaderError as error:
                if plan.exact:
                    raise
                warn([f"By a rough estimate: {error}"])
            tasks = [ShardTask(shard, rules) for shard in todo]
            total = sum(task.steps for task in tasks)
            log.info("converting %s samples, about %s", f"{total:,}", format_size(needed))
            with progress_bar("converting", total, "samples") as advance:
                finished = runner.run(tasks, advance)
            results.update(zip((shard.number for shard in todo), finished, strict=True))
        return [results[shard.number] for shard in plan.shards]

    def _next_version(
        self, plan: ConversionPlan, previous: Previous, results: Sequence[ShardResult]
    ) -> tuple[NextVersion, Changes]:
        problems = plan.problems + [problem for result in results for problem in result.problems]
        if problems and not self.skip:
            raise refusal(problems)
        written, kept = [result.written for result in results if result.written], previous.kept
        read = cells.joined(result.cells for result in results)
        found = dict.fromkeys(name for result in results for name in result.names)
        try:
            table, changes, leaving = self.source.outcome(
                plan, previous, read, found, bool(problems)
            )
        except SourceError as error:
            raise refusal(problems, str(error)) if problems else error from None
        if not table.num_rows:
            raise _nothing_left(problems)
        warn(f"skipped: {problem.message}" for problem in problems)
        # A field that the workers left out of the shards has gone into the table.
        moved = [n for r in results if r.written for n in r.names if n not in r.written.fields]
        always = [name for name in kept.table_fields if name in ("key", "label")] if kept else []
        planned = () if self.settings.transform else plan.fields
        names = [*planned, *previous.fields, *found]
        # Only now is it known what a transform makes, or what the last part of a stream has.
        if not kept and (plan.fields or not (self.settings.transform and self.settings.preprocess)):
            require_fields(self.settings.roles, dict.fromkeys([*names, *plan.fields]))
        withdrawn = previous.withdrawn.digests.union(plan.source.get("withdrawn", ()))
        source = plan.source | {
            "skipped": self._skipped(plan, problems),
            "withdrawn": sorted(withdrawn),
        }
        if self.settings.deals:
            source["former_subjects"] = previous.dealer(self.settings).remembered(leaving, table)
        new_keys = {edit.after for edit in changes.edited.get("key", ())}
        next_version = NextVersion(
            table=table,
            shards=[*(kept.shards if kept else ()), *written],
            origin=self.folder,
            table_fields=list(dict.fromkeys([*plan.table_fields, *moved, *always])),
            names=list(dict.fromkeys(names)),
            container=self.settings.to,
            codec=self.settings.codec,
            classes=plan.classes,
            settings=self.settings.to_json(),
            source={name: value for name, value in source.items() if value},
            hints=plan.finisher.judge.hints.filled_from(previous.fields),
            settled=previous.fields,
            renamed=new_keys.difference(changes.redone),
        )
        return next_version, changes

    def _skipped(self, plan: ConversionPlan, problems: Sequence[Problem]) -> list[dict[str, str]]:
        # Shards get shared, so they do not tell where the source lay.
        prefix = self.source.path and self.source.path + os.sep
        entries = plan.cohort.entries if problems and plan.cohort else []
        hashes = {entry.key: entry.row.get(SAMPLE_HASH) for entry in entries if entry.to_write}
        return [
            {"key": key, "reason": message.replace(prefix, "")}
            | ({"stamp": sample_hash} if (sample_hash := hashes.get(key)) else {})
            for key, message, _ in problems
        ]


def _nothing_left(problems: Sequence[Problem]) -> SourceError:
    if problems:
        return refusal(problems, "That leaves no sample to convert.")
    return SourceError("The source has no samples.")


def _warn_of_moves(changes: Changes) -> None:
    for column in ("split", "fold"):
        if moves := [edit for edit in changes.edited.get(column, ()) if None not in edit]:
            key, before, after = moves[0]
            others = f", and so are {len(moves) - 1:,} more" if len(moves) > 1 else ""
            warn(
                [
                    f"{key} is in another {column} than before ({before}, now {after}){others}. "
                    "Do not test a model on what it was trained on."
                ]
            )
