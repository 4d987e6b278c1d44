"""The report's data model: tables of rows, whose cells hold a metric's mean over seeds."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import sqrt
from statistics import fmean, harmonic_mean, pstdev, stdev
from typing import NamedTuple

from manipt.config.load import FlatConfig
from manipt.utils.extra_inputs import ExtraInputs, describe_extra_inputs
from manipt.workflows.reproduce.stages import DATASETS, SHOTS, TARGETS

from .run_records import RunRecord

AVERAGE = "Average"
VALIDATION = "Validation"
BASE2NEW = ["Base", "New", "HM"]
HARMONIC_MEANS = {"HM": ("Base", "New"), "HM alone": ("Base alone", "New alone")}
PAPERS = ("ManiPT", "Sparse-KgCoOp")  # The papers whose tables are reproduced.
# The papers in published.csv.
BUILTIN_SOURCES = (*PAPERS, "MMRL", "2SFS", "TAP", "Tip-Adapter", "TPT", "PromptKD")
_TITLES = (
    "ImageNet Caltech101 OxfordPets StanfordCars Flowers102 Food101 FGVCAircraft SUN397 DTD "
    "EuroSAT UCF101"
)
DATASET_TITLES = dict(zip(DATASETS, _TITLES.split(), strict=True))  # As the papers print them.
ACCURACY_COLUMNS = {
    "base2new": BASE2NEW,
    "generalised": [*BASE2NEW, "Overall", "Base alone", "New alone", "HM alone"],
    "fewshot": [f"{shots}-shot" for shots in SHOTS],
    "xd": ["Accuracy"],
    "dg": ["Accuracy"],
}
COLUMNS = ACCURACY_COLUMNS | {
    "drift": [f"Rank {rank}" for rank in (32, 64, 128, 256)],
    "alignment": ["Cosine", "Drift"],
    "efficiency": ["Epoch (s)", "Memory (GB)", "Latency (ms)", "Parameters (M)"],
}


@dataclass(frozen=True)
class Cell:
    """A metric's mean, and its value for each seed. A published cell has only the mean."""

    mean: float
    by_seed: Mapping[int, float] = field(default_factory=dict)

    @classmethod
    def from_seeds(cls, by_seed: Mapping[int, float]) -> Cell:
        """Return the cell with the arithmetic mean of `by_seed`."""
        return cls(fmean(by_seed.values()), dict(sorted(by_seed.items())))

    @property
    def seeds(self) -> int:
        """The number of seeds."""
        return len(self.by_seed)

    @property
    def deviation(self) -> float | None:
        """The population standard deviation over seeds, as CoOp reports it."""
        return pstdev(self.by_seed.values()) if self.by_seed else None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Student's 95% confidence interval of the mean, given two or more seeds."""
        if self.seeds < 2:
            return None
        from scipy.special import stdtrit

        standard_error = stdev(self.by_seed.values()) / sqrt(self.seeds)
        margin = float(stdtrit(self.seeds - 1, 0.975)) * standard_error
        return self.mean - margin, self.mean + margin


class Score(NamedTuple):
    """One run's value for one column.

    Attributes:
        run: The run.
        column: The column's name.
        value: None if the run is unfinished.
        method: The row's name, if it is not the run's trainer.
        swept: The swept keys and their values, if the run belongs to a sweep.
    """

    run: RunRecord
    column: str
    value: float | None
    method: str = ""
    swept: tuple[tuple[str, object], ...] = ()


