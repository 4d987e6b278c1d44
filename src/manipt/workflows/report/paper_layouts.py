"""The layouts of the papers' tables. Each function fills a `LatexTable` with a `Results` grid."""

from dataclasses import dataclass
from itertools import batched
from string import ascii_lowercase

from .latex import escape_latex
from .latex_document import LatexTable
from .tables import AVERAGE, BASE2NEW, DATASET_TITLES, Cell, Row

PANELS_PER_LINE, METHODS_PER_LINE = 4, 3
SOURCE_DATASET = "imagenet"
VARIANT_TITLES = {
    "imagenetv2": "-V2",
    "imagenet_sketch": "-S",
    "imagenet_a": "-A",
    "imagenet_r": "-R",
}


@dataclass(frozen=True)
class Results:
    """The content of a paper's table.

    Attributes:
        methods: Each method's LaTeX label, and its rows by data set, including `AVERAGE`.
        datasets: The data sets to show, in order.
        columns: The title of each metric, by its name in `Row.cells`.
        average_title: The title of the average. Empty if the table has none.
    """

    methods: list[tuple[str, dict[str, Row]]]
    datasets: list[str]
    columns: dict[str, str]
    average_title: str

    def get_cells(self, dataset: str, column: str) -> list[Cell | None]:
        """Return each method's cell for `dataset` and `column`."""
        return [
            rows[dataset].cells.get(column) if dataset in rows else None for _, rows in self.methods
        ]

    def get_titles(self, average_first: bool) -> dict[str, str]:
        """Return the plain-text title of each data set and of the average."""
        titles = {name: (DATASET_TITLES | VARIANT_TITLES).get(name, name) for name in self.datasets}
        average = {AVERAGE: self.average_title} if self.average_title else {}
        return average | titles if average_first else titles | average


def _add_method_lines(table: LatexTable, results: Results, keys: list[tuple[str, str]]) -> None:
    """Add a line for each method, with a cell for each pair of data set and column in `keys`."""
    columns = [results.get_cells(*key) for key in keys]
    for index, (label, _) in enumerate(results.methods):
        table.add_line(label, *(table.format_cell(cells[index], cells) for cells in columns))


def fill_panels(table: LatexTable, results: Results) -> None:
    """ManiPT's Table 1 and Sparse-KgCoOp's Table 2: a panel of metrics for each data set."""
    titles, width = results.get_titles(average_first=True), len(results.columns)
    table.alignment = "l" + "c" * width * min(PANELS_PER_LINE, len(titles))
    panels = {
        dataset: escape_latex(f"({ascii_lowercase[index % 26]}) {title}")
        for index, (dataset, title) in enumerate(titles.items())
    }
    for datasets in batched(panels, PANELS_PER_LINE, strict=False):
        table.add_group_header("Method", [(panels[dataset], width) for dataset in datasets])
        table.add_header("", *list(results.columns.values()) * len(datasets))
        _add_method_lines(table, results, [(d, c) for d in datasets for c in results.columns])


def fill_transfer(table: LatexTable, results: Results) -> None:
    """ManiPT's Tables 2 and 3 and Sparse-KgCoOp's Table 3: a column for each data set."""
    titles = results.get_titles(average_first=False)
    table.alignment = "l" + "c" * len(titles)
    source_count = int(SOURCE_DATASET in titles)
    groups = ("Source", source_count), ("Target", len(titles) - source_count)
    table.add_group_header("", [group for group in groups if group[1]])
    table.add_header("Method", *titles.values())
    _add_method_lines(table, results, [(dataset, "Accuracy") for dataset in titles])


def fill_blocks(table: LatexTable, results: Results, highlight: bool = True) -> None:
    """ManiPT's Tables 7 and 16: a block of methods for each data set.

    With `highlight`, the best cell of a block's column is bold and the second is underlined.
    """
    table.alignment = "ll" + "c" * len(results.columns)
    table.add_line("Dataset", "Method", *map(escape_latex, results.columns.values()))
    for dataset, title in results.get_titles(average_first=True).items():
        table.lines.append(r"\midrule")
        columns, heading = [results.get_cells(dataset, c) for c in results.columns], title
        for index, (label, rows) in enumerate(results.methods):
            if dataset in rows:
                cells = (table.format_cell(c[index], c if highlight else (), True) for c in columns)
                table.add_line(escape_latex(heading), label, *cells)
                heading = ""


def fill_by_metric(table: LatexTable, results: Results) -> None:
    """ManiPT's Table 6: a line for each data set, and a group of methods for each metric."""
    labels = [label for label, _ in results.methods]
    table.alignment = "l" + "c" * len(labels) * len(results.columns)
    table.add_group_header("", [(escape_latex(t), len(labels)) for t in results.columns.values()])
    table.add_line("Dataset", *labels * len(results.columns))
    table.lines.append(r"\midrule")
    for dataset, title in results.get_titles(average_first=False).items():
        cells = (cell for column in results.columns for cell in results.get_cells(dataset, column))
        table.add_line(escape_latex(title), *map(table.format_cell, cells))


def fill_by_method(table: LatexTable, results: Results) -> None:
    """ManiPT's Table 17: a line for each data set, and a group of metrics for each method."""
    width = len(results.columns)
    table.alignment = "l" + "c" * width * min(METHODS_PER_LINE, len(results.methods))
    for indices in batched(range(len(results.methods)), METHODS_PER_LINE, strict=False):
        table.add_group_header("", [(results.methods[index][0], width) for index in indices])
        table.add_header("Dataset", *list(results.columns.values()) * len(indices))
        for dataset, title in results.get_titles(average_first=False).items():
            cells = (results.get_cells(dataset, c)[i] for i in indices for c in results.columns)
            table.add_line(escape_latex(title), *map(table.format_cell, cells))


def fill_ablation(table: LatexTable, results: Results, header: list[str]) -> None:
    """ManiPT's ablations: a line for each variant, whose label has a cell for each of `header`."""
    table.alignment = ("l" if len(header) == 1 else "c" * len(header)) + "c" * len(BASE2NEW)
    table.add_header(*header, *BASE2NEW)
    _add_method_lines(table, results, [(AVERAGE, column) for column in BASE2NEW])
