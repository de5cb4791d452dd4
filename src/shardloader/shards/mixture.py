"""Several folders read as one, although their shapes, types and classes may differ."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardloader.schema import Array, Field, Value
from shardloader.shards.folder import FolderReader
from shardloader.shards.reader import SMALL_ROW_BYTES
from shardloader.shards.samples import ALL, Box, Samples, Shape, copy_array, first_value, whole
from shardloader.shards.table import as_unicode, named_labels


class MixedReader:
    """The samples of `parts`, one folder after another. The keys name them in the column `dataset`.

    `classes` has the first folder's in their order, and then the names that each other one adds.
    `conflicts` says why a field that all of them have cannot be offered.
    """

    def __init__(self, parts: Mapping[str, FolderReader]) -> None:
        self._names, self._parts = list(parts), list(parts.values())
        self._ends = np.cumsum([len(part) for part in self._parts])
        self.classes = list(self._parts[0].classes)
        for part in self._parts[1:]:
            known = set(self.classes)
            self.classes += [name for name in dict.fromkeys(part.classes) if name not in known]
        # For each part, the new number of each of its classes. None where they stay.
        self._renumberings = [_renumbering(part.classes, self.classes) for part in self._parts]
        self.fields: dict[str, Field] = {}
        self.conflicts: dict[str, str] = {}
        for name in self._parts[0].fields:
            if all(name in part.fields for part in self._parts):
                try:
                    self.fields[name] = self._merged(name)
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
            groups.append(_Group(samples, rows, self._renumberings[number]))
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

    def _merged(self, name: str) -> Field:
        fields = [part.fields[name] for part in self._parts]
        field = reduce(Field.merge, fields)
        if name != "label" or all(part.classes == self.classes for part in self._parts):
            return field
        if not all(part.classes for part in self._parts):
            raise ValueError("it is a class in some folders and a plain number in others")
        if field.shape or field.is_text or np.dtype(field.dtype).kind not in "iu":
            raise ValueError(f"their classes differ, and a label of {field} cannot be renumbered")
        fits = len(self.classes) <= np.iinfo(field.dtype).max
        return field if fits else replace(field, dtype="int64")


class _Group:
    """The samples of one folder within a selection. `rows` are their places there, ascending."""

    def __init__(self, samples: Samples, rows: Array, renumbering: Array | None) -> None:
        self.samples, self.rows, self._renumbering = samples, rows, renumbering

    def renumbers(self, name: str) -> bool:
        return name == "label" and self._renumbering is not None

    def renumbered(self, name: str, values: Array) -> Array:
        """A label that is no class, such as -1 for none, stays as it is."""
        if name != "label" or self._renumbering is None:
            return values
        is_class = (values >= 0) & (values < len(self._renumbering))
        return np.where(
            is_class, self._renumbering.take(values.astype(np.int64), mode="clip"), values
        )


class _MixedSamples:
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

    def expect(self, name: str, boxes: dict[int, Box]) -> None:
        wanted: dict[_Group, dict[int, Box]] = {}
        for row, box in boxes.items():
            group, there = self._find(row)
            wanted.setdefault(group, {})[there] = box
        for group, its_boxes in wanted.items():
            group.samples.expect(name, its_boxes)

    def copy_box(self, name: str, row: int, box: Box, out: Array) -> None:
        group, there = self._find(row)
        if group.renumbers(name):
            copy_array(out, self.read_box(name, row, box))
        else:
            group.samples.copy_box(name, there, box, out)

    def read_box(self, name: str, row: int, box: Box) -> Array:
        group, there = self._find(row)
        values = group.renumbered(name, group.samples.read_box(name, there, box))
        return self._in_common_type(name, values)

    def read_reduced(self, name: str, row: int, box: Box, at_least: tuple[int, int]) -> Array:
        group, there = self._find(row)
        return self._in_common_type(name, group.samples.read_reduced(name, there, box, at_least))

    def gather(self, name: str, span: slice = ALL, out: Array | None = None) -> Array:
        field, rows = self._fields[name], range(len(self))[span]
        if out is None:
            out = np.empty((len(rows), *field.max_shape), field.dtype)
        if field.max_nbytes < SMALL_ROW_BYTES:  # A second copy beats a call for each row.
            for group, places, its_span in self._within(rows):
                out[places] = group.renumbered(name, group.samples.gather(name, its_span))
            return out
        box = whole(field.max_shape)
        self.expect(name, dict.fromkeys(rows, box))
        for place, row in enumerate(rows):
            self.copy_box(name, row, box, out[place])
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
        common = values.astype(self._fields[name].dtype, copy=False).view()
        common.flags.writeable = False
        return common


def _renumbering(own: Sequence[str], classes: Sequence[str]) -> Array | None:
    if list(own) == list(classes[: len(own)]):
        return None
    numbers = {name: number for number, name in enumerate(classes)}
    return np.array([numbers[name] for name in own], np.int64)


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
