"""Adapters for TensorBoard, Weights & Biases and MLflow. Each imports its library when created."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import yaml
from filelock import FileLock

from manipt.config.load import FlatConfig
from manipt.runs.directory import EVENTS_SUFFIX, RunDirectory
from manipt.utils.files import get_cache_directory

from .metrics_log import Metrics

DEFAULT_PROJECT = "manipt"


@dataclass(frozen=True)
class TrackedRun:
    """What a tracker is told about a run when it starts.

    Attributes:
        directory: The run's directory.
        name: Its display name.
        group: The name that it shares with its other seeds.
        settings: Its settings, by dotted key.
    """

    directory: RunDirectory
    name: str
    group: str
    settings: FlatConfig


class Tracker(Protocol):
    """One run in an experiment tracker.

    Attributes:
        run_id: The identifier with which a later process continues it, or "" if none is needed.
        last_epoch: The last epoch that it had when it was opened.
    """

    run_id: str
    last_epoch: int

    def log_epochs(self, epochs: Sequence[tuple[int, Metrics]]) -> None:
        """Add the metrics of each numbered epoch to the curves."""

    def log_results(self, metrics: Metrics) -> None:
        """Record the final `metrics`."""

    def close(self, is_complete: bool) -> None:
        """Flush the run, and mark it as finished if `is_complete`, or else as interrupted."""


class TensorBoardTracker:
    """Writes events into the run's directory, in place of those of an earlier attempt."""

    def __init__(self, run: TrackedRun, run_id: str) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.run_id, self.last_epoch = "", 0
        for stale_file in run.directory.list_event_files():
            stale_file.unlink()
        self._settings = {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in run.settings.items()
        }
        self._writer = SummaryWriter(str(run.directory.tensorboard), filename_suffix=EVENTS_SUFFIX)
        lines = yaml.safe_dump(self._settings, default_flow_style=None).splitlines()
        self._writer.add_text("settings", "\n".join(f"    {line}" for line in lines))

    def log_epochs(self, epochs: Sequence[tuple[int, Metrics]]) -> None:
        """Add one scalar per metric and epoch."""
        for epoch, metrics in epochs:
            for name, value in metrics.items():
                self._writer.add_scalar(name, value, epoch)
        self._writer.flush()

    def log_results(self, metrics: Metrics) -> None:
        """Add `metrics` as scalars, and with the settings to the HParams dashboard."""
        from torch.utils.tensorboard.summary import hparams

        settings = {k: str(v) if isinstance(v, list) else v for k, v in self._settings.items()}
        # `add_hparams` would start a second run in a subdirectory.
        for summary in hparams(settings, metrics):
            self._writer._get_file_writer().add_summary(summary)
        self.log_epochs([(0, metrics)])

    def close(self, is_complete: bool) -> None:
        """Close the event file."""
        self._writer.close()


class WandbTracker:
    """A W&B run that is separate from `wandb.run`. W&B's environment variables configure it."""

    def __init__(self, run: TrackedRun, run_id: str) -> None:
        import wandb

        defaults = wandb.setup().settings
        self._run = wandb.init(
            project=defaults.project or DEFAULT_PROJECT,
            name=defaults.run_name or run.name,
            group=defaults.run_group or run.group,
            config=run.settings,
            id=run_id or None,
            resume="allow" if run_id else None,
            allow_val_change=True,  # Paths and worker counts may change when a run resumes.
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
        # An offline run cannot resume, so it starts at step 0 and gets all epochs again.
        self.run_id, self.last_epoch = self._run.id, self._run.step - 1

    def log_epochs(self, epochs: Sequence[tuple[int, Metrics]]) -> None:
        """Add one step per epoch."""
        for epoch, metrics in epochs:
            self._run.log(metrics, step=epoch, commit=True)

    def log_results(self, metrics: Metrics) -> None:
        """Add `metrics` to the run's summary."""
        self._run.summary.update(metrics)

    def close(self, is_complete: bool) -> None:
        """Finish the run."""
        self._run.finish(exit_code=0 if is_complete else 1)


class MlflowTracker:
    """An MLflow run that is separate from the active run, in MLflow's configured store."""

    def __init__(self, run: TrackedRun, run_id: str) -> None:
        from mlflow import MlflowClient, MlflowException
        from mlflow.entities import Param

        experiment_name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or DEFAULT_PROJECT
        get_cache_directory().mkdir(parents=True, exist_ok=True)
        # Concurrent jobs must not create the database's tables or the experiment twice.
        with FileLock(get_cache_directory() / "mlflow.lock"):
            self._client = client = MlflowClient()
            experiment = client.get_experiment_by_name(experiment_name)
            experiment_id = (
                experiment.experiment_id
                if experiment
                else client.create_experiment(experiment_name)
            )
        self.run_id, self.last_epoch = "", 0
        with suppress(MlflowException):  # The run may be deleted, or be in another store.
            if run_id and client.get_run(run_id).info.lifecycle_stage == "active":
                history = client.get_metric_history(run_id, "epoch/lr")
                client.update_run(run_id, status="RUNNING")
                self.run_id = run_id
                self.last_epoch = max((metric.step for metric in history), default=0)
        if not self.run_id:
            created = client.create_run(experiment_id, tags={"group": run.group}, run_name=run.name)
            self.run_id = created.info.run_id
            parameters = [Param(key, str(value)) for key, value in run.settings.items()]
            client.log_batch(self.run_id, params=parameters, synchronous=True)

    def log_epochs(self, epochs: Sequence[tuple[int, Metrics]]) -> None:
        """Log the metrics in one batch. Characters that MLflow rejects become underscores."""
        from mlflow.entities import Metric

        timestamp = int(time.time() * 1000)
        batch = [
            Metric(re.sub(r"[^\w\-. /]", "_", name), value, timestamp, epoch)
            for epoch, metrics in epochs
            for name, value in metrics.items()
        ]
        self._client.log_batch(self.run_id, metrics=batch, synchronous=True)

    def log_results(self, metrics: Metrics) -> None:
        """Log `metrics` at step 0."""
        self.log_epochs([(0, metrics)])

    def close(self, is_complete: bool) -> None:
        """Set the run's status."""
        self._client.set_terminated(self.run_id, "FINISHED" if is_complete else "KILLED")


# Each takes the run, and the identifier of its earlier attempt or "". Each name is also an extra.
TRACKERS: dict[str, Callable[[TrackedRun, str], Tracker]] = {
    "tensorboard": TensorBoardTracker,
    "wandb": WandbTracker,
    "mlflow": MlflowTracker,
}
