"""What the user asked for, checked once. Only what shapes the output belongs here."""

from __future__ import annotations

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardloader.conversion.preprocess.options import window_of
from shardloader.conversion.preprocess.steps import Preprocess
from shardloader.conversion.run.task import Transform
from shardloader.roles.names import MASK, without_texts
from shardloader.schema import CODECS, Field, Role, is_internal
from shardloader.shards.manifest import SUFFIXES
from shardloader.sources.layouts import LAYOUTS
from shardloader.sources.layouts.patterns import compile_pattern
from shardloader.storage.locations import Location, path_of

# What an update may do with a setting: anything; change it but not drop it; only add it. All other
# settings shape the stored arrays, and must stay.
_FREE_IN_UPDATES = (
    "id_column",
    "columns",
    "dicom_tags",
    "na_values",
    "missing_label",
    "missing_modality",
    "stratify",
    "shard_size",
)
_REPLACEABLE = ("labels", "label_column", "subject_column", "split_column", "folds", "codec")
_ADDABLE = ("split", "seed")
_UNORDERED = ("columns", "dicom_tags", "na_values", "stratify")


@dataclass(frozen=True)
class ConversionSettings:
    to: str
    codec: str | None
    shard_size: int | None
    layout: str
    rows: bool
    fields: dict[str, list[str]]
    roles: dict[str, Role]
    ignore_label: int | None
    segments: dict[str, int]
    resample_to: str | None
    labels: Path | None
    id_column: str | None
    label_column: str | list[str] | None
    na_values: list[str]
    missing_label: str | None
    subject_column: str | None
    columns: list[str]
    missing_modality: str
    dicom_tags: list[str]
    split: dict[str, float] | None
    split_column: str | None
    folds: int | None
    stratify: list[str]
    seed: int
    preprocess: Preprocess | None
    like: Mapping[str, Field]  # The fields of the folder that --preprocess-like names.
    stages: Sequence[dict[str, Any]]  # The stages that came before that folder's own.
    transform: Transform | None

    def __post_init__(self) -> None:
        require_choice("to", self.to, tuple(SUFFIXES))
        if self.codec is not None:
            require_choice("codec", self.codec, CODECS)
        require_choice("layout", self.layout, LAYOUTS)
        require_choice("missing_modality", self.missing_modality, ("fail", "zeros"))
        require_choice("missing_label", self.missing_label or "fail", ("fail", "nan"))
        if len(set(self.label_columns)) < len(self.label_columns):
            raise ValueError(f"label_column names a column twice: {self.label_columns}.")
        if without_texts(self.fields) and self.layout != "auto":
            raise ValueError("--field spells out the layout, so --layout cannot be given too.")
        if self.transform is not None and not callable(self.transform):
            raise TypeError(f"transform must be callable, not {type(self.transform).__name__}.")
        if self.folds is not None and (not isinstance(self.folds, int) or self.folds < 2):
            raise ValueError(f"folds must be a whole number of at least 2, not {self.folds!r}.")
        if self.ignore_label is not None and (
            type(self.ignore_label) is not int or not self.ignore_label
        ):
            raise ValueError(
                f"ignore_label is {self.ignore_label!r}. Give a whole number other than 0, which "
                "is the background."
            )
        if self.segments and self.roles.get(MASK, MASK) != MASK:
            raise ValueError(f"--segments makes a mask, so its role cannot be {self.roles[MASK]}.")
        if self.stratify and not self.deals:
            raise ValueError("--stratify balances --split or --folds. Give one of them too.")
        for patterns in self.fields.values():
            for pattern in patterns:
                compile_pattern(pattern)
        names = Counter([*self.fields, *self.columns, *self.dicom_tags])
        for name in names:
            taken = name in ("key", "affine") or is_internal(name) or names[name] > 1
            if taken or not name or not name.isprintable():
                raise ValueError(f"{name!r} cannot name a field: it is taken, or not plain text.")

    @property
    def label_columns(self) -> list[str]:
        return as_list(self.label_column or ())

    @property
    def deals(self) -> bool:
        return bool(self.split or self.folds)

    @property
    def stratify_columns(self) -> list[str]:
        """Those besides the label, which always counts."""
        return [name for name in self.stratify if name != "label"]

    def to_json(self) -> dict[str, Any]:
        """The options in use, under their keywords."""
        options = {
            **vars(self),
            "layout": None if self.layout == "auto" else self.layout,
            "labels": self.labels and self.labels.name,
            "missing_modality": None if self.missing_modality == "fail" else self.missing_modality,
            "seed": self.seed if self.deals else None,
            "preprocess": None,
            "like": None,
            "stages": None,
            **(self.preprocess.keywords() if self.preprocess else {}),
        }
        if self.transform is not None:
            kind = type(self.transform)
            options["transform"] = getattr(self.transform, "__qualname__", kind.__qualname__)
        used = {
            name: value
            for name, value in options.items()
            if value or (name == "seed" and value is not None)
        }
        return dict(json.loads(json.dumps(used, default=str)))


def obstacles_to_update(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The differences that would leave stored samples unlike new ones, or would lose something."""

    def is_allowed(name: str) -> bool:
        if name in _FREE_IN_UPDATES:
            return True
        if name == "fields":  # Those of text are kept like columns, and may be added.
            old, new = before.get(name, {}), after.get(name, {})
            return without_texts(old) == without_texts(new) and old.keys() <= new.keys()
        if name in _REPLACEABLE:
            return name in after
        return name in _ADDABLE and name not in before

    return differences(
        {name: value for name, value in before.items() if not is_allowed(name)},
        {name: value for name, value in after.items() if not is_allowed(name)},
    )


def require_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")


def as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def local_path(location: Location) -> Path:
    """Absolute, and without `~`, `..` or `file://`. Links are not followed."""
    return Path(os.path.abspath(path_of(os.path.expanduser(location))))


def differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} was {before.get(name, 'unset')} and is now {after.get(name, 'unset')}"
        for name in changed_settings(before, after)
    ]


def changed_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The names of those that mean something else, however they are spelled."""
    return [
        name
        for name in {**before, **after}
        if _meaning(name, before.get(name)) != _meaning(name, after.get(name))
    ]


def _meaning(name: str, value: Any) -> Any:
    if name == "split" and isinstance(value, dict):  # Dividing by their sum has rounded them.
        return {split: round(share, 9) for split, share in value.items()}
    if name == "seed":  # Dealing uses its text, and a NumPy integer is recorded as text.
        return str(value)
    if name in _UNORDERED and isinstance(value, list):
        return set(value)
    if name == "spacing" and isinstance(value, list) and len(set(value)) == 1:
        return value[0]
    if name == "normalize" and value:
        return [window_of(method) or method for method in as_list(value)]
    if name == "segments" and value:  # Their order counts, and their case does not.
        return [(pattern.casefold(), number) for pattern, number in value.items()]
    return value
