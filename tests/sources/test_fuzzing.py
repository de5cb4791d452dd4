"""Whatever a table or a pattern holds, the result is a value or our own clear error.

FUZZ_EXAMPLES=20000 makes these a real fuzzing run.
"""

import fnmatch
import io
import math
import os
import zipfile
from contextlib import suppress

import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from shardloader import SourceError
from shardloader.sources.layouts import words
from shardloader.sources.layouts.advice import generalise
from shardloader.sources.layouts.patterns import compile_pattern
from shardloader.sources.tables.columns import read_table

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 25)))


def joined(pieces, most):
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=most).map("".join)


CELLS = joined(
    [*"0179.,;\"'-+e= \t\n\r\0", "id", "label", "n/a", "000", "e308", "e-999", "\ue000", "\uff11"],
    4,
)
HEADERS = st.sampled_from(["id,label", "participant_id,session_id,y", "sep=;\nid;y", "y,,id", ""])
PATTERNS = joined(["{id}", "{label}", "{", "}", "id", "*", "**/", "?", "/", "./", "[", "\\"], 8)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzing") / "table.tsv"


def assert_read_or_refused(path, content):
    path.write_bytes(content)
    try:
        table = read_table(path, na_values=["-9"])
    except SourceError as error:
        assert str(path) in str(error)
    else:
        cells = [cell for row in table.rows.values() for cell in row.values() if cell is not None]
        assert table.rows and all(table.rows)
        assert len({isinstance(cell, str) for cell in cells}) <= 1
        assert all(isinstance(cell, str) or math.isfinite(cell) for cell in cells)


@fuzz
@given(
    HEADERS,
    st.lists(st.lists(CELLS, min_size=1, max_size=3), max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-16", "utf-16-le", "cp1252"]),
)
def test_a_table_of_any_text(path, header, rows, delimiter, encoding):
    lines = [header.replace(",", delimiter), *map(delimiter.join, rows)]
    assert_read_or_refused(path, "\n".join(lines).encode(encoding, "replace"))


@fuzz
@given(st.binary(max_size=40))
@example(b'sep="\nid"y\na"1')
@example(b"sep= \nid y\na 1")
@example(b"sep=\0\n")
def test_a_table_of_any_bytes(path, content):
    assert_read_or_refused(path, content)


@pytest.fixture(scope="module")
def workbook_parts():
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in (["id", "label"], [7, 1.5], ["b", True]):
        book.active.append(row)
    book.save(saved)
    with zipfile.ZipFile(saved) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@fuzz
@given(st.floats(0, 1), st.integers(0, 3), joined([*'019-"<>AZ', "99999999999", "1e999", "XFD"], 2))
def test_a_workbook_with_any_edit(path, workbook_parts, place, length, text):
    sheet = workbook_parts[name := "xl/worksheets/sheet1.xml"]
    start, end = sheet.index(b"<sheetData"), sheet.index(b"</sheetData")
    at = start + int(place * (end - start))
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w") as archive:
        edited = sheet[:at] + text.encode() + sheet[at + length :]
        for part in (workbook_parts | {name: edited}).items():
            archive.writestr(*part)
    assert_read_or_refused(path, saved.getvalue())


@fuzz
@given(PATTERNS)
@example("{idx")
@example("{id}" + "*" * 40 + "x")
@example("{id}" + "*?" * 15 + "x")
@example("**/" * 40 + "{id}x")
def test_any_pattern(pattern):
    with suppress(ValueError):
        compiled = compile_pattern(pattern)
        assert "{id}" in pattern
        assert not compiled.fullmatch("a" * 60 + "/a" * 30 + "/" * 20)


@fuzz
@given(st.text("ab.*?", max_size=6), st.text("ab.", max_size=6))
def test_wildcards_mean_what_they_do_in_a_shell(pattern, name):
    ours = compile_pattern("{id}/" + pattern).fullmatch("x/" + name)
    assert bool(ours) == fnmatch.fnmatchcase(name, pattern)


@fuzz
@given(joined(["7", "/", "_", "{", "}", "*", "?", "{id}", "seg", "a"], 6))
def test_a_pattern_made_from_a_name_matches_that_name(ending):
    name = f"7/{ending}"
    assert compile_pattern(generalise(name, {"7": "{id}"})).fullmatch(name)
    assert words.role_of_file(ending).case_id in ending