@dataclass
class Row:
    """One method's results on one data set, under one configuration.

    Attributes:
        dataset: The data set's short name, or `AVERAGE`.
        method: The trainer, or the name of an ablation's variant.
        cells: The cells by column.
        paper: The source of a published row. Empty for a row of local runs.
        changes: The runs' differences from the method's recipe.
        notes: Remarks, such as on missing seeds.
        scores: The runs' values from which `cells` are computed.
        swept: The swept keys and their values.
        best: A remark, set on the row of a sweep that has the best validation accuracy.
        warnings: Outlier seeds, and results below zero-shot CLIP.
        extra_inputs: What the results have used besides labelled training images.
    """

    dataset: str
    method: str
    cells: dict[str, Cell]
    paper: str = ""
    changes: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    swept: FlatConfig = field(default_factory=dict)
    best: str = ""
    warnings: list[str] = field(default_factory=list)
    extra_inputs: ExtraInputs = ()

    @property
    def swept_pairs(self) -> list[str]:
        """`KEY VALUE` for each swept key."""
        return [f"{key} {value}" for key, value in self.swept.items()]

    @property
    def label(self) -> str:
        """The method's name with all that distinguishes this row, for a legend."""
        details = ["published"] if self.paper else [*self.swept_pairs, *self.changes]
        if self.extra_inputs:
            details.append(describe_extra_inputs(self.extra_inputs))
        return f"{self.method} ({', '.join(details)})" if details else self.method


@dataclass
class Table:
    """A table of the report.

    Attributes:
        title: A key of `COLUMNS`, or the title of an ablation, a sweep or a comparison.
        columns: The names of the metrics.
        rows: The rows, ordered by data set.
        protocol: The key of `COLUMNS` under which the rows compare methods, if they do.
        is_paired: Whether the rows are differences between two methods.
        extra_inputs: Those of all its rows, unless it is paired.
    """

    title: str
    columns: list[str]
    rows: list[Row]
    protocol: str = ""
    is_paired: bool = False
    extra_inputs: ExtraInputs = ()

    @property
    def heading(self) -> str:
        """The title with the extra inputs, as it is printed."""
        return self.add_extra_inputs(self.title)

    def add_extra_inputs(self, name: str) -> str:
        """Return `name`, followed by a phrase for the table's extra inputs if it has any."""
        return f"{name} {describe_extra_inputs(self.extra_inputs)}".rstrip()

    @property
    def swept_keys(self) -> list[str]:
        """The swept keys, if this is the table of a sweep."""
        return list(self.rows[0].swept) if self.rows else []

    @property
    def decimal_places(self) -> int:
        """The precision with which the papers print the table's metrics."""
        return 4 if self.protocol in ("drift", "alignment") else 2

    def has_accuracies(self) -> bool:
        """Return whether the cells are accuracies, rather than differences or other metrics."""
        return not self.is_paired and self.protocol in ("", *ACCURACY_COLUMNS)


def sort_by_dataset(rows: Iterable[Row]) -> list[Row]:
    """Return `rows` in the papers' order of data sets, with the averages last."""
    order = {name: index for index, name in enumerate([*DATASETS, *TARGETS["dg"]])}
    return sorted(
        rows, key=lambda r: (r.dataset == AVERAGE, order.get(r.dataset, len(order)), r.dataset)
    )


def group_by_extra_inputs(rows: Sequence[Row]) -> dict[ExtraInputs, list[Row]]:
    """Return `rows` by their extra inputs, starting with those that have none."""
    keys = sorted({row.extra_inputs for row in rows})
    return {key: [row for row in rows if row.extra_inputs == key] for key in keys}


def combine_cells(cells: Sequence[Cell], reduce: Callable[[list[float]], float]) -> Cell:
    """Apply `reduce` to the means of `cells`, and to each seed if all have the same seeds."""
    seeds = cells[0].by_seed.keys()
    by_seed = {}
    if all(cell.by_seed.keys() == seeds for cell in cells):
        by_seed = {seed: reduce([cell.by_seed[seed] for cell in cells]) for seed in seeds}
    return Cell(reduce([cell.mean for cell in cells]), by_seed)


def add_harmonic_means(cells: dict[str, Cell]) -> dict[str, Cell]:
    """Return `cells` with the harmonic means of their means, which is how the papers compute it."""
    return cells | {
        column: combine_cells([cells[base], cells[new]], harmonic_mean)
        for column, (base, new) in HARMONIC_MEANS.items()
        if base in cells and new in cells
    }
