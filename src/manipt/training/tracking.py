"""The callback that sends a run's settings, curves and results to experiment trackers."""

import json
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from manipt.config.load import flatten_config
from manipt.runs.commit import STAGING_DIRECTORY
from manipt.runs.directory import RunDirectory
from manipt.runs.run import Run
from manipt.utils import distributed
from manipt.utils.errors import ManiptError, ManiptWarning, format_one_line, require_extra
from manipt.utils.files import read_json
from manipt.utils.ownership import is_owned, is_writable, write_owned_file

from .callbacks import TrainingState
from .metrics_log import Metrics, read_metrics
from .trackers import TRACKERS, TrackedRun, Tracker

TRACKERS_FILE = "trackers.json"
FINAL_METRICS = ("accuracy", "macro_f1", "calibration_error", "val_accuracy")
# A GPU can train a small epoch faster than a server answers, so epochs are sent in batches.
SEND_INTERVAL_SECONDS = 2.0


class TrackingCallback:
    """Sends each epoch to each tracker once, also across the attempts of a resumed run.

    A tracker that fails after its start is dropped with a warning, and the training continues.

    Args:
        run: The run to track.
        directory: Its acquired directory, whose TRACKERS_FILE holds the trackers' run identifiers.
    """

    def __init__(self, run: Run, directory: RunDirectory) -> None:
        self._run = run
        self._directory = directory
        self._path = directory.path / TRACKERS_FILE
        self._records: dict[str, Any] = read_json(self._path) if is_owned(self._path) else {}
        self._trackers: dict[str, Tracker] = {}
        self._history: Sequence[Metrics] = ()
        self._sent_row_count = 0
        self._next_send_time = 0.0

    def start(self) -> None:
        """Open the trackers of TRAIN.TRACKERS, and TensorBoard for curves if it is installed.

        Raises:
            ManiptError: If a tracker of TRAIN.TRACKERS is not installed or cannot start.
        """
        run, directory = self._run, self._directory
        is_finished = directory.results.exists()
        for name in dict.fromkeys(run.cfg.TRAIN.TRACKERS):
            record = self._records.get(name, {})
            if is_finished and record.get("is_complete"):
                continue
            try:
                with require_extra(name):
                    tracker = TRACKERS[name](self._describe_run(), record.get("run_id", ""))
            except ManiptError:
                raise
            except Exception as error:  # Each library has its own exception types.
                raise ManiptError(
                    f"cannot start {name} ({format_one_line(error)}); configure it, or remove it "
                    "from TRAIN.TRACKERS"
                ) from error
            self._trackers[name] = tracker
            self._save_record(name, is_complete=False)
        has_curves = run.training and run.method.learns and run.method.takes_steps
        is_implicit = has_curves and not is_finished and "tensorboard" not in self._trackers
        if is_implicit and directory.can_write_event_files():
            with suppress(ImportError):
                self._trackers["tensorboard"] = TRACKERS["tensorboard"](self._describe_run(), "")

    def __call__(self, state: TrainingState) -> None:
        self._history = state.history
        if time.monotonic() >= self._next_send_time or state.is_last_epoch:
            self._send_epochs()

    def finish(self, results: Mapping[str, Any] | None) -> None:
        """Send the remaining epochs and the content of results.json, and close the trackers."""
        if self._trackers and not self._history and self._directory.metrics.exists():
            self._history = read_metrics(self._directory.metrics)  # of an earlier attempt
        self._send_epochs()
        results = results or {}
        metrics = {f"final/{name}": results[name] for name in FINAL_METRICS if name in results}
        metrics |= {f"final/{k}": v for k, v in results.get("generalised", {}).items()}
        for name, tracker in list(self._trackers.items()):
            with self._drop_on_error(name):
                tracker.log_results(metrics)
                tracker.close(is_complete=True)
                self._save_record(name, is_complete=bool(results))
                del self._trackers[name]

    def abort(self) -> None:
        """Send the remaining epochs, and close any open tracker as interrupted."""
        self._send_epochs()
        for name, tracker in list(self._trackers.items()):
            with self._drop_on_error(name):
                tracker.close(is_complete=False)

    def _describe_run(self) -> TrackedRun:
        cfg = self._run.cfg
        output = Path(cfg.OUTPUT_DIR)
        settings = flatten_config(cfg) | {
            "OUTPUT_DIR": str(output.parent if output.name == STAGING_DIRECTORY else output),
            "extra_inputs": " ".join(self._run.extra_inputs),
        }
        dataset = cfg.DATASET
        shots = f"{dataset.NUM_SHOTS}shots" if dataset.NUM_SHOTS > 0 else ""
        parts = cfg.TRAINER.NAME, dataset.NAME, dataset.SUBSAMPLE_CLASSES, shots
        group = "-".join(filter(None, [*parts, *self._run.extra_inputs]))
        return TrackedRun(self._directory, f"{group}-seed{cfg.SEED}", group, settings)

    def _send_epochs(self) -> None:
        epochs = [
            (int(row["epoch"]), {f"epoch/{k}": v for k, v in row.items() if k != "epoch"})
            for row in self._history[self._sent_row_count :]
        ]
        self._sent_row_count += len(epochs)
        for name, tracker in list(self._trackers.items()):
            new_epochs = [(epoch, row) for epoch, row in epochs if epoch > tracker.last_epoch]
            if new_epochs:
                with self._drop_on_error(name):
                    tracker.log_epochs(new_epochs)
        self._next_send_time = time.monotonic() + SEND_INTERVAL_SECONDS

    def _save_record(self, name: str, is_complete: bool) -> None:
        run_id = self._trackers[name].run_id
        if run_id and is_writable(self._path):
            self._records[name] = {"run_id": run_id, "is_complete": is_complete}
            write_owned_file(self._path, json.dumps(self._records, indent=2) + "\n")

    @contextmanager
    def _drop_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            with suppress(Exception):
                self._trackers.pop(name).close(is_complete=False)
            warnings.warn(
                f"{name} failed ({format_one_line(error)}); the run continues without it, and "
                "repeating the finished run sends the rest",
                ManiptWarning,
                stacklevel=1,
            )


@contextmanager
def open_tracking(run: Run, directory: RunDirectory) -> Iterator[TrackingCallback]:
    """Yield the callback of a run, whose `finish` the block must call. Only rank 0 tracks.

    Args:
        run: The run to track.
        directory: Its acquired directory.
    """
    callback = TrackingCallback(run, directory)
    try:
        if distributed.get_rank() == 0:
            callback.start()
        yield callback
    finally:
        callback.abort()
