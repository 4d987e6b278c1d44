"""Builds the tables of sweeps, and marks the best row by validation accuracy."""

from collections import defaultdict
from pathlib import Path

from manipt.config.load import FlatConfig
from manipt.runs.directory import RunDirectory
from manipt.utils.errors import ManiptError
from manipt.workflows.reproduce.stages import DATASETS, STAGES, TARGETS
from manipt.workflows.reproduce.sweeps import SWEEP_DIRECTORY, format_directory_name

from .aggregation import aggregate_scores
from .changes import read_settings
from .run_records import Skipped, list_run_directories
from .scores import add_shots_change, read_accuracy_scores
from .tables import COLUMNS, VALIDATION, Row, Score, Table, sort_by_dataset


def _read_combination(root: Path) -> FlatConfig | None:
    """Read the swept values from a run, because the directory's name abbreviates long ones."""
    keys = [pair.partition("=")[0] for pair in root.name.split(",")]
    for path in (path for stage in STAGES for path in list_run_directories(root, stage)):
        try:
            settings = read_settings(RunDirectory(path))
            combination = {key: settings[key] for key in keys}
        except ManiptError, OSError, KeyError:
            continue  # `find_runs` reports this run, if another one gives the combination.
        if format_directory_name(combination) == root.name:
            return combination
    return None


def find_sweep_trees(output_root: Path, skipped: Skipped) -> dict[Path, FlatConfig]:
    """Map the root of each sweep combination under `output_root` to its swept values.

    A tree whose runs do not match its name is entered in `skipped`.
    """
    trees = {}
    for root in filter(Path.is_dir, sorted((output_root / SWEEP_DIRECTORY).glob("*=*"))):
        combination = _read_combination(root)
        if combination is None:
            skipped[root] = "it holds no readable run with the settings that its name states"
        else:
            trees[root] = combination
    return trees


def _matches_combination(score: Score, combination: FlatConfig, skipped: Skipped) -> bool:
    for key, expected in combination.items():
        actual = score.run.settings.get(key)
        if actual != expected:
            reason = f"it holds a run with {key} {actual}, not {expected}"
            skipped[score.run.directory.path] = reason
            return False
    return True


def _mark_best_rows(rows: list[Row]) -> None:
    """Only the rows with the most validated seeds compete. The first of tied rows wins."""
    groups = defaultdict(list)
    for row in rows:
        if VALIDATION in row.cells:
            cell = row.cells[VALIDATION]
            key = row.dataset, row.method, row.changes, row.extra_inputs
            groups[key].append(((cell.seeds, cell.mean), row))
    for group in groups.values():
        best_rank = max(rank for rank, _ in group)
        first, *tied = [row for rank, row in group if rank == best_rank]
        first.best = "best by validation" + (f", tied with {len(tied)} more" if tied else "")


def _build_table(title: str, protocol: str, scores: list[Score]) -> Table:
    columns = COLUMNS[protocol]
    if protocol == "fewshot":  # Each number of shots has its own best row.
        columns = ["Accuracy"]
        scores = [s._replace(run=add_shots_change(s.run), column="Accuracy") for s in scores]
    validation = [
        score._replace(column=VALIDATION, value=score.run.read_validation_accuracy())
        for score in scores
        if score.column == columns[0]
    ]
    columns = [VALIDATION, *columns]
    rows = aggregate_scores([*validation, *scores], columns, TARGETS.get(protocol, DATASETS))
    rows.sort(key=lambda row: (row.method, row.changes, list(row.swept.values())))
    rows = sort_by_dataset(row for row in rows if row.cells or row.scores)
    _mark_best_rows(rows)
    return Table(title, columns, rows, protocol)


def build_sweep_tables(trees: dict[Path, FlatConfig], skipped: Skipped) -> list[Table]:
    """Return a table for each protocol and set of swept keys.

    Args:
        trees: The result of `find_sweep_trees`.
        skipped: Receives the runs that are left out.
    """
    groups = defaultdict(list)
    for root, combination in trees.items():
        for protocol, scores in read_accuracy_scores(root, skipped, combination).items():
            title = f"{protocol} sweep of {', '.join(combination)}"
            for score in scores:
                if _matches_combination(score, combination, skipped):
                    groups[title, protocol].append(score._replace(swept=tuple(combination.items())))
    return [_build_table(title, protocol, scores) for (title, protocol), scores in groups.items()]
