"""Gradient accumulation over micro-batches, and non-finite losses."""

import pytest

from .support import assert_same_run, create_fp32_settings


def test_micro_batch_size_does_not_change_the_result(train):
    fp32 = create_fp32_settings("MaPLe")
    expected, single = (
        train("MaPLe", str(n), settings=fp32 | {"DATALOADER.MICRO_BATCH": n}) for n in (6, 1)
    )
    assert_same_run(single, expected)


@pytest.mark.parametrize("trainer", ["CoOp", "CoCoOp", "MaPLe", "PromptSRC"])
def test_non_finite_loss_error_names_the_step(train, assert_cli_error, tmp_path, trainer):
    settings = {"OPTIM.LR": 1e38, "OPTIM.WARMUP_EPOCH": 0}
    assert_cli_error(lambda: train(trainer, settings=settings), "not finite at epoch 1, step 2")
    assert not any((tmp_path / "run").glob("*.safetensors"))
