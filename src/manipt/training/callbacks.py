"""The training loop's callbacks: validation, tests, snapshots and checkpoints."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from manipt.runs.directory import RunDirectory
from manipt.runs.prompts import get_snapshot_name, save_prompts
from manipt.runs.run import Run
from manipt.utils.console import get_logger

from .engine import Engine
from .evaluation import compute_accuracy
from .learner import Learner
from .metrics_log import Metrics, encode_history, write_metrics

logger = get_logger(__name__)

# A GPU can train a small epoch faster than its state is saved, so it saves at most this often.
GPU_SAVE_INTERVAL_SECONDS = 5.0


@dataclass(frozen=True)
class TrainingState:
    """The argument of a callback.

    Attributes:
        run: The run in training.
        directory: Its output directory.
        learner: Its method and optimiser. `learner.epoch` counts the completed epochs, and
            `learner.completed_step_count` of `learner.total_step_count` is the progress.
        history: One row of metrics per completed epoch. A callback may add to the last one.
    """

    run: Run
    directory: RunDirectory
    learner: Learner
    history: list[Metrics]

    @property
    def is_last_epoch(self) -> bool:
        """Whether the final epoch is complete."""
        return bool(self.learner.epoch == self.learner.optim.MAX_EPOCH)


# Called after an epoch or a step. An exception cancels the training, which can resume from the
# checkpoint of an earlier epoch.
Callback = Callable[[TrainingState], None]


def keep_best_epoch(engine: Engine, state: TrainingState) -> None:
    """Score the validation split, and keep the tensors if they are the best so far."""
    score = state.history[-1]["val_accuracy"] = compute_accuracy(state.run, engine, "val")
    logger.info(f"validation: {score:.2f}% after epoch {state.learner.epoch}")
    state.learner.keep_if_best(score)


def record_test_accuracies(measure_accuracies: Callable[[], Metrics], state: TrainingState) -> None:
    """Add the result of `measure_accuracies` to every TRAIN.EVAL_FREQ-th row and the last."""
    if state.learner.epoch % state.run.cfg.TRAIN.EVAL_FREQ == 0 or state.is_last_epoch:
        state.history[-1] |= measure_accuracies()


def save_snapshot(state: TrainingState) -> None:
    """Save the prompts of every TRAIN.CHECKPOINT_FREQ-th epoch, for `--load-epoch`."""
    run, learner = state.run, state.learner
    if learner.epoch % run.cfg.TRAIN.CHECKPOINT_FREQ == 0:
        path = state.directory.path / get_snapshot_name(learner.epoch)
        save_prompts(
            path, run.method, run.cfg, learner.epoch, None, learner.precisions, run.ancestors
        )


class CheckpointWriter:
    """Saves the checkpoint and the metrics in another thread, so the device does not wait.

    Args:
        state: The state before the first remaining epoch.
        executor: Runs the writes, in one thread.
    """

    def __init__(self, state: TrainingState, executor: ThreadPoolExecutor) -> None:
        self._directory = state.directory
        self._executor = executor
        self._interval = (
            GPU_SAVE_INTERVAL_SECONDS if state.run.method.clip.device.type == "cuda" else 0
        )
        self._next_save_time = 0.0
        self._pending: Future[None] = executor.submit(self._write_metrics, list(state.history))

    def __call__(self, state: TrainingState) -> None:
        if time.monotonic() >= self._next_save_time or state.is_last_epoch:
            self.wait_for_write()
            tensors, rows = state.learner.get_state(), list(state.history)
            self._pending = self._executor.submit(self._write_checkpoint, tensors, rows)
            self._next_save_time = time.monotonic() + self._interval

    def wait_for_write(self) -> None:
        """Block until the latest write is complete, and raise its error if it failed."""
        self._pending.result()

    def _write_checkpoint(self, tensors: dict[str, Tensor], rows: list[Metrics]) -> None:
        self._directory.save_state(tensors | encode_history(rows))
        self._write_metrics(rows)

    def _write_metrics(self, rows: list[Metrics]) -> None:
        write_metrics(self._directory.metrics, rows, is_final=False)


@contextmanager
def open_checkpoint_writer(state: TrainingState) -> Iterator[Callback]:
    """Yield a `CheckpointWriter`, and wait for its last write when the block ends."""
    with ThreadPoolExecutor(1) as executor:
        writer = CheckpointWriter(state, executor)
        yield writer
        writer.wait_for_write()
    write_metrics(state.directory.metrics, state.history)
