"""Label tables: which row is the header, which columns are meant, and what their cells hold."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from shardloader.errors import SourceError
from shardloader.sources.listing import some
from shardloader.sources.tables import numerals
from shardloader.sources.tables.sheets import Row, Sheet, read_sheets

Cell = str | int | float | None

_ID_NAMES = re.compile(
    r"(subject|subj|participant|patient|case|sample|image|img|scan|series|study|file|record)"
    r"(id|uid|instanceuid|name|path|number|no)?|id|uid|key|name|path|ptid"
)
_ID_ENDING = re.compile(r"(?i:[\W_]u?id)$|[a-z0-9](U?ID|Id)$")
_LABEL_NAMES = re.compile(
    r"(label|class|target|category|diagnosis|dx|group|outcome)(s|es|name|id)?|y"
)
_PERSON_NAMES = re.compile(
    r"(patient|subject|subj|participant|person|individual|donor|volunteer|animal|case)"
    r"(u?id|no|nr|num|number|name|code|key)?|.*(patient|subject|participant|person)u?id"
    r"|(pat|pt|p|sub|lesion|study|exam)id|study(instance)?uid|mrn"
)
_TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_TITLE_ROWS_AT_MOST = 50
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}


@dataclass(frozen=True)
class Table:
    """`rows` maps an id to its label columns and requested columns; None is a missing value.

    `persons` are the other columns that are named like a subject's id, with their cells by id.
    """

    id_column: str
    label_columns: list[str]
    column_names: list[str]
    rows: dict[str, dict[str, Cell]]
    persons: dict[str, dict[str, str]]
    warnings: tuple[str, ...] = ()


def read_table(
    path: Path,
    id_column: str | None = None,
    label_columns: Sequence[str] = (),
    columns: Sequence[str] = (),
    *,
    na_values: Sequence[str] = (),
    need_label: bool = True,
    sheets: Sequence[Sheet] | None = None,
) -> Table:
    """Read a CSV, TSV or xlsx table. Columns that are not named are guessed, if only one fits.

    If `sheets` are given, they stand in for the file, and `path` only names them.
    """
    named = [name for name in (id_column, *label_columns, *columns) if name]
    sheet, start, warnings = _find_header(path, sheets or read_sheets(path), named)
    header = [" ".join(name.split()) for name in sheet.rows[start][1]]
    body = _body(path, sheet, start)

    places = _locate(path, header, [*label_columns, *filter(None, [id_column]), *columns])
    labels = {name: places[name] for name in label_columns}
    wanted = {name: places[name] for name in columns}
    if id_column:
        id_at = places[id_column]
    else:
        id_at = _guess_id(path, header, set(labels.values()), set(wanted.values()))
    if not labels:
        label_at = _guess_label(path, header, id_at, set(wanted.values()), need_label)
        labels = {} if label_at is None else {header[label_at]: label_at}

    if nameless := [line for line, cells in body if not cells[id_at]]:
        warnings.append(f"{path} has no id on line {some(nameless)}; passed over.")
    body = [row for row in body if row[1][id_at]]
    if not body:
        raise SourceError(
            f"{path} has a header ({_quoted(header)}) but no rows. Add one per sample."
        )
    marks = cache(lambda: numerals.decimal_marks({c for _, row in body[:1000] for c in row}))
    values = {
        name: _column(path, name, body, at, sheet.delimiter, marks, na_values, warnings)
        for name, at in (labels | wanted).items()
    }
    if len(labels) > 1:
        values |= {name: _as_numbers(path, name, values[name]) for name in labels}
    ids = _row_ids(header, body, id_at, values)
    rows = _by_id(path, body, ids, values, warnings)
    persons = {
        name: {
            i: row[at] for i, (_, row) in zip(ids, body, strict=True) if row[at] not in na_values
        }
        for at, name in enumerate(header)
        if names_a_person(name) and at not in (id_at, *labels.values())
    }
    names = list(filter(None, header))
    return Table(header[id_at], list(labels), names, rows, persons, tuple(warnings))


def fold_name(name: str) -> str:
    return re.sub(r"[\s_.:#-]", "", unicodedata.normalize("NFKC", name).casefold())


def names_a_person(column: str) -> bool:
    return bool(_PERSON_NAMES.fullmatch(fold_name(column)))


def _names_an_id(name: str) -> bool:
    folded = fold_name(name)
    fits = _ID_NAMES.fullmatch(folded) or _ID_ENDING.search(name)
    return bool(fits) and not _LABEL_NAMES.fullmatch(folded)


def _has_known_name(cells: list[str]) -> bool:
    """Further right, a word such as "patient" is more likely a label than a column's name."""
    first = next(filter(None, cells))
    return _names_an_id(first) or any(_LABEL_NAMES.fullmatch(fold_name(cell)) for cell in cells)


