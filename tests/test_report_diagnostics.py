"""The warnings about outlier seeds and about accuracy below zero-shot CLIP."""

import pytest

from manipt.cli import main
from manipt.workflows.report.diagnostics import find_outlier_seeds
from manipt.workflows.report.protocols import build_tables
from manipt.workflows.report.tables import Cell
from manipt.workflows.reproduce.jobs import Job

from .report_support import write_base2new, write_run


@pytest.mark.parametrize(
    ("accuracies", "expected"),
    [
        ([12, 15, 63], [3]),
        ([12, 60, 63], [1]),
        ([70, 70, 72], []),
        ([60, 70, 80], []),
        ([12, 63], []),
        ([70, 71, 72, 73, 74, 20, 99], [6, 7]),
    ],
)
def test_find_outlier_seeds(accuracies, expected):
    assert find_outlier_seeds(Cell.from_seeds(dict(enumerate(accuracies, 1)))) == expected


@pytest.mark.parametrize("output_format", ["text", "markdown", "latex", "csv", "paper"])
def test_every_format_shows_both_warnings(tmp_path, capsys, output_format):
    for seed, accuracy in enumerate((12, 15, 63), 1):
        write_base2new(tmp_path, "ManiPT", seed, 80, accuracy)
    main(["report", str(tmp_path), "--format", output_format])
    output = "".join(capsys.readouterr())
    assert "New: seed 3 is an outlier, at 63.00 against a median of 15.00" in output
    assert "New is below zero-shot CLIP (59.90)" in output
    assert "Base is below" not in output


def test_zero_shot_baseline_has_the_same_backbone_and_images(tmp_path):
    def write_test(trainer, accuracy, backbone, images="a"):
        job = Job("base2new_test", trainer, "dtd", 1, tmp_path)
        settings = {"MODEL.BACKBONE.NAME": backbone}
        write_run(job, {"accuracy": accuracy}, settings, {"test_images": images})

    write_test("ZeroshotCLIP", 45, "ViT-B/32")
    write_test("CoOp", 40, "ViT-B/32")
    write_test("MaPLe", 50, "ViT-B/32")
    write_test("KgCoOp", 40, "ViT-B/32", images="b")
    write_test("CoCoOp", 40, "RN50")
    warnings = {row.method: row.warnings for row in build_tables(tmp_path)[0].rows if row.warnings}
    assert warnings == {"CoOp": ["New is below zero-shot CLIP (45.00)"]}
