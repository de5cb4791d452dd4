"""Array files that hold one sample for each index of their first axis, as map-style datasets."""

from __future__ import annotations

import os
import re
import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardloader.errors import SourceError
from shardloader.roles.names import IMAGE, MASK_WORDS
from shardloader.schema import Array, exact_cast
from shardloader.sources.formats import ArrayInfo, Item, find_items, npy, read_header
from shardloader.sources.formats.named_arrays import is_label
from shardloader.sources.formats.reading import reading
from shardloader.sources.layouts import words
from shardloader.sources.listing import some
from shardloader.sources.walk import walk

_FORMATS = ("hdf5", "npz", "npy")
# Rows are read in blocks. One grows beyond the smaller size only to hold whole chunks.
_SMALL_BLOCK_BYTES, _LARGEST_BLOCK_BYTES = 1 << 20, 256 << 20
# As in x_train.npy beside y_train.npy.
_ARRAY_WORD = re.compile(
    rf"(?<![a-z])(?:x|y|images?|imgs?|data|features|targets?|{MASK_WORDS})(?![a-z])(?=[^/]*$)",
    re.IGNORECASE,
)
_TARGET_WORD = re.compile(rf"\b(?:y|targets?|classes|{MASK_WORDS})\b", re.IGNORECASE)


class _Column(NamedTuple):
    """One array of a file. `stamp` is the file's size and date when it was described."""

    item: Item
    name: str
    info: ArrayInfo
    stamp: tuple[int, int]

    def __str__(self) -> str:
        return f"{self.name!r} {self.info.shape} in {self.item.path}"


@dataclass(frozen=True)
class _Table:
    """Arrays whose rows belong together, by field. Its rows' keys start with `name`."""

    name: str
    split: str | None
    columns: Mapping[str, _Column]

    def __len__(self) -> int:
        return next(iter(self.columns.values())).info.shape[0]

    def __str__(self) -> str:
        return ", ".join(map(str, self.columns.values()))


class Rows:
    """The rows of some tables, one after another. Reading them in order is fastest."""

    def __init__(self, tables: Sequence[_Table]) -> None:
        self._tables = tables
        self._starts = [0, *accumulate(map(len, tables))]
        self._open = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Rows, (self._tables,)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        number = bisect_right(self._starts, index) - 1
        table, row = self._tables[number], index - self._starts[number]
        # Neither threads nor forked workers may share a position in a file.
        if getattr(self._open, "place", None) != (place := (os.getpid(), number)):
            self._open.cursors = {name: _Cursor(one) for name, one in table.columns.items()}
            self._open.place = place
        sample: dict[str, Any] = {"key": f"{table.name}/{row}"}
        for name, cursor in self._open.cursors.items():
            value = cursor.row(row)
            sample[name] = _as_label(value) if is_label(name, table.columns[name].info) else value
        return sample


