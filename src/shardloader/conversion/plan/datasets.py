"""Sources that are Python objects: map-style datasets, which can be planned, and iterables."""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from shardloader.cohort import cells
from shardloader.cohort.cells import Row
from shardloader.cohort.splits import check_split_name
from shardloader.conversion.plan import fitting, stages
from shardloader.conversion.plan.dataset_table import (
    DatasetTable,
    origin_cells,
    place_name,
    require_columns,
    require_enough_samples,
)
from shardloader.conversion.plan.meaning import (
    finisher_for,
    require_roles_to_fit,
    require_same_meaning,
)
from shardloader.conversion.plan.plan import (
    ConversionPlan,
    Outcome,
    PlannedShard,
    default_shard_size,
)
from shardloader.conversion.plan.stored_dataset import StoredDataset, stated_in
from shardloader.conversion.preprocess.finishing import Finisher, describe, form_of
from shardloader.conversion.preprocess.steps import Preprocess
from shardloader.conversion.previous_version import Previous
from shardloader.conversion.run.task import Attempt, TaskRunner, UserCode
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.roles.guess import Hints
from shardloader.schema import Field, Value, as_value
from shardloader.shards.settling import hints_in
from shardloader.sources.formats.item import Kind
from shardloader.sources.rows import Rows

_SAMPLES_TO_WEIGH = 4


def by_split(source: object) -> dict[str | None, Any]:
    """`source` is one dataset or iterable, or a dict of them by split."""
    named = isinstance(source, dict) and all(isinstance(name, str) for name in source)
    parts: dict[str | None, Any] = source if isinstance(source, dict) and named else {None: source}
    for name, part in parts.items():
        if name is not None:
            check_split_name(name)
        if isinstance(part, str | bytes) or not (is_map_style(part) or isinstance(part, Iterable)):
            raise TypeError(
                "The source must be a folder, a map-style dataset, an iterable of dicts, or a "
                f"dict of datasets by split; not {type(part).__name__}."
            )
    return {name: StoredDataset.of(part) for name, part in parts.items()}


def is_map_style(source: object) -> bool:
    data = sys.modules.get("torch.utils.data")  # Its IterableDataset inherits a __getitem__.
    if data and isinstance(source, data.IterableDataset):
        return False
    return hasattr(source, "__len__") and hasattr(source, "__getitem__")


def classes_of(parts: Mapping[str | None, Any]) -> list[str]:
    """The `classes` attribute, as torchvision's datasets and ShardDataset have it."""
    found = [getattr(part, "classes", None) for part in parts.values()]
    names = {tuple(map(str, classes)) for classes in found if isinstance(classes, list | tuple)}
    if len(names - {()}) > 1:
        raise SourceError(f"The splits' classes differ: {sorted(names)}. Give them the same.")
    return list(max(names, default=()))


@dataclass(frozen=True)
class DatasetSamples:
    part: str | None
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def name(self, step: int) -> tuple[str, str]:
        return sample_name(self.part, self.indices[step])

    def cells(self, step: int) -> Row:
        return origin_cells(self.part, self.indices[step])

    def load(self, step: int, user: UserCode) -> tuple[Any, Kind | None]:
        dataset = user.datasets[self.part]
        if isinstance(dataset, Rows):  # Its errors name their file.
            return dataset[self.indices[step]], "array"
        try:
            return dataset[self.indices[step]], None
        except Exception as error:
            raise SourceError(f"{self.name(step)[1]} raised {describe(error)}") from error


def sample_name(part: str | None, index: int) -> tuple[str, str]:
    """Its key, and what messages call it."""
    return place_name(part, index), f"Sample {index} of {part!r}" if part else f"Sample {index}"


