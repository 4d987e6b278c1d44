"""Training in two processes gives the result of one."""

import pytest

from .processes import run_distributed
from .support import assert_same_run, create_fp32_settings, interrupt_training, read_run_results


@pytest.mark.parametrize(("trainer", "batch_size"), [("PromptSRC", 5), ("CoCoOp", 1)])
def test_two_processes_resume_to_the_single_process_result(
    train, build_train_arguments, tmp_path, monkeypatch, trainer, batch_size
):
    """The shards are uneven: 3 and 2 training images, or 1 and none, and 5 and 4 test images."""
    settings = {"DATALOADER.TRAIN_X.BATCH_SIZE": batch_size, "DATALOADER.MICRO_BATCH": 2}
    settings |= create_fp32_settings(trainer)
    expected = train(trainer, "expected", settings=settings)
    interrupt_training(monkeypatch, lambda: train(trainer, settings=settings), epoch=2)
    output = run_distributed(build_train_arguments(trainer, settings=settings), tmp_path)
    run = expected.with_name("run")
    assert (read_run_results(run)["processes"], read_run_results(run)["total"]) == (2, 9)
    assert output.count("=> result") == (run / "log.txt").read_text().count("=> result") == 1
    assert_same_run(run, expected)
