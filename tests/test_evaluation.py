"""The generalised protocol, saved features and validation accuracy."""

import numpy as np
import pytest

from .support import TINY_CLASS_NAMES, read_run_results

GENERALISED = {"DATASET.SUBSAMPLE_CLASSES": "all", "TEST.GENERALISED": True}


@pytest.mark.parametrize("trainer", ["ManiPT", "KernelHead"])
def test_generalised_test_also_scores_base_and_new_separately(train, evaluate, trainer):
    run = train(trainer)
    all_classes = read_run_results(evaluate(run, trainer, "all", settings=GENERALISED))
    assert all_classes["total"] == 18
    assert all_classes["generalised"]["overall"] == all_classes["accuracy"]
    assert all_classes["generalised"]["separate_base"] == read_run_results(run)["accuracy"]
    assert (
        all_classes["generalised"]["separate_new"]
        == read_run_results(evaluate(run, trainer))["accuracy"]
    )


def test_the_generalised_protocol_needs_new_classes(train, evaluate, assert_cli_error):
    assert_cli_error(lambda: train("CoOp", settings=GENERALISED), "TEST.GENERALISED")
    run = train("CoOp", settings={"DATASET.SUBSAMPLE_CLASSES": "all", "OPTIM.MAX_EPOCH": 1})
    assert_cli_error(lambda: evaluate(run, "CoOp", settings=GENERALISED), "base classes")


def test_a_finished_run_gives_features_and_validation_on_request(train, evaluate, assert_cli_error):
    run = train()
    before = read_run_results(run)
    train(settings={"TEST.SAVE_FEATURES": "[train, val, test]", "TEST.VALIDATE": True})
    on_val = evaluate(run, settings={"DATASET.SUBSAMPLE_CLASSES": "base", "TEST.SPLIT": "val"})
    assert read_run_results(run) == before | {"val_accuracy": read_run_results(on_val)["accuracy"]}
    for split, count in {"train": 12, "val": 6, "test": 9}.items():
        saved = np.load(run / f"features_{split}.npz")
        assert (len(saved["paths"]), saved["classnames"].tolist()) == (count, TINY_CLASS_NAMES[:3])
        cosines = saved["image_features"] @ saved["text_features"].T
        assert np.allclose(np.e**3 * cosines, saved["logits"], atol=0.1)
        assert not np.allclose(saved["frozen_features"], saved["image_features"], atol=1e-3)
    assert (saved["logits"].argmax(1) == saved["labels"]).sum() == before["correct"]
    assert_cli_error(lambda: train(settings={"TEST.SAVE_FEATURES": "tset"}), "not 'tset'")
