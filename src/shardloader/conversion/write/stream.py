"""Write an iterable, which cannot be planned, into shards as its samples come."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from shardloader.conversion.messages import progress_bar
from shardloader.conversion.plan.datasets import is_map_style, sample_name
from shardloader.conversion.plan.plan import (
    LARGEST_DEFAULT_SHARD,
    shard_name,
)
from shardloader.conversion.preprocess.finishing import check_form, finish, form_of
from shardloader.conversion.run.task import Advance
from shardloader.conversion.settings import ConversionSettings
from shardloader.conversion.write.shard import ShardResult, Workspace
from shardloader.errors import SourceError
from shardloader.shards.writer import ShardWriter
from shardloader.sources.layouts.cases import Problem


def write_iterables(
    parts: Mapping[str | None, Any], settings: ConversionSettings, workspace: Workspace, skip: bool
) -> list[ShardResult]:
    """Stream each part into shards, starting a new one whenever the last is full."""
    outcomes: list[ShardResult] = []
    for split, part in parts.items():
        with progress_bar("converting", None, "samples") as advance:
            stream = _Stream(split, settings, skip, advance)
            samples = enumerate(_iterate(part))
            for first in samples:
                path = workspace.work / shard_name(split, len(outcomes), settings.to)
                outcomes.append(stream.fill(path, chain([first], samples)))
                if outcomes[-1].written:
                    workspace.deliver(outcomes[-1], None)
    return outcomes


@dataclass
class _Stream:
    split: str | None
    settings: ConversionSettings
    skip: bool
    advance: Advance
    form: dict[str, str] | None = None

    def fill(self, path: Path, samples: Iterator[tuple[int, Any]]) -> ShardResult:
        problems, limit = [], self.settings.shard_size or LARGEST_DEFAULT_SHARD
        with ShardWriter(path, None, self.split, self.settings.codec) as writer:
            for index, loaded in samples:
                before = writer.nbytes
                try:
                    sample = finish(loaded, None, self.settings.preprocess, self.settings.transform)
                    check_form(sample, self.form)
                    writer.add(sample)
                    self.form = self.form or form_of(sample)
                except SourceError as error:
                    key, title = sample_name(self.split, index)
                    if not self.skip:
                        raise SourceError(f"{title}: {error}") from error.__cause__
                    problems.append(Problem(key, f"{title}: {error}"))
                self.advance(index + 1)
                if 2 * writer.nbytes - before > limit:  # One more like it would not fit.
                    break
            return ShardResult(writer.finish() if writer.samples else None, problems)


def _iterate(part: Any) -> Iterator[Any]:
    return (part[index] for index in range(len(part))) if is_map_style(part) else iter(part)
