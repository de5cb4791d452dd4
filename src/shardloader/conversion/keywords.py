"""From the keywords of `convert` to its settings. An update completes them with the stored ones."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.cohort.splits import parse_shares
from shardloader.conversion.plan import stages
from shardloader.conversion.preprocess.steps import STEP_KEYWORDS, Preprocess
from shardloader.conversion.settings import ConversionSettings, as_list, changed_settings
from shardloader.conversion.write.folder import manifest_bytes
from shardloader.errors import FormatError, ShardLoaderError
from shardloader.roles.guess import checked_roles
from shardloader.schema import Field
from shardloader.shards.encodings.choice import DEFAULT_CODECS
from shardloader.shards.manifest import MANIFEST_NAME, Manifest
from shardloader.sizes import parse_size
from shardloader.sources.listing import some
from shardloader.sources.structures.names import parse_segments

_SETTINGS = (
    *(one.name for one in dataclasses.fields(ConversionSettings)),
    *STEP_KEYWORDS,
    "compress",
    "preprocess_like",
)
FOR_FOLDERS = (
    *("fields", "labels", "id_column", "label_column", "subject_column", "columns"),
    *("na_values", "missing_label", "dicom_tags", "missing_modality", "layout"),
    *("segments", "resample_to"),
)


def given_in(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that shape the output, without those that say nothing."""

    def says_nothing(name: str, value: Any) -> bool:
        if isinstance(value, str | int):
            return bool(value == defaults.get(name))
        if isinstance(value, tuple | list | dict) and not value:
            return name not in (*STEP_KEYWORDS, "split")  # These are checked, and refused.
        return value is None

    return {
        n: value for n, value in arguments.items() if n in _SETTINGS and not says_nothing(n, value)
    }


def completed(given: Mapping[str, Any], folder: Path, root: Path | None) -> dict[str, Any]:
    """With the settings that `folder` was made with, wherever none is given."""
    try:
        manifest = Manifest.parse(manifest_bytes(folder), MANIFEST_NAME)
    except FormatError:
        return dict(given)  # It is new, or the conversion says what is wrong with it.
    stored = {"to": manifest.container, **manifest.settings}
    if (name := stored.pop("transform", None)) and "transform" not in given:
        raise ShardLoaderError(
            f"{folder} was made with the transform {name}, which is not stored. Pass it again."
        )
    if "labels" in stored and "labels" not in given and root:
        stored["labels"] = os.path.normpath(
            root / manifest.source.get("table_path", stored["labels"])
        )
        if not os.path.isfile(stored["labels"]):
            raise ShardLoaderError(
                f"{folder} has its labels from a table that is not at {stored['labels']}. Pass "
                "--labels with its place."
            )
    if "preprocess_like" in given:
        stored = {name: value for name, value in stored.items() if name not in STEP_KEYWORDS}
    result = stored | dict(given)
    # The order of the shares decides who is dealt first, so equal ones stay as they were.
    if "split" in given and not changed_settings(
        {"split": stored.get("split")}, {"split": parse_shares(given["split"])}
    ):
        result["split"] = stored["split"]
    return result


def settings_from(keywords: Mapping[str, Any]) -> ConversionSettings:
    """Raises ValueError or TypeError if one is wrong."""
    get = keywords.get
    steps = Preprocess(**{name: keywords[name] for name in STEP_KEYWORDS if name in keywords})
    earlier: list[stages.Record] = []
    fields: Mapping[str, Field] = {}
    if "preprocess_like" in keywords:
        if names := some(name for name, value in steps.keywords().items() if value):
            raise ValueError(f"--preprocess-like sets every preprocessing step. Leave out {names}.")
        steps, earlier, fields = stages.like(keywords["preprocess_like"], get("transform"))
    to, na_values, ignore_label = get("to", "arrow"), get("na_values", ()), get("ignore_label")
    label_columns = as_list(get("label_column", ()))
    return ConversionSettings(
        to=to,
        codec=get("codec") or (DEFAULT_CODECS.get(to) if get("compress") else None),
        shard_size=parse_size(keywords["shard_size"]) if "shard_size" in keywords else None,
        layout=get("layout", "auto"),
        rows=bool(get("rows")),
        fields={name: as_list(patterns) for name, patterns in get("fields", {}).items()},
        roles=checked_roles(get("roles")),
        ignore_label=ignore_label.item() if isinstance(ignore_label, np.integer) else ignore_label,
        segments=parse_segments(keywords["segments"]) if "segments" in keywords else {},
        resample_to=get("resample_to"),
        labels=Path(os.path.expanduser(keywords["labels"])) if "labels" in keywords else None,
        id_column=get("id_column"),
        # A list of one is recorded as that name, however it was given.
        label_column=label_columns[0] if len(label_columns) == 1 else label_columns or None,
        na_values=na_values.split(",") if isinstance(na_values, str) else list(map(str, na_values)),
        missing_label=get("missing_label"),
        subject_column=get("subject_column"),
        columns=as_list(get("columns", ())),
        missing_modality=get("missing_modality", "fail"),
        dicom_tags=as_list(get("dicom_tags", ())),
        split=parse_shares(keywords["split"]) if "split" in keywords else None,
        split_column=get("split_column"),
        folds=get("folds"),
        stratify=as_list(get("stratify", ())),
        seed=get("seed", 0),
        preprocess=None if steps == Preprocess() else steps,
        like=fields,
        stages=earlier,
        transform=get("transform"),
    )
