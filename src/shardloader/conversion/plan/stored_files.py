"""What a folder remembers of its samples' files, so that an update can do without them.

A layout guesses from all the files that it is shown. So an update shows it the files that are gone
as well, with their headers, and it then reads the tree as if all had arrived at once.
"""

from __future__ import annotations

import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shardloader.cohort.cells import ITEMS, SOURCE, Row, as_text
from shardloader.cohort.reconcile import Stored
from shardloader.cohort.subjects import subject_ids_of
from shardloader.conversion.plan.grids import on_one_grid
from shardloader.conversion.plan.headers import FileState, Probe
from shardloader.errors import SourceError
from shardloader.schema import Array, name_of
from shardloader.sources.formats import ArrayInfo, Header, Item
from shardloader.sources.layouts.cases import Case

Probes = Mapping[Item, Probe]

_LISTS = ("channels", "structures", "structure_values", "series")  # Of a Header.


def record_of(root: Path, case: Case, probes: Probes) -> str:
    """The cell ITEMS. docs/reference/format.md describes it."""
    records, prefix = [], len(os.path.join(root, ""))
    for item in case.all_items:
        probe, header = probes[item], probes[item].header
        path = str(item.path)[prefix:].replace(os.sep, "/")
        record = [
            item.format,
            item.name,
            path.removeprefix(item.name) if path.startswith(item.name) else f"/{path}",
            probe.stamps,
            probe.glimpse,
            header.kind,
            {name: [info.shape, name_of(info.dtype)] for name, info in header.arrays.items()},
        ]
        more = {
            "mode": header.picture_mode,
            "affine": _three_rows(header.affine),
            "plain_affine": _three_rows(header.plain_affine),
            **{name: getattr(header, name) for name in (*_LISTS, "modality")},
            "drawn": item in case.structures,
            "dicom": item.format == "dicom" and [item.subject, item.study, item.series],
            "first": probe.first_file != item.path.name and probe.first_file,
            "tags": probe.tags,
            "mounted": probe.is_mounted,
        }
        records.append([*record, {name: value for name, value in more.items() if value}])
    return json.dumps(records, separators=(",", ":"))


def _three_rows(affine: Array | None) -> list[float] | None:
    return None if affine is None else affine[:3].ravel().tolist()


def _from_record(root: Path, record: Sequence[Any]) -> tuple[Item, Probe]:
    format_name, name, ending, stamps, glimpse, kind, arrays, more = record
    path = root / (ending[1:] if ending.startswith("/") else name + ending)
    affine, plain = (
        np.array([*more[entry], 0, 0, 0, 1.0]).reshape(4, 4) if entry in more else None
        for entry in ("affine", "plain_affine")
    )
    infos = {n: ArrayInfo(tuple(shape), np.dtype(dtype)) for n, (shape, dtype) in arrays.items()}
    header = Header(kind, infos, affine, (), more.get("mode"), plain_affine=plain)
    lists: dict[str, Any] = {name: tuple(more.get(name, ())) for name in _LISTS}
    header = replace(header, modality=more.get("modality", ""), **lists)
    states = tuple(FileState(size, modified, 0) for size, modified in stamps)
    first_file, is_mounted = more.get("first", path.name), more.get("mounted", False)
    probe = Probe(header, more.get("tags", {}), states, glimpse, first_file, is_mounted)
    return Item(format_name, name, path, (), *more.get("dicom", ())), probe


