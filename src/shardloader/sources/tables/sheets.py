"""A CSV, TSV or xlsx file as rows of text, however a spreadsheet saved it."""

from __future__ import annotations

import codecs
import csv
import datetime
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardloader.errors import SourceError
from shardloader.extras import require
from shardloader.sizes import format_size

# Reading takes many times a file's size in memory, and a workbook is slow to parse too.
MOST_TEXT_BYTES = 256_000_000
MOST_WORKBOOK_BYTES = 64_000_000  # Of XML, once unpacked.
MOST_WORKBOOK_CELLS = 20_000_000  # Empty ones included, as far as the last filled column.
# A sheet's columns end with the last that holds anything in so many first rows.
_ROWS_THAT_SET_THE_WIDTH = 1000
_EXCELS_LAST_ROW = 1_048_576

_DELIMITERS = "\t;,|"  # In order of preference: commas also turn up inside numbers.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_END = "\ue000"  # A private character, added as a last line. An unclosed quote swallows it.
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
        if (size := path.stat().st_size) > MOST_TEXT_BYTES:
            raise SourceError(
                f"{path} has {format_size(size)}, and a table may have at most "
                f"{format_size(MOST_TEXT_BYTES)}. Keep only the columns that you need."
            )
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
    if hint := re.match(r'"?sep=([^"\n])"?[^\n]*', text, re.IGNORECASE):  # Excel's own convention.
        delimiter, text = hint[1], text[hint.end() :]
    else:
        delimiter = max(_DELIMITERS, key=lambda candidate: _rows_in_step(text, candidate))
    reader = _reader(f"{text}\n{_END}", delimiter)
    rows, line = [], 1
    try:
        for cells in reader:
            rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error:
        rows.append((line, []))
    if rows[-1][1] != [_END]:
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
        _check_unpacked_size(path, data)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions that it drops.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            for sheet in book.worksheets:
                if sheet.sheet_state == "visible":
                    sheets.append(Sheet(_tidy(_worksheet_rows(path, sheet)), sheet.title))
    except SourceError:
        raise
    except Exception as error:  # Zip, XML and openpyxl errors share no base.
        raise SourceError(
            f"{path} is damaged, or is not an Excel workbook ({error}). Save it as .xlsx or CSV."
        ) from error
    return sheets


def _check_unpacked_size(path: Path, data: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        size = sum(part.file_size for part in archive.infolist() if "/media/" not in part.filename)
    if size > MOST_WORKBOOK_BYTES:
        raise SourceError(
            f"{path} unpacks to {format_size(size)}, and a workbook may have at most "
            f"{format_size(MOST_WORKBOOK_BYTES)}. Save the sheet as CSV."
        )


def _worksheet_rows(path: Path, sheet: Any) -> Iterator[Row]:
    """openpyxl pads each row as far as its last formatted cell, which may be column 16,384."""
    sheet.reset_dimensions()  # Some writers state too small a range.
    width = 0
    for values in sheet.iter_rows(max_row=_ROWS_THAT_SET_THE_WIDTH, values_only=True):
        if (beyond := values[width:]).count(None) < len(beyond):
            width += max(at for at, value in enumerate(beyond, 1) if value is not None)
    if not width:
        return
    cells, previous = 0, None
    for line, row in enumerate(sheet.iter_rows(max_row=_EXCELS_LAST_ROW, max_col=width), 1):
        if row is previous:  # Rows that the file leaves out are all one empty tuple.
            continue
        cells, previous = cells + width, row
        if cells > MOST_WORKBOOK_CELLS:
            raise SourceError(
                f"{path}: the sheet {sheet.title!r} has over {MOST_WORKBOOK_CELLS:,} cells in its "
                f"{width:,} columns. Delete stray cells on the right, or save it as CSV."
            )
        yield line, ["" if cell.value is None else _shown(cell) for cell in row]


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
    return str(value)


def _tidy(rows: Iterable[Row]) -> list[Row]:
    tidy = []
    for line, raw in rows:
        cells = [cell and _unwrap(cell.translate(_INVISIBLE).strip()) for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            tidy.append((line, cells))
    return tidy


def _unwrap(cell: str) -> str:
    """Exports write ="007" to stop Excel from dropping the zeros."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell
