"""Sort the frames that share each position into volumes: time points, echoes, gradients.

The frames form a table with a row for each position. Sorting the rows makes each column one
volume. A mark (see marks.py) cuts the table into narrower ones, until each is a single column.
Instance numbers alone prove nothing, since some scanners hand them out at random.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from shardloader.schema import Array
from shardloader.sources.formats.dicom.frames import Frame, name_pair
from shardloader.sources.formats.dicom.marks import ALL_MARKS
from shardloader.sources.formats.item import Refusal

Rows = list[list[Frame]]
_Column = list[tuple[Any, ...]]  # One mark's value at each position.

# These come before the instance numbers, however regular those are.
_LEADING = ("image type", "time point", "echo time", "dimension index")
# These run on from slice to slice, or start again at each, as in a cardiac cine.
_CLOCKS = ("acquisition time", "trigger time", "inversion time")
# These are the same in all slices of a volume, give or take this share.
_TOLERANCES = {"time point": 0.0, "echo time": 0.02, "b-value": 0.02, "gradient direction": 0.05}


def sort_repeats(rows: Rows) -> Rows:
    """The same rows, sorted so that each column is one volume."""
    fewest, most = min(rows, key=len), max(rows, key=len)
    if len(fewest) != len(most):
        raise Refusal(
            f"is incomplete or mixes stacks: it has {len(most)} images at the position of "
            f"{most[0].path.name}, but {len(fewest)} at that of {fewest[0].path.name}",
            "Export the whole series again, or remove the extra images",
        )
    if len(most) == 1:
        return rows
    ordered = _join(_sort(part) for part in _cut([rows], _LEADING, _wholly_before))
    _check_volumes(ordered)
    return ordered


def sort_unplaced(frames: Sequence[Frame]) -> list[Frame]:
    """Slices without positions, in the order of their numbers."""

    def key(frame: Frame) -> tuple[Any, ...]:
        when = [frame.marks.get(mark, ()) for mark in ("time point", "echo time")]
        ties = ("acquisition number", "trigger time", "dimension index")
        return (when, frame.instance_number, [frame.marks.get(t, ()) for t in ties], frame.index)

    ordered = sorted(frames, key=key)
    if any(key(one) == key(other) for one, other in itertools.pairwise(ordered)):
        raise Refusal("has neither positions nor distinct instance numbers to order its slices")
    return ordered


def _sort(rows: Rows) -> Rows:
    """Keep the scanner's own order if it is regular and the marks bear it out."""
    numbered = _by_number(rows)
    numbers = _numbers(numbered)
    regular = _is_regular(numbers)
    parts = _cut([numbered], ALL_MARKS, _wholly_before)
    # A 4D CT is numbered by phase, and each couch position starts at another phase.
    if not (regular and _columns_are_ranges(numbers)):
        parts = _cut(parts, _CLOCKS, _before_at_each_position)
    if regular and _keeps_apart(numbered, parts) and not _defies_the_clocks(numbered):
        return numbered
    return _join(map(_by_regular_numbers, parts))


def _cut(
    tables: list[Rows], marks: Iterable[str], is_before: Callable[[_Column, _Column], bool]
) -> list[Rows]:
    """Sort by each mark in turn, and cut wherever one column `is_before` the next."""
    for mark in marks:
        parts = []
        for table in tables:
            rows = [sorted(row, key=lambda frame: frame.marks.get(mark, ())) for row in table]
            columns = _columns(rows, mark)
            cuts = [at for at in range(1, len(columns)) if is_before(columns[at - 1], columns[at])]
            for start, stop in itertools.pairwise([0, *cuts, len(columns)]):
                parts.append([row[start:stop] for row in rows])
        tables = parts
        if all(len(table[0]) == 1 for table in tables):
            break
    return tables


def _wholly_before(one: _Column, other: _Column) -> bool:
    return max(one) < min(other)


def _before_at_each_position(one: _Column, other: _Column) -> bool:
    return all(early < late for early, late in zip(one, other, strict=True))


