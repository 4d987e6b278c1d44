"""User files are never replaced, and only manipt's files are reported as damaged."""

import shutil

import numpy as np
import pytest
from PIL import Image

import manipt
from manipt import ManiptError
from manipt.cli import main
from manipt.runs.importing import open_prompts
from manipt.workflows.report.protocols import build_tables
from manipt.workflows.reproduce.jobs import Job

from .support import are_tensors_equal, load_prompt_tensors, snapshot_directory, write_image

BENCHMARK_RUN_PATH = (
    "output/base2new/train_base/eurosat/shots_4/ManiPT/vit_b16_c2_ep50_batch32_16ctx/seed1"
)


@pytest.fixture
def fit(tiny_model, tmp_path):
    for label, name in enumerate(("red", "green")):
        for index in range(4):
            write_image(tmp_path / f"photos/{name}/{index}.png", label, index)

    def run(directory, trainer="ManiPT"):
        options = {"trainer": trainer, "backbone": str(tiny_model[0]), "epochs": 1}
        return manipt.fit(tmp_path / "photos", tmp_path / directory, **options)

    return run


def test_run_overwrites_no_user_file_with_a_reserved_name(fit, tmp_path):
    """The names come from a real run, so a file that a later release adds is covered too."""
    fit("run")
    written = {path.name for path in (tmp_path / "run").glob("[!.]*") if path.is_file()}
    assert written >= {"config.yaml", "inputs.json", "confusion.png"}
    for name in written | {"resume.safetensors", "drift.json", "predictions.csv"}:
        (directory := tmp_path / f"user{name}").mkdir()
        (directory / name).write_text('{"user": true}')
        with pytest.raises(ManiptError, match=f"{name}, which manipt did not make") as error:
            fit(directory)
        assert "delete" not in str(error.value)
        assert snapshot_directory(directory) == {directory / name: b'{"user": true}'}


def test_run_preserves_unrelated_files_in_its_directory(train, tmp_path):
    (tmp_path / "run").mkdir()
    for name in ("notes.txt", "slurm-1.out", "recipe.yaml", ".download.partial", "tensorboard"):
        (tmp_path / "run" / name).write_text("user")
    before = snapshot_directory(tmp_path / "run")
    assert snapshot_directory(train()).items() > before.items()


def test_settings_mismatch_error_does_not_advise_deletion(train):
    train()
    with pytest.raises(SystemExit, match="another --output-dir") as exit_info:
        train(flags=["--seed", 2])
    assert "delete" not in exit_info.value.code


@pytest.mark.parametrize("trainer", ["ManiPT", "ZeroshotCLIP"])
def test_a_run_without_its_prompts_is_trained_again(fit, tmp_path, trainer):
    fit("run", trainer)
    parameters = load_prompt_tensors(run := tmp_path / "run")
    (run / "prompts.safetensors").unlink()
    with pytest.raises(ManiptError, match="repeat its training command"):
        manipt.load(run)
    assert are_tensors_equal(fit("run", trainer).method.state_dict(), parameters)
    assert are_tensors_equal(load_prompt_tensors(run), parameters)


@pytest.mark.parametrize(
    "name", ["config.yaml", "inputs.json", "train_images.txt", "prompts.safetensors"]
)
def test_a_run_with_a_missing_file_is_not_finished(
    tiny_model, root, tmp_path, assert_cli_error, name
):
    overrides = {"MODEL.BACKBONE.NAME": str(tiny_model[0]), "OPTIM.MAX_EPOCH": "1"}
    job = Job(
        "base2new_train", "CoOp", "eurosat", 1, tmp_path, extra_arguments=sum(overrides.items(), ())
    )
    main(job.build_arguments(root))
    assert job.is_finished(overrides)
    (job.directory / name).unlink()
    assert not job.is_finished(overrides)
    tables = build_tables(tmp_path, skipped := {})
    assert not any(row.cells for table in tables for row in table.rows if not row.paper)
    assert name in skipped[job.directory]
    if name != "prompts.safetensors":
        assert_cli_error(
            lambda: main(job.build_arguments(root)), f"{job.directory / name} is missing"
        )


def test_results_without_accuracy_are_reported(train, assert_cli_error):
    (results := train() / "results.json").write_text('{"total": 9}')
    assert_cli_error(train, str(results), "accuracy")


@pytest.mark.parametrize("load_run", [manipt.load, open_prompts])
def test_invalid_run_path_is_not_reported_as_damaged(train, tmp_path, load_run):
    run = train()
    write_image(tmp_path / "photos/new.jpg", 0)
    shutil.copy(tmp_path / "photos/new.jpg", tmp_path / "prompts.safetensors")
    invalid_paths = [path for path in run.iterdir() if path.name != "prompts.safetensors"]
    other_names = ("photos/new.jpg", "photos", "absent", "prompts.safetensors")
    for path in [*invalid_paths, *(tmp_path / name for name in other_names)]:
        with pytest.raises(ManiptError, match="give the run's directory") as error:
            load_run(path)
        assert "delete" not in str(error.value)
        assert "is damaged" not in str(error.value)


def test_drift_and_report_replace_only_generated_files(train, tmp_path, assert_cli_error):
    run, figures = train(directory=BENCHMARK_RUN_PATH), tmp_path / "output/figures"
    drift = ["drift", str(run), "--ranks", "2", "--save", str(tmp_path / "saved")]
    np.savez(tmp_path / "saved.npz", user=[1])
    assert_cli_error(lambda: main(drift), "saved.npz", "did not make")
    (tmp_path / "saved.npz").unlink()
    (run / "drift.json").write_text('{"user": true}')
    assert_cli_error(lambda: main(drift), "drift.json", "did not make")
    (run / "drift.json").unlink()

    for directory in (run, figures):
        write_image(directory / "drift.png", 0)
    user_bytes = (run / "drift.png").read_bytes()
    for _ in range(2):
        main(drift)
        main(["report", str(tmp_path / "output")])
    for directory in (run, figures):
        assert {path.name for path in directory.glob("drift*.png")} == {"drift.png", "drift-2.png"}
        assert (directory / "drift.png").read_bytes() == user_bytes
        with Image.open(directory / "drift-2.png") as figure:
            assert figure.width > 500
