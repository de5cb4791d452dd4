"""Several folders read as one, although their shapes, types and classes may differ."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.roles.matching import IndexMatch, Match, matched
from shardloader.schema import Array, Field, Value, foreground_key
from shardloader.shards.folder import FolderReader
from shardloader.shards.located import SMALL_ROW_BYTES
from shardloader.shards.samples import (
    ALL,
    Box,
    Overlay,
    Samples,
    Shape,
    StoredBoxes,
    first_value,
    read_only,
)
from shardloader.shards.table import as_unicode, named_labels


class MixedReader:
    """The samples of `parts`, one folder after another. The keys name them in the column `dataset`.

    `classes` has the first folder's in their order, and then the names that each other one adds.
    `conflicts` says why a field that all of them have cannot be offered, and `doubts` what could
    not be checked of the others.
    """

    def __init__(self, parts: Mapping[str, FolderReader]) -> None:
        self._names, self._parts = list(parts), list(parts.values())
        self._ends = np.cumsum([len(part) for part in self._parts])
        self.classes = list(self._parts[0].classes)
        for part in self._parts[1:]:
            known = set(self.classes)
            self.classes += [name for name in dict.fromkeys(part.classes) if name not in known]
        self.fields: dict[str, Field] = {}
        self.conflicts: dict[str, str] = {}
        self.doubts: dict[str, list[str]] = {}
        # For each part, the fields whose channels or numbers have to change.
        self._matches: list[dict[str, Match]] = [{} for _ in self._parts]
        for name in self._parts[0].fields:
            if all(name in part.fields for part in self._parts):
                try:
                    self._join(name)
                except ValueError as error:
                    self.conflicts[name] = str(error)
        found = {name for part in self._parts for name in (*part.fields, *part.partial_fields)}
        self.partial_fields = found - self.fields.keys() - self.conflicts.keys()

    def __len__(self) -> int:
        return int(self._ends[-1])

    @property
    def dataset_id(self) -> str:
        return " + ".join(part.dataset_id for part in self._parts)

    @property
    def sample_bytes(self) -> int:
        return sum(part.sample_bytes * len(part) for part in self._parts) // max(len(self), 1)

    def mean_bytes(self, name: str) -> int:
        return sum(part.mean_bytes(name) * len(part) for part in self._parts) // max(len(self), 1)

    def home(self, index: int) -> tuple[FolderReader, int]:
        """The reader of the one folder that holds a sample, and the sample's index there."""
        number = int(self._ends.searchsorted(index, "right"))
        return self._parts[number], index - int(self._ends[number]) + len(self._parts[number])

    def select(self, indices: Array) -> Samples:
        numbers, groups = self._ends.searchsorted(indices, "right"), []
        for number in np.unique(numbers).tolist():
            part, rows = self._parts[number], np.flatnonzero(numbers == number)
            samples = part.select(indices[rows] - (self._ends[number] - len(part)))
            if matches := self._matches[number]:
                samples = Overlay(samples, _Matched(samples, matches, self.fields), matches)
            groups.append(_Group(samples, rows))
        return _MixedSamples(self.fields, groups, len(indices))

    def value(self, name: str, index: int) -> Value:
        samples = self.select(np.array([range(len(self))[index]], np.int64))
        return first_value(samples, name, self.fields[name])

    def subset(self, chosen: Array) -> MixedReader:
        pieces = zip(self._names, self._parts, np.split(chosen, self._ends[:-1]), strict=True)
        return MixedReader({name: part.subset(piece) for name, part, piece in pieces})

    def table(self) -> pa.Table:
        """A column that some folders lack is null there. One of differing kinds becomes text."""
        tables = [part.table() for part in self._parts]
        columns = {
            name: _joined([t[name] if name in t.column_names else pa.nulls(len(t)) for t in tables])
            for name in dict.fromkeys(name for table in tables for name in table.column_names)
        }
        if "label" in columns and self.classes and columns["label"].type == pa.large_string():
            classes = pa.array(as_unicode(self.classes), pa.large_string())
            numbers = pc.index_in(columns["label"], classes).combine_chunks()
            if numbers.null_count == columns["label"].null_count:
                columns["label"] = named_labels(numbers.cast(pa.int64()), self.classes)
        if "dataset" in columns:
            columns["dataset_column"] = columns.pop("dataset")
        homes = np.repeat(np.arange(len(tables), dtype=np.int32), [len(t) for t in tables])
        columns["dataset"] = pa.DictionaryArray.from_arrays(
            homes, pa.array(as_unicode(self._names), pa.large_string())
        )
        return pa.table(columns)

    def _join(self, name: str) -> None:
        fields = [part.fields[name] for part in self._parts]
        field, matches = matched(name, fields, self.doubts.setdefault(name, []))
        if name == "label" and any(part.classes != self.classes for part in self._parts):
            field = self._with_room_for_classes(field)
            matches = [_renumbering(part.classes, self.classes) for part in self._parts]
        self.fields[name] = field
        for own, match in zip(self._matches, matches, strict=True):
            if match:
                own[name] = match
            if match.numbers and field.is_indexed:
                own[foreground_key(name)] = IndexMatch(numbers=match.numbers)

    def _with_room_for_classes(self, label: Field) -> Field:
        if not all(part.classes for part in self._parts):
            raise ValueError("it is a class in some folders and a plain number in others")
        if label.shape or label.is_text or np.dtype(label.dtype).kind not in "iu":
            raise ValueError(f"their classes differ, and a label of {label} cannot be renumbered")
        fits = len(self.classes) <= np.iinfo(label.dtype).max
        return label if fits else replace(label, dtype="int64")


