"""The papers' results, and those that `--published` adds."""

from itertools import groupby

import pytest

from manipt import ManiptError
from manipt.workflows.report.aggregation import average_rows
from manipt.workflows.report.published import read_printed_rows
from manipt.workflows.report.published_file import read_published_file
from manipt.workflows.report.tables import AVERAGE
from manipt.workflows.reproduce.stages import DATASETS, TARGETS

# The printed averages that differ from the mean of the paper's own results, with that mean.
MISPRINTS = {
    ("base2new", "ManiPT", "LLaMP", "Base"): (85.16, 85.13),
    ("base2new", "ManiPT", "LLaMP", "New"): (77.71, 77.73),
    ("fewshot", "ManiPT", "MaPLe", "4-shot"): (75.37, 75.75),
    ("fewshot", "ManiPT", "PromptSRC", "4-shot"): (78.35, 78.40),
    ("xd", "Sparse-KgCoOp", "CoOp", "Accuracy"): (62.91, 62.01),
    ("xd", "Sparse-KgCoOp", "CoCoOp", "Accuracy"): (65.42, 64.87),
    ("xd", "Sparse-KgCoOp", "SparseKgCoOp", "Accuracy"): (66.10, 65.74),
}


def test_printed_averages_match_the_printed_results():
    mismatches = {}
    for protocol in ("base2new", "fewshot", "xd", "dg"):
        rows = sorted(read_printed_rows(protocol), key=lambda row: (row.paper, row.method))
        for key, group in groupby(rows, lambda row: (row.paper, row.method)):
            method_rows = list(group)
            if key[0] in ("MMRL", "2SFS", "TAP", "Tip-Adapter"):  # They lack data sets or averages.
                continue
            computed = average_rows(method_rows, TARGETS.get(protocol, DATASETS)).cells
            (printed,) = [row.cells for row in method_rows if row.dataset == AVERAGE]
            for column, cell in printed.items():
                if abs(cell.mean - computed[column].mean) > 0.015:  # both sides were rounded
                    mismatches[protocol, *key, column] = cell.mean, round(computed[column].mean, 2)
    assert mismatches == MISPRINTS


def test_spreadsheet_export_is_read(tmp_path):
    text = (
        "\ufeffFigures;;;\r\n\r\nMethod;Data set;Base;Novel\r\nX;Flowers 102;80,5;70 %\r\n;;;\r\n"
    )
    (file := tmp_path / "a.csv").write_bytes(text.encode())
    (row,) = read_published_file(file)
    assert (row.method, row.dataset) == ("X", "oxford_flowers")
    assert [cell.mean for cell in row.cells.values()] == pytest.approx([80.5, 70, 74.8837])


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("X,dtd,0.8,0.7", "line 2: '0.8' is not a percentage"),
        ("X,dtd,80,nan", "not a percentage"),
        ("X,dtd,180,70", "not a percentage"),
        ("X,dtd,80,5,70,1", "more cells"),
        ("X,eurosta,80,70", "did you mean"),
        (",dtd,80,70", "no method"),
        ("X,dtd,80,70\nX,DTD,81,70", "line 3 repeats"),
    ],
)
def test_invalid_line_is_rejected(tmp_path, lines, message):
    (tmp_path / "a.csv").write_text(f"method,dataset,base,new\n{lines}\n")
    with pytest.raises(ManiptError, match=message):
        read_published_file(tmp_path / "a.csv")
