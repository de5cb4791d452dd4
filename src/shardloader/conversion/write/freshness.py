"""Whether a folder already holds what a plan would make of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from shardloader.cohort.changes import Changes
from shardloader.conversion.plan.hashes import transform_digest
from shardloader.conversion.plan.plan import ConversionPlan
from shardloader.conversion.previous_version import RENEWED, PreviousVersion
from shardloader.conversion.settings import ConversionSettings, changed_settings
from shardloader.conversion.write import migration

NO_TELLING = "there is no telling whether this source or transform has changed"
NOT_WATCHED = (
    "The transform's own code is unchanged. Installed libraries and the files that it opens are "
    "not watched: if one of those has changed, pass overwrite=True, which erases the stored "
    "samples whose source is gone."
)


def why_stale(
    version: PreviousVersion, plan: ConversionPlan, settings: ConversionSettings, update: bool
) -> tuple[str | None, Changes | None]:
    """The reason, or None if the folder is up to date. An update also gets the changes.

    An update tries skipped samples again, and accepts stored samples whose source is gone.
    """
    cohort, manifest = plan.cohort, version.manifest
    if cohort is None or transform_digest(settings.transform) is None:
        return NO_TELLING, None
    if broken := version.broken_files():
        return f"{broken[0]} is missing or has the wrong size", None
    changed = (
        "the source or transform has changed" if settings.transform else "the source has changed"
    )
    if version.needs_migration:
        if not update and manifest.source.get("fingerprint") == migration.plan_hash(plan, cohort):
            return None, None
        return changed, None
    skipped = manifest.source.get("skipped", [])
    failing = frozenset() if update else frozenset(e["stamp"] for e in skipped if "stamp" in e)
    _, changes = cohort.forecast(failing)
    refused = {entry["key"] for entry in skipped if entry.get("stamp") not in failing}
    same = (
        not changes.alters_anything
        and (update or not changes.gone)
        and refused == {problem.key for problem in plan.problems}
        and not changed_settings(manifest.settings, settings.to_json())
        and _planned(manifest.source) == _planned(plan.source)
    )
    return (None if same else changed), (changes if update else None)


def _planned(source: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in source.items() if name not in (*RENEWED, "table_path")}
