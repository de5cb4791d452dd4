import csv
import sys

import openpyxl
import pytest

from shardloader import SourceError
from shardloader.sources.tables import numerals, sheets
from shardloader.sources.tables.columns import read_table

PLAIN = "subject_id,label,weight\n007,NA,70.5\n7,patient,1082.25\nZoë,Köln,\n"
ROWS = {
    "007": {"label": "NA", "weight": 70.5},
    "7": {"label": "patient", "weight": 1082.25},
    "Zoë": {"label": "Köln", "weight": None},
}
EUROPEAN = PLAIN.replace(",", ";").replace(".", ",")
SAVED_AS = {
    "plain": PLAIN.encode(),
    "byte order mark": PLAIN.encode("utf-8-sig"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": PLAIN.encode("utf-16-be"),
    "Windows-1252": PLAIN.replace("\n", "\r\n").encode("cp1252"),
    "UTF-32": PLAIN.encode("utf-32"),
    "padded with NULs": PLAIN.encode() + bytes(200),
    "end-of-file mark": (PLAIN + "\x1a").encode("cp1252"),
    "spaces after quotes": PLAIN.replace("NA", '"NA" ').replace("Zoë", '"Zoë"  ').encode(),
    "old Mac line ends": PLAIN.replace("\n", "\r").encode(),
    "semicolons and decimal commas": EUROPEAN.encode(),
    "grouped thousands": EUROPEAN.replace("1082", "1.082").encode(),
    "quoted decimal commas": PLAIN.replace("70.5", '"70,5"')
    .replace("1082.25", '"1082,25"')
    .encode(),
    "separator hint": ("sep=;\n" + EUROPEAN).encode(),
    "title rows": ("Study 4, final,,\nPatients,,\n,,\n" + PLAIN).encode(),
    "title with a comma": ("Cohort, 2024\n\n" + EUROPEAN).encode(),
    "empty rows and columns": ("," + PLAIN.replace("\n", ",,\n,,,,\n\n,")).encode(),
    "stray spaces": PLAIN.replace(",", " ,\u00a0 ").encode(),
    "index column": "".join(
        f"{at or ''},{line}\n" for at, line in enumerate(PLAIN.splitlines())
    ).encode(),
    "protected zeros": PLAIN.replace("007", '="007"').encode(),
    "two exports joined": (PLAIN + PLAIN).encode(),
    "full-width digits": PLAIN.replace("70.5", "\uff17\uff10\uff0e\uff15").encode(),
}


@pytest.fixture
def table(tmp_path):
    def read(content, *args, name="labels.csv", **kwargs):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, *args, **kwargs)

    return read


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(table, how):
    assert table(SAVED_AS[how], columns=["weight"]).rows == ROWS


@pytest.mark.parametrize("padding", ["", "\x1a", "\0\0"])
def test_a_long_table_may_end_in_its_only_accent(table, padding):
    text = "id,label\n" + "".join(f"s{n},tea\n" for n in range(30_000)) + "last,café" + padding
    assert table(text.encode("cp1252")).rows["last"] == {"label": "café"}


