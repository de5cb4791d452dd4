"""What the arrays of a file are called, and whether they look like one sample or many."""

import re
from collections.abc import Mapping, Sequence

from shardloader.sources.formats.item import ArrayInfo, Refusal
from shardloader.sources.listing import some

_LABEL = re.compile(r"label|class|target|(?<![a-z])y(?![a-z])", re.IGNORECASE)
_FILM = re.compile(r"video|movie|frame|cine|clip", re.IGNORECASE)
_FEWEST_LABELLED_ROWS = 200
# Without labels, only a first axis far longer than any scan's or clip's speaks for rows.
_FEWEST_BARE_ROWS, _LEAST_ROWS_TO_SIDE = 2000, 20
_SHORTEST_SIDE = 8  # Anything narrower is more likely the points or the signal of one sample.


def field_names(numeric: Sequence[str], others: Sequence[str]) -> dict[str, str]:
    """Field name to name in the file. A lone array is `image`; `a/b` becomes `a_b`."""
    if not numeric:
        only = f", only {_some(others)}" if others else ""
        raise Refusal(f"holds no array of numbers{only}", "Save plain arrays of numbers")
    if len(numeric) == 1:
        return {"image": numeric[0]}
    fields: dict[str, str] = {}
    for name in sorted(numeric):
        field = name.replace("/", "_")
        if fields.setdefault(field, name) != name:
            raise Refusal(
                f"holds {fields[field]!r} and {name!r}, which would both be the field {field!r}",
                "Rename one of them",
            )
    return fields


def left_out(others: Sequence[str]) -> tuple[str, ...]:
    return (f"holds {_some(others)}: not arrays of numbers, so left out",) if others else ()


def is_label(name: str, array: ArrayInfo) -> bool:
    """Whether it has one number for each row, under a name such as `labels` or `y_train`."""
    return bool(array.shape and array.shape[1:] in ((), (1,)) and _LABEL.search(name))


def rows_hint(arrays: Mapping[str, ArrayInfo]) -> tuple[str, ...]:
    """A warning, if the file seems to hold a whole dataset."""
    labelled = {array.shape[0] for name, array in arrays.items() if is_label(name, array)}
    for name, array in arrays.items():
        sides = [size for size in array.shape[1:] if size >= _SHORTEST_SIDE]
        if not sides or array.dtype.kind == "c" or _FILM.search(name):
            continue
        count = array.shape[0]
        is_long = len(sides) > 1 and count >= max(
            _FEWEST_BARE_ROWS, _LEAST_ROWS_TO_SIDE * max(sides)
        )
        if is_long or (count in labelled and count >= _FEWEST_LABELLED_ROWS):
            return (
                f"becomes one sample, but its array of {array.shape} looks like {count:,} of them. "
                "For a sample from each row, pass --rows (in Python, rows=True)",
            )
    return ()


def _some(names: Sequence[str]) -> str:
    return some(map(repr, names), 5)
