"""Tests the second head, which is solved on labelled and unlabelled images."""

import pytest
import torch

from manipt.method import self_training
from manipt.method.head import Head, fit_head
from manipt.method.unlabelled_head import create_identity_head, fit_unlabelled_head
from manipt.models.precision import CPU

from .test_self_training import BLOCK_SIZES, compute_accuracy, create_clusters

NAMES = list("abcdef")


def fit_heads(shots, unlabelled_counts, bias=0.0):
    """Return the tensors of a head without and with unlabelled images."""
    features, scores, labels = create_clusters([shots] * 6, bias, seed=1)
    tensors = create_identity_head(BLOCK_SIZES, 6)
    if shots:
        tensors, _ = fit_head(features, BLOCK_SIZES, scores, scores / 100, labels)
    unlabelled_features, unlabelled_scores, _ = create_clusters(unlabelled_counts, bias, seed=2)
    features = torch.cat([features, unlabelled_features])
    logits = Head(tensors, NAMES, NAMES, CPU)(features, torch.cat([scores, unlabelled_scores]))
    return tensors, tensors | fit_unlabelled_head(features, BLOCK_SIZES, logits, labels)


@pytest.mark.parametrize(("shots", "max_shard_size"), [(0, 1000), (1, 1000), (1, 110)])
def test_unlabelled_images_raise_the_accuracy_on_new_images(shots, max_shard_size, monkeypatch):
    monkeypatch.setattr(self_training, "MAX_SHARD_SIZE", max_shard_size)
    features, scores, labels = create_clusters([50] * 6, 3.0, seed=3)
    before, after = (
        compute_accuracy(Head(tensors, NAMES, NAMES, CPU)(features, scores), labels)
        for tensors in fit_heads(shots, [50] * 6, bias=3.0)
    )
    assert after > 1 - (1 - before) / 2


def test_classes_without_unlabelled_images_keep_their_accuracy():
    features, scores, labels = create_clusters([50] * 6, seed=3)
    before, after = (
        compute_accuracy(Head(tensors, NAMES, NAMES, CPU)(features, scores), labels)
        for tensors in fit_heads(4, [100, 40, 10, 5, 0, 0])
    )
    assert after >= before - 0.02


def test_score_and_threshold_for_unknown_ignore_unlabelled_images():
    features, scores, _ = create_clusters([5] * 6, seed=3)
    first, second = (Head(tensors, NAMES, NAMES, CPU) for tensors in fit_heads(4, [20] * 6))
    assert first.threshold == second.threshold is not None
    expected, actual = first(features, scores), second(features, scores)
    torch.testing.assert_close(actual.amax(1), expected.amax(1))
    assert not torch.allclose(actual, expected, atol=0.1)


def test_logits_depend_on_neither_the_batch_nor_the_order_of_classes():
    features, scores, _ = create_clusters([2] * 6, seed=3)
    _, tensors = fit_heads(2, [20] * 6)
    expected = Head(tensors, NAMES, NAMES, CPU)(features, scores)
    actual = Head(tensors, NAMES, NAMES[::-1], CPU)(features[:1], scores[:1].flip(1))
    torch.testing.assert_close(actual.flip(1), expected[:1], atol=1e-3, rtol=0)
