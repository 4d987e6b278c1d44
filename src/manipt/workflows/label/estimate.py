"""Estimates the accuracy from a uniform sample, and finds doubtful labels.

Photos that are selected for their uncertainty are harder than the rest, so their error rate says
little about the source. Rows are in random order, however, so the rows before the first unlabelled
one are a uniform sample, whatever caused each of them to be labelled.
"""

from collections.abc import Collection, Mapping
from itertools import count, takewhile
from typing import NamedTuple

import torch

from manipt.inference.metrics import compute_wilson_interval
from manipt.inference.tables import find_suspects

from .model import LiveModel

MIN_SAMPLE_SIZE = 10


class AccuracyEstimate(NamedTuple):
    """The accuracy on `sample_size` random photos, and its 95% interval, in percent."""

    accuracy: float
    lower_bound: float
    upper_bound: float
    sample_size: int


class Review(NamedTuple):
    """The result of predicting each labelled photo without its own label.

    Attributes:
        estimate: None if the uniform sample is too small, or too few classes have two labels.
        doubtful_rows: The rows whose label is probably wrong, the most doubtful first.
    """

    estimate: AccuracyEstimate | None = None
    doubtful_rows: tuple[int, ...] = ()


def review_labels(
    model: LiveModel, labels: Mapping[int, int], excluded_rows: Collection[int] = ()
) -> Review:
    """Compare the labels with the model's leave-one-out predictions.

    Args:
        model: The model that was fitted to `labels`.
        labels: The class index of each labelled row.
        excluded_rows: The skipped and unreadable rows, which do not end the uniform sample.
    """
    if not model.is_validated:
        return Review()
    rows = sorted(labels)
    targets = torch.tensor([labels[row] for row in rows])
    probabilities = model.predict_proba(rows)
    doubtful_rows = tuple(rows[index] for index in find_suspects(probabilities, targets))
    prefix = takewhile(lambda row: row in labels or row in excluded_rows, count())
    sample_size = sum(row in labels for row in prefix)
    if sample_size < MIN_SAMPLE_SIZE:
        return Review(None, doubtful_rows)
    is_correct = (probabilities.argmax(1) == targets) & probabilities.any(1)
    correct_count = int(is_correct[:sample_size].sum())
    lower_bound, upper_bound = compute_wilson_interval(correct_count, sample_size)
    accuracy = 100 * correct_count / sample_size
    return Review(AccuracyEstimate(accuracy, lower_bound, upper_bound, sample_size), doubtful_rows)
