"""Reads the table of further base-to-new results that `--published` names."""

import re
from pathlib import Path

from manipt.data import DATASETS
from manipt.data.custom.listing import clean_name
from manipt.data.tables import Table, normalize_column_name, quote_cell, read_rows
from manipt.utils.errors import ManiptError, create_unknown_name_error
from manipt.utils.extra_inputs import parse_extra_inputs

from .tables import AVERAGE, DATASET_TITLES, Cell, Row, add_harmonic_means

COLUMN_PATTERNS = {
    "method": "method",
    "dataset": "dataset",
    "Base": "base",
    "New": "new|novel",
    "HM": "hm|h|harmonicmean",
    "note": "notes?|source",
    "extra_inputs": "extrainputs?",
}
OPTIONAL_COLUMNS = ("HM", "note", "extra_inputs")


def _find_columns(table: Table) -> dict[str, int]:
    indices = {}
    for name, pattern in COLUMN_PATTERNS.items():
        matches = table.match_columns(re.compile(pattern))
        if len(matches) == 1:
            indices[name] = matches[0]
        elif matches or name not in OPTIONAL_COLUMNS:
            raise ManiptError(
                f"{table.file} needs one `{name.lower()}` column and has {len(matches)}; its "
                f"columns are {table.format_names()}"
            )
    return indices


def _parse_percentage(text: str, location: str) -> float:
    """A decimal comma is unambiguous here. A value under 1 without `%` may be a fraction."""
    match = re.fullmatch(r"(\d+(?:[.,]\d+)?(?:[eE][+-]?\d+)?)\s*(%?)", text)
    if match:
        value = float(match[1].replace(",", "."))
        if value <= 100 and (match[2] or not 0 < value < 1):
            return value
    raise ManiptError(
        f"{location}: {quote_cell(text)} is not a percentage; write it as 76.47 or 0.5%"
    )


def _parse_dataset(text: str, location: str) -> str:
    aliases = {
        a: b.short_name for b in DATASETS.get_entries().values() for a in (b.name, b.short_name)
    }
    aliases |= {title: name for name, title in DATASET_TITLES.items()} | {AVERAGE: AVERAGE}
    for alias, name in aliases.items():
        if normalize_column_name(alias) == normalize_column_name(text):
            return name
    raise ManiptError(f"{location}: {create_unknown_name_error('data set', text, aliases)}")


def read_published_file(file: Path) -> list[Row]:
    """Return the rows of `file`, each with the file's name as its `paper`.

    Raises:
        ManiptError: If a column is missing, a cell is invalid, or a line is repeated.
    """
    table = read_rows(file, {name: COLUMN_PATTERNS[name] for name in ("method", "dataset")})
    indices, rows = _find_columns(table), dict[tuple[str, str], Row]()
    for line in table.rows:
        fields = {name: clean_name(line.cells[index]) for name, index in indices.items()}
        method, location = fields["method"], table.format_location(line)
        if not method:
            raise ManiptError(f"{location} has no method; name it on every line")
        dataset = _parse_dataset(fields["dataset"], location)
        if (dataset, method) in rows:
            raise ManiptError(
                f"{location} repeats {quote_cell(method)} on {dataset}; keep one line"
            )
        columns = ["Base", "New", "HM"] if fields.get("HM") else ["Base", "New"]
        cells = {name: Cell(_parse_percentage(fields[name], location)) for name in columns}
        notes = [fields["note"]] if fields.get("note") else []
        cells = add_harmonic_means(cells) | cells
        extra_inputs = parse_extra_inputs(
            re.findall(r"\w+", fields.get("extra_inputs", "")), location
        )
        rows[dataset, method] = Row(
            dataset, method, cells, file.name, notes=notes, extra_inputs=extra_inputs
        )
    return list(rows.values())
