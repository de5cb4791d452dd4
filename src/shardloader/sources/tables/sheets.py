"""A CSV, TSV or xlsx file as rows of text, however a spreadsheet saved it."""

from __future__ import annotations

import codecs
import csv
import datetime
import io
import re
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardloader.errors import SourceError
from shardloader.extras import require

_DELIMITERS = "\t;,|"  # In order of preference: commas also turn up inside numbers.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\x1a"))

Row = tuple[int, list[str]]  # Its line number, and its cells up to the last filled one.


@dataclass(frozen=True)
class Sheet:
    rows: list[Row]  # Without the empty ones.
    name: str = ""
    delimiter: str = ""
    warnings: tuple[str, ...] = ()


def read_sheets(path: Path) -> list[Sheet]:
    """The sheets of `path` that hold anything. A text file has at most one."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SourceError(f"{path} cannot be opened ({error.strerror}). Check the path.") from None
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise SourceError(f"{path} is an old or encrypted Excel file. Save it as .xlsx or CSV.")
    sheets = _workbook(path, data) if data.startswith(b"PK\x03\x04") else [_delimited(path, data)]
    return [sheet for sheet in sheets if sheet.rows]


def _delimited(path: Path, data: bytes) -> Sheet:
    text, notes = _decode(path, data)
    text = re.sub(r"\r+\n?", lambda ends: "\n" if "\n" in ends[0] else "\n" * len(ends[0]), text)
    if hint := re.match(r'"?sep=(.)"?[^\n]*', text, re.IGNORECASE):  # Excel's own convention.
        delimiter, text = hint[1], text[hint.end() :]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _rows_in_step(text, candidate))
    reader = _reader(text + "\n\ue000", delimiter)  # An unclosed quote swallows this last line.
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        rows.append((line, []))
    if rows[-1][1] != ["\ue000"]:
        raise SourceError(
            f"{path}, line {rows[-1][0]}: a quote is never closed. Close or remove it."
        )
    return Sheet(_tidy(rows[:-1]), delimiter=delimiter, warnings=notes)


def _decode(path: Path, data: bytes) -> tuple[str, tuple[str, ...]]:
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "")
    if not encoding and data[:200].count(0) > len(data[:200]) // 4:
        encoding = "utf-16-be" if data[:200:2].count(0) > data[1:200:2].count(0) else "utf-16-le"
    for attempt in [encoding] if encoding else ["utf-8", "cp1252"]:
        try:
            text = data.decode(attempt).rstrip("\0")
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            guessed = f"{path} is not UTF-8, so it is read as Windows-1252."
            return text.lstrip("\ufeff"), (guessed,) if attempt == "cp1252" else ()
    raise SourceError(f"{path} is not text in a known encoding. Save it as UTF-8 CSV or .xlsx.")


def _reader(text: str, delimiter: str) -> Any:
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)


def _rows_in_step(text: str, delimiter: str) -> int:
    """How many of the first rows this delimiter cuts into the same number of cells."""
    try:
        widths = Counter(len(cells) for cells in _reader(text[:65536], delimiter) if len(cells) > 1)
    except csv.Error:
        return 0
    return max(widths.values(), default=0)


def _workbook(path: Path, data: bytes) -> list[Sheet]:
    try:
        openpyxl = require("openpyxl", "excel")
    except SourceError as error:
        raise SourceError(f"{path} is an Excel workbook, for which {error}") from None
    sheets = []
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions that it drops.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            for sheet in book.worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # Some writers state too small a range.
                    rows = [[_shown(cell) for cell in row] for row in sheet.iter_rows()]
                    sheets.append(Sheet(_tidy(list(enumerate(rows, 1))), sheet.title))
    except Exception as error:  # Zip, XML and openpyxl errors share no base.
        raise SourceError(
            f"{path} is damaged, or is not an Excel workbook ({error}). Save it as .xlsx or CSV."
        ) from error
    return sheets


def _shown(cell: Any) -> str:
    """A cell as text. A number formatted as 000 is an id, and keeps the zeros that people see."""
    value = cell.value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        padded = re.fullmatch("0+", cell.number_format or "")
        return str(int(value)).zfill(len(padded[0]) if padded else 0)
    return "" if value is None else str(value)


def _tidy(rows: list[Row]) -> list[Row]:
    tidy = []
    for line, raw in rows:
        cells = [_unwrap(cell.translate(_INVISIBLE).strip()) for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            tidy.append((line, cells))
    return tidy


def _unwrap(cell: str) -> str:
    """Exports write ="007" to stop Excel from dropping the zeros."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell
