"""`--overwrite` resumes, and leaves either the old run or the new one complete."""

import signal
from pathlib import Path

import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

import manipt
from manipt.cli import main
from manipt.config.load import read_yaml
from manipt.runs.commit import STAGING_DIRECTORY
from manipt.utils.ownership import FILE_LIST

from .processes import torchrun
from .support import (
    are_tensors_equal,
    interrupt_training,
    load_prompt_tensors,
    read_run_results,
    snapshot_directory,
)

OVERWRITE = ["--overwrite"]
NEW_SETTINGS = {"OPTIM.LR": 0.01}


def overwrite(train, settings=NEW_SETTINGS):
    return train("CoOp", flags=OVERWRITE, settings=settings)


def test_overwrite_replaces_the_run_and_archives_its_evaluations(train, assert_cli_error):
    run = train("CoOp", settings={"TRAIN.CHECKPOINT_FREQ": 1, "TEST.SAVE_FEATURES": "test"})
    (run / "evaluations/site").mkdir(parents=True)
    for name in ("evaluations/site/predictions.csv", "predictions.csv", "notes.csv"):
        (run / name).write_text("edited")
    assert_cli_error(lambda: train("CoOp", settings=NEW_SETTINGS), "OPTIM.LR", "--overwrite")

    overwrite(train)

    expected = train("CoOp", "expected", settings=NEW_SETTINGS)
    assert are_tensors_equal(load_prompt_tensors(run), load_prompt_tensors(expected))
    extra_names = {path.name for path in run.iterdir() if not (expected / path.name).exists()}
    assert extra_names == {"notes.csv", "outdated"}
    assert (run / "predictions.csv").read_text() == (expected / "predictions.csv").read_text()
    assert read_yaml(run / "config.yaml")["OUTPUT_DIR"] == str(run)
    assert snapshot_directory(run / "outdated") == {
        run / "outdated/evaluations/site/predictions.csv": b"edited",
        run / "outdated/predictions.csv": b"edited",
    }


@pytest.mark.parametrize("has_old_run", [True, False])
def test_interrupted_overwrite_resumes(train, tmp_path, monkeypatch, has_old_run):
    old_files = snapshot_directory(train("CoOp")) if has_old_run else {}
    interrupt_training(monkeypatch, lambda: overwrite(train), epoch=3)
    assert snapshot_directory(tmp_path / "run").items() >= old_files.items()

    run = overwrite(train)

    assert "Resuming after epoch 2" in (run / "log.txt").read_text()
    assert are_tensors_equal(
        load_prompt_tensors(run),
        load_prompt_tensors(train("CoOp", "expected", settings=NEW_SETTINGS)),
    )
    assert not (run / STAGING_DIRECTORY).exists()
    assert not (run / "resume.safetensors").exists()
    assert not (run / "outdated").exists()


def test_overwrite_with_other_settings_discards_the_interrupted_one(train, monkeypatch):
    train("CoOp")
    interrupt_training(monkeypatch, lambda: overwrite(train), epoch=3)
    run = overwrite(train, {"OPTIM.LR": 0.02})
    assert "Resuming" not in (run / "log.txt").read_text()
    assert read_yaml(run / "config.yaml")["OPTIM.LR"] == 0.02


class Crash(BaseException):
    """Stands for SIGKILL: no handler of the commit catches it."""


@pytest.mark.parametrize("file_name", ["config.yaml", "prompts.safetensors", "results.json"])
@pytest.mark.parametrize("cause", ["sigterm", "crash"])
def test_interrupted_commit_gives_the_complete_new_run(train, monkeypatch, file_name, cause):
    run, replace = train("CoOp"), Path.replace
    settings = {"DATASET.SUBSAMPLE_CLASSES": "all"}

    def replace_or_stop(path, target):
        if (path.parent.name, path.name) == (STAGING_DIRECTORY, file_name):
            if cause == "crash":
                raise Crash
            signal.raise_signal(signal.SIGTERM)
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(Crash if cause == "crash" else SystemExit):
        patch.setattr(Path, "replace", replace_or_stop)
        overwrite(train, settings)

    assert len(manipt.load(run).classnames) == 6
    assert read_run_results(run)["total"] == 18
    assert not (run / STAGING_DIRECTORY).exists()
    assert are_tensors_equal(
        load_prompt_tensors(run), load_prompt_tensors(train("CoOp", settings=settings))
    )


def test_overwrite_never_replaces_a_training_with_its_test(train, evaluate, assert_cli_error):
    run = train("CoOp")
    files = snapshot_directory(run)
    assert_cli_error(
        lambda: evaluate(run, "CoOp", "run", OVERWRITE), "would delete the trained prompts"
    )
    assert snapshot_directory(run) == files


def test_run_command_overwrites_a_training_and_its_test(
    tiny_model, root, tmp_path, assert_cli_error
):
    def run_stage(stage, *arguments):
        directories = ["--root", str(root), "--output", str(tmp_path / "output")]
        main(["run", *directories, stage, "CoOp", "eurosat", "1", *arguments])

    settings = ["MODEL.BACKBONE.NAME", str(tiny_model[0]), "OPTIM.MAX_EPOCH"]
    run_stage("base2new_train", *settings, "1")
    run_stage("base2new_test")
    run_stage("base2new_train", *OVERWRITE, *settings, "2")
    assert_cli_error(lambda: run_stage("base2new_test"), "other prompts", "--overwrite")
    run_stage("base2new_test", *OVERWRITE)
    (config,) = tmp_path.glob("output/base2new/test_new/**/config.yaml")
    assert read_yaml(config)["OPTIM.MAX_EPOCH"] == 2


@pytest.mark.usefixtures("forked_python")
def test_overwrite_under_torchrun(train, build_train_arguments):
    run = train("CoOp")
    torchrun(build_train_arguments("CoOp", flags=OVERWRITE, settings=NEW_SETTINGS))
    assert (read_run_results(run)["processes"], read_yaml(run / "config.yaml")["OPTIM.LR"]) == (
        2,
        0.01,
    )
    assert not (run / STAGING_DIRECTORY).exists()


def test_overwrite_of_a_directory_without_a_file_list(train):
    """Earlier releases kept none, so their tables may have been edited."""
    run = train("CoOp")
    (run / FILE_LIST).unlink()
    metadata = PngInfo()
    metadata.add_text("Software", "manipt")
    Image.new("RGB", (4, 4)).save(run / "confusion.png", pnginfo=metadata)
    Image.new("RGB", (4, 4)).save(run / "diagram.png")
    overwrite(train)
    assert [path.name for path in run.glob("*.png")] == ["diagram.png"]
    assert [path.name for path in (run / "outdated").iterdir()] == ["predictions.csv"]