class _Cursor:
    """An open array, and the block of its rows that was read last."""

    def __init__(self, column: _Column) -> None:
        item, stack = column.item, ExitStack()
        weakref.finalize(self, stack.close)
        with reading(item) as reader:
            self._read, together = reader.open_rows(item, stack)[column.name]
        row_bytes = column.info.row_nbytes or 1
        whole_chunks = together * max(_SMALL_BLOCK_BYTES // (together * row_bytes), 1)
        self._step = min(whole_chunks, max(_LARGEST_BLOCK_BYTES // row_bytes, 1))
        self._column, self._start, self._block = column, -1, np.empty(0)

    def row(self, index: int) -> Array:
        item, start = self._column.item, index - index % self._step
        if start != self._start:
            with reading(item):
                block = self._read(start, min(start + self._step, self._column.info.shape[0]))
            if _stamp(item) != self._column.stamp:
                raise SourceError(f"{item.path} changed while it was being converted. Run again.")
            self._start, self._block = start, block
        return np.array(self._block[index - start])  # A copy: a transform may work in place.


def _as_label(value: Array) -> Array:
    """One number. A class is int64, as in a tree and as torch's losses want it."""
    return exact_cast(value.reshape(()), np.int64 if value.dtype.kind in "iu" else value.dtype)


def rows_in(
    source: Path, max_bytes: int, is_output: Callable[[Path], bool], warnings: list[str]
) -> Rows | dict[str, Rows]:
    """The rows of an array file or a folder of them, by split if names give any.

    `max_bytes` limits one row. Raises SourceError.
    """
    arrays = {}
    for item in _array_files(source, is_output, warnings):
        stamp, header = _stamp(item), read_header(item, max_bytes, rows=True)
        warnings += header.warnings
        if item.format == "npz":
            with reading(item):
                npy.verify(item)
        arrays[item] = [_Column(item, name, info, stamp) for name, info in header.arrays.items()]
    by_split = defaultdict(list)
    for name, columns in _files_joined(arrays):
        for table in _tables_of(name, columns):
            by_split[table.split].append(table)
    _require_alike(by_split)
    warnings += _folders_are_no_classes(by_split)
    if None in by_split:
        return Rows(by_split[None])
    return {str(split): Rows(tables) for split, tables in by_split.items()}


def _array_files(
    source: Path, is_output: Callable[[Path], bool], warnings: list[str]
) -> list[Item]:
    if not source.exists():
        raise SourceError(f"{source} does not exist. Give an array file, or a folder of them.")
    root, folders = source.parent, [[source]]
    if source.is_dir():
        tree = walk(source, is_output)
        root, folders = source, tree.folders
        if tree.unreadable:
            _, problem = tree.unreadable[0]
            raise SourceError(problem)
    found = (item for files in folders for item in find_items(root, files).items)
    items = {item.path: item for item in found if item.format in _FORMATS}
    if not items:
        raise SourceError(f"--rows needs HDF5, npz or npy files, and found none at {source}.")
    if others := [path for files in folders for path in files if path not in items]:
        warnings.append(f"--rows reads only HDF5, npz and npy files, and left out {some(others)}.")
    return list(items.values())


def _stamp(item: Item) -> tuple[int, int]:
    with reading(item):
        stat = item.path.stat()
    return stat.st_size, stat.st_mtime_ns


def _files_joined(
    arrays: Mapping[Item, Sequence[_Column]],
) -> Iterator[tuple[str, list[tuple[str, _Column]]]]:
    """Each file's name and arrays. Files such as images.npy and labels.npy count as one."""
    groups = defaultdict(list)
    for item, columns in arrays.items():
        word = len(columns) == 1 and _ARRAY_WORD.search(item.name)
        rest = (item.name[: word.start()], item.name[word.end() :]) if word else item
        groups[rest].append((word[0] if word else "", item))
    alone = [files[0][1] for files in groups.values() if len(files) == 1]
    partners = _partners([item for item in alone if len(arrays[item]) == 1], arrays)
    taken = set(partners.values())
    for files in groups.values():
        first = files[0][1]
        if len(files) > 1:
            yield first.name, [(word, arrays[item][0]) for word, item in files]
        elif target := partners.get(first):
            yield first.name, [(IMAGE, arrays[first][0]), (_target_in(target), arrays[target][0])]
        elif first not in taken:
            yield first.name, [(column.name, column) for column in arrays[first]]


def _target_in(item: Item) -> str:
    """The word for masks or labels in a file's name, or ""."""
    word = _TARGET_WORD.search(" ".join(words.WORD.findall(item.path.stem)))
    return word[0].lower().replace(" ", "_") if word else ""


def _partners(single: Sequence[Item], items: Collection[Item]) -> dict[Item, Item]:
    """By file of images, its masks or labels, among single arrays that no name has paired."""
    if all(map(_target_in, items)):  # A dataset of masks alone.
        return {}
    by_folder, partners, unpaired = defaultdict(list), {}, set(single)
    for item in items:
        by_folder[item.path.parent].append(item)
    for target in filter(_target_in, single):
        others = [item for item in by_folder[target.path.parent] if item is not target]
        if len(others) != 1 or others[0] not in unpaired or not _may_pair(others[0], target):
            raise SourceError(
                f"{target.path} is named like masks or labels, but it is unclear which file its "
                "rows belong to. Put both into one folder, under names that differ in one word, "
                "as in a_images.npy and a_masks.npy, or save both arrays in one npz or HDF5 file."
            )
        partners[others[0]] = target
    return partners


def _may_pair(images: Item, target: Item) -> bool:
    """Not if their names give different splits or numbers."""
    names = images.path.stem, target.path.stem
    numbers = [re.findall(r"\d+", name) for name in names]
    return (
        not _target_in(images)
        and words.split_in(names[0]) == words.split_in(names[1])
        and (numbers[0] == numbers[1] or not all(numbers))
    )


def _folders_are_no_classes(by_split: Mapping[str | None, Sequence[_Table]]) -> Iterator[str]:
    """A warning, if the rows of a split lie in several folders and have no labels."""
    for tables in by_split.values():
        columns = [pair for table in tables for pair in table.columns.items()]
        folders = sorted({column.item.path.parent for _, column in columns})
        if len(folders) > 1 and not any(is_label(name, one.info) for name, one in columns):
            yield (
                f"With --rows, folders give no classes, so the rows in {some(folders, 3)} get no "
                "label. For labels, save a number for each row: as a_labels.npy beside "
                "a_images.npy, or as an array called label in the same npz or HDF5 file."
            )
            return


def _tables_of(name: str, columns: Sequence[tuple[str, _Column]]) -> Iterator[_Table]:
    """One table, or one for each split if all arrays have names such as x_train."""
    has_splits = all(words.split_in(field) for field, _ in columns)
    in_path = next(filter(None, map(words.split_in, name.split("/"))), None)
    by_split = defaultdict(list)
    for field, column in columns:
        if has_splits:
            by_split[words.split_in(field)].append((_without_split(field), column))
        else:
            by_split[in_path].append((field, column))
    for split, members in by_split.items():
        fields = dict(members) if len(members) > 1 else {IMAGE: members[0][1]}
        listed = some((column for _, column in members), 10)
        if len(fields) < len(members) or "key" in fields:
            raise SourceError(f"Two of {listed} would be one field, or one is 'key'. Rename it.")
        lengths = {column.info.shape[:1] for column in fields.values()}
        if len(lengths) > 1 or lengths == {()}:
            raise SourceError(
                f"--rows needs arrays with first axes of one length, but found {listed}. Save "
                "only those with a row for each sample, or read them in a Python source."
            )
        yield _Table(f"{name}/{split}" if has_splits else name, split, fields)


def _without_split(name: str) -> str:
    def unless_split(word: re.Match[str]) -> str:
        return "" if words.split_in(word[0]) else word[0]

    return words.WORD.sub(unless_split, name).replace("__", "_").strip("_-. ") or IMAGE


def _require_alike(by_split: Mapping[str | None, Sequence[_Table]]) -> None:
    def form(table: _Table) -> dict[str, int]:
        columns = table.columns.items()
        return {n: 1 if is_label(n, one.info) else len(one.info.shape) for n, one in columns}

    if None in by_split and len(by_split) > 1:
        raise SourceError(
            f"No name gives a split for {by_split[None][0]}, while other files have one. Move it "
            "into a folder called train, val or test."
        )
    by_name: dict[str, _Table] = {}
    for tables in by_split.values():
        for table in tables:
            if (other := by_name.setdefault(table.name, table)) is not table:
                raise SourceError(f"{table} and {other} would have the same keys. Rename a file.")
            if form(table) != form(tables[0]):
                raise SourceError(
                    f"The rows of {table} are unlike those of {tables[0]}. If they describe the "
                    "same samples, save them in one file. If not, convert them apart."
                )