def _find_header(
    path: Path, sheets: Sequence[Sheet], named: list[str]
) -> tuple[Sheet, int, list[str]]:
    """The sheet and row that look most like a header; the first among equals."""
    if not sheets:
        raise SourceError(f"{path} is empty. It needs a header row, then one row per sample.")
    candidates = []
    for sheet in sheets:
        usual_width = Counter(len(cells) for _, cells in reversed(sheet.rows)).most_common(1)[0][0]
        for index, (_, cells) in enumerate(sheet.rows[:_TITLE_ROWS_AT_MOST]):
            folded = set(map(fold_name, cells)) - {""}
            score = (
                len(folded) > 1,
                sum(fold_name(name) in folded for name in named),
                not any(map(numerals.is_number, cells)) and _has_known_name(cells),
                len(cells) >= usual_width,
            )
            candidates.append((score, sheet, index))
    _, sheet, start = max(candidates, key=lambda candidate: candidate[0])
    warnings = list(sheet.warnings)
    if len(sheets) > 1:
        warnings.append(f"{path} has {len(sheets)} sheets; only {sheet.name!r} is read.")
    return sheet, start, warnings


def _body(path: Path, sheet: Sheet, start: int) -> list[Row]:
    """The rows under the header, all as wide as it. Joined tables repeat their header."""
    header = sheet.rows[start][1]
    body = []
    for line, cells in sheet.rows[start + 1 :]:
        if len(cells) > len(header) and sheet.delimiter:
            raise SourceError(
                f"{path}, line {line}: there are {len(cells)} cells, but the header "
                f"({_quoted(header)}) has {len(header)}. Name every column, and put quotes "
                f"around cells that hold a {sheet.delimiter!r}."
            )
        if cells != header:
            body.append((line, cells + [""] * (len(header) - len(cells))))
    return body


def _locate(path: Path, header: list[str], names: Iterable[str]) -> dict[str, int]:
    alike = defaultdict(list)
    for at, cell in enumerate(header):
        alike[fold_name(cell)].append(at)
    places = {}
    for name in names:
        matches = alike[fold_name(name)]
        matches = [at for at in matches if header[at] == name] or matches
        if len(matches) > 1:
            raise SourceError(
                f"{path} has {len(matches)} columns named {name!r}. Rename all but one."
            )
        if not matches:
            raise SourceError(f"{path} has no column {name!r}. Choose among {_quoted(header)}.")
        places[name] = matches[0]
    return places


def _guess_id(path: Path, header: list[str], labels_at: set[int], taken: set[int]) -> int:
    others = [at for at, name in enumerate(header) if name and at not in labels_at]
    fits = [at for at in others if header[at] == "participant_id"]  # Fixed by BIDS.
    fits = fits or [at for at in others if _names_an_id(header[at])]
    if not fits and (labels_at or len(others) == 2):
        fits = [at for at in others if not _LABEL_NAMES.fullmatch(fold_name(header[at]))]
    if len(fits) > 1:  # As filename beside --subject-column patient_id.
        fits = [at for at in fits if at not in taken and _names_an_id(header[at])]
    if len(fits) != 1:
        raise SourceError(
            f"{path} does not make clear which column names the samples: it has {_quoted(header)}. "
            "Pass --id-column (and add a header row if it has none)."
        )
    return fits[0]


def _guess_label(
    path: Path, header: list[str], id_at: int, taken: set[int], needed: bool
) -> int | None:
    others = [at for at, name in enumerate(header) if name and at != id_at]
    fits = [at for at in others if fold_name(header[at]) == "label"]
    fits = fits or [at for at in others if _LABEL_NAMES.fullmatch(fold_name(header[at]))]
    if not fits and not taken:  # A column that was asked for as something else is no label.
        fits = others
    if len(fits) == 1:
        return fits[0]
    if not needed:
        return None
    if not others:
        raise SourceError(
            f"{path} has only the column {_quoted(header)}. Add one for the label, "
            "separated by a comma, semicolon or tab."
        )
    raise SourceError(
        f"{path} does not make clear which column is the label: it has {_quoted(header)}. "
        "Pass --label-column."
    )


