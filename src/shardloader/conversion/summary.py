"""What a shard folder holds, or would hold."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardloader.conversion.plan.plan import ConversionPlan
from shardloader.conversion.settings import ConversionSettings
from shardloader.schema import Field, public
from shardloader.shards.manifest import Manifest


@dataclass(frozen=True)
class Summary:
    """What `convert` returns. It is also a path, so it can be given to ShardLoader as it is.

    `skipped` pairs each key left out with the reason, and `ignored` each file that is no sample.
    `settings` and `source` are the manifest's: what was asked for, and what was found.
    `source_bytes` is the size of the source files, or 0 where they were not looked at.
    """

    path: Path
    status: Literal["converted", "unchanged", "planned"]
    fields: dict[str, Field]
    classes: list[str]
    splits: dict[str | None, int]
    shards: int
    nbytes: int
    settings: dict[str, Any] = field(repr=False)
    source: dict[str, Any] = field(repr=False)
    skipped: list[tuple[str, str]] = field(repr=False)
    ignored: list[tuple[Path, str]] = field(repr=False)
    source_bytes: int = field(default=0, repr=False)

    @property
    def samples(self) -> int:
        return sum(self.splits.values())

    def __fspath__(self) -> str:
        return str(self.path)


def of_manifest(
    path: Path,
    manifest: Manifest,
    status: Literal["converted", "unchanged"] = "converted",
    plan: ConversionPlan | None = None,
) -> Summary:
    return Summary(
        path,
        status,
        public(manifest.fields),
        manifest.classes,
        manifest.splits,
        len(manifest.shards),
        sum(shard.nbytes for shard in manifest.shards),
        {"to": manifest.container, **manifest.settings},
        manifest.source,
        [(entry["key"], entry["reason"]) for entry in manifest.source.get("skipped", [])],
        plan.ignored if plan else [],
        plan.source_bytes if plan else 0,
    )


def of_plan(path: Path, plan: ConversionPlan, settings: ConversionSettings) -> Summary:
    splits: Counter[str | None] = Counter()
    for shard in plan.shards:
        splits[shard.split] += len(shard.samples)
    return Summary(
        path,
        "planned",
        public(plan.fields),
        plan.classes,
        dict(splits),
        len(plan.shards),
        plan.likely_bytes(plan.nbytes, settings.codec),
        settings.to_json(),
        plan.source,
        list(plan.problems),
        plan.ignored,
        plan.source_bytes,
    )
