"""The papers' figures. Dashed lines and hatched bars show published results."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from manipt.workflows.figures import create_figure, find_figure_path, get_line_style
from manipt.workflows.reproduce.stages import SHOTS

from .scores import ALIGNMENT_RANK
from .tables import AVERAGE, DATASET_TITLES, Row, Table

MAX_PANELS_PER_LINE, MAX_SWEEP_COLUMNS = 4, 5


class FigureDirectory(NamedTuple):
    """The directory that receives the figures, and their file format."""

    path: Path
    extension: str = "png"

    def get_path(self, name: str) -> Path:
        """Return a path for the figure `name` that replaces no file of the user's."""
        return find_figure_path(self.path, name, self.extension)


def wrap_label(label: str) -> str:
    """Return `label` wrapped to the width of a legend."""
    return textwrap.fill(label, 40, max_lines=4)


def _iterate_panels(table: Table, path: Path) -> Iterator[tuple[Any, list[Row]]]:
    """Yield the axes and rows of each data set with local results, then add a shared legend."""
    rows = [row for row in table.rows if row.cells]
    datasets = list(dict.fromkeys(row.dataset for row in rows if not row.paper))
    column_count = min(MAX_PANELS_PER_LINE, len(datasets))
    row_count = math.ceil(len(datasets) / column_count)
    with create_figure(path, 4 * column_count + 3.5, 3.4 * row_count) as figure:
        legend: Any = {}
        for index, dataset in enumerate(datasets, 1):
            title = DATASET_TITLES.get(dataset, dataset)
            axes = figure.add_subplot(row_count, column_count, index, title=title)
            yield axes, [row for row in rows if row.dataset == dataset]
            handles, labels = axes.get_legend_handles_labels()
            legend |= dict(zip(labels, handles, strict=True))
        location: Any = "outside right upper"
        figure.legend(legend.values(), legend, loc=location, fontsize="small")


def _get_colour(table: Table, row: Row) -> str:
    methods = list(dict.fromkeys(other.method for other in table.rows))
    return f"C{methods.index(row.method) % 10}"


def _draw_few_shot(table: Table, path: Path) -> None:
    for axes, rows in _iterate_panels(table, path):
        for row in rows:
            points = sorted((int(c.removesuffix("-shot")), v.mean) for c, v in row.cells.items())
            style, label = "--" if row.paper else "o-", wrap_label(row.label)
            axes.plot(*zip(*points, strict=True), style, color=_get_colour(table, row), label=label)
        axes.set(xlabel="shots", ylabel="accuracy (%)", xticks=SHOTS)


def _draw_sensitivity(table: Table, path: Path) -> None:
    """Each row's name is the value of the setting that the table's title ends with."""
    for axes, rows in _iterate_panels(table, path):
        for changes, column in product(dict.fromkeys(r.changes for r in rows), table.columns):
            series = [row for row in rows if row.changes == changes and column in row.cells]
            points = sorted((float(row.method), row.cells[column].mean) for row in series)
            label = wrap_label(" ".join([column, *changes]))
            axes.plot([x for x, _ in points], [y for _, y in points], "o-", label=label)
        axes.set(xlabel=table.title.partition(": ")[2], ylabel="accuracy (%)")


