"""The result of scoring a model, and the writers of its table and figures."""

from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from typing import Any

from manipt.data.custom.manifest import Manifest
from manipt.inference.tables import PREDICTION_HEADER, PredictionRow
from manipt.runs.build import PathArgument
from manipt.runs.directory import RunDirectory
from manipt.utils.files import format_csv
from manipt.utils.ownership import is_owned, write_owned_file

from .figures import plot_confusion_matrix, plot_mistakes


@dataclass(frozen=True)
class Evaluation:
    """The result of scoring a model on labelled images.

    Attributes:
        results: The metrics, as in results.json.
        predictions: One row per scored image.
        suspects: The training images whose label is probably wrong.
        manifest: Every image of the source, with the reason if it was not scored.
        image_root: The directory that the paths in `predictions` are relative to.
        run_directory: The directory of the model's run.
        files: The files that were written, by their descriptions.
        numbered_names: The class names that the figures cannot render, by their numbers there.
    """

    results: dict[str, Any]
    predictions: list[PredictionRow]
    suspects: list[PredictionRow]
    manifest: Manifest
    image_root: Path
    run_directory: RunDirectory = field(compare=False)
    files: dict[str, Path] = field(default_factory=dict)
    numbered_names: dict[int, str] = field(default_factory=dict)

    @property
    def accuracy(self) -> float:
        """The accuracy in percent."""
        return self.results["accuracy"]

    @property
    def per_class(self) -> list[dict[str, Any]]:
        """The metrics of each class, the lowest accuracy first."""
        return sorted(self.results["per_class"], key=lambda row: row["accuracy"])

    @property
    def mistakes(self) -> list[PredictionRow]:
        """The wrong predictions, the most confident first."""
        mistakes = (row for row in self.predictions if row.label != row.true_label)
        return sorted(mistakes, key=lambda row: -row.probability)

    def to_csv(self) -> str:
        """Return the predictions as the content of predictions.csv."""
        return format_csv([PREDICTION_HEADER, *self.predictions])


def write_predictions(evaluation: Evaluation, name: str, output_dir: PathArgument | None) -> Path:
    """Write predictions.csv, under a numbered name if the default one has other content.

    Args:
        evaluation: The evaluation to write.
        name: The default directory's name, under `evaluations/` in the run.
        output_dir: The directory to use instead.

    Returns:
        The path of the file.
    """
    table = evaluation.to_csv()
    content = table.encode(errors="backslashreplace")
    for suffix in chain([""], (f"-{number}" for number in count(2))):
        if output_dir:
            path = Path(output_dir).expanduser() / f"predictions{suffix}.csv"
            figures = (path.with_name(f"{stem}{suffix}.png") for stem in ("confusion", "mistakes"))
            is_used = path.exists(follow_symlinks=False) or any(map(is_owned, figures))
        else:
            path = evaluation.run_directory.path / f"evaluations/{name}{suffix}/predictions.csv"
            is_used = path.parent.exists(follow_symlinks=False)
        if not is_used or (is_owned(path) and path.read_bytes() == content):
            break
    path.parent.mkdir(parents=True, exist_ok=True)
    write_owned_file(path, table)
    return path


def write_figures(evaluation: Evaluation, table_path: Path) -> Evaluation:
    """Plot the confusion matrix and the most confident mistakes.

    Args:
        evaluation: The evaluation to plot.
        table_path: Its predictions file. The figures get the same directory and number.

    Returns:
        `evaluation` with its `files` and `numbered_names`.
    """
    files = {"Predictions": table_path} if table_path.exists() else {}
    numbered_names: dict[int, str] = {}
    directory = table_path.parent
    suffix = table_path.stem.removeprefix("predictions")
    if not evaluation.manifest.has_tags:
        files["Confusion matrix"] = plot_confusion_matrix(
            evaluation.per_class, directory, numbered_names, suffix
        )
    if evaluation.mistakes:
        files["Worst mistakes"] = plot_mistakes(
            evaluation.mistakes, evaluation.image_root, directory, numbered_names, suffix
        )
    if evaluation.suspects:
        files["Doubtful labels"] = evaluation.run_directory.suspects
    return replace(evaluation, files=files, numbered_names=numbered_names)
