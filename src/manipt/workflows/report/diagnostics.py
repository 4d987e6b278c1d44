"""Warns of results that a mean hides: outlier seeds, and accuracy below zero-shot CLIP."""

from collections.abc import Iterator, Sequence
from statistics import median

from .changes import MODEL_FINGERPRINTS, PUBLISHED_SETTINGS
from .published import read_printed_rows
from .tables import VALIDATION, Cell, Row, Score, Table

ZERO_SHOT = "ZeroshotCLIP"
# An outlier has a modified z-score over 3.5 (Iglewicz and Hoaglin), which is 5.2 median absolute
# deviations. With three seeds that estimate is often tiny, so there is also a minimum in points.
OUTLIER_MIN_DEVIATIONS = 5.2
OUTLIER_MIN_POINTS = 5.0


def find_outlier_seeds(cell: Cell) -> list[int]:
    """Return the seeds whose accuracy is far from the median of `cell`, given three or more."""
    if cell.seeds < 3:
        return []
    centre = median(cell.by_seed.values())
    distances = {seed: abs(value - centre) for seed, value in cell.by_seed.items()}
    threshold = max(OUTLIER_MIN_POINTS, OUTLIER_MIN_DEVIATIONS * median(distances.values()))
    return [seed for seed, distance in distances.items() if distance > threshold]


def _get_task_key(score: Score) -> tuple[object, ...]:
    """Return a key that is equal for scores of one metric, backbone and set of test images."""
    run, stage = score.run, score.run.job.stage_spec
    metric = score.column if stage.is_generalised else stage.classes
    split = run.settings["TEST.SPLIT"]
    digests = map(run.fingerprints.get, (*MODEL_FINGERPRINTS, f"{split}_images"))
    return run.job.dataset, metric, split, run.settings["MODEL.BACKBONE.NAME"], *digests


class _ZeroShotBaseline:
    """Zero-shot CLIP's accuracy from the runs in the tables, or else from ManiPT's Table 1."""

    def __init__(self, rows: Sequence[Row]) -> None:
        scores = [
            score
            for row in rows
            if row.method == ZERO_SHOT and not row.extra_inputs
            for score in row.scores
        ]
        # The run with the fewest changes comes last, and so replaces the others.
        scores.sort(key=lambda score: -len(score.run.changes) - len(score.swept))
        self._measured = {
            _get_task_key(score): score.value
            for score in scores
            if score.value is not None and score.column != VALIDATION
        }
        self._published = {
            row.dataset: row.cells
            for row in read_printed_rows("base2new")
            if row.method == ZERO_SHOT
        }

    def get_accuracy(self, score: Score) -> float | None:
        """Return zero-shot CLIP's accuracy on the task of `score`, if it is known."""
        run = score.run
        if _get_task_key(score) in self._measured:
            return self._measured[_get_task_key(score)]
        is_comparable = (
            run.job.stage in ("base2new_train", "base2new_test")
            and PUBLISHED_SETTINGS.items() <= run.settings.items()
            and run.results.get("official_split") is not False
        )
        cells = self._published.get(run.job.dataset) if is_comparable else None
        return cells[score.column].mean if cells else None


def _list_warnings(row: Row, baseline: _ZeroShotBaseline) -> Iterator[str]:
    finished = {score.column: score for score in row.scores if score.value is not None}
    for column, score in finished.items():
        if column == VALIDATION:
            continue
        cell = row.cells[column]
        for seed in find_outlier_seeds(cell):
            yield (
                f"{column}: seed {seed} is an outlier, at {cell.by_seed[seed]:.2f} against a "
                f"median of {median(cell.by_seed.values()):.2f}"
            )
        zero_shot = None if row.method.startswith(ZERO_SHOT) else baseline.get_accuracy(score)
        if zero_shot is not None and round(cell.mean, 2) < round(zero_shot, 2):
            yield f"{column} is below zero-shot CLIP ({zero_shot:.2f})"


def add_warnings(tables: Sequence[Table]) -> None:
    """Set the `warnings` of each row of `tables`, all of which must hold accuracies."""
    rows = [row for table in tables for row in table.rows]
    baseline = _ZeroShotBaseline(rows)
    for row in rows:
        row.warnings = list(_list_warnings(row, baseline))
