"""Whether a folder already holds what a plan would make of it."""

from __future__ import annotations

from shardloader.conversion.changes import Changes
from shardloader.conversion.plan.hashes import transform_digest
from shardloader.conversion.plan.plan import ConversionPlan
from shardloader.conversion.plan.tree_cohort import TreeCohort
from shardloader.conversion.previous_version import PreviousVersion
from shardloader.conversion.settings import ConversionSettings
from shardloader.conversion.write import migration

NO_TELLING = "there is no telling whether this source or transform has changed"
NOT_WATCHED = (
    "The transform's own code is unchanged. Installed libraries and the files that it opens are "
    "not watched: if one of those has changed, pass overwrite=True."
)
_NOT_PLANNED = ("class_counts", "skipped", "withdrawn")


def why_stale(
    version: PreviousVersion, plan: ConversionPlan, settings: ConversionSettings, update: bool
) -> tuple[str | None, Changes | None]:
    """The reason, or None if the folder is up to date. An update also gets the changes.

    An update tries skipped samples again, and accepts stored samples whose source is gone.
    """
    cohort, manifest = plan.cohort, version.manifest
    if not isinstance(cohort, TreeCohort) or transform_digest(settings.transform) is None:
        return NO_TELLING, None
    if broken := version.broken_files():
        return f"{broken[0]} is missing or has the wrong size", None
    changed = f"the source{' or transform' * bool(settings.transform)} has changed"
    if version.needs_migration:
        same = not update and manifest.source.get("fingerprint") == migration.plan_hash(plan)
        return None if same else changed, None
    skipped = manifest.source.get("skipped", [])
    failing = frozenset() if update else frozenset(e["stamp"] for e in skipped if "stamp" in e)
    _, changes = cohort.forecast(failing)
    refused = {entry["key"] for entry in skipped if entry.get("stamp") not in failing}
    same = (
        not changes.alters_anything
        and (update or not changes.gone)
        and refused == {problem.key for problem in plan.problems}
        and manifest.settings == settings.to_json()
        and {n: v for n, v in manifest.source.items() if n not in _NOT_PLANNED} == plan.source
    )
    return None if same else changed, changes if update else None
