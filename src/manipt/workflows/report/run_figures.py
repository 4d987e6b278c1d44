"""Figures from the files of single runs: training curves, reliability diagrams and t-SNE."""

import math
import textwrap
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from manipt.inference.metrics import assign_calibration_bins, compute_calibration_error
from manipt.inference.tables import read_predictions
from manipt.training.metrics_log import Metrics, read_metrics
from manipt.utils.errors import ManiptError, format_one_line
from manipt.workflows.figures import create_figure, get_line_style

from .figures import FigureDirectory, wrap_label
from .run_records import RunRecord, Skipped
from .tables import Table

MAX_TSNE_IMAGES, MAX_LEGEND_CLASSES = 1000, 20
CLASSES_BY_STAGE = {
    "base2new_train": "base",
    "base2new_test": "new",
    "base2new_all": "base and new",
}


class RunGroup(NamedTuple):
    """The finished runs of one table on one data set, by the label of their row."""

    name: str
    runs_by_label: dict[str, list[RunRecord]]

    def has_metrics(self) -> bool:
        """Return whether any run has a `metrics.csv`."""
        runs = (run for runs in self.runs_by_label.values() for run in runs)
        return any(run.directory.metrics.exists() for run in runs)

    def split_by_classes(self) -> dict[str, dict[str, list[RunRecord]]]:
        """Return `runs_by_label` separately for each set of tested classes."""
        groups: dict[str, dict[str, list[RunRecord]]] = defaultdict(lambda: defaultdict(list))
        for label, runs in self.runs_by_label.items():
            for run in runs:
                groups[f"{CLASSES_BY_STAGE.get(run.job.stage, 'all')} classes"][label].append(run)
        return groups


def group_runs(tables: Sequence[Table]) -> list[RunGroup]:
    """Return a group for each table of accuracies and each of its data sets."""
    groups: dict[str, dict[str, list[RunRecord]]] = defaultdict(lambda: defaultdict(list))
    for table in filter(Table.has_accuracies, tables):
        for row in table.rows:
            for run in {s.run.directory.path: s.run for s in row.scores if s.run.results}.values():
                label = (
                    f"{row.label}, {run.job.shots}-shot" if table.title == "fewshot" else row.label
                )
                groups[f"{table.heading} on {row.dataset}"][label].append(run)
    return [RunGroup(name, runs_by_label) for name, runs_by_label in groups.items()]


def _read_files[T](paths: list[Path], read: Callable[[Path], T], skipped: Skipped) -> Iterator[T]:
    """Yield the content of each of `paths` that exists. A damaged file is entered in `skipped`."""
    for path in filter(Path.exists, paths):
        try:
            yield read(path)
        except (ManiptError, OSError) as error:
            skipped[path] = format_one_line(error)


def _add_legend(figure: Any, handles: dict[str, Any]) -> None:
    labels = list(map(wrap_label, handles))
    figure.legend(handles.values(), labels, loc="outside right center", fontsize="small")


def _average_curves(runs: Iterator[list[Metrics]]) -> dict[str, dict[float, float]]:
    """Return each metric's mean over `runs`, by epoch."""
    values: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in (row for epochs in runs for row in epochs):
        for name in row.keys() - {"epoch"}:
            values[name][row["epoch"]].append(row[name])
    return {
        name: {epoch: fmean(by_epoch[epoch]) for epoch in sorted(by_epoch)}
        for name, by_epoch in values.items()
    }


def draw_curves(group: RunGroup, directory: FigureDirectory, skipped: Skipped) -> Iterator[Path]:
    """Draw a panel for each column of `metrics.csv`, with the mean over seeds."""
    curves_by_label = {}
    for label, runs in group.runs_by_label.items():
        paths = [run.directory.metrics for run in runs]
        if curves := _average_curves(_read_files(paths, read_metrics, skipped)):
            curves_by_label[label] = curves
    names = sorted(
        {name for curves in curves_by_label.values() for name in curves},
        key=lambda name: (not name.startswith("loss"), not name.endswith("accuracy"), name),
    )
    if not names:
        return
    path, row_count = directory.get_path(f"curves {group.name}"), math.ceil(len(names) / 4)
    with create_figure(path, 16, max(2.7 * row_count + 0.4, 0.55 * len(curves_by_label))) as figure:
        grid = figure.subplots(row_count, 4, sharex=True, squeeze=False).ravel()
        panels = dict(zip(names, grid, strict=False))
        for unused in grid[len(names) :]:
            unused.remove()
        handles = {}
        for index, (label, curves) in enumerate(curves_by_label.items()):
            for name, curve in curves.items():
                marker = "." if len(curve) <= 20 else ""
                (handles[label],) = panels[name].plot(
                    list(curve), list(curve.values()), marker=marker, **get_line_style(index)
                )
        for name, axes in panels.items():
            axes.set(title="training accuracy" if name == "accuracy" else name, xlabel="epoch")
            axes.tick_params(labelbottom=True)
            axes.locator_params(axis="x", integer=True, nbins=6)
        _add_legend(figure, handles)
        figure.suptitle(group.name)
    yield path


