"""Renders tables as plain text that fits the terminal's width."""

import textwrap
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from manipt.utils.errors import escape_control_characters

from .formats import find_published_row, list_notes
from .tables import BUILTIN_SOURCES, Row, Table


def _format_cells(table: Table, row: Row, columns: Sequence[str]) -> Iterator[str]:
    digits = table.decimal_places
    for column in columns:
        cell = row.cells.get(column)
        if cell is None:
            yield "-"
        elif cell.seeds > 1:
            yield f"{cell.mean:.{digits}f}±{cell.deviation:.{digits}f}"
        else:
            yield f"{cell.mean:.{digits}f}"


def _format_seed_counts(row: Row, columns: Sequence[str]) -> str:
    counts = [row.cells[column].seeds for column in columns if column in row.cells]
    return "/".join(str(count) for count in dict.fromkeys(counts) if count)


def _render_block(table: Table, rows: list[Row], columns: list[str], notes: list[str]) -> str:
    """Render `columns` of `rows`, with references to the numbered `notes`."""
    body = []
    for index, row in enumerate(rows):
        if not index or row.dataset != rows[index - 1].dataset:
            body.append([row.dataset])
        references = ",".join(str(notes.index(note) + 1) for note in list_notes(row))
        label = f"{row.method} (published)" if row.paper else row.method
        labels = [f"  {label}", *map(str, row.swept.values()), _format_seed_counts(row, columns)]
        marker = "!" if row.warnings else ""
        body.append([*labels, *_format_cells(table, row, columns), marker + references])
        published = find_published_row(table, row)
        if published and published.cells.keys() & columns:
            body.append(["    published", "", *_format_cells(table, published, columns)])
    keys = [key.rpartition(".")[2] for key in table.swept_keys]
    header = ["Column" if table.is_paired else "Method", *keys, "n", *columns, "Notes"]
    body = [cells + [""] * (len(header) - len(cells)) for cells in body]
    return tabulate(body, header, disable_numparse=True, preserve_whitespace=True)


def _render_table(table: Table, width: int) -> str:
    rows = [r for r in table.rows if (r.scores or r.cells) and r.paper not in BUILTIN_SOURCES]
    if not rows:
        return ""
    notes = list(dict.fromkeys(note for row in rows for note in list_notes(row)))
    blocks: list[list[str]] = [[]]
    filled = [column for column in table.columns if any(column in row.cells for row in rows)]
    for column in filled:  # Columns that do not fit continue in another block.
        rule = _render_block(table, rows, [*blocks[-1], column], notes).splitlines()[1]
        if blocks[-1] and len(rule) > width:
            blocks.append([])
        blocks[-1].append(column)
    title = textwrap.fill(f"{table.heading}: mean±deviation over n seeds", width)
    footnotes = "\n".join(
        textwrap.fill(f"{number}. {note}", width, subsequent_indent="   ", break_on_hyphens=False)
        for number, note in enumerate(notes, 1)
    )
    rendered = (_render_block(table, rows, columns, notes) for columns in blocks)
    return "\n\n".join(filter(None, [title, *rendered, footnotes]))


def render_text(tables: Sequence[Table], width: int) -> str:
    """Return the local rows of `tables` in lines of `width` characters, with numbered notes.

    Of the published rows, only those of the same method and those of `--published` are shown.
    """
    text = "\n\n\n".join(filter(None, (_render_table(table, width) for table in tables)))
    return escape_control_characters(text, keep="\n") + "\n"
