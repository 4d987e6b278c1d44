"""The epoch loop: the engine takes the steps, and callbacks do everything else."""

import time
from collections.abc import Sequence
from contextlib import closing
from functools import partial

from manipt.runs.directory import RunDirectory
from manipt.runs.run import Run
from manipt.utils.console import get_logger
from manipt.utils.seeds import use_deterministic_algorithms

from .callbacks import Callback, TrainingState, open_checkpoint_writer
from .engine import Engine
from .learner import Learner
from .metrics_log import decode_history
from .optim import resolve_schedule

logger = get_logger(__name__)


def train_epochs(
    run: Run,
    engine: Engine,
    directory: RunDirectory,
    callbacks: Sequence[Callback] = (),
    on_step: Callback | None = None,
) -> Learner:
    """Train the remaining epochs of `run`, from the checkpoint in `directory` if there is one.

    Args:
        run: The run to train.
        engine: Takes the steps of each epoch.
        directory: The claimed output directory.
        callbacks: Called in order after each epoch, before its checkpoint is saved.
        on_step: Called after each optimiser step.

    Returns:
        The learner after its last epoch.
    """
    method = run.method
    image_count = len(run.data.get_images(run.epoch_split))
    optim, step_count = resolve_schedule(run.cfg, image_count, len(method.classes))
    learner = Learner(method, optim, step_count)
    state = TrainingState(run, directory, learner, history=[])
    if on_step:
        learner.on_step = partial(on_step, state)
    if directory.checkpoint.exists():
        tensors = directory.read_state()
        learner.load_state(tensors)
        state.history.extend(decode_history(tensors))
        logger.info(f"Resuming after epoch {learner.epoch}")

    with (
        use_deterministic_algorithms(strict=method.clip.device.type != "mps"),
        open_checkpoint_writer(state) as save_checkpoint,
        closing(engine.iterate_epochs(learner)) as epochs,  # type: ignore[type-var]
    ):
        start_time = time.monotonic()
        for _ in epochs:
            row = {
                "epoch": learner.epoch + 1,
                "lr": learner.learning_rate,
                **learner.pop_epoch_metrics(),
            }
            row["seconds"] = round(time.monotonic() - start_time, 3)
            learner.end_epoch()
            state.history.append(method.statistics() | row)
            for callback in (*callbacks, save_checkpoint):
                callback(state)
            start_time = time.monotonic()
    return learner
