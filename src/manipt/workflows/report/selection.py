"""Selects the row that represents a method on a data set. Test accuracy is never a criterion."""

from collections.abc import Sequence

from manipt.utils.errors import create_unknown_name_error

from .tables import PAPERS, VALIDATION, Row, Table

PUBLISHED_SUFFIX = ":published"  # After a method's name, selects its published results.


def list_candidates(tables: Sequence[Table], protocol: str) -> list[Row]:
    """Return the non-empty rows of `protocol` in `tables`. A sweep gives only its best rows."""
    rows = [row for table in tables if table.protocol == protocol for row in table.rows]
    return [row for row in rows if row.cells and (row.best or not row.swept)]


def select_rows(
    rows: Sequence[Row], name: str, prefer_sweeps: bool, paper: str = PAPERS[0]
) -> dict[str, Row]:
    """Return one of `rows` for each data set, all with the same source and extra inputs.

    Local runs take precedence, then the user's published results, then those of `paper`. Among
    local rows, the one with the fewest extra inputs is selected, then the one with the fewest
    changes, and then the one with the most runs.

    Args:
        rows: The candidates.
        name: A method's name, optionally followed by `PUBLISHED_SUFFIX`.
        prefer_sweeps: Whether a sweep's best row takes precedence over runs outside the sweep.
        paper: The one of `PAPERS` to use if both have the method.

    Raises:
        ManiptError: If no row has that method.
    """
    method, is_published = name.removesuffix(PUBLISHED_SUFFIX), name.endswith(PUBLISHED_SUFFIX)
    rows = [row for row in rows if row.paper or not is_published]

    def rank_row(row: Row) -> tuple[float, ...]:
        source = bool(row.paper), row.paper in PAPERS, row.paper != paper, len(row.extra_inputs)
        validation = row.cells[VALIDATION].mean if VALIDATION in row.cells else 0
        run_count = len({s.run.directory.path for s in row.scores if s.value is not None})
        return *source, bool(row.best) != prefer_sweeps, len(row.changes), -run_count, -validation

    ranked = sorted((row for row in rows if row.method == method), key=rank_row)
    if not ranked:
        known = dict.fromkeys(row.method for row in rows)
        raise create_unknown_name_error(
            "published method" if is_published else "method", method, known
        )
    origin = ranked[0].paper, ranked[0].extra_inputs
    return {r.dataset: r for r in reversed(ranked) if (r.paper, r.extra_inputs) == origin}
