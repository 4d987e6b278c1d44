"""Extracts the runs' accuracies, drift and efficiency from an output tree."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median

from manipt.config.load import FlatConfig
from manipt.runs.directory import RunDirectory
from manipt.training.metrics_log import read_metrics
from manipt.utils.errors import ManiptError
from manipt.workflows.drift import read_drift
from manipt.workflows.reproduce.stages import TARGETS

from .run_records import RunRecord, Skipped, find_runs, list_run_directories
from .tables import COLUMNS, Score

PUBLISHED_SHOTS = 16
ALIGNMENT_RANK = "64"  # The PCA rank of ManiPT's Table 6 and Figure 4.
# The key under `generalised` in results.json for each column.
GENERALISED_KEYS = {
    "Base": "base",
    "New": "new",
    "Overall": "overall",
    "Base alone": "separate_base",
    "New alone": "separate_new",
}
# These start the changes that describe a measurement rather than the run.
SAMPLE, DEVICE = "drift measured on", "measured on"


def add_changes(run: RunRecord, *changes: str) -> RunRecord:
    """Return a copy of `run` with further `changes`."""
    return replace(run, changes=(*run.changes, *changes))


def add_shots_change(run: RunRecord) -> RunRecord:
    """Return `run`, with its number of shots as a change unless it is `PUBLISHED_SHOTS`."""
    return run if run.job.shots == PUBLISHED_SHOTS else add_changes(run, f"{run.job.shots} shots")


def _find_16_shot_runs(
    root: Path, stage: str, skipped: Skipped, expected: FlatConfig
) -> list[RunRecord]:
    return [add_shots_change(run) for run in find_runs(root, stage, skipped, expected)]


def _get_accuracy(run: RunRecord, column: str) -> Score:
    return Score(run, column, run.results.get("accuracy"))


def read_base2new_scores(root: Path, skipped: Skipped, expected: FlatConfig) -> list[Score]:
    """Return the base and new accuracies under `root`. The arguments are those of `find_runs`."""
    return [
        _get_accuracy(run, column)
        for stage, column in (("base2new_train", "Base"), ("base2new_test", "New"))
        for run in _find_16_shot_runs(root, stage, skipped, expected)
    ]


def _find_all_class_runs(
    root: Path, skipped: Skipped, expected: FlatConfig
) -> tuple[list[RunRecord], list[RunRecord]]:
    """Return the few-shot runs and the cross-dataset training runs.

    They share a directory template, so a run belongs to the protocol whose recipe it is closest to.
    """
    source_runs = find_runs(root, "xd_train", skipped, expected, "imagenet")
    by_path = {run.directory.path: run for run in source_runs}
    few_shot, sources = [], []
    for run in find_runs(root, "few_shot", skipped, expected):
        source = by_path.get(run.directory.path)
        if not source or len(run.changes) <= len(source.changes):
            few_shot.append(run)
        if source and run.job.shots == PUBLISHED_SHOTS and len(source.changes) <= len(run.changes):
            sources.append(source)
    return few_shot, sources


def read_accuracy_scores(
    root: Path, skipped: Skipped, expected: FlatConfig
) -> dict[str, list[Score]]:
    """Return the accuracies under `root` by protocol. The arguments are those of `find_runs`."""
    few_shot, sources = _find_all_class_runs(root, skipped, expected)
    scores = {
        "base2new": read_base2new_scores(root, skipped, expected),
        "generalised": [
            Score(run, column, run.results.get("generalised", {}).get(key))
            for run in _find_16_shot_runs(root, "base2new_all", skipped, expected)
            for column, key in GENERALISED_KEYS.items()
        ],
        "fewshot": [_get_accuracy(run, f"{run.job.shots}-shot") for run in few_shot],
    }
    transfer = _find_16_shot_runs(root, "xd_test", skipped, expected)
    for protocol in TARGETS:
        tests = [r for r in transfer if (r.job.dataset in TARGETS["dg"]) == (protocol == "dg")]
        runs = [*sources, *tests] if tests else []
        scores[protocol] = [_get_accuracy(run, "Accuracy") for run in runs]
    return scores


def read_drift_scores(root: Path, skipped: Skipped, expected: FlatConfig) -> Iterator[Score]:
    """Yield the scores of the drift and alignment tables. The arguments are those of `find_runs`.

    The settings in `expected` become part of the method's name, as in `ManiPT, LAMBDA=0`.
    """
    paths = list_run_directories(root, "base2new_train")
    if not any(RunDirectory(path).drift.exists() for path in paths):
        return
    variant = [
        f"{key.rpartition('.')[2]}={str(value).removesuffix('.0')}"
        for key, value in sorted(expected.items())
    ]
    for run in _find_16_shot_runs(root, "base2new_train", skipped, expected):
        try:
            summary = read_drift(run.directory)
        except ManiptError as error:
            skipped[run.directory.drift] = str(error)
            continue
        if summary is None:
            continue
        count, total, classes = summary["images"], summary["of"], summary["classes"]
        if count < total or classes != "new":
            run = add_changes(run, f"{SAMPLE} {count:,} of {total:,} images of {classes} classes")
        values = {f"Rank {rank}": value for rank, value in summary["drift"].items()}
        values["Cosine"] = summary["cosine"]["tuned"]["mean"]
        values["Drift"] = summary["drift"].get(ALIGNMENT_RANK)
        method = ", ".join([run.job.trainer, *variant])
        yield from (Score(run, column, value, method) for column, value in values.items())


def read_efficiency_scores(root: Path, skipped: Skipped) -> Iterator[Score]:
    """Yield the scores of ManiPT's Table 16. Each device and precision gets a row of its own.

    The time per epoch is the median, which excludes the first epoch's warm-up.
    """
    for run in _find_16_shot_runs(root, "base2new_train", skipped, {}):
        efficiency = run.results.get("efficiency", {})
        match efficiency:
            case {
                "device_name": str(device),
                "latency_ms": float(latency),
                "parameter_count": int(parameter_count),
            }:
                memory = efficiency.get("peak_memory_bytes")
            case _:
                continue
        try:
            epochs = read_metrics(run.directory.metrics)
        except (ManiptError, OSError) as error:
            skipped[run.directory.metrics], epochs = str(error), []
        seconds = [epoch["seconds"] for epoch in epochs if "seconds" in epoch]
        values = (
            median(seconds) if seconds else None,
            memory / 1e9 if isinstance(memory, int) else None,
            latency,
            parameter_count / 1e6,
        )
        process_count = run.results.get("processes", 1)
        devices = device if process_count == 1 else f"{process_count} x {device}"
        run = add_changes(run, f"{DEVICE} {devices} in {run.results.get('precision')}")
        for column, value in zip(COLUMNS["efficiency"], values, strict=True):
            yield Score(run, column, value)
