"""The training loop's per-step callback."""

from concurrent.futures import CancelledError

import pytest

from manipt.runs.run import prepare_run
from manipt.runs.settings import configure
from manipt.training.engine import BuiltinEngine
from manipt.training.execute import execute

from .support import are_tensors_equal, load_prompt_tensors


def test_on_step_reports_progress_and_cancels_within_an_epoch(tiny_model, root, tmp_path):
    settings = {"TRAINER.NAME": "CoOp", "DATASET.NAME": "EuroSAT", "DATASET.NUM_SHOTS": 1}
    settings |= {"DATASET.ROOT": str(root), "MODEL.BACKBONE.NAME": str(tiny_model[0]), "SEED": 1}
    settings |= {"OPTIM.MAX_EPOCH": 2, "DATALOADER.TRAIN_X.BATCH_SIZE": 3}
    progress = []

    def cancel_once(state):
        progress.append((state.learner.completed_step_count, state.learner.total_step_count))
        if len(progress) == 3:
            raise CancelledError

    def execute_run(name, on_step=None):
        run = prepare_run(configure(settings | {"OUTPUT_DIR": str(tmp_path / name)}))
        execute(run, BuiltinEngine(run), on_step=on_step)
        return load_prompt_tensors(tmp_path / name)

    with pytest.raises(CancelledError):
        execute_run("resumed", cancel_once)
    assert are_tensors_equal(execute_run("resumed", cancel_once), execute_run("uninterrupted"))
    assert progress == [(1, 4), (2, 4), (3, 4), (3, 4), (4, 4)]
