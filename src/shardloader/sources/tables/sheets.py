"""A CSV, TSV or xlsx file as rows of text, however a spreadsheet saved it."""

from __future__ import annotations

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
from shardloader.sources.text import NOT_UTF_8, decode

# Reading takes many times a file's size in memory, and a workbook is slow to parse too.
MOST_TEXT_BYTES = 256_000_000
MOST_WORKBOOK_BYTES = 64_000_000  # Of XML, once unpacked.
MOST_CELLS = 20_000_000  # Empty ones included, as far as the last filled column.
# A sheet's columns end with the last that holds anything in so many first rows.
_ROWS_THAT_SET_THE_WIDTH = 1000
_EXCELS_LAST_ROW = 1_048_576

_DELIMITERS = "\t;,|"  # In order of preference: commas also turn up inside numbers.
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
    try:
        text, is_guessed = decode(data)
    except UnicodeError as error:
        raise SourceError(
            f"{path} is not text in a known encoding ({error}). Save it as UTF-8 CSV or .xlsx."
        ) from None
    text = re.sub(r"\r+\n?", lambda ends: "\n" if "\n" in ends[0] else "\n" * len(ends[0]), text)
    if hint := re.match(r'"?sep=([^"\n])"?[^\n]*', text, re.IGNORECASE):  # Excel's own convention.
        delimiter, text = hint[1], text[hint.end() :]
    else:
        delimiter = _likely_delimiter(text)
    if '" ' in text:  # A strict reader would refuse the space in "a" ,b.
        text = _quoted_cells(delimiter).sub(r"\1", text)
    usual_limit = csv.field_size_limit(MOST_TEXT_BYTES)  # It holds for the whole process.
    try:
        rows = _tidy(path, _text_rows(path, io.StringIO(text).readlines(), delimiter))
    finally:
        csv.field_size_limit(usual_limit)
    return Sheet(rows, delimiter=delimiter, warnings=(f"{path} {NOT_UTF_8}",) if is_guessed else ())


def _quoted_cells(delimiters: str) -> re.Pattern[str]:
    """With the spaces around them. The group is without."""
    inside = rf"[^{re.escape(delimiters)}\n]"
    return re.compile(rf'(?<!{inside}) *("[^"]*(?:""[^"]*)*") *(?!{inside})')


def _likely_delimiter(text: str) -> str:
    """The one that cuts the most of the first rows into the same number of cells."""
    lines = io.StringIO(_quoted_cells(_DELIMITERS).sub("", text[: 1 << 24])).readlines(1 << 16)

    def evidence(delimiter: str) -> tuple[int, int]:
        counts = Counter(line.count(delimiter) for line in lines if delimiter in line)
        beside_quotes = len(_quoted_cells(delimiter).findall(text, 0, 1 << 16))
        return max(counts.values(), default=0), beside_quotes

    return max(_DELIMITERS, key=evidence)


def _text_rows(path: Path, lines: list[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while (line := reader.line_num + 1) <= len(lines):
        try:
            cells = next(reader)
        except csv.Error as error:
            # Text after a closing quote, as in "Big" Joe, swallows no row if it is on one line.
            lenient = csv.reader([lines[line - 1], ""], reader.dialect, strict=False)
            cells = next(lenient)
            if lenient.line_num > 1:
                raise SourceError(
                    f"{path}, line {line}: a quote is never closed, or not at the end of its cell "
                    f"({error}, line {reader.line_num}). Close or remove it."
                ) from None
        yield line, cells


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
                    sheets.append(Sheet(_tidy(path, _worksheet_rows(path, sheet)), sheet.title))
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
        _require_few_cells(path, cells, width)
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


def _tidy(path: Path, rows: Iterable[Row]) -> list[Row]:
    tidy: list[Row] = []
    width = 0
    for line, raw in rows:
        cells = [cell and _unwrap(cell.translate(_INVISIBLE).strip()) for cell in raw]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            tidy.append((line, cells))
            width = max(width, len(cells))
            _require_few_cells(path, len(tidy) * width, width)
    return tidy


def _require_few_cells(path: Path, cells: int, width: int) -> None:
    """Short rows are padded later, so a small file can ask for gigabytes."""
    if cells > MOST_CELLS:
        raise SourceError(
            f"{path} has over {MOST_CELLS:,} cells in its {width:,} columns, counting empty ones. "
            "Keep only the columns that you need, and delete stray cells on the right."
        )


def _unwrap(cell: str) -> str:
    """Exports write ="007" to stop Excel from dropping the zeros."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell
