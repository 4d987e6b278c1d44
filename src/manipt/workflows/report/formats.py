"""Renders tables as Markdown, LaTeX or CSV. Names are escaped in each format."""

import re
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from manipt.utils.files import format_csv

from .latex import escape_latex
from .scores import DEVICE, SAMPLE
from .tables import PAPERS, VALIDATION, Row, Table


def find_published_row(table: Table, row: Row) -> Row | None:
    """Return the first published row of `table` with the method and data set of the local `row`.

    Timings depend on the device and drift on the sample size, so neither is compared.
    """
    is_sample = any(change.startswith(SAMPLE) for change in row.changes)
    if row.paper or is_sample or table.protocol == "efficiency":
        return None
    same_method = (r for r in table.rows if (r.dataset, r.method) == (row.dataset, row.method))
    return next((other for other in same_method if other.paper), None)


def list_notes(row: Row) -> list[str]:
    """Return all remarks on `row`, with its warnings last."""
    notes = [row.best] if row.best else []
    conditions = [change for change in row.changes if change.startswith((SAMPLE, DEVICE))]
    changes = [change for change in row.changes if change not in conditions]
    if changes:
        notes.append(f"changed: {', '.join(changes)}")
    return [*notes, *conditions, *row.notes, *row.warnings]


def _compute_difference(table: Table, row: Row, column: str) -> float | None:
    published = find_published_row(table, row)
    if published is None or column not in published.cells:
        return None
    return row.cells[column].mean - published.cells[column].mean


def _format_source(row: Row) -> str:
    if not row.paper:
        return "ours"
    return f"published ({row.paper} paper)" if row.paper in PAPERS else f"published ({row.paper})"


def _is_bold(table: Table, row: Row, column: str) -> bool:
    """A sweep highlights only validation accuracy, so that nobody selects by test accuracy."""
    if row.swept:
        return bool(row.best) and column == VALIDATION
    if not table.has_accuracies():
        return False
    rivals = [r for r in table.rows if r.dataset == row.dataset and column in r.cells]
    return row.cells[column].mean == max(rival.cells[column].mean for rival in rivals)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_|<>\[\]$])", r"\\\1", text)


def _render_table(table: Table, is_latex: bool) -> str:
    escape, digits = escape_latex if is_latex else _escape_markdown, table.decimal_places
    has_source = not (table.is_paired or table.swept_keys)

    def format_cell(row: Row, column: str) -> str:
        if column not in row.cells:
            return "-"
        cell = row.cells[column]
        text = f"{cell.mean:.{digits}f}"
        if _is_bold(table, row, column):
            text = rf"\textbf{{{text}}}" if is_latex else f"**{text}**"
        if cell.seeds > 1:
            text += escape(f" ± {cell.deviation:.{digits}f}")
        if cell.seeds:
            text += f" (n={cell.seeds})"
        difference = _compute_difference(table, row, column)
        return text if difference is None else f"{text} [{difference:+.{digits}f}]"

    header = ["Data set", "Column" if table.is_paired else "Method"]
    header += ["Source"] if has_source else table.swept_keys
    header = [escape(name) for name in (*header, *table.columns, "Notes")]
    body = []
    for row in table.rows:
        details = [_format_source(row)] if has_source else map(str, row.swept.values())
        labels = map(escape, (row.dataset, row.method, *details))
        cells = (format_cell(row, column) for column in table.columns)
        body.append([*labels, *cells, escape("; ".join(list_notes(row)))])
    legend = " [difference to the published result]" if has_source else ""
    title = escape(f"{table.heading}: mean ± deviation (seeds){legend}")
    if not is_latex:
        return f"{title}\n\n{tabulate(body, header, 'github', disable_numparse=True)}"
    first, *rest = (" & ".join(cells) + r" \\" for cells in (header, *body))
    lines = [
        r"\begin{table}",
        rf"\caption{{{title}}}",
        rf"\begin{{tabular}}{{{'l' * len(header)}}}",
    ]
    lines += [r"\toprule", first, r"\midrule", *rest, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", r"\end{table}"])


def render_markup(tables: Sequence[Table], is_latex: bool) -> str:
    """Return `tables` with all their published rows, in LaTeX or else in Markdown."""
    return "\n\n".join(_render_table(table, is_latex) for table in tables) + "\n"


def _build_records(tables: Sequence[Table]) -> tuple[list[str], list[list[Any]]]:
    """Return the column names, of which each seed has one, and the values for each cell."""
    swept_keys = list(dict.fromkeys(key for table in tables for key in table.swept_keys))
    cells = [cell for table in tables for row in table.rows for cell in row.cells.values()]
    seeds = sorted({seed for cell in cells for seed in cell.by_seed})
    header = ["table", "dataset", "method", "source", "column", "mean", "deviation", "seeds"]
    header += ["difference", "notes", *swept_keys, "interval_low", "interval_high"]
    header += [f"seed_{seed}" for seed in seeds] + ["extra_inputs"]
    records = []
    for table in tables:
        for row in table.rows:
            labels = {"table": table.heading, "dataset": row.dataset, "method": row.method}
            labels |= {"source": _format_source(row), "notes": "; ".join(list_notes(row))}
            labels["extra_inputs"] = " ".join(row.extra_inputs)
            if not row.cells:
                records.append(labels | row.swept)
            for column, cell in row.cells.items():
                low, high = cell.interval or (None, None)
                metrics = {
                    "column": column,
                    "mean": cell.mean,
                    "deviation": cell.deviation,
                    "seeds": cell.seeds or None,
                    "difference": _compute_difference(table, row, column),
                    "interval_low": low,
                    "interval_high": high,
                    **{f"seed_{seed}": value for seed, value in cell.by_seed.items()},
                }
                records.append(labels | row.swept | metrics)
    return header, [[record.get(name) for name in header] for record in records]


def list_records(tables: Sequence[Table]) -> list[dict[str, Any]]:
    """Return one dict for each cell of `tables`, with the columns of `render_csv` as its keys."""
    header, records = _build_records(tables)
    return [dict(zip(header, record, strict=True)) for record in records]


def render_csv(tables: Sequence[Table]) -> str:
    """Return `tables` as CSV, with a line for each cell and a column for each seed."""
    header, records = _build_records(tables)
    return format_csv([header, *records])
