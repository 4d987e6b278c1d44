"""Computes the paired difference between two methods, with Student's 95% interval."""

from collections.abc import Iterator, Sequence
from statistics import fmean, harmonic_mean

from manipt.utils.errors import ManiptError
from manipt.utils.extra_inputs import describe_extra_inputs, parse_extra_inputs

from .aggregation import mixes_plugin_versions
from .selection import list_candidates, select_rows
from .tables import (
    ACCURACY_COLUMNS,
    AVERAGE,
    HARMONIC_MEANS,
    VALIDATION,
    Cell,
    Row,
    Table,
    sort_by_dataset,
)

DIFFERENCE, INTERVAL_LOW, INTERVAL_HIGH = "Difference", "95% from", "95% to"


def _average_by_seed(rows: Sequence[Row], column: str) -> dict[int, float]:
    """Return the mean of `column` over `rows` for each seed that all of them have."""
    if column in HARMONIC_MEANS:
        base, new = (_average_by_seed(rows, name) for name in HARMONIC_MEANS[column])
        return {seed: harmonic_mean([base[seed], new[seed]]) for seed in base.keys() & new.keys()}
    values = [row.cells[column].by_seed if column in row.cells else {} for row in rows]
    shared_seeds = set.intersection(*map(set, values))
    return {seed: fmean(by_seed[seed] for by_seed in values) for seed in shared_seeds}


def _compare_rows(
    label: str, columns: Sequence[str], first: list[Row], second: list[Row]
) -> Iterator[Row]:
    """Yield a row for each column in which `first` and `second` share a seed."""
    changes = dict.fromkeys(
        f"{row.method} {change}"
        for row in (*first, *second)
        for change in (*row.swept_pairs, *row.changes)
    )
    marked = [row for row in (first[0], second[0]) if row.extra_inputs]
    marks = [f"{row.method} ran {describe_extra_inputs(row.extra_inputs)}" for row in marked]
    extra_inputs = parse_extra_inputs(name for row in marked for name in row.extra_inputs)
    for column in dict.fromkeys([*columns, *first[0].cells]):
        minuend, subtrahend = _average_by_seed(first, column), _average_by_seed(second, column)
        seeds = minuend.keys() & subtrahend.keys()
        if column == VALIDATION or not seeds:
            continue
        difference = Cell.from_seeds({seed: minuend[seed] - subtrahend[seed] for seed in seeds})
        cells, note = {DIFFERENCE: difference}, "an interval needs two shared seeds"
        if difference.interval:
            low, high = difference.interval
            cells |= {INTERVAL_LOW: Cell(low), INTERVAL_HIGH: Cell(high)}
            note = f"the interval {'includes' if low <= 0 <= high else 'excludes'} 0"
        yield Row(
            label,
            column,
            cells,
            changes=tuple(changes),
            notes=[*marks, note],
            extra_inputs=extra_inputs,
        )


def _compare_protocol(protocol: str, first: dict[str, Row], second: dict[str, Row]) -> list[Row]:
    shared = [row.dataset for row in sort_by_dataset(first.values()) if row.dataset in second]
    groups = {name: [name] for name in shared if name != AVERAGE}
    if len(groups) > 1 and not any(mixes_plugin_versions(m.values()) for m in (first, second)):
        groups[f"{AVERAGE} of {len(groups)}"] = list(groups)
    rows: list[Row] = []
    for label, datasets in groups.items():
        operands = ([method[name] for name in datasets] for method in (first, second))
        rows += _compare_rows(label, ACCURACY_COLUMNS[protocol], *operands)
    return rows


def compare_methods(
    tables: Sequence[Table], names: Sequence[str], prefer_sweeps: bool
) -> list[Table]:
    """Return a table of differences for each protocol in which two methods share seeds.

    Args:
        tables: The report's tables.
        names: The two methods. The second is subtracted from the first.
        prefer_sweeps: See `select_rows`.

    Raises:
        ManiptError: If a method has no runs, or the two share no data set and seed.
    """
    local_rows = {
        protocol: [row for row in list_candidates(tables, protocol) if not row.paper]
        for protocol in ACCURACY_COLUMNS
    }
    for name in names:  # Raises for an unknown name.
        select_rows([row for rows in local_rows.values() for row in rows], name, prefer_sweeps)
    comparisons = []
    for protocol, rows in local_rows.items():
        if set(names) <= {row.method for row in rows}:
            selected = (select_rows(rows, name, prefer_sweeps) for name in names)
            if differences := _compare_protocol(protocol, *selected):
                title = f"{protocol}, {names[0]} minus {names[1]}"
                columns = [DIFFERENCE, INTERVAL_LOW, INTERVAL_HIGH]
                comparisons.append(Table(title, columns, differences, is_paired=True))
    if not comparisons:
        raise ManiptError(
            f"{names[0]} and {names[1]} have no finished runs of the same data set and seed; "
            "run both with the same --datasets and --seeds"
        )
    return comparisons
