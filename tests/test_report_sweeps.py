"""The tables of sweeps, and the selection of their best rows."""

import re
import shutil

from manipt.cli import main
from manipt.workflows.reproduce.jobs import Job

from .report_support import LAMBDA, parse_csv, write_base2new, write_swept_run


def test_best_row_is_selected_by_validation_accuracy(tmp_path, run_report_command):
    for seed in (1, 2):
        write_base2new(tmp_path, "ManiPT", seed, 50, 40)
        write_base2new(tmp_path, "ManiPT", seed, 99, 99, 70, **{LAMBDA: 4.0})
        write_base2new(tmp_path, "ManiPT", seed, 61, 62, 80, **{LAMBDA: 16.0})
        write_base2new(tmp_path, "ManiPT", seed, 98, 98, 80, **{LAMBDA: 32.0})
    write_base2new(
        tmp_path, "ManiPT", 1, 97, 97, 100, **{LAMBDA: 8.0}
    )  # One lucky seed is not enough.
    rows = [
        row
        for row in parse_csv(run_report_command("--format", "csv"))
        if row["column"] == "Validation"
    ]
    assert [row[LAMBDA] for row in rows] == ["4.0", "8.0", "16.0", "32.0"]
    assert ["validation, tied with 1" in row["notes"] for row in rows] == [
        False,
        False,
        True,
        False,
    ]
    assert not any("changed" in row["notes"] for row in rows)
    sweep = run_report_command("--format", "markdown").partition("sweep of")[2]
    assert re.findall(r"\*\*(.*?)\*\*", sweep) == ["80.00"]
    paper = "--format", "paper", "--methods", "ManiPT", "CoOp", "--draw"
    assert "& 50.00 & 40.00 &" in run_report_command(*paper)
    assert r"& 61.00 & \textbf{62.00} &" in run_report_command(*paper, "--best")


def test_few_shot_and_transfer_sweeps_use_the_training_runs_validation(
    tmp_path, run_report_command
):
    def write_results(stage, dataset, shots, weight, **results):
        write_swept_run(
            Job(stage, "ManiPT", dataset, 1, tmp_path, shots), results, {LAMBDA: weight}
        )

    for weight in (1.0, 2.0):
        write_results("few_shot", "dtd", 1, weight, accuracy=weight, val_accuracy=10 - weight)
        write_results("few_shot", "dtd", 2, weight, accuracy=10 - weight, val_accuracy=weight)
        write_results("xd_train", "imagenet", 16, weight, accuracy=10 - weight, val_accuracy=weight)
        write_results("xd_test", "dtd", 16, weight, accuracy=10 - weight, val_accuracy=10 - weight)
    best = [
        (row["table"].split()[0], row["dataset"], row[LAMBDA])
        for row in parse_csv(run_report_command("--format", "csv"))
        if row["column"] == "Accuracy" and "best" in row["notes"]
    ]
    assert best == [
        *(("fewshot", "dtd", "1.0"), ("fewshot", "dtd", "2.0")),
        *(("xd", "imagenet", "2.0"), ("xd", "dtd", "2.0")),
    ]


def test_renamed_or_mixed_sweep_directory_is_skipped(tmp_path, capsys):
    write_base2new(tmp_path, "ManiPT", 1, 60, 60, 70, **{LAMBDA: 4.0})
    write_base2new(tmp_path, "ManiPT", 2, 10, 10, 99, **{LAMBDA: 8.0})
    four, eight = sorted((tmp_path / "sweep").iterdir())
    shutil.copytree(eight, four, dirs_exist_ok=True)
    eight.rename(renamed := eight.with_name(f"{LAMBDA}=9.0"))
    (run := next(four.glob("*/train_base/**/seed1")) / "metrics.csv").write_text("epoch\nx")
    main(["report", str(tmp_path)])
    output = capsys.readouterr()
    assert "10.00" not in output.out
    assert output.err.count(f"{LAMBDA} 8.0, not 4.0") == 2
    assert f"skipped: {renamed}" in output.err
    assert f"skipped: {run}" in output.err
