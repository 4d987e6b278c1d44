"""The splits, few-shot samples and labels of a benchmark run."""

import json
import shutil

import pytest

from manipt import ManiptError
from manipt.data import DATASETS
from manipt.data.sampling import sample_few_shot

from .layouts import write_imagenet, write_variant
from .support import interrupt_training

SPLIT_FILE = "eurosat/split_zhou_EuroSAT.json"


def test_changed_split_file_changes_the_few_shot_sample(train, root):
    first = train("CoOp")
    split = json.loads((root / SPLIT_FILE).read_text())
    split["train"], split["val"] = split["val"], split["train"]
    (root / SPLIT_FILE).write_text(json.dumps(split))
    samples = [
        set((run / "train_images.txt").read_text().split()) for run in (first, train("CoOp", "b"))
    ]
    assert samples[1] == {path for path, label, _ in split["train"] if label < 3}
    assert not samples[0] & samples[1]


def test_missing_split_file_is_not_generated(train, root, assert_cli_error):
    (root / SPLIT_FILE).unlink()
    assert_cli_error(train, "missing CoOp's split file", SPLIT_FILE)
    assert not (root / SPLIT_FILE).exists()


def test_shots_are_required_and_trained_classes_are_not_new(train, evaluate, assert_cli_error):
    assert_cli_error(lambda: train(settings={"DATASET.NUM_SHOTS": None}), "set DATASET.NUM_SHOTS")
    all_classes_run = train("CoOp", settings={"DATASET.SUBSAMPLE_CLASSES": None})
    assert_cli_error(lambda: evaluate(all_classes_run, "CoOp"), "trained on all classes")


def test_validation_is_disjoint_from_imagenet_test_and_not_logged_as_a_result(
    train, root, tmp_path, monkeypatch
):
    write_imagenet(root)
    splits = sample_few_shot(DATASETS["ImageNet"].read(root), 2, seed=1)
    assert len(splits.train) == len(splits.val) == len(splits.test) == 8
    assert not set(splits.val) & {*splits.train, *splits.test}
    interrupt_training(
        monkeypatch, lambda: train("CoOp", settings={"TEST.FINAL_MODEL": "best_val"}), 2
    )
    log = (tmp_path / "run/log.txt").read_text()
    assert "validation" in log
    assert "* accuracy" not in log


@pytest.mark.parametrize(
    ("name", "directory"),
    [("ImageNet", "imagenet/images/val"), ("ImageNetSketch", "imagenet-sketch/images")],
)
def test_missing_class_directory_is_rejected(tmp_path, name, directory):
    write_imagenet(tmp_path)
    write_variant(tmp_path, "ImageNetSketch")
    shutil.rmtree(tmp_path / directory / "n00000001")
    with pytest.raises(ManiptError, match="n00000001"):
        DATASETS[name].read(tmp_path)
