"""Complete runs through `manipt train`."""

import json
import re

import pytest
from filelock import FileLock
from safetensors import safe_open

from manipt.runs.prompts import read_tensors

from .support import (
    TINY_CLASS_NAMES,
    are_tensors_equal,
    create_descriptions,
    interrupt_training,
    load_prompt_tensors,
    read_run_results,
    snapshot_directory,
    write_image,
)


def test_run_writes_its_output_directory_and_not_the_data_root(train, root):
    before = snapshot_directory(root)
    run = train()
    assert snapshot_directory(root) == before
    assert {p.name for p in run.iterdir() if not p.name.startswith(".")} - {"tensorboard"} == {
        *("manifest.json", "metrics.csv"),
        *("config.yaml", "inputs.json", "log.txt", "train_images.txt"),
        *("prompts.safetensors", "prototypes.safetensors", "predictions.csv", "results.json"),
    }
    assert len((run / "train_images.txt").read_text().splitlines()) == 12
    assert {name: t.shape for name, t in load_prompt_tensors(run).items()} == {
        "text_prompts": (3, 16, 32),
        "vision_prompts": (3, 16, 48),
    }
    with safe_open(run / "prompts.safetensors", "pt") as file:
        metadata = file.metadata()
    assert (metadata["format_version"], metadata["method"]) == ("1", "ManiPT")
    assert json.loads(metadata["classnames"]) == TINY_CLASS_NAMES[:3]
    log = (run / "log.txt").read_text()
    block = re.search(
        r"Finish training\nFinished training\n.*\n=> result\n.*\n.*\n\* accuracy: (.*)%", log
    )
    assert float(block[1]) == pytest.approx(read_run_results(run)["accuracy"], abs=0.005)
    assert read_run_results(run)["total"] == 9


@pytest.mark.parametrize("trainer", ["ManiPT", "SparseKgCoOp", "PromptSRC", "CoPrompt"])
def test_an_interrupted_run_resumes_to_the_same_prompts(
    train, evaluate, assert_cli_error, monkeypatch, trainer
):
    overrides = {"TRAINER.PROMPTSRC.GPA_MEAN": 1} if trainer == "PromptSRC" else {}
    uninterrupted = train(trainer, "whole", settings=overrides)
    interrupt_training(monkeypatch, lambda: train(trainer, settings=overrides), epoch=3)
    run = uninterrupted.with_name("run")
    assert not (run / "results.json").exists()
    assert_cli_error(lambda: evaluate(run, trainer), "no trained prompts")
    train(trainer, settings=overrides)
    assert "Resuming after epoch 2" in (run / "log.txt").read_text()
    assert are_tensors_equal(load_prompt_tensors(run), load_prompt_tensors(uninterrupted))


def test_unseeded_run_resumes_also_into_another_directory(train, tmp_path, monkeypatch):
    unseeded = {"SEED": -1}
    interrupt_training(monkeypatch, lambda: train(settings=unseeded), epoch=2)
    resumed = train(directory="elsewhere", flags=["--resume", tmp_path / "run"], settings=unseeded)
    assert "Resuming after epoch 1" in (resumed / "log.txt").read_text()
    assert are_tensors_equal(
        load_prompt_tensors(train(settings=unseeded)), load_prompt_tensors(resumed)
    )


def test_finished_run_is_reported_and_not_modified(train, capsys):
    run = train()
    before = snapshot_directory(run)
    train(settings={"TRAIN.PRINT_FREQ": 1})
    assert "already finished" in capsys.readouterr().out
    assert snapshot_directory(run) == before


def test_directory_with_other_fingerprints_is_rejected(train, root, tmp_path, assert_cli_error):
    run = train()
    before = snapshot_directory(run)
    other = tmp_path / "other.json"
    other.write_text(json.dumps({name: ["a thing"] for name in TINY_CLASS_NAMES}))
    assert_cli_error(lambda: train(settings={"DATASET.DESCRIPTIONS": other}), "other class texts")
    write_image(root / "eurosat/2750/c0/8.jpg", 4)
    assert_cli_error(train, "other test images")
    assert snapshot_directory(run) == before


def test_locked_and_foreign_directories_are_rejected(train, tmp_path, assert_cli_error):
    (tmp_path / "run").mkdir()
    with FileLock(tmp_path / "run/.manipt-lock"):
        assert_cli_error(train, "another job")
    (tmp_path / "run/log.txt").write_text("=> result\n* accuracy: 50.0%")
    assert_cli_error(train, "did not make")


def test_best_val_keeps_the_best_epoch_and_logs_one_result(train, evaluate, assert_cli_error):
    run = train("CoOp", settings={"TEST.FINAL_MODEL": "best_val", "TRAIN.CHECKPOINT_FREQ": 1})
    log = (run / "log.txt").read_text()
    scores = [float(value) for value in re.findall(r"validation: (.*)%", log)]
    best = read_tensors(run / f"prompts-epoch{scores.index(max(scores)) + 1}.safetensors")[0]
    assert are_tensors_equal(load_prompt_tensors(run), best)
    assert (len(scores), log.count("* accuracy")) == (3, 1)
    assert read_run_results(evaluate(run, "CoOp", flags=["--load-epoch", 2]))["total"] == 9
    assert_cli_error(lambda: evaluate(run, "CoOp", "b", ["--load-epoch", 7]), "not 7")


def test_evaluation_inherits_the_training_descriptions(train, evaluate, assert_cli_error, tmp_path):
    (tmp_path / "own.json").write_text(
        json.dumps({name: [f"my {name}"] for name in TINY_CLASS_NAMES})
    )
    overrides = {"DATASET.DESCRIPTIONS": tmp_path / "own.json"}
    run = train(settings=overrides)
    assert_cli_error(
        lambda: evaluate(run, settings={"DATASET.DESCRIPTIONS": ""}), "DESCRIPTIONS set"
    )
    inherited, explicit = evaluate(run), evaluate(run, directory="stated", settings=overrides)
    assert (inherited / "inputs.json").read_text() == (explicit / "inputs.json").read_text()


@pytest.mark.parametrize(
    ("settings", "fragments"),
    [
        ({"TRAINER.MANIPT.N_CTX": 75}, ["tokens and CLIP takes 77"]),
        ({"TRAINER.MANIPT.PROMPT_DEPTH_TEXT": 4}, ["3 layers"]),
        ({"MODEL.BACKBONE.NAME": "RN50"}, ["ManiPT", "ResNet RN50"]),
        ({"INPUT.SIZE": "(32, 32)"}, ["INPUT.SIZE", "(224, 224)"]),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(
    train, assert_cli_error, tmp_path, settings, fragments
):
    assert_cli_error(lambda: train(settings=settings), *fragments)
    assert not (tmp_path / "run").exists()


def test_bad_data_is_refused_before_anything_is_written(train, assert_cli_error, root, tmp_path):
    image = root / "eurosat/2750/c1/9.jpg"
    image.write_text("<html>")
    assert_cli_error(train, "c1/9.jpg", "not an image")
    image.unlink()
    assert_cli_error(train, "1 of 9 images are missing", "c1/9.jpg")
    (root / "descriptions/eurosat_prompt.json").write_text(
        json.dumps(create_descriptions(TINY_CLASS_NAMES[1:]))
    )
    assert_cli_error(train, "no description for 'red'")
    assert not (tmp_path / "run").exists()
