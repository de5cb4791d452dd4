"""Refuse an update that would lose labels, or leave stored samples unlike the new ones."""

from __future__ import annotations

from collections.abc import Sequence

from shardloader.conversion.plan.entries import Entry
from shardloader.conversion.plan.headers import Survey
from shardloader.conversion.plan.meaning import require_same_meaning
from shardloader.conversion.plan.plan import ConversionPlan, Previous
from shardloader.conversion.plan.tree_cohort import TreeCohort
from shardloader.conversion.previous_version import PreviousVersion
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import ShardLoaderError, SourceError
from shardloader.shards.manifest import Manifest
from shardloader.sources.layouts.cases import Case
from shardloader.sources.listing import some


def known_classes(
    previous: Previous, settings: ConversionSettings, cases: Sequence[Case]
) -> list[str]:
    """The classes that must keep their numbers.

    A new conversion sorts them. So does --overwrite, unless updates have given them another order.
    """
    if not (previous.version and _same_label(previous.version.manifest, settings)):
        return []
    manifest = previous.version.manifest
    if previous.keep:
        return manifest.classes
    is_tree = previous.version.knows_its_files
    is_same_task = any(label in manifest.classes for label in {case.label for case in cases})
    was_extended = manifest.classes != sorted(manifest.classes)
    return manifest.classes if is_tree and is_same_task and was_extended else []


def check_update(
    plan: ConversionPlan, cohort: TreeCohort, settings: ConversionSettings, found: Survey
) -> None:
    version = cohort.previous.kept
    if version is None:
        return
    if cohort.previous.prune and found.unlistable:
        raise SourceError(f"{found.unlistable[0][1]} --prune would take its samples for gone.")
    if in_source := cohort.in_source:
        _require_labels(version, in_source)
        _require_same_kind_of_label(version, plan, settings)
        if len(in_source) < len(cohort.entries):
            _require_alike(version, plan, settings, cohort.gone)


def _same_label(manifest: Manifest, settings: ConversionSettings) -> bool:
    """Naming the column that was guessed before changes nothing."""
    now = settings.to_json().get("label_column")
    return bool(manifest.settings.get("label_column", now) == now)


def _require_labels(version: PreviousVersion, planned: Sequence[Entry]) -> None:
    """A table that was found unasked may since have been moved, or have become unreadable."""
    had_table = "table" in version.manifest.source and "label" in version.table.column_names
    if had_table and all(entry.label is None for entry in planned):
        raise ShardLoaderError(
            f"{version.folder} has labels from {version.manifest.source['table']}, but the source "
            "gives none now. Pass --labels and --label-column, or --overwrite to drop them."
        )


def _require_same_kind_of_label(
    version: PreviousVersion, plan: ConversionPlan, settings: ConversionSettings
) -> None:
    """One word in a column of numbers makes classes of them all, and grade 1 becomes class 0."""
    manifest = version.manifest
    same_column = manifest.settings.get("label_column") == settings.to_json().get("label_column")
    both_have_labels = "label" in version.table_fields and "label" in plan.table_fields
    if same_column and both_have_labels and bool(manifest.classes) != bool(plan.classes):
        classes = f"the classes {some(manifest.classes or plan.classes, 5)}"
        before, now = (classes, "numbers") if manifest.classes else ("numbers", classes)
        raise ShardLoaderError(
            f"The labels of {version.folder} are {before}, but the source now gives {now}, so "
            "their values would shift. Correct the table, or pass --overwrite to accept that."
        )


def _require_alike(
    version: PreviousVersion,
    plan: ConversionPlan,
    settings: ConversionSettings,
    gone: Sequence[str],
) -> None:
    """Samples that cannot be read again must still mean the same as the others."""
    manifest = version.manifest
    label_kinds_differ = "label" in manifest.fields and bool(manifest.classes) != bool(plan.classes)
    changed = ["label"] * (label_kinds_differ or not _same_label(manifest, settings))
    compared = ("channels", "transform") if version.knows_its_files else ("channels",)
    changed += [name for name in compared if manifest.source.get(name) != plan.source.get(name)]
    way_out = f"Restore {some(gone, 5)}, or pass --prune." if gone else "Mend the bad files."
    if changed:
        raise ShardLoaderError(
            f"The {changed[0]} would change, but some stored samples cannot be read again, and "
            f"would keep the old {changed[0]}. {way_out}"
        )
    unread = f"The samples of {version.folder} that cannot be read again"
    require_same_meaning({unread: manifest.fields, "the source": plan.forecast}, way_out)
