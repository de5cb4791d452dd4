"""How one version of a folder differs from the one before."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from shardloader.cohort.cells import SOURCE, Row
from shardloader.schema import is_internal


class Edit(NamedTuple):
    """One cell of the table that has changed. None stands for an empty cell."""

    key: str
    before: Any
    after: Any


@dataclass
class Changes:
    """What an update or a removal did, or would do. Samples are listed by key.

    Attributes:
        added: New samples.
        redone: Samples that were read again, since their source has changed.
        edited: For each column, the cells that have another value now.
        new_columns: Columns that the table has gained.
        dropped_columns: Columns that it has lost.
        gone: Samples that were kept although their source is gone.
        removed: Samples that were erased.
        withdrawn: How many samples of the source were left out, as they were removed earlier.
        migrated: Whether the folder was in format 1 before.
    """

    added: list[str] = field(default_factory=list)
    redone: list[str] = field(default_factory=list)
    edited: dict[str, list[Edit]] = field(default_factory=dict)
    new_columns: list[str] = field(default_factory=list)
    dropped_columns: list[str] = field(default_factory=list)
    gone: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    withdrawn: int = 0
    migrated: bool = False

    @property
    def alters_anything(self) -> bool:
        samples = self.added or self.redone or self.removed
        return bool(samples or self.edited or self.new_columns or self.dropped_columns)

    def compare(
        self,
        pairs: Sequence[tuple[Row, Row]],
        classes_before: Sequence[str],
        classes_after: Sequence[str],
    ) -> None:
        """Note how each sample's row differs from the row that it had."""
        had, has = (_columns(pair[side] for pair in pairs) for side in (0, 1))
        self.new_columns = [name for name in has if name not in had]
        self.dropped_columns = [name for name in had if name not in has]
        for name in [name for name in has if name in had]:
            for before, after in pairs:
                old = shown(before.get(name), classes_before if name == "label" else ())
                new = shown(after.get(name), classes_after if name == "label" else ())
                if old != new and str(old) != str(new):  # NaN differs from itself.
                    self.edited.setdefault(name, []).append(
                        Edit(str(after.get("key", after.get(SOURCE))), old, new)
                    )


def _columns(rows: Iterable[Row]) -> list[str]:
    return [name for name in dict.fromkeys(chain.from_iterable(rows)) if not is_internal(name)]


def shown(cell: Any, classes: Sequence[str]) -> Any:
    """A cell as a plain Python value, and a class number as its name."""
    if classes and isinstance(cell, np.integer) and 0 <= cell < len(classes):
        return classes[int(cell)]
    return cell.tolist() if isinstance(cell, np.generic | np.ndarray) else cell
