"""Prompts load only into a compatible method, backbone and class set."""

import torch

from manipt.runs.prompts import read_tensors, write_tensors

from .support import are_tensors_equal, load_prompt_tensors, write_tiny_clip


def test_eval_only_requires_a_model_directory(train, assert_cli_error, tmp_path):
    assert_cli_error(lambda: train("CoOp", flags=["--eval-only"]), "--model-dir")
    assert not (tmp_path / "run").exists()


def test_incompatible_prompts_are_rejected(train, evaluate, assert_cli_error, tmp_path):
    run = train("CoOp")
    assert_cli_error(lambda: evaluate(run, "CoCoOp"), "holds CoOp prompts")
    front = {"TRAINER.COOP.CLASS_TOKEN_POSITION": "front"}
    assert_cli_error(lambda: evaluate(run, "CoOp", settings=front), "CLASS_TOKEN_POSITION 'end'")
    write_tiny_clip(other := tmp_path / "other", seed=1)
    assert_cli_error(lambda: evaluate(run, "CoOp", flags=["--backbone", other]), "other weights")
    parameters, metadata = read_tensors(path := run / "prompts.safetensors")
    write_tensors(path, {**parameters, "extra": torch.ones(1)}, metadata)
    assert_cli_error(lambda: evaluate(run, "CoOp"), "extra is [1] there and absent here")
    shallow_run = train(directory="shallow", settings={"TRAINER.MANIPT.PROMPT_DEPTH_TEXT": 1})
    deeper = {"TRAINER.MANIPT.PROMPT_DEPTH_TEXT": 2}
    assert_cli_error(lambda: evaluate(shallow_run, settings=deeper), "PROMPT_DEPTH_TEXT 1")
    assert not (tmp_path / "new").exists()


def test_class_specific_context_is_rejected_for_equally_many_new_classes(
    train, evaluate, assert_cli_error
):
    settings = {"TRAINER.COOP.CSC": True, "TRAINER.COOP.CTX_INIT": ""}
    run = train("CoOp", settings=settings)
    assert_cli_error(lambda: evaluate(run, "CoOp", settings=settings), "class-specific")


def test_initial_weights_load_completely_or_are_rejected(train, assert_cli_error):
    settings = {"MODEL.INIT_WEIGHTS": (run := train("CoOp"))}
    assert_cli_error(lambda: train("CoCoOp", "other", settings=settings), "holds CoOp")
    unchanged_run = train(
        "CoOp", "still", settings=settings | {"OPTIM.LR": 0, "OPTIM.WARMUP_EPOCH": 0}
    )
    assert are_tensors_equal(load_prompt_tensors(unchanged_run), load_prompt_tensors(run))
