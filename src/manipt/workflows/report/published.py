"""Reads the papers' results from `published.csv`.

A row's extra inputs follow its protocol, as in `base2new+teacher`.
"""

import csv
from dataclasses import replace
from pathlib import Path

from manipt.utils.extra_inputs import parse_extra_inputs
from manipt.utils.files import read_lines
from manipt.workflows.reproduce.stages import TARGETS

from .aggregation import average_rows
from .tables import AVERAGE, COLUMNS, Cell, Row


def read_printed_rows(protocol: str) -> list[Row]:
    """Return the rows of `protocol`, a key of `COLUMNS`, as the papers print them."""
    rows = []
    for setting, paper, method, dataset, *values in csv.reader(
        read_lines(Path(__file__).with_suffix(".csv"))
    ):
        name, *extra_inputs = setting.split("+")
        if name == protocol:
            pairs = zip(COLUMNS[protocol], values, strict=True)
            cells = {column: Cell(float(value)) for column, value in pairs if value}
            rows.append(
                Row(dataset, method, cells, paper, extra_inputs=parse_extra_inputs(extra_inputs))
            )
    return rows


def read_comparable_rows(protocol: str) -> list[Row]:
    """Return the rows of `protocol`, with averages over the same data sets as local ones.

    Sparse-KgCoOp's Table 3 includes the source data set in its averages, so they are recomputed.
    """
    rows = read_printed_rows(protocol)
    for index, row in enumerate(rows):
        if (protocol, row.paper, row.dataset) == ("xd", "Sparse-KgCoOp", AVERAGE):
            method_rows = [r for r in rows if (r.paper, r.method) == (row.paper, row.method)]
            average = average_rows(method_rows, TARGETS["xd"])
            rows[index] = replace(average, notes=["recomputed without the source"])
    return rows
