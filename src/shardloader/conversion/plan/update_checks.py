"""Refuse an update that would lose the labels, or leave stored samples unlike the new ones.

These concern the folder as a whole. `reconcile` judges each sample.
"""

from __future__ import annotations

from collections.abc import Sequence

from shardloader.cohort.cohort import Cohort, Entry
from shardloader.conversion.plan.meaning import require_same_meaning
from shardloader.conversion.plan.plan import ConversionPlan
from shardloader.conversion.previous_version import PreviousVersion
from shardloader.conversion.settings import ConversionSettings
from shardloader.errors import OVERWRITE, ShardLoaderError
from shardloader.sources.listing import some


def check_update(
    version: PreviousVersion, plan: ConversionPlan, cohort: Cohort, settings: ConversionSettings
) -> None:
    _require_labels(version, cohort)
    _require_same_kind_of_label(version, plan, settings)
    if unread := [entry for entry in cohort.entries if not entry.is_read]:
        _require_alike(version, plan, settings, unread)
        if any(entry.to_write for entry in cohort.entries):
            _require_same_mask_classes(version, plan)


def _require_same_mask_classes(version: PreviousVersion, plan: ConversionPlan) -> None:
    """New names alone are a correction. With new masks, they may be another site's numbering."""
    before, now = (one.get("mask_classes", {}) for one in (version.manifest.source, plan.source))
    for value in before.keys() & now.keys():
        if str(before[value]).lower() != str(now[value]).lower():
            raise ShardLoaderError(
                f"In the stored masks {value} is {before[value]!r}, but dataset.json now calls it "
                f"{now[value]!r}. If they are the same class, give it the stored name. If not, "
                "convert the new cases into a folder of their own."
            )


def _require_labels(version: PreviousVersion, cohort: Cohort) -> None:
    """A table that was found unasked may since have been moved, or have become unreadable."""
    found = [entry for entry in cohort.entries if entry.found]
    if any(entry.found and entry.found.label is not None for entry in found):
        return
    source, labelled = version.manifest.source, set()
    if "label" in version.table_fields:
        labelled = {entry.old.get("split") for entry in found if entry.old and "label" in entry.old}
    # New samples of a split without labels, such as a test set, lose nothing.
    needy = [e for e in found if e.is_read and e.found and "label" not in (e.found.arrays or ())]
    if labelled and any(e.row.get("split") in labelled or "label" in (e.old or ()) for e in needy):
        raise ShardLoaderError(
            f"{version.folder} has labels from {source.get('table', 'its folders')}, but the "
            "source gives none now. Pass --labels and --label-column. "
            f"To drop them, pass {OVERWRITE}."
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
            f"their values would shift. Correct the table, or accept that with {OVERWRITE}."
        )


def _require_alike(
    version: PreviousVersion,
    plan: ConversionPlan,
    settings: ConversionSettings,
    unread: Sequence[Entry],
) -> None:
    """Samples that cannot be read again must still mean the same as the others."""
    manifest, changed = version.manifest, []
    kinds_differ = "label" in manifest.fields and bool(manifest.classes) != bool(plan.classes)
    keep_labels = any(
        "label" in e.row and not (e.found and e.found.label is not None) for e in unread
    )
    if keep_labels and (kinds_differ or not version.has_same_label(settings)):
        changed.append("label")
    compared = ("channels", "transform") if version.knows_its_files else ("channels",)
    changed += [name for name in compared if manifest.source.get(name) != plan.source.get(name)]
    way_out = (
        f"Restore or mend the files of {some((entry.key for entry in unread), 5)}. "
        "Or pass --prune, which erases the samples whose files are gone."
    )
    if changed:
        raise ShardLoaderError(
            f"The {changed[0]} would change, but some stored samples cannot be read again, and "
            f"would keep the old {changed[0]}. {way_out}"
        )
    subject = f"The samples of {version.folder} that cannot be read again"
    require_same_meaning({subject: manifest.fields, "the source": plan.forecast}, way_out)