class StoredFiles:
    """An item that is remembered has no `files`. Rows of earlier releases remember none."""

    def __init__(self, root: Path, rows: Sequence[Row]) -> None:
        self._root, self._rows = root, rows
        records = [json.loads(row.get(ITEMS, "[]")) for row in rows]
        self._by_row = [dict(_from_record(root, record) for record in own) for own in records]
        self.structure_files = {
            name for own in records for _, name, *_, more in own if "drawn" in more
        }
        self.row_of = {
            item: row for row, own in zip(rows, self._by_row, strict=True) for item in own
        }
        self.probes = {item: probe for own in self._by_row for item, probe in own.items()}
        self._keys = {item.name: row.get("key") for item, row in self.row_of.items()}
        self._moves: dict[Item, Item] = {}

    def key_of(self, item: Item) -> str | None:
        """That of the stored sample which was made from a file of this name."""
        return self._keys.get(item.name)

    def missing(self, present: Sequence[Item], probes: Probes, tags: Iterable[str]) -> Probes:
        """The remembered items that are neither in their place, nor have moved to another."""
        names = {item.name for item in present}
        gone = {item: probe for item, probe in self.probes.items() if item.name not in names}
        known = {item.name for item in self.probes}
        arrivals = {item: probe for item, probe in probes.items() if item.name not in known}
        self._find_moves(gone, arrivals)
        return {
            item: replace(probe, tags={tag: probe.tags.get(tag, "") for tag in tags})
            for item, probe in gone.items()
            if item not in self._moves
        }

    def stored(self, present: Sequence[Item], probes: Probes) -> list[Stored]:
        """Each row, with its files under their present names. Call `missing` first."""
        by_name = {item.name: item for item in present}
        stored = []
        for row, own in zip(self._rows, self._by_row, strict=True):
            files = [as_text(self._moves.get(item, item).name) for item in own]
            pairs = ((item, by_name.get(item.name)) for item in own)
            is_displaced = any(
                now in probes and _is_other_scan(item, own[item], now, probes[now])
                for item, now in pairs
                if now
            )
            if not files and SOURCE in row:
                files = [row[SOURCE]]
                is_displaced = _is_other_patient(row, by_name.get(row[SOURCE]))
            stored.append(Stored(row, files, is_displaced=is_displaced))
        return stored

    def require_disks(self, rows: Iterable[Row]) -> None:
        """Raises SourceError if these samples seem gone only because a disk is not mounted."""
        mounted = {item.name for item, probe in self.probes.items() if probe.is_mounted}
        folders = {
            (self._root / row[SOURCE]).parent: row[SOURCE] in mounted
            for row in rows
            if SOURCE in row
        }
        for folder, was_mounted in folders.items():
            last = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
            is_bare = last.is_dir() and not any(last.iterdir())
            is_unmounted = (
                was_mounted and is_bare and last.stat().st_dev == self._root.stat().st_dev
            )
            if is_unmounted or (last.is_symlink() and (is_bare or not last.exists())):
                raise SourceError(
                    f"{last} leads to nothing, as when a disk is not mounted, and --prune would "
                    "erase its samples. Mount it. If they are gone for good, delete it."
                )

    def _find_moves(self, gone: Probes, arrivals: Probes) -> None:
        """A sample has moved if its first file has, which no other may be like."""
        if not (gone and arrivals):
            return
        old_uses = Counter(probe.likeness for probe in gone.values())
        new_uses = Counter(probe.likeness for probe in arrivals.values())
        by_likeness = {probe.likeness: item for item, probe in arrivals.items()}
        for own in self._by_row:
            has_moved = False
            for place, (item, probe) in enumerate(own.items()):
                if item not in gone or probe.likeness not in by_likeness:
                    continue
                is_unique = old_uses[probe.likeness] == new_uses[probe.likeness] == 1
                first = next(iter(own))
                # Masks may be alike. Such a one goes with its image.
                if is_unique and (place == 0 or has_moved or first not in gone):
                    self._moves[item], has_moved = by_likeness[probe.likeness], True
                elif has_moved and first in self._moves:
                    self._moves[item] = self._moves[first]


def _is_other_scan(old: Item, old_probe: Probe, new: Item, new_probe: Probe) -> bool:
    if old.format != "dicom" or new.format != "dicom":
        return old.path != new.path  # As a.jpg is beside a.png.
    if old.subject and new.subject and old.subject != new.subject:
        return True
    # A series that was exported again has other UIDs, but keeps its file names and its grid.
    is_export = old_probe.first_file == new_probe.first_file and on_one_grid(
        [old_probe.header, new_probe.header]
    )
    return old.series != new.series and not is_export


def _is_other_patient(row: Row, now: Item | None) -> bool:
    """For a row of an earlier release, which has a patient's digest only among its subject ids."""
    if not (now and now.subject):
        return False
    patients = [
        one for one in subject_ids_of(row) if re.fullmatch(f"[0-9a-f]{{{len(now.subject)}}}", one)
    ]
    return bool(patients) and now.subject not in patients
