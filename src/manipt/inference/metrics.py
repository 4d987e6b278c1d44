"""Accuracy, macro F1 and calibration, and the block of log lines that CoOp's parser reads."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import harmonic_mean
from typing import Any, NamedTuple

from torch import Tensor

from manipt.utils.errors import ManiptError
from manipt.utils.extra_inputs import describe_extra_inputs

CALIBRATION_BINS = 15


class Predictions(NamedTuple):
    """The top class of each image, and its probability."""

    labels: Tensor  # each image's top label, or -1 where a logit is not finite
    probabilities: Tensor  # of that label

    @classmethod
    def from_logits(cls, logits: Tensor) -> Predictions:
        """Return the predictions for `logits` of shape [images, classes]."""
        labels = logits.argmax(1).masked_fill(~logits.isfinite().all(1), -1)
        return cls(labels, logits.softmax(1).amax(1))


def compute_wilson_interval(correct: float, total: int) -> list[float]:
    """Return the 95% Wilson interval of the accuracy `correct / total`, in percent."""
    z = 1.96
    centre = (correct + z**2 / 2) / (total + z**2)
    half_width = z * math.sqrt(correct * (total - correct) / total + z**2 / 4) / (total + z**2)
    return [100 * max(0, centre - half_width), 100 * min(1, centre + half_width)]


def assign_calibration_bins(probabilities: Tensor) -> Tensor:
    """Return the index of the equal-width bin of each of the `probabilities`."""
    return (probabilities * CALIBRATION_BINS).long().clamp(max=CALIBRATION_BINS - 1)


def compute_calibration_error(probabilities: Tensor, correct: Tensor) -> float:
    """Return the expected calibration error: the mean gap between confidence and accuracy.

    Args:
        probabilities: The probability of each predicted label.
        correct: Whether each prediction is correct.
    """
    bins = assign_calibration_bins(probabilities)
    return bins.bincount(probabilities - correct.float()).abs().sum().item() / len(correct)


def compute_metrics(
    predictions: Predictions, labels: Tensor, classnames: list[str]
) -> dict[str, Any]:
    """Compute the metrics of results.json, with accuracies and F1 in percent.

    As in Dassl, macro F1 averages over the classes that have images.

    Args:
        predictions: The model's predictions.
        labels: The true class indices.
        classnames: The name of each class.

    Raises:
        ManiptError: If some logits were not finite.
    """
    predicted = predictions.labels
    if (predicted < 0).any():
        raise ManiptError("some logits are not finite; set the trainer's PREC to fp32")
    totals, predicted_counts, correct_counts = (
        values.bincount(minlength=len(classnames)).tolist()
        for values in (labels, predicted, labels[predicted == labels])
    )
    mistakes: list[Counter[str]] = [Counter() for _ in classnames]
    for label, predicted_label in zip(labels.tolist(), predicted.tolist(), strict=True):
        if label != predicted_label:
            mistakes[label][classnames[predicted_label]] += 1
    per_class: list[dict[str, Any]] = [
        {
            "name": name,
            "total": total,
            "correct": correct,
            "accuracy": 100 * correct / total,
            "f1": 200 * correct / (total + predicted_count),
            "mistaken_for": dict(confusions.most_common()),
        }
        for name, total, predicted_count, correct, confusions in zip(
            classnames, totals, predicted_counts, correct_counts, mistakes, strict=True
        )
        if total
    ]
    return {
        "accuracy": 100 * sum(correct_counts) / len(labels),
        "accuracy_interval": compute_wilson_interval(sum(correct_counts), len(labels)),
        "calibration_error": compute_calibration_error(
            predictions.probabilities, predicted == labels
        ),
        "correct": sum(correct_counts),
        "total": len(labels),
        "macro_f1": sum(row["f1"] for row in per_class) / len(per_class),
        "per_class": per_class,
    }


def score_groups(scores: dict[str, Any], groups: Sequence[int]) -> dict[str, Any]:
    """Return the number of distinct `groups`, and the interval that counts each as one sample."""
    count = len(set(groups))
    correct = scores["correct"] * count / scores["total"]
    return {"group_count": count, "accuracy_interval": compute_wilson_interval(correct, count)}


def compute_generalised_scores(
    logits: Tensor, labels: Tensor, base_class_count: int
) -> dict[str, float]:
    """Compute the accuracies on base and new classes in one label space.

    Args:
        logits: The logits over all classes, with shape [images, classes].
        labels: The true class indices.
        base_class_count: The number of base classes, which come first.

    Returns:
        Accuracies in percent. The "separate_" metrics restrict each image to the base or the new
        classes, whichever has its label, as the usual base-to-new protocol does.
    """
    is_base = labels < base_class_count
    separate_labels = (
        logits[:, :base_class_count]
        .argmax(1)
        .where(is_base, base_class_count + logits[:, base_class_count:].argmax(1))
    )
    scores: dict[str, float] = {}
    for prefix, predicted in (("", logits.argmax(1)), ("separate_", separate_labels)):
        is_correct = predicted == labels
        accuracies = [
            100 * int(is_correct[mask].sum()) / int(mask.sum()) for mask in (is_base, ~is_base)
        ]
        metrics = {
            "base": accuracies[0],
            "new": accuracies[1],
            "harmonic_mean": harmonic_mean(accuracies),
        }
        scores |= {prefix + name: value for name, value in metrics.items()}
    return scores | {"overall": 100 * int((logits.argmax(1) == labels).sum()) / len(labels)}


def format_results(scores: dict[str, Any], per_class: bool = False) -> str:
    """Return the result block of the log, in Dassl's format.

    Args:
        scores: The result of `score`.
        per_class: Whether to add one line per class.
    """
    lines = [
        "=> result",
        f"* total: {scores['total']:,}",
        f"* correct: {scores['correct']:,}",
        f"* accuracy: {scores['accuracy']:.2f}%",
        f"* error: {100 - scores['accuracy']:.2f}%",
        f"* macro_f1: {scores['macro_f1']:.2f}%",
    ]
    if scores.get("extra_inputs"):
        lines.append(f"* setting: {describe_extra_inputs(scores['extra_inputs'])}")
    if generalised := scores.get("generalised"):
        lines.append("=> base and new classes in one label space")
        lines += [f"* {name}: {value:.2f}%" for name, value in generalised.items()]
    if per_class:
        lines.append("=> per-class result")
        lines += [
            f"* class: {row['name']}\ttotal: {row['total']:,}\tcorrect: {row['correct']:,}\t"
            f"acc: {row['accuracy']:.2f}%"
            for row in scores["per_class"]
        ]
    return "\n".join(lines)
