"""`manipt.read_report` returns the report's cells as rows for a data frame."""

import polars
import pytest

import manipt

from .report_support import parse_csv, write_base2new


def test_rows_are_the_typed_cells_of_the_csv_report(tmp_path, run_report_command):
    write_base2new(tmp_path, "CoOp", 1, 80, 60)
    write_base2new(tmp_path, "CoOp", 2, 82, 50)
    rows = manipt.read_report(tmp_path)
    frame = polars.DataFrame(rows).filter(source="ours", column="Base")
    assert frame.select("method", "mean", "seeds", "seed_2").row(0) == ("CoOp", 81, 2, 82)
    lines = parse_csv(run_report_command("--format", "csv", "--draw"))
    assert [{k: "" if v is None else str(v) for k, v in row.items()} for row in rows] == lines

    next(tmp_path.glob("base2new/test_new/**/seed2/results.json")).write_text("{")
    with pytest.warns(manipt.ManiptWarning, match="leaves out .*seed2"):
        manipt.read_report(tmp_path)


def test_empty_tree_is_an_error(tmp_path):
    with pytest.raises(manipt.ManiptError, match="holds no run"):
        manipt.read_report(tmp_path)
