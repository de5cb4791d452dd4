"""Write an iterable, which cannot be planned, into shards as its samples come."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

from shardloader.conversion.messages import progress_bar
from shardloader.conversion.plan.dataset_table import origin_cells, require_columns
from shardloader.conversion.plan.datasets import DatasetSamples, is_map_style, sample_name
from shardloader.conversion.plan.meaning import require_roles_to_fit
from shardloader.conversion.plan.plan import LARGEST_DEFAULT_SHARD, PlannedShard
from shardloader.conversion.run.task import Advance, Transform
from shardloader.conversion.write.shard import ShardBuilder, ShardRules
from shardloader.conversion.write.workspace import ShardResult
from shardloader.errors import SourceError
from shardloader.sources.layouts.cases import Problem


def write_iterables(
    parts: Mapping[str | None, Any], rules: ShardRules, transform: Transform | None, number: int
) -> list[ShardResult]:
    """Stream each part into shards from `number` on, starting a new one when the last is full."""
    results: list[ShardResult] = []
    for name, part in parts.items():
        samples, form = enumerate(_iterate(part)), None
        with progress_bar("converting", None, "samples") as advance:
            for first in samples:
                shard = PlannedShard(number + len(results), DatasetSamples(name, ()), 0, form=form)
                builder = ShardBuilder(shard, rules)
                with builder.writer:
                    rest = chain([first], samples)
                    results.append(_fill(builder, name, rest, rules, transform, advance))
                form = builder.form
    return results


def _fill(
    builder: ShardBuilder,
    part: str | None,
    samples: Iterator[tuple[int, Any]],
    rules: ShardRules,
    transform: Transform | None,
    advance: Advance,
) -> ShardResult:
    problems, limit = [], rules.settings.shard_size or LARGEST_DEFAULT_SHARD
    for index, loaded in samples:
        before, (key, title) = builder.writer.nbytes, sample_name(part, index)
        try:
            finished = builder.finished(loaded, None, transform)
            if builder.form is None:
                require_columns(finished.sample, rules.settings)
                if part is None:  # Another part may have a field that this one lacks.
                    require_roles_to_fit(rules.settings, finished.seen)
            builder.add(finished, title, origin_cells(part, index))
        except SourceError as error:
            if not rules.skip:
                raise SourceError(f"{title}: {error}") from error.__cause__
            problems.append(Problem(key, f"{title}: {error}"))
        advance(index + 1)
        if 2 * builder.writer.nbytes - before > limit:  # One more like it would not fit.
            break
    return builder.finish(problems)


def _iterate(part: Any) -> Iterator[Any]:
    return (part[index] for index in range(len(part))) if is_map_style(part) else iter(part)
