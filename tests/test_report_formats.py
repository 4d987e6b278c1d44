"""The report as terminal text, Markdown, LaTeX and CSV."""

import pytest
from scipy.stats import ttest_1samp

from manipt.workflows.report.formats import render_csv, render_markup
from manipt.workflows.report.protocols import build_tables
from manipt.workflows.report.tables import Cell, Row, Table
from manipt.workflows.report.terminal import render_text

from .report_support import parse_csv, write_base2new
from .test_scripts import CHECKOUT


def test_each_format_marks_the_best_and_escapes_names():
    rows = [
        Row("a_b", "=50% & $x|y", {"Base": Cell.from_seeds({1: 88.5, 2: 91.5})}),
        Row("a_b", "=50% & $x|y", {"Base": Cell(88)}, "ManiPT"),
    ]
    tables = [Table("base2new", ["Base"], rows)]
    assert render_text(tables, 80).split()[-4:] == ["2", "90.00±1.50", "published", "88.00"]
    markdown, latex = render_markup(tables, is_latex=False), render_markup(tables, is_latex=True)
    assert r"=50% & \$x\|y | ours" in markdown
    assert "**90.00** ± 1.50 (n=2) [+2.00]" in markdown
    assert r"a\_b & =50\% \& \$x\textbar{}y & ours & \textbf{90.00} $\pm$ 1.50" in latex
    assert r"published (ManiPT paper) & 88.00 &  \\" + "\n\\bottomrule" in latex
    assert parse_csv(render_csv(tables))[0]["method"] == "'=50% & $x|y"


def test_csv_has_each_seed_and_students_interval(tmp_path, run_report_command):
    accuracies = {1: 70, 2: 76, 10: 64}
    for seed, accuracy in accuracies.items():
        write_base2new(tmp_path, "ManiPT", seed, 90, accuracy)
    rows = {
        r["column"]: r
        for r in parse_csv(run_report_command("--format", "csv"))
        if r["source"] == "ours"
    }
    assert {seed: float(rows["New"][f"seed_{seed}"]) for seed in accuracies} == accuracies
    expected = ttest_1samp(list(accuracies.values()), 0).confidence_interval()
    actual = float(rows["New"]["interval_low"]), float(rows["New"]["interval_high"])
    assert actual == pytest.approx(tuple(expected))
    assert float(rows["HM"]["seed_1"]) == pytest.approx(2 * 90 * 70 / 160)


def test_committed_results_fit_80_columns_and_lose_no_cell():
    tables = build_tables(CHECKOUT / "results")
    text = render_text(tables, 80)
    assert max(map(len, text.splitlines())) <= 80
    assert "LLaMP" not in text  # It has only published results.
    for row in (row for table in tables for row in table.rows if not row.paper):
        assert all(f"{cell.mean:.2f}" in text for cell in row.cells.values())