class _Matched(Samples):
    """Some fields of one folder, with the channels and numbers of the mixture."""

    def __init__(
        self, samples: Samples, matches: Mapping[str, Match], fields: Mapping[str, Field]
    ) -> None:
        self._samples, self._matches, self._fields = samples, matches, fields

    def __len__(self) -> int:
        return len(self._samples)

    def shapes(self, name: str) -> list[Shape]:
        return self._samples.shapes(name)

    def stored_boxes(self, name: str, boxes: dict[int, Box]) -> StoredBoxes:
        stored = {row: self._stored(name, box) for row, box in boxes.items()}
        return self._samples.stored_boxes(name, stored)

    def read_box(self, name: str, row: int, box: Box) -> Array:
        match = self._matches[name]
        values = self._samples.read_box(name, row, self._stored(name, box))
        if match.order:
            values = values[match.order[box[0]] if box else match.order]
        return match.renumbered(values, self._fields[name].dtype)

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        match = self._matches[name]
        if match.order or out is not None:
            return super().gather(name, span, out)
        return match.renumbered(self._samples.gather(name, span), self._fields[name].dtype)

    def _stored(self, name: str, box: Box) -> Box:
        order = self._matches[name].order
        return (slice(0, len(order)), *box[1:]) if order and box else box


@dataclass(frozen=True, eq=False)
class _Group:
    """The samples of one folder within a selection. `rows` are their places there, ascending."""

    samples: Samples
    rows: Array


class _MixedSamples(Samples):
    def __init__(self, fields: Mapping[str, Field], groups: Sequence[_Group], count: int) -> None:
        self._fields, self._groups = fields, groups
        self._group_of, self._row_there = np.empty(count, np.int64), np.empty(count, np.int64)
        for number, group in enumerate(groups):
            self._group_of[group.rows] = number
            self._row_there[group.rows] = np.arange(len(group.rows))

    def __len__(self) -> int:
        return len(self._group_of)

    def shapes(self, name: str) -> list[Shape]:
        shapes = [group.samples.shapes(name) for group in self._groups]
        places = zip(self._group_of.tolist(), self._row_there.tolist(), strict=True)
        return [shapes[number][row] for number, row in places]

    def stored_boxes(self, name: str, boxes: dict[int, Box]) -> StoredBoxes:
        wanted: dict[_Group, dict[int, Box]] = {}
        for row, box in boxes.items():
            group, there = self._find(row)
            wanted.setdefault(group, {})[there] = box
        return [one for g, own in wanted.items() for one in g.samples.stored_boxes(name, own)]

    def copy_box(self, name: str, row: int, box: Box, out: Array) -> None:
        group, there = self._find(row)
        group.samples.copy_box(name, there, box, out)

    def read_box(self, name: str, row: int, box: Box) -> Array:
        group, there = self._find(row)
        return self._in_common_type(name, group.samples.read_box(name, there, box))

    def read_reduced(self, name: str, row: int, box: Box, at_least: tuple[int, int]) -> Array:
        group, there = self._find(row)
        return self._in_common_type(name, group.samples.read_reduced(name, there, box, at_least))

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        field, rows = self._fields[name], range(len(self))[span]
        if out is None:
            out = np.empty((len(rows), *field.max_shape), field.dtype)
        if field.max_nbytes >= SMALL_ROW_BYTES:
            return super().gather(name, span, out)
        for group, places, its_span in self._within(rows):  # Two copies beat a call for each row.
            out[places] = group.samples.gather(name, its_span)
        return out

    def texts(self, name: str, span: slice = ALL) -> list[Any]:
        rows = range(len(self))[span]
        texts = np.empty(len(rows), object)
        for group, places, its_span in self._within(rows):
            texts[places] = np.array(group.samples.texts(name, its_span), object)
        return list(texts)

    def _find(self, row: int) -> tuple[_Group, int]:
        return self._groups[self._group_of[row]], int(self._row_there[row])

    def _within(self, rows: range) -> Iterator[tuple[_Group, Array, slice]]:
        """Each group that has any of these rows, their places among them, and its own span."""
        for group in self._groups:
            first, last = group.rows.searchsorted([rows.start, rows.stop]).tolist()
            if first < last:
                yield group, group.rows[first:last] - rows.start, slice(first, last)

    def _in_common_type(self, name: str, values: Array) -> Array:
        return read_only(values.astype(self._fields[name].dtype, copy=False))


def _renumbering(own: Sequence[str], classes: Sequence[str]) -> Match:
    if list(own) == list(classes[: len(own)]):
        return Match()
    numbers = {name: number for number, name in enumerate(classes)}
    return Match(numbers={old: numbers[name] for old, name in enumerate(own)})


def _joined(pieces: Sequence[pa.ChunkedArray | pa.Array]) -> pa.ChunkedArray:
    tables = [
        pa.table({"cells": p.cast(p.type.value_type) if pa.types.is_dictionary(p.type) else p})
        for p in pieces
    ]
    try:
        return pa.concat_tables(tables, promote_options="permissive")["cells"]
    except pa.ArrowException:
        cells = [cell for table in tables for cell in table["cells"].to_pylist()]
        return pa.chunked_array([[None if c is None else str(c) for c in cells]], pa.large_string())
