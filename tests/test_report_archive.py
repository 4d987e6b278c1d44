"""`manipt report --save`: the small files from which a report is made again."""

import json
import shutil

import pytest

from manipt.cli import main
from manipt.runs.directory import RunDirectory
from manipt.workflows.report.formats import render_csv
from manipt.workflows.report.protocols import build_tables
from manipt.workflows.reproduce.jobs import Job

from .report_support import LAMBDA, write_base2new
from .support import snapshot_directory


def render_report(output):
    tables = build_tables(output, skipped := {})
    assert not skipped
    return render_csv(tables)


def save_results(output, target):
    main(["report", str(output), "--save", str(target), "--draw"])


def test_real_runs_are_reported_without_their_prompts_or_paths(
    tiny_model, root, tmp_path, assert_cli_error
):
    output, saved = tmp_path / "output", tmp_path / "saved"
    overrides = "MODEL.BACKBONE.NAME", str(tiny_model[0]), "OPTIM.MAX_EPOCH", "1"

    def create_job(stage, output_root):
        return Job(stage, "ManiPT", "eurosat", 1, output_root, 4, extra_arguments=overrides)

    for stage in ("base2new_train", "base2new_test", "base2new_all"):
        main(create_job(stage, output).build_arguments(root))
    main(["drift", str(create_job("base2new_train", output).directory), "--ranks", "2"])
    save_results(output, saved)
    expected, files = render_report(output), snapshot_directory(saved)
    shutil.rmtree(output)

    assert render_report(saved) == expected
    assert "other prompts" not in expected
    names = "config.yaml drift.json inputs.json metrics.csv record.json results.json"
    assert {path.name for path in files} == set(names.split())
    assert not any(str(tmp_path).encode() in content for content in files.values())

    assert_cli_error(
        lambda: main(create_job("base2new_train", saved).build_arguments(root)),
        "only the saved results",
    )
    assert snapshot_directory(saved) == files

    record = RunDirectory(create_job("base2new_train", saved).directory).record
    record.write_text(json.dumps({"prompts": "of a later training"}))
    assert "tested other prompts" in render_csv(build_tables(saved, skipped := {}))
    assert ["is of other prompts" in reason for reason in skipped.values()] == [True]
    record.write_text("[]")
    build_tables(saved, skipped := {})
    assert any("record.json does not hold" in reason for reason in skipped.values())


def test_archives_of_several_machines_merge(tmp_path):
    for machine, seed in (("first", 1), ("second", 2)):
        for root_name in (machine, "both"):
            write_base2new(tmp_path / root_name, "ManiPT", seed, 80 + seed, 60)
            write_base2new(tmp_path / root_name, "ManiPT", seed, 70, 50, val=75, **{LAMBDA: 4.0})
        save_results(tmp_path / machine, tmp_path / "saved")
    save_results(tmp_path / "first", tmp_path / "saved")
    assert render_report(tmp_path / "saved") == render_report(tmp_path / "both")


@pytest.mark.parametrize(
    ("target", "message"), [("saved", "results of another run"), ("first", "did not write")]
)
def test_another_run_is_never_overwritten(tmp_path, assert_cli_error, target, message):
    write_base2new(tmp_path / "first", "ManiPT", 2, 80, 60)
    save_results(tmp_path / "first", tmp_path / "saved")
    for seed in (1, 2):
        write_base2new(tmp_path / "second", "ManiPT", seed, 81, 60)
    before = snapshot_directory(tmp_path)
    assert_cli_error(lambda: save_results(tmp_path / "second", tmp_path / target), message)
    assert snapshot_directory(tmp_path) == before
