"""Numbers in a table's column, written with decimal points or decimal commas."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence


def _pattern(decimal: str, grouping: str) -> re.Pattern[str]:
    # No leading zeros: 007 is a code, and must not merge with 7.
    whole = rf"(?:0|[1-9]\d{{0,17}}|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}}){{1,5}})"
    number = rf"[-+\u2212]?(?:{whole}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE](?:-\d+|\+?\d\d?))?"
    return re.compile(number, re.ASCII)


_SPACES = " \u00a0\u202f'\u2019"
_STYLES = {".": _pattern(".", "," + _SPACES), ",": _pattern(",", "." + _SPACES)}


def is_number(cell: str) -> bool:
    return any(style.fullmatch(cell) for style in _STYLES.values())


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell can only be using as its decimal mark."""
    marks = set()
    for cell in cells:
        fitting = [mark for mark, style in _STYLES.items() if style.fullmatch(cell)]
        if len(fitting) == 1:
            marks.add(fitting[0])
    return marks


def parse_numbers(cells: Sequence[str], likely_marks: set[str]) -> list[int] | list[float]:
    """Parse cells that are all numbers: as integers if each is one, else all as floats.

    `likely_marks` is what the rest of the file suggests, for a column such as 1,234 that does not
    say by itself. Raises ValueError with the offending cell as its second argument.
    """
    marks = decimal_marks(cells)
    if len(marks) > 1:
        odd = next(cell for cell in cells if not _STYLES["."].fullmatch(cell))
        raise ValueError("has a decimal comma, but others in its column have decimal points", odd)
    if not marks and (doubtful := [cell for cell in cells if "," in cell or "." in cell]):
        marks = {mark for mark in ".," if any(mark in cell for cell in doubtful)}
        if marks != (likely_marks or {"."}) or len(marks) > 1:
            raise ValueError("could have decimals or a thousands separator", doubtful[0])
    decimal = marks.pop() if marks else "."
    plain = str.maketrans({**dict.fromkeys(".," + _SPACES), decimal: ".", "\u2212": "-"})
    texts = [cell.translate(plain) for cell in cells]
    try:
        return [int(text) for text in texts]
    except ValueError:
        return [float(text) for text in texts]
