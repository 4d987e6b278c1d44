"""Mean average precision and the other metrics of a model with several tags per image."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from manipt.data.custom.tag_sets import join_tags, split_tags
from manipt.utils.errors import ManiptError

from .metrics import Predictions, compute_metrics


def encode_tag_sets(names: Sequence[str], tags: Sequence[str]) -> Tensor:
    """Return the Boolean matrix [names, tags] that says which of `tags` each set has."""
    columns = {tag: column for column, tag in enumerate(tags)}
    matrix = torch.zeros(len(names), len(tags), dtype=torch.bool)
    for row, name in enumerate(names):
        matrix[row, [columns[tag] for tag in split_tags(name)]] = True
    return matrix


def compute_average_precisions(logits: Tensor, has_tag: Tensor) -> dict[int, float]:
    """Return the average precision in percent, by column, of each tag that some image has.

    Args:
        logits: The scores [images, tags].
        has_tag: The Boolean labels [images, tags].
    """
    from sklearn.metrics import average_precision_score  # It takes a second to import.

    return {
        column: 100 * float(average_precision_score(has_tag[:, column], logits[:, column]))
        for column in has_tag.any(0).nonzero()[:, 0].tolist()
    }


def score_tags(
    logits: Tensor, thresholds: Tensor, tags: Sequence[str], labels: Tensor, tag_sets: Sequence[str]
) -> tuple[Predictions, dict[str, Any], list[str]]:
    """Score the predicted tags of some images.

    Args:
        logits: The log-odds [images, tags].
        thresholds: The probability from which each tag is predicted.
        tags: The name of each tag.
        labels: Each image's true set of tags, as an index into `tag_sets`.
        tag_sets: The names of those sets.

    Returns:
        Each image's predicted set with its probability, the metrics, and the names of the sets,
        which start with `tag_sets`. The "accuracy" counts the images with exactly the right set.

    Raises:
        ManiptError: If some logits are not finite.
    """
    probabilities = logits.sigmoid()
    is_predicted, has_tag = probabilities >= thresholds, encode_tag_sets(tag_sets, tags)[labels]
    indices = {name: index for index, name in enumerate(tag_sets)}
    predicted_sets = (
        join_tags(tags[i] for i in row.nonzero()[:, 0].tolist()) for row in is_predicted
    )
    predicted = torch.tensor([indices.setdefault(name, len(indices)) for name in predicted_sets])
    predictions = Predictions(
        predicted.masked_fill(~logits.isfinite().all(1), -1),
        probabilities.where(is_predicted, 1 - probabilities).prod(1),
    )
    results = compute_metrics(predictions, labels, list(indices))

    totals, predicted_counts, correct_counts = (
        mask.sum(0).tolist() for mask in (has_tag, is_predicted, has_tag & is_predicted)
    )
    per_tag: list[dict[str, Any]] = [
        {
            "name": tags[column],
            "total": totals[column],
            "correct": correct_counts[column],
            "predicted": predicted_counts[column],
            "accuracy": 100 * correct_counts[column] / totals[column],
            "f1": 200 * correct_counts[column] / (totals[column] + predicted_counts[column]),
            "average_precision": average_precision,
            "threshold": thresholds[column].item(),
            "mistaken_for": {},
        }
        for column, average_precision in compute_average_precisions(logits, has_tag).items()
    ]
    if not per_tag:
        raise ManiptError("none of the scored images has a tag; add test images that have some")
    results |= {
        "mean_average_precision": fmean(row["average_precision"] for row in per_tag),
        "macro_f1": fmean(row["f1"] for row in per_tag),
        "per_class": per_tag,
    }
    return predictions, results, list(indices)
