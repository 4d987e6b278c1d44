"""Finds the runs in an output tree and reads their results. No plug-in has to be loaded."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from manipt.config.load import FlatConfig
from manipt.data import DATASETS
from manipt.runs.directory import EXTRA_INPUTS_FINGERPRINT, RunDirectory
from manipt.utils.errors import ManiptError, abbreviate_list, format_one_line
from manipt.utils.extra_inputs import ExtraInputs, parse_extra_inputs
from manipt.workflows.reproduce.jobs import Job
from manipt.workflows.reproduce.stages import STAGES

from .changes import get_run_directory, list_changes, read_settings

PATH_FIELD_PATTERNS = {"seed": r"\d+", "shots": r"-?\d+"}

Skipped = dict[Path, str]  # The reason for each path that the report leaves out.


@dataclass(frozen=True)
class RunRecord:
    """What the report knows of one run.

    Attributes:
        job: The job that the run's path encodes.
        directory: The run's directory.
        settings: The content of its `config.yaml`.
        results: The content of its `results.json`. Empty if the run is unfinished.
        changes: Its differences from the method's published recipe.
        fingerprints: The content of its `inputs.json`.
        training_fingerprints: Those of its training run, or None if that is not in the tree.
        extra_inputs: What it has used besides labelled training images.
    """

    job: Job
    directory: RunDirectory
    settings: FlatConfig
    results: dict[str, Any]
    changes: tuple[str, ...]
    fingerprints: dict[str, str]
    training_fingerprints: dict[str, str] | None
    extra_inputs: ExtraInputs = ()

    def read_validation_accuracy(self) -> float | None:
        """Return the validation accuracy of the training run, if it has a valid one."""
        with suppress(ManiptError):
            results = get_run_directory(self.job.training).read_results(("val_accuracy",))
            return results["val_accuracy"] if results else None
        return None


def list_run_directories(root: Path, stage: str, dataset: str = "*") -> list[Path]:
    """Return the paths under `root` that match the directory template of `stage` and `dataset`."""
    template = STAGES[stage].directory_template.replace("{dataset}", dataset)
    return sorted(root.glob(re.sub(r"\{\w+\}", "*", template)))


def find_runs(
    root: Path, stage: str, skipped: Skipped, expected: FlatConfig | None = None, dataset: str = "*"
) -> Iterator[RunRecord]:
    """Yield the finished and unfinished runs of a stage.

    Args:
        root: The root of an output tree.
        stage: A key of `STAGES`.
        skipped: Receives each directory that is damaged or holds another run than its path states.
        expected: Settings that do not count as changes, such as an ablation's.
        dataset: A glob pattern for the data set's short name.
    """
    pattern = re.sub(
        r"\{(\w+)\}",
        lambda field: rf"(?P<{field[1]}>{PATH_FIELD_PATTERNS.get(field[1], '[^/]+')})",
        STAGES[stage].directory_template,
    )
    for path in list_run_directories(root, stage, dataset):
        directory = RunDirectory(path)
        try:
            if not (directory.config.exists() or directory.results.exists()):
                continue
            fields = re.fullmatch(pattern, path.relative_to(root).as_posix())
            if not fields:
                raise ManiptError(f"its path does not match {STAGES[stage].directory_template}")
            seed, shots = int(fields["seed"]), int(fields["shots"])
            job = Job(
                stage, fields["trainer"], fields["dataset"], seed, root, shots, fields["recipe"]
            )
            yield _read_run(job, directory, expected or {}, skipped)
        except (ManiptError, OSError) as error:
            skipped[path] = str(error) if isinstance(error, ManiptError) else format_one_line(error)


def _validate_path(job: Job, directory: RunDirectory, settings: FlatConfig) -> None:
    """Reject a copied or renamed directory, whose path does not describe the run in it."""
    expected_path = get_run_directory(job).path
    if expected_path != directory.path:
        raise ManiptError(f"the scripts would name it {expected_path}")
    benchmark = DATASETS.get_entries().get(settings["DATASET.NAME"])
    stored = settings | {"DATASET.NAME": benchmark.short_name if benchmark else job.dataset}
    expected = job.protocol_settings
    if job.stage_spec.trained_by:  # A test reads no training images.
        del expected["DATASET.NUM_SHOTS"]
    for key, value in expected.items():
        if stored[key] != value:
            raise ManiptError(f"it holds a run with {key} {stored[key]}, not {value}")


def _read_run(
    job: Job, directory: RunDirectory, expected: FlatConfig, skipped: Skipped
) -> RunRecord:
    if not directory.config.exists():
        raise ManiptError(f"{directory.config.name} is missing")
    settings = read_settings(directory)
    _validate_path(job, directory, settings)
    results, missing = directory.read_results() or {}, directory.list_missing_files()
    if directory.record.exists():  # `report --save` does not copy these two files.
        missing = [p for p in missing if p not in (directory.prompts, directory.train_images)]
    if missing:
        names = abbreviate_list(path.name for path in missing)
        skipped[directory.path], results = f"it is not finished without {names}", {}
    if results and job.stage_spec.is_generalised:
        metrics = results.get("generalised")
        if not isinstance(metrics, dict) or not all(
            isinstance(value, int | float) and 0 <= value <= 100 for value in metrics.values()
        ):
            raise ManiptError(f"{directory.results} has no valid 'generalised'; restore the file")
    training = get_run_directory(job.training)
    fingerprints = directory.read_fingerprints()
    # An unfinished run has no results, but it belongs in the same table as a finished one.
    names = results.get("extra_inputs", fingerprints.get(EXTRA_INPUTS_FINGERPRINT, "").split())
    if not isinstance(names, list):
        raise ManiptError(f"{directory.results} has no valid 'extra_inputs'; restore the file")
    return RunRecord(
        job,
        directory,
        settings,
        results,
        tuple(dict.fromkeys(list_changes(job, expected))),
        fingerprints,
        training.read_fingerprints() if training.is_run() else None,
        parse_extra_inputs(names, directory.results),
    )
