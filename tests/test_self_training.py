"""Tests the inference of unlabelled images' classes, and the transductive stage."""

import json

import pytest
import torch

from manipt.method import self_training
from manipt.method.self_training import predict_leave_one_out, transduce_logits

BLOCK_SIZES = {"final": 24, "mean": 24, "encoder0": 16}


def create_clusters(counts, bias=0.0, seed=0):
    """Return features in one cluster per class, noisy logits that favour class 0, and labels."""
    centres = torch.randn(len(counts), 64, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed + 1)
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    features = centres[labels] + 1.2 * torch.randn(len(labels), 64, generator=generator)
    logits = 3 * torch.eye(len(counts))[labels]
    logits += 1.2 * torch.randn(logits.shape, generator=generator)
    logits[:, 0] += bias
    return features, logits, labels


def compute_accuracy(logits, labels):
    return (logits.argmax(1) == labels).float().mean().item()


def test_transduction_corrects_noise_and_class_bias():
    features, logits, labels = create_clusters([40] * 6, bias=3.0)
    assert compute_accuracy(logits, labels) < 0.65
    assert compute_accuracy(transduce_logits(features, BLOCK_SIZES, logits), labels) > 0.95


def test_transduction_leaves_absent_classes_empty():
    features, logits, labels = create_clusters([120, 40, 15, 0, 0, 0])
    logits = 2 * logits + 2 * torch.eye(6)[labels]
    assert compute_accuracy(transduce_logits(features, BLOCK_SIZES, logits), labels) > 0.95


def test_shards_cover_every_image(monkeypatch):
    monkeypatch.setattr(self_training, "MAX_SHARD_SIZE", 130)
    features, logits, labels = create_clusters([100] * 4, bias=2.0)
    assert compute_accuracy(transduce_logits(features, BLOCK_SIZES, logits), labels) > 0.95


def test_too_few_images_keep_their_logits():
    features, logits, _ = create_clusters([1, 2, 2])
    assert torch.equal(transduce_logits(features, BLOCK_SIZES, logits), logits)


def test_identical_images_give_finite_logits():
    logits = transduce_logits(torch.ones(10, 64), BLOCK_SIZES, torch.eye(2)[[1] * 10] * 20)
    assert logits.isfinite().all()
    assert logits.argmax(1).tolist() == [1] * 10


def test_leave_one_out_equals_a_regression_without_the_row():
    vectors, targets, _ = create_clusters([3, 3])
    matrix = (vectors @ vectors.T + torch.eye(6)).double()
    expected = matrix[0, 1:] @ torch.linalg.solve(matrix[1:, 1:], targets[1:].double())
    actual = predict_leave_one_out(matrix.inverse(), targets.double())[0]
    assert actual.tolist() == pytest.approx(expected.tolist())


def test_stage_marks_only_the_tests_that_use_it(train, evaluate):
    trained = train("CoOp", settings={"OPTIM.MAX_EPOCH": 1, "TEST.TRANSDUCTIVE": True})
    inherited = evaluate(trained, "CoOp")
    plain = evaluate(trained, "CoOp", "plain", settings={"TEST.TRANSDUCTIVE": False})
    results = [
        json.loads((run / "results.json").read_text()) for run in (trained, inherited, plain)
    ]
    assert [r["extra_inputs"] for r in results] == [["test_images"], ["test_images"], []]
    assert (inherited / "predictions.csv").read_text() != (plain / "predictions.csv").read_text()
