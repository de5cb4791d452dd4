"""Sources that are Python objects: map-style datasets, which can be planned, and iterables."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shardloader.conversion.plan.plan import (
    ConversionPlan,
    PlannedShard,
    default_shard_size,
    shard_name,
)
from shardloader.conversion.preprocess.finishing import describe, finish, form_of
from shardloader.conversion.preprocess.steps import Preprocess
from shardloader.conversion.run.task import Attempt, TaskRunner, UserCode
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import SourceError
from shardloader.schema import Value, as_value
from shardloader.sources.splits import check_split_name, deal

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
    return parts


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

    def load(self, step: int, user: UserCode) -> tuple[Any, None]:
        try:
            return user.datasets[self.part][self.indices[step]], None
        except Exception as error:
            raise SourceError(f"{self.name(step)[1]} raised {describe(error)}") from error


def sample_name(part: str | None, index: int) -> tuple[str, str]:
    return (
        (f"{part}/{index}", f"Sample {index} of {part!r}")
        if part
        else (str(index), f"Sample {index}")
    )


@dataclass(frozen=True)
class _Weigh:
    """The mean size of a few samples, and the first one's form. Bad ones are reported later."""

    samples: DatasetSamples
    preprocess: Preprocess | None

    @property
    def steps(self) -> int:
        return len(self.samples)

    def __call__(self, attempt: Attempt) -> tuple[int, dict[str, str] | None]:
        sizes, form = [], None
        for step in sorted(set(range(self.steps)) - attempt.crashed.keys()):
            attempt.mark(step)
            with suppress(SourceError, ValueError):
                loaded, _ = self.samples.load(step, attempt.user)
                sample = finish(loaded, None, self.preprocess, attempt.user.transform)
                sizes.append(sum(_nbytes(as_value(value)) for value in sample.values()))
                form = form or form_of(sample)
        return sum(sizes) // (len(sizes) or 1), form


def _nbytes(value: Value) -> int:
    return len(value) if isinstance(value, str | bytes) else value.nbytes


def plan_datasets(
    parts: Mapping[str | None, Any], settings: ConversionSettings, runner: TaskRunner
) -> ConversionPlan:
    plan = ConversionPlan(classes=classes_of(parts))
    for part, dataset in parts.items():
        count = len(dataset)
        spread = range(0, count, -(-count // _SAMPLES_TO_WEIGH) or 1)
        weigh = _Weigh(DatasetSamples(part, spread), settings.preprocess)
        size, form = runner.run([weigh], _quiet)[0]
        limit = settings.shard_size or default_shard_size(count * size)
        step = max(limit // (size or 1), 1)
        for split, indices in _splits(part, count, settings).items():
            for start in range(0, len(indices), step):
                samples = DatasetSamples(part, indices[start : start + step])
                name = shard_name(split, len(plan.shards), settings.to)
                plan.shards.append(
                    PlannedShard(name, split, samples, len(samples) * size, form=form)
                )
    return plan


def _quiet(done: int) -> None:
    """Weighing is too short to show."""


def _splits(
    part: str | None, count: int, settings: ConversionSettings
) -> Mapping[str | None, Sequence[int]]:
    if not settings.split:
        return {part: range(count)}
    dealt = deal({str(index): (None, 1) for index in range(count)}, settings.split, settings.seed)
    return {name: [i for i in range(count) if dealt[str(i)] == name] for name in settings.split}
