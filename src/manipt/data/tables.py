"""Reads a user's CSV, Excel, JSON Lines or parquet file into a header and rows of text."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

from manipt.utils.errors import ManiptError, abbreviate_list, format_one_line
from manipt.utils.files import read_text, unescape_formula

from .image_files import has_image_suffix

DELIMITERS = ",;\t|"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".parquet")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES, *RECORD_SUFFIXES)
MAX_TITLE_ROWS = 100


class Row(NamedTuple):
    """The cells of a row, and the line on which it starts."""

    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """A table of stripped text. Each row has as many cells as the header."""

    file: Path
    header: list[str]
    rows: list[Row]

    def get_values(self, column: int) -> list[str]:
        """Return the cells of the column with this index."""
        return [row.cells[column] for row in self.rows]

    def format_location(self, row: Row) -> str:
        """Return the file and line of `row`, for a message."""
        return f"{self.file}, line {row.line}"

    def format_names(self, columns: list[int] | None = None) -> str:
        """Return the quoted names of `columns`, or of all columns, for a message."""
        indices = range(len(self.header)) if columns is None else columns
        return abbreviate_list((quote_cell(self.header[index]) for index in indices), 8)

    def match_columns(self, pattern: re.Pattern[str]) -> list[int]:
        """Return the indices of the columns whose normalised name matches `pattern`."""
        return [
            i
            for i, name in enumerate(self.header)
            if pattern.fullmatch(normalize_column_name(name))
        ]

    def find_column(self, name: str, flag: str) -> int:
        """Return the index of the column `name`, or raise a ManiptError that names `flag`."""
        columns = [index for index, cell in enumerate(self.header) if cell == name]
        columns = columns or self.match_columns(re.compile(normalize_column_name(name)))
        if len(columns) != 1:
            raise ManiptError(
                f"{self.file} has {len(columns) or 'no'} columns named {quote_cell(name)}; {flag} "
                f"takes one of {self.format_names()}"
            )
        return columns[0]


def normalize_column_name(name: str) -> str:
    """Return the letters and digits of a column name, in lower case."""
    return "".join(filter(str.isalnum, name.lower()))


def quote_cell(cell: str) -> str:
    """Return the repr of a cell, truncated to 60 characters, for a message."""
    return repr(cell if len(cell) <= 60 else f"{cell[:57]}...")


@contextmanager
def wrap_table_errors(file: Path) -> Iterator[None]:
    """Convert the errors of polars and its Excel reader into a ManiptError that names `file`."""
    from fastexcel import FastExcelError
    from polars.exceptions import PanicException, PolarsError

    try:
        yield
    except (PolarsError, PanicException, FastExcelError) as error:
        raise ManiptError(
            f"cannot read the table {file} ({format_one_line(error)[:120]}); check that it is a "
            f"valid {file.suffix} file, or save it as CSV"
        ) from error


def read_rows(file: Path, key_columns: Mapping[str, str]) -> Table:
    """Read a table, skipping title rows, blank rows and repetitions of the header.

    Args:
        file: A workbook, a JSON Lines file or a parquet file by its suffix, or else CSV text.
        key_columns: The names of the columns that identify the header row, each with a regular
            expression for its normalised name.

    Raises:
        ManiptError: The file is malformed, has no header or no rows, or has several such sheets.
    """
    if file.suffix.lower() in RECORD_SUFFIXES:
        return build_table(file, _read_records(file))
    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        sheets = _read_sheets(file)
        headers = _find_headers(file, sheets, key_columns)
        if len(headers) > 1:
            raise ManiptError(
                f"{file} has a table in each of the sheets "
                f"{abbreviate_list(map(quote_cell, headers))}; keep one sheet, or save it as CSV"
            )
        sheet, header = headers.popitem()
        return _build_table_below(file, header, sheets[sheet])
    text = read_text(file)
    samples: dict[str, list[Row]] = {delimiter: [] for delimiter in DELIMITERS}
    for delimiter, sample in samples.items():
        with suppress(ManiptError):  # Quotes are misplaced under a wrong delimiter.
            sample.extend(islice(_parse_csv(file, text, delimiter), MAX_TITLE_ROWS))
    delimiter, header = next(iter(_find_headers(file, samples, key_columns).items()))
    return _build_table_below(file, header, _parse_csv(file, text, delimiter))


def read_column(file: Path, header: re.Pattern[str]) -> list[str]:
    """Return the cells of a CSV file or workbook with one column, and without a header.

    Args:
        file: The table.
        header: The first cell is omitted if it matches this after normalisation.

    Raises:
        ManiptError: The file is malformed, or has several columns or sheets.
    """
    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        sheets = list(filter(None, _read_sheets(file).values()))
    else:
        sheets = [list(_parse_csv(file, read_text(file), ","))]
    rows = [list(filter(None, row.cells)) for sheet in sheets for row in sheet]
    if len(sheets) > 1 or any(len(cells) > 1 for cells in rows):
        raise ManiptError(f"{file} must have one column in one sheet; remove the others")
    cells = [cell for (cell,) in rows]
    return cells[1:] if cells and header.fullmatch(normalize_column_name(cells[0])) else cells


def _read_sheets(file: Path) -> dict[str, list[Row]]:
    """Return the rows that are not blank of each sheet in a workbook."""
    import polars

    with wrap_table_errors(file):
        frames = polars.read_excel(
            file.read_bytes(),
            sheet_id=0,
            has_header=False,
            infer_schema_length=0,
            drop_empty_rows=False,
            raise_if_empty=False,
            read_options={"skip_rows": 0},
        )
    sheets = {}
    for name, frame in frames.items():
        rows = (_build_row(line, cells) for line, cells in enumerate(frame.iter_rows(), 1))
        sheets[name] = [row for row in rows if any(row.cells)]
    return sheets


def build_table(file: Path, records: list[dict[str, object]]) -> Table:
    """Return a table with a row for each record. Lists and objects become JSON text."""
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = (_build_row(line, map(record.get, header)) for line, record in enumerate(records, 1))
    return _build_table_below(file, Row(0, header), rows)


def _read_records(file: Path) -> list[dict[str, object]]:
    import polars

    with wrap_table_errors(file):
        if file.suffix.lower() == ".parquet":
            return polars.read_parquet(file, glob=False).to_dicts()
        text = read_text(file)
        for line, record in enumerate(text.split("\n"), 1):  # Polars' errors have no line number.
            try:
                json.loads(record.strip() or "{}")
            except (ValueError, RecursionError) as error:
                raise ManiptError(
                    f"cannot read the table {file} (line {line} is not valid JSON); correct it"
                ) from error
        return polars.read_ndjson(text.encode(), infer_schema_length=None).to_dicts()


def _build_row(line: int, values: Iterable[object]) -> Row:
    def format_cell(value: object) -> str:
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, float) and value.is_integer():  # an integer column with gaps
            return str(int(value))
        return "" if value is None else unescape_formula(str(value).strip())

    return Row(line, list(map(format_cell, values)))


def _parse_csv(file: Path, text: str, delimiter: str) -> Iterator[Row]:
    """Yield the rows that are not blank. Unlike polars, `csv` gives the line of each error."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            row = _build_row(line, cells)
            # Two stray quotes are valid CSV, and make one cell of all the rows between them.
            for inner_line in (segment for cell in cells for segment in cell.split("\n")[1:]):
                inner_cells = inner_line.split(delimiter)
                if len(inner_cells) > 1 and any(has_image_suffix(c.strip()) for c in inner_cells):
                    raise csv.Error("a quoted cell contains the following rows")
            if any(row.cells):
                yield row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ManiptError(
            f"{file}, line {line}: {format_one_line(error)}; close or remove its quote"
        ) from error