def _column(
    path: Path,
    name: str,
    body: list[Row],
    at: int,
    delimiter: str,
    marks_in_table: Callable[[], set[str]],
    na_values: Sequence[str],
    warnings: list[str],
) -> list[Cell]:
    cells = [_normal(row[at]) for _, row in body]
    missing = {cell for cell in set(cells) if any(_same_value(cell, na) for na in na_values)}
    cells = ["" if cell in missing else cell for cell in cells]
    distinct = [cell for cell in dict.fromkeys(cells) if cell]
    words = [cell for cell in distinct if not numerals.is_number(cell)]
    if "n/a" in words and path.suffix == ".tsv":  # BIDS for "missing".
        if words == ["n/a"] and len(distinct) > 1:  # All other cells are numbers.
            words = []
            distinct.remove("n/a")
        else:
            warnings.append(
                f"{path}: 'n/a' in column {name!r} is kept as a value of its own. If it means "
                "missing, pass --na-values n/a."
            )
    if words:
        warnings += _doubts_about_text(path, name, distinct, words)
        return [cell or None for cell in cells]
    marks = marks_in_table()
    if not marks and delimiter == ";":  # Semicolons separate where commas are decimal.
        marks = {"," if any("," in cell for cell in distinct) else "."}
    try:
        numbers = dict(zip(distinct, numerals.parse_numbers(distinct, marks), strict=True))
    except ValueError as error:
        cause, cell = error.args
        raise SourceError(
            f"{path}, line {body[cells.index(cell)][0]}: {cell!r} in column {name!r} {cause}. "
            "Write the numbers as in 1234.5, or save the table as .xlsx."
        ) from None
    return [numbers.get(cell) for cell in cells]


def _same_value(cell: str, na_value: str) -> bool:
    """-999 stands for -999.0 too, which is how a column with decimals is often written."""

    def plain(text: str) -> str:
        return re.sub(r"(?<=\d)[.,]0{1,2}$", "", _normal(text.strip()))

    return plain(cell) == plain(na_value)


def _as_numbers(path: Path, name: str, cells: list[Cell]) -> list[Cell]:
    """One of several label columns, which form a vector."""
    words = {cell: _TRUTHS.get(cell.lower()) for cell in cells if isinstance(cell, str)}
    if others := [word for word, number in words.items() if number is None]:
        odd = [word for word in others if not numerals.is_number(word)] or others
        raise SourceError(
            f"{path}: several label columns make a vector of numbers, but column {name!r} holds "
            f"{some(map(repr, odd), 5)}. Name missing values with --na-values, or keep a column "
            "of text with --column."
        )
    return [words[cell] if isinstance(cell, str) else cell for cell in cells]


def _normal(cell: str) -> str:
    """One spelling for accents, and ordinary digits for full-width ones."""
    if cell.isascii():
        return cell
    narrow = cell.translate(_FULL_WIDTH)
    return narrow if numerals.is_number(narrow) else unicodedata.normalize("NFC", cell)


def _doubts_about_text(path: Path, name: str, distinct: list[str], words: list[str]) -> list[str]:
    doubts = []
    if len(words) < len(distinct) and not all(map(str.isdigit, words)):
        doubts.append(
            f"{path}: column {name!r} is text, not numbers, because of {_quoted(words)}. "
            "Name missing values with --na-values."
        )
    spellings = Counter(map(_fold_value, words))
    if alike := [word for word in words if spellings[_fold_value(word)] > 1]:
        doubts.append(f"{path}: column {name!r} has {_quoted(alike)}, which are kept apart.")
    return doubts


def _fold_value(word: str) -> str:
    """Unlike in a column's name, a sign matters: HER2- is not HER2."""
    return " ".join(unicodedata.normalize("NFKC", word).casefold().rstrip(".,;").split())


def _row_ids(
    header: list[str], body: list[Row], id_at: int, values: dict[str, list[Cell]]
) -> list[str]:
    """A BIDS table whose values change between sessions names its rows as in sub-01_ses-a."""
    ids = [cells[id_at] for _, cells in body]
    if header[id_at] != "participant_id" or "session_id" not in header:
        return ids
    if len(set(zip(ids, *values.values(), strict=True))) == len(set(ids)):
        return ids
    session_at = header.index("session_id")
    return [f"{cells[id_at]}_{cells[session_at]}" for _, cells in body]


def _by_id(
    path: Path, body: list[Row], ids: list[str], values: dict[str, list[Cell]], warnings: list[str]
) -> dict[str, dict[str, Cell]]:
    rows: dict[str, dict[str, Cell]] = {}
    first_line: dict[str, int] = {}
    repeats, conflicts = [], []
    for index, (line, _) in enumerate(body):
        key, row = ids[index], {name: column[index] for name, column in values.items()}
        if key not in rows:
            rows[key], first_line[key] = row, line
        elif rows[key] == row:
            repeats.append(key)
        else:
            conflicts.append(f"{key!r} (lines {first_line[key]} and {line})")
    if conflicts:
        raise SourceError(
            f"{path} gives different values for the same id: {some(conflicts)}. "
            "Keep one row for each, or pass another --id-column."
        )
    if repeats:
        warnings.append(f"{path} repeats {_quoted(dict.fromkeys(repeats))} with the same values.")
    return rows


def _quoted(names: Iterable[str]) -> str:
    return some([repr(name[:60]) for name in names if name])
