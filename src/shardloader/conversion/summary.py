"""What a shard folder holds, or would hold."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from shardloader.cohort.changes import Changes
from shardloader.conversion.plan.plan import ConversionPlan
from shardloader.conversion.previous_version import Previous
from shardloader.conversion.settings import ConversionSettings
from shardloader.schema import Field, public
from shardloader.shards.manifest import Manifest

Status = Literal["converted", "updated", "unchanged", "planned"]


@dataclass(frozen=True)
class Summary:
    """What `convert` returns. It is also a path, so it can be given to ShardLoader as it is.

    `skipped` pairs each key left out with the reason, and `ignored` each file that is no sample.
    `settings` and `source` are the manifest's: what was asked for, and what was found.
    `source_bytes` is the size of the source files, or 0 where they were not looked at.
    `changes` says what an update or a removal did, and is None otherwise.
    `findings` counts the samples with each grave fault, such as a constant image or a duplicate.
    `structures` counts the cases with each named structure that `segments` could take.
    """

    path: Path | str  # Text for a URL.
    status: Status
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
    changes: Changes | None = field(default=None, repr=False)
    findings: dict[str, int] = field(default_factory=dict, repr=False)
    structures: dict[str, int] = field(default_factory=dict, repr=False)

    @property
    def samples(self) -> int:
        return sum(self.splits.values())

    def __fspath__(self) -> str:
        return str(self.path)


def of_manifest(
    path: Path | str,
    manifest: Manifest,
    status: Status = "converted",
    plan: ConversionPlan | None = None,
    changes: Changes | None = None,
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
        plan.source_bytes if plan and status == "converted" else 0,
        changes,
        structures=plan.structures if plan else {},
    )


def of_plan(
    path: Path, plan: ConversionPlan, previous: Previous, settings: ConversionSettings
) -> Summary:
    """For an update, `shards` and `nbytes` count only what would be converted."""
    assert plan.cohort is not None
    rows, changes = plan.cohort.forecast()
    changes.migrated = previous.kept is not None and previous.kept.needs_migration
    counts = Counter(row.get("label") for row in rows) if plan.classes else Counter()
    class_counts = [counts[number] for number in range(len(plan.classes))]
    return Summary(
        path,
        "planned",
        public(plan.forecast or previous.fields),
        plan.classes,
        dict(Counter(row.get("split") for row in rows)),
        len(plan.shards),
        plan.likely_bytes(plan.nbytes, settings.codec),
        settings.to_json(),
        plan.source | ({"class_counts": class_counts} if class_counts else {}),
        [(problem.key, problem.message) for problem in plan.problems],
        plan.ignored,
        plan.source_bytes,
        changes if previous.kept else None,
        structures=plan.structures,
    )