def test_columns_match_in_any_case_and_keep_the_callers_spelling(table):
    found = table("Subject ID,DX,Body Weight\na,x,3\n", "subject_id", ["dx"], ["body_weight"])
    assert found.rows == {"a": {"dx": "x", "body_weight": 3}}
    assert (found.label_columns, found.column_names) == (
        ["dx"],
        ["Subject ID", "DX", "Body Weight"],
    )


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("BraTS21ID,MGMT_value", ("BraTS21ID", "MGMT_value")),
        ("age,Diagnosis,filename", ("filename", "Diagnosis")),
        ("class_id,image_id,width", ("image_id", "class_id")),
        ("specimen,label", ("specimen", "label")),
        ("participant_id,scanner_id,group", ("participant_id", "group")),
    ],
)
def test_obvious_columns_are_guessed(table, header, expected):
    found = table(f"{header}\n" + ",".join("123"[: header.count(",") + 1]))
    assert (found.id_column, *found.label_columns) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("Image Data ID,Subject,Group\nI1,s1,AD", "Pass --id-column"),
        ("001,control\n010,patient", "add a header row"),
        ("id,sex,age\na,F,3", "Pass --label-column"),
        ("id,group,diagnosis\na,F,3", "Pass --label-column"),
        ("id\na", "only the column 'id'"),
        ("id,label\na,x\nb,y\na,z", r"same id: 'a' \(lines 2 and 4\)"),
        ("id,label\na,1\nb,2,5\nc,3", "line 3: there are 3 cells"),
        ("id,label\na,1,5\nb,2,5\nc,3,5", "line 2: there are 3 cells"),
        ('id,label\na,"x\nb,y\n', "line 2: a quote is never closed"),
        ('id,label\na,"x\nb,"y"\n', "line 2: a quote is never closed.*line 3"),
        ('id,label\na,"1,234"\nb,7', "line 2: '1,234' .* decimals or a thousands separator"),
        ("id;label;age\na;1.234;3,5", "line 2: '1.234' .* decimals or a thousands separator"),
        ("id;label\na;1.5\nb;2,5", "line 3: '2,5' .* decimal comma"),
        ("id,label\n", "no rows"),
        ("\n ,\n", "is empty"),
        (b"\xd0\xcf\x11\xe0", "Save it as .xlsx or CSV"),
        (b"PK\x03\x04 cut short", "not an Excel workbook"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\x81", "not text"),
    ],
)
def test_doubt_is_an_error_that_names_the_file(table, content, message):
    with pytest.raises(SourceError, match=f"labels.csv.*{message}"):
        table(content)


def test_a_missing_or_repeated_column_is_named(table):
    with pytest.raises(SourceError, match=r"no column 'dx'. Choose among 'id', 'age', 'AGE'"):
        table("id,age,AGE\na,1,2", label_columns=["dx"])
    with pytest.raises(SourceError, match="2 columns named 'Age'"):
        table("id,age,AGE\na,1,2", label_columns=["Age"])


def test_a_label_can_be_optional(table):
    found = table("participant_id\tsex\tage\nsub-01\tF\t3", need_label=False)
    assert (found.label_columns, found.rows) == ([], {"sub-01": {}})


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "-2", ""], [1, -2, None]),
        (["1", "2.5", "1e-300"], [1.0, 2.5, 1e-300]),
        (["1.234", "2.345"], [1.234, 2.345]),
        (["1,234", "2,345"], [1.234, 2.345]),
        (["01", "1"], ["01", "1"]),
        (["1", "nan", "1_0"], ["1", "nan", "1_0"]),
        (["1", "9" * 20], ["1", "9" * 20]),
    ],
)
def test_a_column_is_numeric_only_if_every_cell_is(table, cells, expected):
    found = table("id;label\n" + "\n".join(f"s{at};{cell}" for at, cell in enumerate(cells)))
    values = [row["label"] for row in found.rows.values()]
    assert list(map(repr, values)) == list(map(repr, expected))


def test_a_bids_table_may_leave_a_number_out(table):
    found = table("participant_id\tage\na\t3\nb\tn/a\n", name="phenotype.tsv")
    assert found.rows == {"a": {"age": 3}, "b": {"age": None}}


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("id,label\na,AD\nb,AD.", "kept apart"),
        ("id,label\na,AD\nb,\uff21\uff24", "kept apart"),
        ("id,label\na,1\nb,#DIV/0!", "text, not numbers, because of '#DIV/0!'"),
        ("id,label\na,AD\nb,ad", "'AD', 'ad', which are kept apart"),
        ("id,label\na,x\n,y", "no id on line 3"),
        ("id,label\na,x\na,x", "repeats 'a'"),
        (b"id,label\na,\xe9", "Windows-1252"),
    ],
)
def test_what_may_be_a_slip_is_a_warning(table, content, warning):
    (only,) = table(content).warnings
    assert warning in only


