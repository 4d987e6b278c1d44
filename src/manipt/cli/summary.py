"""Prints the summary of an evaluation, for `fit` and `evaluate`."""

from typing import TYPE_CHECKING

from manipt.utils.errors import abbreviate_list, escape_control_characters
from manipt.utils.extra_inputs import describe_extra_inputs

if TYPE_CHECKING:
    from manipt.inference.tables import PredictionRow
    from manipt.workflows.evaluation import Evaluation

MAX_LISTED_ROWS = 10


def format_accuracy(evaluation: Evaluation) -> str:
    """Return the accuracy of `evaluation` with its 95% interval and calibration error.

    Runs of release 0.1.0 store neither, so the interval is computed and the error is omitted.
    """
    from manipt.inference.metrics import compute_wilson_interval

    results = evaluation.results
    interval = results.get("accuracy_interval")
    low, high = interval or compute_wilson_interval(results["correct"], results["total"])
    group_count = results.get("group_count", results["total"])
    groups = f", from {group_count:,} groups" if group_count < results["total"] else ""
    error = results.get("calibration_error")
    calibration = "" if error is None else f"; calibration error {error:.3f}"
    setting = describe_extra_inputs(results.get("extra_inputs", []))
    details = f"95% interval {low:.1f} to {high:.1f}{groups}{calibration}"
    return f"{evaluation.accuracy:5.1f}%  ({details}) {setting}".rstrip()


def print_tag_metrics(evaluation: Evaluation) -> None:
    """Print the metrics of an `evaluation` with tags that depend on the thresholds."""
    print(f"Macro F1   {evaluation.results['macro_f1']:5.1f}%")
    print(f"Exact tags {format_accuracy(evaluation)}")
    print("Weakest tags")
    for row in sorted(evaluation.per_class, key=lambda row: row["average_precision"])[:5]:
        _print_escaped(
            f"  {row['name']}: average precision {row['average_precision']:.1f}%; found in "
            f"{row['correct']} of {row['total']}, and wrongly in "
            f"{row['predicted'] - row['correct']}, at the threshold {row['threshold']:.2f}"
        )


def print_details(evaluation: Evaluation, classnames: list[str]) -> None:
    """Print the weakest classes, the mistakes, the suspected label errors and the output files.

    Args:
        evaluation: The evaluation to describe.
        classnames: The classes to report if they have no scored image.
    """
    per_class = evaluation.per_class
    weakest = [row for row in per_class[:5] if row["mistaken_for"]]
    if weakest:
        print("Weakest classes")
    for row in weakest:
        most_predicted = max(row["mistaken_for"], key=row["mistaken_for"].get)
        _print_escaped(
            f"  {row['name']}: {row['correct']} of {row['total']}, "
            f"most often taken for {most_predicted}"
        )
    untested = sorted(set(classnames) - {row["name"] for row in per_class})
    if untested:
        _print_escaped(f"No held-out image of: {abbreviate_list(untested, 20)}")
    _print_rows("Mistakes", evaluation.mistakes, "taken for")
    _print_rows("Training images whose label is probably wrong", evaluation.suspects, "looks like")
    for description, path in evaluation.files.items():
        _print_escaped(f"{description}: {path}")
    for number, name in evaluation.numbered_names.items():
        _print_escaped(f"  #{number} is {name}")


def _print_rows(title: str, rows: list[PredictionRow], verb: str) -> None:
    if rows:
        print(title)
    for row in rows[:MAX_LISTED_ROWS]:
        _print_escaped(
            f"  {row.path}: {row.true_label}, {verb} {row.label} ({row.probability:.0%})"
        )
    if len(rows) > MAX_LISTED_ROWS:
        _print_escaped(f"  and {len(rows) - MAX_LISTED_ROWS:,} more")


def _print_escaped(line: str) -> None:
    print(escape_control_characters(line))
