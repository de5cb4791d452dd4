"""Write one shard. The same task runs in a local worker, on an executor or on Dask."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from shardloader.cohort import cells
from shardloader.cohort.cells import Row
from shardloader.cohort.subjects import subject_ids_of_sample
from shardloader.cohort.withdrawals import Withdrawals
from shardloader.conversion.plan.plan import FileSamples, PlannedShard, UnreadSamples
from shardloader.conversion.plan.recipes import Recipe
from shardloader.conversion.preprocess.finishing import (
    Finished,
    Finisher,
    check_form,
    form_of,
    with_indexes,
)
from shardloader.conversion.run.task import Attempt, Transform
from shardloader.conversion.settings import ConversionSettings
from shardloader.conversion.write.picture_files import with_picture_files
from shardloader.conversion.write.workspace import ShardResult, Workspace
from shardloader.errors import SourceError
from shardloader.shards.quality import quick_figures
from shardloader.shards.writer import ShardWriter
from shardloader.sources.formats.item import Kind
from shardloader.sources.layouts.cases import Problem

# Rows are packed into columns this often, so that tiny samples cost no lasting Python objects.
_ROWS_AT_ONCE = 16384
# How many times in each shard a task asks whether its conversion still runs.
_CHECKS_OF_CLAIM = 64
# In this many samples of each shard, the voxels are checked against their roles.
_SAMPLES_CHECKED = 8


@dataclass(frozen=True)
class ShardRules:
    """What every shard of a conversion shares. With `skip`, bad samples are left out.

    `settings` lacks the transform, which reaches workers as UserCode.
    """

    workspace: Workspace
    settings: ConversionSettings
    finisher: Finisher
    skip: bool
    withdrawn: Withdrawals


class ShardBuilder:
    """Parts each sample into the arrays for the shard and the cells for the table."""

    def __init__(self, shard: PlannedShard, rules: ShardRules) -> None:
        self._shard, self._rules = shard, rules
        self.form = shard.form
        fields = {n: field for n, field in (shard.fields or {}).items() if n not in shard.in_table}
        if "label" in fields and not (fields["label"].shape or fields["label"].is_text):
            del fields["label"]
        path = rules.workspace.draft(shard.number, rules.settings.to)
        self.writer = ShardWriter(path, fields, codec=rules.settings.codec)
        self._names: dict[str, None] = {}
        self._doubts: dict[str, None] = {}
        self._moves_label = False
        self._rows: list[Row] = []
        self._packed: list[pa.Table] = []

    def finished(self, loaded: Any, kind: Kind | None, transform: Transform | None) -> Finished:
        is_early = self.writer.samples < _SAMPLES_CHECKED
        return self._rules.finisher.finish(loaded, kind, transform, check_roles=is_early)

    def add(self, finished: Finished, title: str, known: Row, recipe: Recipe | None = None) -> None:
        """Raises SourceError, and stores nothing, if the sample cannot join the others."""
        figures = quick_figures(finished.sample, finished.fields)
        known = known | {name: np.int64(figure) for name, figure in figures.items()}
        check_form(finished.sample, self.form)
        sample = with_indexes(finished.sample, self._shard.fields or self._names or finished.sample)
        if self._rules.settings.codec:
            sample = with_picture_files(sample, filter(None, [recipe, *finished.recipes]))
        stored = {n: value for n, value in sample.items() if n not in self._shard.in_table}
        row = cells.cells_in(stored)
        if self._rules.withdrawn and self._is_withdrawn(row):
            return
        # Text stays in the shard: in the table, it would be taken for the name of a class.
        moves_label = isinstance(row.get("label"), np.generic) and len(stored) > 1
        if self.writer.samples and moves_label != self._moves_label:
            # Numbers beside arrays: no column holds both, so they all stay in the shard.
            if self._moves_label:
                earlier = cells.joined([*self._packed, cells.table_of(self._rows)])
                self.writer.add_field(
                    "label", list(map(np.asarray, cells.cells_of(earlier, "label")))
                )
            moves_label = False
        self._moves_label = moves_label
        if moves_label:
            del stored["label"]
        self.writer.add(stored)
        self.form = self.form or form_of(sample)
        self._names = self._names or dict.fromkeys(sample)
        self._doubts |= dict.fromkeys(finished.notes.doubts)
        self._doubts |= dict.fromkeys(f"{title}: {loss}" for loss in finished.notes.losses)
        self._rows.append(row | known)
        if len(self._rows) == _ROWS_AT_ONCE:
            self._packed.append(cells.table_of(self._rows))
            self._rows = []

    def finish(self, problems: list[Problem]) -> ShardResult:
        if not self.writer.samples:
            return ShardResult(None, problems)
        written = self.writer.finish()
        table = cells.joined([*self._packed, cells.table_of(self._rows)])
        result = ShardResult(written, problems, table, list(self._names), list(self._doubts))
        return self._rules.workspace.deliver(result, self._shard.number, self._shard.shard_hash)

    def _is_withdrawn(self, row: Row) -> bool:
        withdrawn = self._rules.withdrawn
        subject_ids = subject_ids_of_sample(row.get("key"), row.get("subject"))
        return withdrawn.has("key", row.get("key")) or withdrawn.has("clue", *subject_ids)


@dataclass(frozen=True)
class ShardTask:
    """Without `skip`, a bad sample drops the shard, but all bad samples are still found."""

    shard: PlannedShard
    rules: ShardRules

    @property
    def steps(self) -> int:
        return len(self.shard.samples)

    def __call__(self, attempt: Attempt) -> ShardResult:
        samples, problems = self.shard.samples, []
        steps_between_checks = self.steps // _CHECKS_OF_CLAIM + 1
        builder = ShardBuilder(self.shard, self.rules)
        with builder.writer:
            for step in range(self.steps):
                if step % steps_between_checks == 0:
                    self.rules.workspace.check()
                try:
                    self._store(step, attempt, builder)
                except SourceError as error:
                    attempt.end(step)
                    if not self.rules.skip and not isinstance(samples, FileSamples):
                        raise  # A dataset's bug would otherwise be listed once per sample.
                    problems.append(Problem.of(samples.name(step)[0], error))
            if problems and not self.rules.skip:
                return ShardResult(None, problems)
            return builder.finish(problems)

    def _store(self, step: int, attempt: Attempt, builder: ShardBuilder) -> None:
        samples = self.shard.samples
        key, title = samples.name(step)
        sample, kind = _load(samples, step, attempt)
        try:
            finished = builder.finished(sample, kind, attempt.user.transform)
            attempt.end(step)
            recipe = samples.recipes[step] if isinstance(samples, FileSamples) else None
            builder.add(finished, key if recipe else title, samples.cells(step), recipe)
        except SourceError as error:
            raise SourceError(f"{title}: {error}") from error.__cause__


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
                problems.append(Problem.of(self.samples.name(step)[0], error))
        return problems


def _load(samples: UnreadSamples, step: int, attempt: Attempt) -> tuple[Any, Kind | None]:
    if step in attempt.crashed:
        raise SourceError(attempt.crashed[step].blaming(samples.name(step)[1]))
    attempt.begin(step)
    return samples.load(step, attempt.user)
