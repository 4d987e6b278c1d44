"""Averages runs' scores over seeds and data sets. Runs that differ never share a row."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean

from manipt.runs.directory import PLUGIN_SOURCE_FINGERPRINT
from manipt.utils.errors import abbreviate_list
from manipt.workflows.reproduce.stages import SEEDS

from .changes import MODEL_FINGERPRINTS
from .tables import AVERAGE, HARMONIC_MEANS, Cell, Row, Score, add_harmonic_means, combine_cells

DATA_FINGERPRINTS = ("class_texts", "test_images")
PLUGIN_VERSION = "plug-in version"


class _InputVersions:
    """Distinguishes runs that have equal settings but different inputs."""

    def __init__(self, scores: Iterable[Score]) -> None:
        self._values: dict[object, list[object]] = defaultdict(list)
        self._plugin_digests: dict[object, set[str | None]] = defaultdict(set)
        for run, *_ in scores:
            scope = run.job.trainer, run.settings["PLUGINS"]
            self._plugin_digests[scope].add(run.fingerprints.get(PLUGIN_SOURCE_FINGERPRINT))

    def _get_index(self, scope: object, value: object) -> int:
        values = self._values[scope]
        if value not in values:
            values.append(value)
        return values.index(value)

    def list_changes(self, score: Score) -> list[str]:
        """Name the inputs of the score's run. The first weights, texts and images get no name."""
        run, job, changes = score.run, score.run.job, []
        if len(self._plugin_digests[job.trainer, run.settings["PLUGINS"]]) > 1:
            changes.append(
                f"{PLUGIN_VERSION} {run.fingerprints.get(PLUGIN_SOURCE_FINGERPRINT, 'unknown')[:8]}"
            )
        # All data sets of a row share a model, and all stages on a data set share a training set.
        row = score.method or job.trainer, score.swept, run.changes, tuple(changes)
        model = self._get_index((row, "model"), list(map(run.fingerprints.get, MODEL_FINGERPRINTS)))
        training = 0
        if run.training_fingerprints is not None:
            digests = list(map(run.training_fingerprints.get, DATA_FINGERPRINTS))
            training = self._get_index((row, model, job.training.dataset), digests)
        digests = list(map(run.fingerprints.get, DATA_FINGERPRINTS))
        data = self._get_index((row, model, training, job.dataset, job.stage), digests)
        if model or training or data:
            index = self._get_index((row, "change"), (model, training, data))
            suffix = f" ({index + 1})" if index else ""
            changes.append(f"other weights, descriptions or test images{suffix}")
        return changes


def mixes_plugin_versions(rows: Iterable[Row]) -> bool:
    """Return whether `rows` come from more than one version of a plug-in's source."""
    return len({c for row in rows for c in row.changes if c.startswith(PLUGIN_VERSION)}) > 1


def average_rows(rows: Sequence[Row], datasets: Sequence[str]) -> Row:
    """Return the average of one method's `rows` over `datasets`.

    A column that lacks one of `datasets` gets no average.
    """
    first = rows[0]
    average = Row(AVERAGE, first.method, {}, first.paper, first.changes, swept=first.swept)
    average.extra_inputs = first.extra_inputs
    by_dataset = {row.dataset: row for row in rows if row.dataset in datasets}
    missing = [name for name in datasets if name not in by_dataset]
    if missing:
        average.notes.append(f"no average without {abbreviate_list(missing)}")
    elif not mixes_plugin_versions(by_dataset.values()):
        for column in by_dataset[datasets[0]].cells:
            cells = [row.cells[column] for row in by_dataset.values() if column in row.cells]
            if len(cells) == len(datasets) and column not in HARMONIC_MEANS:
                average.cells[column] = combine_cells(cells, fmean)
        average.cells = add_harmonic_means(average.cells)
    incomplete = [name for name, row in by_dataset.items() if row.notes]
    if incomplete:
        average.notes.append(f"gaps in {abbreviate_list(incomplete)}")
    return average


def _fill_row(row: Row, required_columns: Sequence[str]) -> None:
    """Compute the cells of `row` from its scores, and note the seeds that are missing."""
    values: dict[str, dict[int, float]] = defaultdict(dict)
    for score in row.scores:
        if score.value is not None:
            values[score.column][score.run.job.seed] = score.value
    row.cells = add_harmonic_means({column: Cell.from_seeds(v) for column, v in values.items()})
    expected_seeds = {*SEEDS, *(score.run.job.seed for score in row.scores)}
    columns_by_missing_seeds = defaultdict(list)
    for column in required_columns:
        missing = sorted(expected_seeds - values[column].keys())
        if missing and column not in HARMONIC_MEANS:
            columns_by_missing_seeds[abbreviate_list(missing, 10)].append(column)
    for seeds, columns in columns_by_missing_seeds.items():
        row.notes.append(f"no seed {seeds} for {', '.join(columns)}")


def aggregate_scores(
    scores: Sequence[Score], required_columns: Sequence[str], datasets: Sequence[str]
) -> list[Row]:
    """Return a row for each method, configuration and data set, and their averages.

    Args:
        scores: The runs' values.
        required_columns: A row notes the seeds that it lacks in these columns.
        datasets: The data sets to average over. If empty, there are no averages.
    """
    versions = _InputVersions(scores)
    groups: dict[object, dict[str, Row]] = defaultdict(dict)
    for score in scores:
        method, dataset = score.method or score.run.job.trainer, score.run.job.dataset
        changes = (*score.run.changes, *versions.list_changes(score))
        new_row = Row(dataset, method, {}, changes=changes, swept=dict(score.swept))
        new_row.extra_inputs = score.run.extra_inputs
        group = groups[method, changes, score.swept, score.run.extra_inputs]
        group.setdefault(dataset, new_row).scores.append(score)
    rows: list[Row] = []
    for by_dataset in groups.values():
        for row in by_dataset.values():
            _fill_row(row, required_columns)
        rows += by_dataset.values()
        if datasets:
            rows.append(average_rows(list(by_dataset.values()), datasets))
    return rows