def _draw_sweep(table: Table, path: Path) -> None:
    """The key with the most values is on the x axis. The other keys distinguish the lines."""
    values_by_key = {k: sorted({row.swept[k] for row in table.rows}) for k in table.swept_keys}
    key, values = max(values_by_key.items(), key=lambda item: len(item[1]))
    ticks = [f"{value:g}" if isinstance(value, float) else str(value)[-12:] for value in values]

    def get_label(row: Row) -> str:
        other_keys = {name: value for name, value in row.swept.items() if name != key}
        return wrap_label(replace(row, swept=other_keys).label)

    labels = list(dict.fromkeys(map(get_label, table.rows)))
    datasets = list(dict.fromkeys(row.dataset for row in table.rows if row.cells))
    columns = [c for c in table.columns if any(c in row.cells for row in table.rows)]
    columns = columns[:MAX_SWEEP_COLUMNS]
    width, height = 3 * len(columns) + 4, 3 * len(datasets) + 0.3
    with create_figure(path, width, height) as figure:
        figure.set_layout_engine(None)  # Automatic layout takes seconds for dozens of panels.
        margins = 0.8 / width, 0.8 / height, 1 - 3.4 / width, 1 - 0.35 / height
        figure.subplots_adjust(*margins, wspace=0.25, hspace=0.5)
        legend: Any = {}
        for index, (dataset, column) in enumerate(product(datasets, columns), 1):
            axes = figure.add_subplot(len(datasets), len(columns), index)
            rows = [row for row in table.rows if row.dataset == dataset and column in row.cells]
            for label in dict.fromkeys(map(get_label, rows)):
                series = [row for row in rows if get_label(row) == label]
                legend[label] = axes.errorbar(
                    [values.index(row.swept[key]) for row in series],
                    [row.cells[column].mean for row in series],
                    [row.cells[column].deviation or 0 for row in series],
                    marker="o",
                    **get_line_style(labels.index(label)),
                )
            for row in (row for row in rows if row.best):
                point = values.index(row.swept[key]), row.cells[column].mean
                (legend["best by validation"],) = axes.plot(*point, "k*", markersize=13, zorder=9)
            axes.set_xticks(
                range(len(ticks)), ticks, rotation=30 if len("".join(ticks)) > 24 else 0
            )
            axes.set_title(f"{dataset}: {column}", y=1)
            axes.set(xlabel=key, ylabel="accuracy (%)" if column == columns[0] else "")
            axes.locator_params(axis="y", nbins=5)
        figure.legend(legend.values(), legend, loc="upper right", fontsize="small")


def _draw_bars(
    axes: Any, table: Table, ticks: Sequence[str], series: Sequence[tuple[Row, list[float]]]
) -> None:
    """Draw a group of bars at each tick. A series has a row for its style, and NaN for no bar."""
    width = 0.8 / len(series)
    for index, (row, heights) in enumerate(series):
        axes.bar(
            [tick - 0.4 + width * (index + 0.5) for tick in range(len(ticks))],
            heights,
            width,
            color=_get_colour(table, row),
            hatch="///" if row.paper else "",
            edgecolor="white",
            label=wrap_label(row.label),
        )
    axes.axhline(0, color="black", linewidth=0.5)
    axes.set_xticks(range(len(ticks)), ticks)


def _get_mean(row: Row | None, column: str) -> float:
    return row.cells[column].mean if row and column in row.cells else math.nan


def _draw_drift_by_rank(table: Table, path: Path) -> None:
    for axes, rows in _iterate_panels(table, path):
        series = [(row, [_get_mean(row, column) for column in table.columns]) for row in rows]
        _draw_bars(axes, table, [column.split()[-1] for column in table.columns], series)
        axes.set(xlabel="PCA rank", ylabel="manifold drift")


def _draw_drift_by_dataset(table: Table, path: Path) -> None:
    """ManiPT's Figure 4. Runs with different changes get different bars."""
    rows = [row for row in table.rows if row.dataset != AVERAGE]
    datasets = list(dict.fromkeys(row.dataset for row in rows if not row.paper))
    series = []
    for label, first_row in {row.label: row for row in rows}.items():
        by_dataset = {row.dataset: row for row in rows if row.label == label}
        heights = [_get_mean(by_dataset.get(name), f"Rank {ALIGNMENT_RANK}") for name in datasets]
        series.append((first_row, heights))
    with create_figure(path, 5.5 + 1.1 * len(datasets), 3.6) as figure:
        axes = figure.subplots()
        _draw_bars(axes, table, [DATASET_TITLES.get(name, name) for name in datasets], series)
        axes.set_ylabel(f"manifold drift at rank {ALIGNMENT_RANK}")
        location: Any = "outside right upper"
        figure.legend(loc=location, fontsize="small")


def draw_figures(tables: Sequence[Table], directory: FigureDirectory) -> Iterator[Path]:
    """Draw the sweeps and the tables that the papers show as figures, and yield the files."""
    for table in tables:
        columns = {column for row in table.rows if not row.paper for column in row.cells}
        if not columns:
            continue
        plots = {}
        if table.swept_keys:
            plots[table.title] = _draw_sweep
        elif table.title.startswith("Figure "):
            plots[table.title.partition(":")[0].replace("Figure ", "figure")] = _draw_sensitivity
        elif table.title == "fewshot":
            plots["fewshot"] = _draw_few_shot
        elif table.title == "drift":
            plots["drift"] = _draw_drift_by_rank
            if f"Rank {ALIGNMENT_RANK}" in columns:
                plots["figure4"] = _draw_drift_by_dataset
        for name, draw in plots.items():
            path = directory.get_path(table.add_extra_inputs(name))
            draw(table, path)
            yield path
