"""Results with extra inputs are marked, and never share a table with other results."""

import pytest

from manipt.cli import main
from manipt.utils.extra_inputs import describe_extra_inputs
from manipt.workflows.report.protocols import build_tables
from manipt.workflows.reproduce.jobs import Job

from .report_support import compile_latex, parse_csv, write_run

DISTILLED = ["teacher", "unlabelled_images"]


@pytest.fixture
def output_root(tmp_path):
    root = tmp_path / "output"
    for trainer, accuracy, names in (
        ("CoOp", 60, []),
        ("MaPLe", 99, ["test_images"]),
        ("IVLP", 70, DISTILLED),
    ):
        for stage in ("base2new_train", "base2new_test"):
            results = {"accuracy": accuracy, "extra_inputs": names}
            write_run(Job(stage, trainer, "dtd", 1, root), results)
    return root


@pytest.fixture
def report(output_root, capsys):
    def run_report(*arguments):
        main(["report", str(output_root), "--draw", *map(str, arguments)])
        return capsys.readouterr().out

    return run_report


def test_description_has_a_fixed_order():
    assert describe_extra_inputs(DISTILLED) == "with unlabelled images and a teacher"
    assert describe_extra_inputs([]) == ""


@pytest.mark.parametrize(
    ("output_format", "separator"),
    [("text", "base2new"), ("markdown", "base2new"), ("latex", "base2new"), ("paper", r"\caption")],
)
def test_each_set_of_extra_inputs_has_a_table(report, output_format, separator):
    _, plain, transductive, distilled = report("--format", output_format).split(separator)
    assert "60.00" in plain
    assert not any(text in plain for text in ("99.00", "PromptKD", "with test", "teacher"))
    assert "with test images" in transductive
    assert "99.00" in transductive
    assert "CoOp" not in transductive
    assert "with unlabelled images and a teacher" in distilled
    assert ("PromptKD" in distilled) == (output_format != "text")


def test_paper_tables_show_the_selected_methods(report, tmp_path):
    source = report("--format", "paper", "--methods", "CoOp", "PromptKD")
    _, plain, distilled = source.split(r"\caption")
    assert r"\textbf{60.00}" in plain
    assert r"\textbf{85.84}" in distilled
    compile_latex(source, tmp_path)


def test_csv_has_a_column(report):
    rows = [row for row in parse_csv(report("--format", "csv")) if row["source"] == "ours"]
    assert {row["method"]: row["extra_inputs"] for row in rows} == {
        "CoOp": "",
        "MaPLe": "test_images",
        "IVLP": "unlabelled_images teacher",
    }


def test_comparison_names_the_extra_inputs(report):
    assert "MaPLe ran with test images" in report("--compare", "MaPLe", "CoOp")


def test_published_file_can_mark_a_row(report, tmp_path):
    file = tmp_path / "others.csv"
    file.write_text("method,dataset,base,new,extra_inputs\nTheirs,dtd,90,80,test_images\n")
    _, plain, transductive, _ = report("--published", file).split("base2new")
    assert "Theirs" in transductive
    assert "Theirs" not in plain


def test_seeds_with_other_inputs_are_not_averaged(output_root):
    job = Job("base2new_train", "CoOp", "dtd", 2, output_root)
    write_run(job, {"accuracy": 80, "extra_inputs": ["test_images"]})
    means = {
        table.heading: row.cells["Base"].mean
        for table in build_tables(output_root)
        for row in table.rows
        if (row.method, row.dataset, row.paper) == ("CoOp", "dtd", "")
    }
    assert means == {"base2new": 60, "base2new with test images": 80}