def _columns(rows: Rows, mark: str) -> list[_Column]:
    return [[frame.marks.get(mark, ()) for frame in volume] for volume in zip(*rows, strict=True)]


def _join(tables: Iterable[Rows]) -> Rows:
    return [list(itertools.chain(*pieces)) for pieces in zip(*tables, strict=True)]


def _by_number(rows: Rows) -> Rows:
    return [sorted(row, key=lambda frame: (frame.instance_number, frame.index)) for row in rows]


def _numbers(rows: Rows) -> Array:
    """The instance numbers, counted on through the frames of each file."""
    per_file = 1 + max(frame.index for row in rows for frame in row)
    return np.array([[f.instance_number * per_file + f.index for f in row] for row in rows])


def _is_regular(numbers: Array) -> bool:
    """Whether the numbers count volume by volume, position by position, or in even steps."""
    steps = np.diff(numbers)
    even = (steps == steps[0]).all()
    return bool(steps.all() and (even or _columns_are_ranges(numbers) or _rows_are_ranges(numbers)))


def _columns_are_ranges(numbers: Array) -> bool:
    return bool((numbers.max(axis=0)[:-1] < numbers.min(axis=0)[1:]).all())


def _rows_are_ranges(numbers: Array) -> bool:
    return _columns_are_ranges(numbers[numbers[:, 0].argsort()].T)


def _keeps_apart(rows: Rows, parts: list[Rows]) -> bool:
    """Whether each column of `rows` lies within one of the `parts`."""
    part_of = {frame: at for at, part in enumerate(parts) for row in part for frame in row}
    return all(len({part_of[frame] for frame in volume}) == 1 for volume in zip(*rows, strict=True))


def _defies_the_clocks(rows: Rows) -> bool:
    """Whether some clocks tell all the volumes apart, but none of them runs in this order."""
    width = len(rows[0])
    telling = [clock for clock in _CLOCKS if len(_cut([rows], [clock], _wholly_before)) == width]
    return bool(telling) and not any(
        all(itertools.starmap(_wholly_before, itertools.pairwise(_columns(rows, clock))))
        for clock in telling
    )


def _by_regular_numbers(rows: Rows) -> Rows:
    """For frames that no mark tells apart."""
    numbered = _by_number(rows)
    numbers = _numbers(numbered)
    if len(ties := np.argwhere(np.diff(numbers) == 0)):
        position, at = ties[0]
        raise Refusal(
            "holds different images that no tag or number tells apart "
            f"({name_pair(*numbered[position][at : at + 2])})",
            "Remove one of them, or move each volume into a folder of its own",
        )
    if not _is_regular(numbers):
        raise Refusal(
            "has several images at each position, but no tag says which belong to one volume, "
            f"and their instance numbers look arbitrary ({name_pair(*numbered[0][:2])})",
            "Export it again with its private tags, or move each volume into a folder of its own",
        )
    return numbered


def _check_volumes(rows: Rows) -> None:
    """Equal counts can hide a slice that is missing from one volume, and spare in another."""
    for mark in ("image type", *_TOLERANCES):
        if all(len({frame.marks.get(mark) for frame in row}) == 1 for row in rows):
            continue  # This mark is not what tells the volumes apart.
        for first, *others in zip(*rows, strict=True):
            for frame in others:
                if not _is_alike(first.marks.get(mark, ()), frame.marks.get(mark, ()), mark):
                    raise Refusal(
                        f"is incomplete or mixes stacks: slices of one volume would differ in "
                        f"{mark} ({name_pair(first, frame)})",
                        "Export the whole series again, or remove the extra images",
                    )


def _is_alike(one: tuple[Any, ...], other: tuple[Any, ...], mark: str) -> bool:
    if one == other or mark not in _TOLERANCES or len(one) != len(other):
        return one == other
    return np.allclose(one, other, rtol=_TOLERANCES[mark], atol=_TOLERANCES[mark])
