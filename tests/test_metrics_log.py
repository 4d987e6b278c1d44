"""Per-epoch metrics in metrics.csv, in checkpoints and in TensorBoard events."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import manipt
from manipt.method import METHODS
from manipt.runs.directory import EVENTS_SUFFIX, RunDirectory
from manipt.training.metrics_log import read_metrics

from .image_trees import write_tree
from .processes import torchrun
from .support import (
    TRAINERS,
    are_tensors_equal,
    interrupt_training,
    load_prompt_tensors,
    read_run_results,
)


def read_rows(run):
    rows = read_metrics(run / "metrics.csv")
    assert all(row.pop("seconds") >= 0 for row in rows)
    return rows


@pytest.mark.parametrize(
    ("trainer", "terms"),
    [
        ("ManiPT", ["image_consistency", "text_consistency"]),
        ("SparseKgCoOp", ["knowledge_gap", "sparsity"]),
        ("PromptSRC", ["image_consistency", "logit_consistency", "text_consistency"]),
        ("CoPrompt", ["image_consistency", "text_consistency"]),
    ],
)
def test_the_terms_add_up_to_the_logged_loss(train, trainer, terms):
    run = train(trainer, settings={"OPTIM.MAX_EPOCH": 1, "DATALOADER.MICRO_BATCH": 4})
    (row,) = read_rows(run)
    loss_terms = {name: value for name, value in row.items() if name.startswith("loss_")}
    assert list(loss_terms) == [f"loss_{name}" for name in sorted(["cross_entropy", *terms])]
    assert sum(loss_terms.values()) == pytest.approx(row["loss"], rel=1e-5)
    logged = (run / "log.txt").read_text().split(" loss ")[1].split()
    assert row["loss"] == pytest.approx(float(logged[0]), abs=1e-4)
    assert row["lr"] == pytest.approx(float(logged[logged.index("lr") + 1]), rel=1e-4)


@pytest.mark.parametrize("trainer", ["CoOp", "MMRL", "TAP"])
def test_training_accuracy_counts_the_images(train, trainer):
    """Prompts that do not move score the same on unaugmented batches as their saved logits."""
    zero_lr = {"OPTIM.LR": 0, "OPTIM.WARMUP_EPOCH": 0, "INPUT.TRANSFORMS": "normalize"}
    run = train(
        trainer, settings=zero_lr | {"DATALOADER.MICRO_BATCH": 4, "TEST.SAVE_FEATURES": "train"}
    )
    saved = np.load(run / "features_train.npz")
    expected = 100 * (saved["logits"].argmax(1) == saved["labels"]).mean()
    assert [row["accuracy"] for row in read_rows(run)] == pytest.approx([expected] * 3)


def test_a_kept_partial_batch_is_a_step_with_its_own_mean(train):
    batches = {"DATALOADER.TRAIN_X.BATCH_SIZE": 8, "DATALOADER.TRAIN_X.DROP_LAST": False}
    run = train("CoOp", settings=batches | {"OPTIM.MAX_EPOCH": 1, "TRAIN.PRINT_FREQ": 1})
    _, *steps = (run / "log.txt").read_text().split(" loss ")
    full, partial = (float(step.split()[0]) for step in steps)
    assert read_rows(run)[0]["loss"] == pytest.approx((8 * full + 4 * partial) / 12, abs=1e-4)


def test_periodic_evaluation_changes_no_result_and_resumes_exactly(train, evaluate, monkeypatch):
    eval_settings = {"TRAIN.EVAL_FREQ": 2}
    baseline, uninterrupted = (
        train("CoPrompt", "plain"),
        train("CoPrompt", "whole", settings=eval_settings),
    )
    assert are_tensors_equal(load_prompt_tensors(baseline), load_prompt_tensors(uninterrupted))
    first, _, last = rows = read_rows(uninterrupted)
    assert ["new_accuracy" in row for row in rows] == [False, True, True]
    assert first == read_rows(baseline)[0]
    assert last["base_accuracy"] == read_run_results(baseline)["accuracy"]
    assert last["new_accuracy"] == read_run_results(evaluate(baseline, "CoPrompt"))["accuracy"]

    interrupt_training(monkeypatch, lambda: train("CoPrompt", settings=eval_settings), epoch=3)
    assert read_rows(uninterrupted.with_name("run")) == rows[:2]
    assert read_rows(train("CoPrompt", settings=eval_settings)) == rows


def test_checkpoint_without_metrics_resumes_and_lists_later_epochs(train, tmp_path, monkeypatch):
    interrupt_training(monkeypatch, lambda: train("CoOp"), epoch=3)
    directory = RunDirectory(tmp_path / "run")
    directory.save_state({k: t for k, t in directory.read_state().items() if "metrics" not in k})
    directory.metrics.unlink()
    assert read_rows(train("CoOp")) == read_rows(train("CoOp", "whole"))[2:]


@pytest.mark.usefixtures("forked_python")
def test_two_processes_record_the_same_metrics_as_one(train, build_train_arguments):
    """With batches of one image, the second process never has any."""
    settings = {"TRAINER.COOP.PREC": "fp32", "DATALOADER.TRAIN_X.BATCH_SIZE": 1}
    settings |= {"TRAIN.EVAL_FREQ": 1, "TEST.VALIDATE": True, "TEST.SAVE_FEATURES": "val,test"}
    single_process = train("KgCoOp", "alone", settings=settings)
    torchrun(build_train_arguments("KgCoOp", settings=settings))
    run = single_process.with_name("run")
    assert read_rows(run) == [pytest.approx(row, rel=1e-4) for row in read_rows(single_process)]
    assert read_run_results(run)["val_accuracy"] == read_run_results(single_process)["val_accuracy"]
    assert len(RunDirectory(run).list_feature_files()) == 2


def test_tensorboard_gets_each_epoch_once(train, monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    interrupt_training(monkeypatch, lambda: train("CoOp"), epoch=3)
    run = train("CoOp")
    events = reader.EventAccumulator(str(run / "tensorboard")).Reload().Scalars("epoch/loss")
    assert [event.step for event in events] == [1, 2, 3]
    assert [e.value for e in events] == pytest.approx([row["loss"] for row in read_rows(run)])


def test_tensorboard_is_optional_and_imported_only_to_train(train, monkeypatch):
    code = "import sys, manipt.training.execute; sys.exit('tensorboard' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)  # makes the import fail
    run = train("CoOp")
    assert len(read_rows(run)) == 3
    assert not (run / "tensorboard").exists()


def test_overwrite_deletes_run_files_and_keeps_user_files(tiny_model, tmp_path):
    photos = tmp_path / "photos"
    write_tree(photos, {"red": 3, "green": 3})
    directory = RunDirectory(tmp_path / "run")

    def fit(**options):
        manipt.fit(photos, directory.path, backbone=tiny_model[0], overwrite=True, **options)

    fit(epochs=2, settings={"TEST.SAVE_FEATURES": "test"})
    directory.tensorboard.mkdir(exist_ok=True)
    user_file = directory.tensorboard / "events.out.tfevents.1.mine"
    user_file.write_text("mine")
    (directory.tensorboard / f"events.out.tfevents.0{EVENTS_SUFFIX}").write_text("of the old run")
    events = directory.list_event_files()
    assert events
    assert directory.list_feature_files()
    fit(epochs=1)
    assert (len(read_rows(directory.path)), directory.list_feature_files()) == (1, [])
    assert len(directory.list_event_files()) == (1 if find_spec("tensorboard") else 0)
    assert not any(path.exists() for path in events)
    fit()
    assert (read_rows(directory.path), directory.list_event_files(), user_file.read_text()) == (
        [],
        [],
        "mine",
    )


def test_locked_metrics_file_does_not_stop_training(train, monkeypatch):
    replace = Path.replace

    def replace_as_on_windows(path, target):
        if target.name == "metrics.csv" and target.exists():
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    run = train("CoOp")
    assert read_run_results(run)["total"] == 9
    assert [row["epoch"] for row in read_metrics(run / "metrics-2.csv")] == [1, 2, 3]


@pytest.mark.parametrize(
    "trainer",
    [
        name
        for name in TRAINERS
        # Tip-Adapter-F is fitted again after its last epoch, and has no new classes.
        if METHODS[name].takes_steps and METHODS[name].learns and name != "TipAdapterF"
    ],
)
def test_the_last_monitored_accuracies_are_those_of_the_tests(train, evaluate, root, trainer):
    """With five classes, there are three base classes and two new ones."""
    split_file = root / "eurosat/split_zhou_EuroSAT.json"
    splits = json.loads(split_file.read_text())
    splits = {split: [row for row in rows if row[1] < 5] for split, rows in splits.items()}
    split_file.write_text(json.dumps(splits))
    run = train(trainer, settings={"TRAIN.EVAL_FREQ": 5, "OPTIM.MAX_EPOCH": 2})
    last = read_rows(run)[-1]
    assert last["base_accuracy"] == read_run_results(run)["accuracy"]
    assert last["new_accuracy"] == read_run_results(evaluate(run, trainer))["accuracy"]