def _read_confidences(path: Path) -> torch.Tensor:
    """Return each prediction's probability and correctness, as [2, images]."""
    rows = read_predictions(path)
    if not rows or not all(0 <= row.probability <= 1 for row in rows):
        raise ManiptError(f"{path} does not hold a run's predictions; restore it")
    return torch.tensor([(row.probability, row.label == row.true_label) for row in rows]).T


def draw_reliability(
    group: RunGroup, directory: FigureDirectory, skipped: Skipped
) -> Iterator[Path]:
    """Draw accuracy against confidence, over the pooled predictions of all seeds."""
    panels: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for title, runs_by_label in group.split_by_classes().items():
        for label, runs in runs_by_label.items():
            paths = [run.directory.predictions for run in runs]
            if predictions := list(_read_files(paths, _read_confidences, skipped)):
                panels[title][label] = torch.cat(predictions, 1)
    if not panels:
        return
    path, handles = directory.get_path(f"reliability {group.name}"), {}
    with create_figure(path, 4.5 * len(panels) + 3.5, 4.5) as figure:
        for index, (title, series) in enumerate(panels.items(), 1):
            axes = figure.add_subplot(1, len(panels), index, title=title)
            axes.plot([0, 1], [0, 1], ":", color="grey")
            for label, (confidence, correct) in series.items():
                style = get_line_style(list(group.runs_by_label).index(label))
                bins = assign_calibration_bins(confidence)
                counts = bins.bincount()
                x, y = ((bins.bincount(v) / counts)[counts > 0] for v in (confidence, correct))
                error = f"{compute_calibration_error(confidence, correct):.3f}"
                (handles[label],) = axes.plot(x, y, label=error, **style)
                # A marker's area shows the fraction of the images in its bin.
                axes.scatter(x, y, 4 + 300 * counts[counts > 0] / len(bins), style["color"])
            axes.set(xlabel="confidence", ylabel="accuracy")
            axes.legend(title="calibration error", fontsize="small", loc="upper left")
        _add_legend(figure, handles)
        figure.suptitle(group.name)
    yield path


def _compute_tsne(path: Path) -> tuple[dict[str, Any], Any, list[str]]:
    """Return the 2D embeddings of the frozen and tuned features, the labels and the class names."""
    from sklearn.manifold import TSNE

    try:
        with np.load(path) as arrays:
            labels, names = arrays["labels"], arrays["classnames"].tolist()
            indices = np.linspace(0, len(labels) - 1, min(len(labels), MAX_TSNE_IMAGES)).astype(int)
            tsne = TSNE(perplexity=min(30, (len(indices) - 1) / 3), random_state=0)
            embeddings = {
                title: tsne.fit_transform(arrays[key][indices])
                for title, key in (("frozen", "frozen_features"), ("tuned", "image_features"))
            }
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise ManiptError(
            f"{path} gives no t-SNE ({format_one_line(error)}); save it again"
        ) from error
    return embeddings, labels[indices], names


def draw_tsne(group: RunGroup, directory: FigureDirectory, skipped: Skipped) -> Iterator[Path]:
    """Draw a t-SNE for each row, from the first seed that has saved its test features."""
    for classes, runs_by_label in group.split_by_classes().items():
        for label, runs in runs_by_label.items():
            paths = [run.directory.get_features_path("test") for run in runs]
            result = next(_read_files(paths, _compute_tsne, skipped), None)
            if result is None:
                continue
            embeddings, labels, names = result
            title = f"{group.name}, {classes}: {label}"
            path, handles = directory.get_path(f"tsne {title}"), {}
            with create_figure(path, 12, 4.8) as figure:
                for axes, name in zip(figure.subplots(1, 2), embeddings, strict=True):
                    for index in np.unique(labels):
                        handles[names[index]] = axes.scatter(
                            *embeddings[name][labels == index].T,
                            s=12,
                            color=f"C{index % 10}",
                            marker="o^sD"[index // 10 % 4],
                            linewidths=0,
                        )
                    axes.set(title=f"{name} image features", xticks=[], yticks=[])
                if len(handles) <= MAX_LEGEND_CLASSES:
                    _add_legend(figure, handles)
                figure.suptitle(textwrap.fill(title, 120))
            yield path


# Each takes a group, the output directory and the record of damaged files, and yields its files.
DRAW_FUNCTIONS = {"curves": draw_curves, "reliability": draw_reliability, "tsne": draw_tsne}