@dataclass(frozen=True)
class _Weigh:
    """The mean size of a few samples, the first one's form, and their fields.

    Bad ones are reported later.
    """

    samples: DatasetSamples
    finisher: Finisher

    @property
    def steps(self) -> int:
        return len(self.samples)

    def __call__(self, attempt: Attempt) -> tuple[int, dict[str, str] | None, dict[str, Field]]:
        sizes, form, fields = [], None, dict[str, Field]()
        for step in attempt.steps_that_never_crashed(self.steps):
            with suppress(SourceError, ValueError):
                loaded, kind = self.samples.load(step, attempt.user)
                done = self.finisher.finish(loaded, kind, attempt.user.transform)
                sizes.append(sum(_nbytes(as_value(value)) for value in done.sample.values()))
                form, fields = form or form_of(done.sample), fields | done.seen
        return sum(sizes) // (len(sizes) or 1), form, fields


def _nbytes(value: Value) -> int:
    return len(value) if isinstance(value, str | bytes) else value.nbytes


@dataclass(frozen=True)
class PythonSource:
    """Samples are stored in the source's order. Their splits are dealt once they are all read."""

    parts: Mapping[str | None, Any]
    settings: ConversionSettings
    runner: TaskRunner
    max_bytes: int
    origin: str | None
    path = ""

    def plan(self, previous: Previous) -> ConversionPlan:
        parts, settings = self.parts, self.settings
        classes = _continued_classes(classes_of(parts), previous)
        table = self._table(previous, classes)
        has_lengths = len(table.lengths) == len(parts)
        if has_lengths and not previous.version:
            require_enough_samples(sum(table.lengths.values()), settings)
        source = previous.source_with({"bare_arrays": True} if settings.rows else {})
        for one in self._stored.values():
            source |= one.description()
        finisher = finisher_for(self._hints(source, previous), settings.like, {})
        finisher = replace(finisher, max_bytes=self.max_bytes)
        done = next((one.history() for one in self._stored.values()), None)
        steps, source["stages"] = stages.continued(
            settings.preprocess, settings.stages, previous, done
        )
        if steps and steps.needs_figures:
            steps = self._fitted(steps, finisher, table)
        if steps and steps.figures:
            source["figures"] = steps.figures.to_json()
        finisher = replace(finisher, steps=steps)
        plan = ConversionPlan(finisher, classes=classes, source=source)
        plan.table_fields = list(previous.kept.table_fields if previous.kept else ())
        if has_lengths:
            plan.shards = self._shards(finisher, table, previous.first_number)
        else:
            plan.streams = parts
        return plan

    def outcome(
        self,
        plan: ConversionPlan,
        previous: Previous,
        written: pa.Table,
        names: Collection[str],
        has_failures: bool,
    ) -> Outcome:
        if has_failures and previous.mode == "prune":
            raise SourceError("Their keys are unknown, so --prune would take them for gone.")
        table = self._table(previous, plan.classes)
        return replace(table, origin=self.origin, names=names).outcome(written)

    @property
    def _stored(self) -> dict[str | None, StoredDataset]:
        """The parts that come from other shards."""
        return {name: part for name, part in self.parts.items() if isinstance(part, StoredDataset)}

    def _table(self, previous: Previous, classes: Sequence[str]) -> DatasetTable:
        lengths = {name: len(part) for name, part in self.parts.items() if is_map_style(part)}
        columns = {name: part.columns() for name, part in self._stored.items()}
        return DatasetTable(self.settings, previous, classes, lengths, columns)

    def _hints(self, source: Mapping[str, Any], previous: Previous) -> Hints:
        """Samples that come from other shards, or that join stored ones, keep their meaning."""
        hints = hints_in(self.settings.to_json(), {"bare_arrays": source.get("bare_arrays")})
        sides = {name or "the source": dataset.fields for name, dataset in self._stored.items()}
        if previous.kept:
            sides = {str(previous.kept.folder): previous.kept.manifest.fields, **sides}
        way_out = "Open their folders as one ShardDataset([...]), which matches them by name."
        require_same_meaning(sides, way_out)
        for fields in [*sides.values(), *map(stated_in, self.parts.values())]:
            hints = hints.filled_from(fields)
        return hints

    def _fitted(self, steps: Preprocess, finisher: Finisher, table: DatasetTable) -> Preprocess:
        """The figures come from the training split, so the splits are needed before writing."""
        settings, lengths = self.settings, table.lengths
        samples_decide = bool(settings.split or settings.split_column)  # And not the parts' names.
        names = list(self.parts)
        if not samples_decide:
            names = fitting.training_members({name: [name] for name in self.parts})
        if not lengths.keys() >= set(names):
            raise ValueError(
                "--spacing median and --normalize ct read the training samples twice, which an "
                "iterable does not allow. Give a map-style dataset, or pass preprocess_like."
            )
        places = [(name, index) for name in names for index in range(lengths[name])]
        if samples_decide:
            tasks = [_ReadCells(DatasetSamples(n, range(lengths[n])), finisher) for n in names]
            found = cells.joined(self.runner.run(tasks, _no_progress))
            places = fitting.training_members(table.places_by_split(found))
        return fitting.fit_to_samples(steps, finisher, places, _ScatteredSamples, self.runner)

    def _shards(
        self, finisher: Finisher, table: DatasetTable, first_number: int
    ) -> list[PlannedShard]:
        """Each part is cut by the mean size of a few of its samples."""
        shards: list[PlannedShard] = []
        seen: list[dict[str, Field]] = []
        for part, count in table.lengths.items():
            spread = range(0, count, math.ceil(count / _SAMPLES_TO_WEIGH) or 1)
            weigh = _Weigh(DatasetSamples(part, spread), finisher)
            size, form, fields = self.runner.run([weigh], _no_progress)[0]
            seen.append(fields)
            if form:
                brought = table.columns[part].column_names if part in table.columns else []
                require_columns([*form, *brought], self.settings)
            limit = self.settings.shard_size or default_shard_size(count * size)
            per_shard = max(limit // (size or 1), 1)
            for start in range(0, count, per_shard):
                samples = DatasetSamples(part, range(count)[start : start + per_shard])
                number = first_number + len(shards)
                shards.append(PlannedShard(number, samples, len(samples) * size, form=form))
        if all(seen):
            all_fields = {name: one for fields in seen for name, one in fields.items()}
            require_roles_to_fit(self.settings, all_fields)
        return shards


@dataclass(frozen=True)
class _ScatteredSamples:
    """Samples of several parts, each given by its part and index."""

    places: Sequence[tuple[str | None, int]]

    def __len__(self) -> int:
        return len(self.places)

    def name(self, step: int) -> tuple[str, str]:
        return sample_name(*self.places[step])

    def cells(self, step: int) -> Row:
        return origin_cells(*self.places[step])

    def load(self, step: int, user: UserCode) -> tuple[Any, Kind | None]:
        part, index = self.places[step]
        return DatasetSamples(part, [index]).load(0, user)


@dataclass(frozen=True)
class _ReadCells:
    """What splitting needs to know of each sample. Bad ones are reported later."""

    samples: DatasetSamples
    finisher: Finisher

    @property
    def steps(self) -> int:
        return len(self.samples)

    def __call__(self, attempt: Attempt) -> pa.Table:
        rows = []
        for step in attempt.steps_that_never_crashed(self.steps):
            with suppress(SourceError):
                loaded, kind = self.samples.load(step, attempt.user)
                sample = self.finisher.finish(loaded, kind, attempt.user.transform).sample
                rows.append(cells.cells_in(sample) | self.samples.cells(step))
        return cells.table_of(rows)


def _continued_classes(classes: list[str], previous: Previous) -> list[str]:
    """A dataset's labels are numbers already, so an update cannot renumber them."""
    known = previous.kept.manifest.classes if previous.kept else []
    shorter, longer = sorted((known, classes), key=len)
    if longer[: len(shorter)] != shorter:
        raise SourceError(
            f"The source has the classes {classes}, but the folder has {known}. Keep their order, "
            "and put new classes last."
        )
    return longer


def _no_progress(done: int) -> None:
    """For tasks that show no progress bar."""
