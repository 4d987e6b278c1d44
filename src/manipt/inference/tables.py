"""Formats and parses the per-image CSV files: predictions and suspected label errors."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from manipt.data import Item
from manipt.method.kernel_ridge import can_validate, get_non_singleton_mask
from manipt.utils.files import format_csv, read_text, unescape_formula
from manipt.utils.names import UNKNOWN_LABEL as UNKNOWN_LABEL

from .metrics import Predictions

PREDICTION_HEADER = ["path", "true_label", "label", "probability"]


class PredictionRow(NamedTuple):
    """An image's true label, and its predicted label with the probability."""

    path: str
    true_label: str
    label: str
    probability: float


def format_predictions(
    items: Sequence[Item], predictions: Predictions, class_names: Sequence[str]
) -> str:
    """Return CSV text with a row for each image.

    Args:
        items: The paths and true labels.
        predictions: The predicted label and its probability for each item.
        class_names: The name of each label.
    """
    records = zip(items, *(column.tolist() for column in predictions), strict=True)
    rows = [
        [path, class_names[true_label], class_names[label], round(probability, 6)]
        for (path, true_label), label, probability in records
    ]
    return format_csv([PREDICTION_HEADER, *rows])


def find_suspects(probabilities: Tensor, labels: Tensor) -> list[int]:
    """Return the indices of the images whose label is improbable, the least probable first.

    Args:
        probabilities: Each image's probabilities when it is held out, of shape [images, classes].
        labels: Each image's class index.
    """
    label_probabilities = probabilities.gather(1, labels[:, None])[:, 0]
    is_suspect = (label_probabilities < 0.1) & (probabilities.amax(1) > 0.5)
    order = label_probabilities.argsort()
    return order[is_suspect[order]].tolist()


def format_suspects(
    items: Sequence[Item], held_out_logits: Tensor, class_names: Sequence[str]
) -> str:
    """Return CSV text of the training images that are confidently assigned to another class.

    The rows are sorted by the probability of the image's label, lowest first.

    Args:
        items: The training images.
        held_out_logits: Each image's logits when it is held out, of shape [images, classes].
        class_names: The name of each label.
    """
    labels = torch.tensor([item.label for item in items])
    probabilities = held_out_logits.softmax(1)
    best = probabilities.max(1)
    is_scored = get_non_singleton_mask(labels) & can_validate(labels)
    indices = [index for index in find_suspects(probabilities, labels) if is_scored[index]]
    predictions = Predictions(best.indices[indices], best.values[indices])
    return format_predictions([items[index] for index in indices], predictions, class_names)


def parse_predictions(text: str) -> list[PredictionRow]:
    """Return the rows of the CSV `text` of predictions or suspects."""
    _, *rows = csv.reader(io.StringIO(text))
    cells = (map(unescape_formula, row) for row in rows)
    return [
        PredictionRow(path, true_label, label, float(p)) for path, true_label, label, p in cells
    ]


def read_predictions(path: Path) -> list[PredictionRow]:
    """Return the rows at `path`, or [] if the file is missing or was saved in another format."""
    try:
        return parse_predictions(read_text(path))
    except FileNotFoundError, ValueError, csv.Error:
        return []