def test_a_workbook_reads_as_people_see_it(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["Collected in 2024"])
    sheet = book.create_sheet("Cohort")
    rows = [[7, "NA", 70.5], [7.0, "patient", 1082.25], [], ["Zoë", "Köln"]]
    for row in (["Final list"], [], ["Subject ID", "label", "weight"], *rows):
        sheet.append(row)
    sheet["A4"].number_format = "000"
    book.save(tmp_path / "labels.xlsx")
    found = read_table(tmp_path / "labels.xlsx", columns=["weight"])
    assert found.rows == ROWS
    assert "only 'Cohort' is read" in found.warnings[0]

    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(SourceError, match='pip install "openpyxl'):
        read_table(tmp_path / "labels.xlsx")


def test_formatted_cells_far_out_are_not_read(tmp_path, monkeypatch):
    book = openpyxl.Workbook()
    book.active.append(["id", "label"])
    book.active.append(["a", "x"])
    for row in (*range(1, 40), 100_000):
        book.active.cell(row, 16_384).number_format = "0.0"
    book.active["A5000"], book.active["B5000"] = "b", "y"
    book.save(path := tmp_path / "far.xlsx")
    monkeypatch.setattr(sheets, "MOST_CELLS", 100)
    assert read_table(path).rows == {"a": {"label": "x"}, "b": {"label": "y"}}


@pytest.mark.parametrize("limit", ["TEXT_BYTES", "WORKBOOK_BYTES", "CELLS"])
def test_a_table_past_a_limit_is_refused(tmp_path, monkeypatch, limit):
    book = openpyxl.Workbook()
    book.active.append(["id", "label", "age"])
    book.save(path := tmp_path / "large.xlsx")
    monkeypatch.setattr(sheets, f"MOST_{limit}", 2)
    with pytest.raises(SourceError, match=r"large\.xlsx.*(at most|over) 2"):
        read_table(path)


def test_named_missing_values_match_however_the_number_is_written(table):
    found = table("id,age\nNA,NA\nb,-999.0\nc,-999.5\nd,?", na_values=["NA", "-999", "?"])
    assert [row["age"] for row in found.rows.values()] == [None, None, -999.5, None]
    assert next(iter(found.rows)) == "NA"


@pytest.mark.parametrize("padding", range(0, 24, 4))
def test_the_separator_does_not_depend_on_the_files_length(table, padding):
    rows = [f"case{n:05},I10;E11 and more,{n % 2}" for n in range(2500)]
    found = table("\n".join(["id,codes,label" + " " * padding, *rows]), columns=["codes"])
    assert found.rows["case02499"] == {"label": 1, "codes": "I10;E11 and more"}


@pytest.mark.parametrize("report", ["x" * 140_000, "left; right\n" * 20_000 + "end"], ids=len)
def test_a_long_cell_is_read_whole(table, report):
    limit = csv.field_size_limit()
    found = table(f'id,label,report\na,0,"{report}"\nb,1,short\n', columns=["report"])
    assert [row["report"] for row in found.rows.values()] == [report, "short"]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize("content", ["id,label,c,d\na,x\nb,y", "id,label\na,x\nb,y,,1"])
def test_the_cells_that_short_rows_leave_out_count_towards_the_limit(table, monkeypatch, content):
    monkeypatch.setattr(sheets, "MOST_CELLS", 11)
    with pytest.raises(SourceError, match=r"labels\.csv has over 11 cells in its 4 columns"):
        table(content)


def test_each_kept_column_costs_a_look_at_its_own_cells_only(table, monkeypatch):
    seen, marks = [], numerals.decimal_marks
    monkeypatch.setattr(numerals, "decimal_marks", lambda cells: seen.extend(cells) or marks(cells))
    names = [f"c{n}" for n in range(50)]
    lines = [["id", *names], ["a", *map(str, range(50))]]
    found = table("\n".join(map(",".join, lines)), columns=names, need_label=False)
    assert list(found.rows["a"].values()) == list(range(50))
    assert len(seen) < 3 * 50


def test_text_after_a_closing_quote_belongs_to_its_cell(table):
    found = table('id,label\na,"Big" Joe\n"b" ,"two\nlines" \nc,"""x"" ,y"')
    assert [row["label"] for row in found.rows.values()] == ["Big Joe", "two\nlines", '"x" ,y']


def test_a_column_that_is_kept_is_not_the_id_if_another_could_be(table):
    assert table("patient_id,filename,label\np,a,x", columns=["patient_id"]).id_column == "filename"
