"""Classification metrics."""

import pytest
import torch
from sklearn.metrics import f1_score

from manipt.inference.metrics import Predictions, compute_generalised_scores, compute_metrics


def test_generalised_scores():
    logits = torch.tensor([[3.0, 1, 2, 0], [0, 2, 3, 1], [3, 0, 2, 1], [0, 1, 3, 2], [0, 0, 0, 1]])
    assert compute_generalised_scores(logits, torch.tensor([0, 1, 2, 3, 3]), 2) == pytest.approx(
        {
            **{"base": 50, "new": 100 / 3, "harmonic_mean": 40, "overall": 40},
            **{"separate_base": 100, "separate_new": 200 / 3, "separate_harmonic_mean": 80},
        }
    )


def test_macro_f1_is_scikit_learns_over_the_classes_present():
    labels, predicted = torch.tensor([0, 0, 1, 1, 1, 3]), torch.tensor([0, 2, 1, 0, 1, 1])
    scores = compute_metrics(Predictions(predicted, torch.ones(6)), labels, list("abcd"))
    expected = f1_score(labels.tolist(), predicted.tolist(), labels=[0, 1, 3], average="macro")
    assert (scores["accuracy"], scores["macro_f1"]) == (50, pytest.approx(100 * expected))