def _build_table_below(file: Path, header: Row, rows: Iterable[Row]) -> Table:
    width = len(header.cells)
    body = []
    for line, cells in rows:
        if line <= header.line or cells == header.cells:
            continue
        if any(cells[width:]):
            raise ManiptError(
                f"{file}, line {line} has more cells than the header; quote the cells that "
                "contain the delimiter"
            )
        body.append(Row(line, (cells + [""] * width)[:width]))
    if not body:
        raise ManiptError(f"{file} has no rows below its header; add some")
    return Table(file, header.cells, body)


def _find_headers(
    file: Path, candidates: dict[str, list[Row]], key_columns: Mapping[str, str]
) -> dict[str, Row]:
    """Return the header of each sheet or delimiter under the strictest rule that matches any."""

    def match_key_columns(cells: list[str]) -> list[bool]:
        keys = list(map(normalize_column_name, cells))
        return [any(re.fullmatch(regex, key) for key in keys) for regex in key_columns.values()]

    def is_data(cells: list[str]) -> bool:
        return len(cells) > 1 and any(map(has_image_suffix, cells))

    rules: list[Callable[[list[str], list[str]], bool]] = [
        lambda cells, _: all(match_key_columns(cells)),
        lambda cells, following: len(cells) == len(following) and is_data(following),
        lambda cells, _: any(match_key_columns(cells)),
        lambda cells, following: len(cells) == len(following) and all(cells[1:]),
    ]
    for rule in rules:
        headers: dict[str, Row] = {}
        for name, rows in candidates.items():
            leading_rows = takewhile(lambda row: not is_data(row.cells), rows[:MAX_TITLE_ROWS])
            for index, row in enumerate(leading_rows, 1):
                following = rows[index].cells if index < len(rows) else []
                if len(row.cells) > 1 and rule(row.cells, following):
                    headers.setdefault(name, row)
        if headers:
            return headers
    if len(key_columns) == 1:  # The table may then have only that column.
        first_rows = {name: rows[0] for name, rows in candidates.items() if rows}
        headers = {n: row for n, row in first_rows.items() if any(match_key_columns(row.cells))}
        if headers:
            return headers
    names = " and ".join(f"a `{name}`" for name in key_columns)
    raise ManiptError(f"{file} needs a header row that names {names} column")
