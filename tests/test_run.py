"""A run records the settings and scores that it computed with."""

from concurrent.futures import CancelledError

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.amp import GradScaler

import manipt
from manipt.config.load import read_yaml
from manipt.method import METHODS, register
from manipt.runs.commit import LOCK_FILE
from manipt.runs.prompts import read_tensors, write_tensors
from manipt.runs.run import prepare_run
from manipt.runs.settings import configure
from manipt.trainers.coop import CoOp
from manipt.training.engine import BuiltinEngine
from manipt.training.execute import execute
from manipt.training.learner import Learner
from manipt.training.metrics_log import read_metrics

from .support import load_prompt_tensors, make_cfg, make_method, read_run_results


@pytest.mark.parametrize("first_classes", ["all", "new"])
@pytest.mark.parametrize("records_ancestors", [True, False])
def test_new_classes_that_an_ancestor_trained_on_are_rejected(
    train, evaluate, assert_cli_error, first_classes, records_ancestors
):
    first = train("CoOp", "first", settings={"DATASET.SUBSAMPLE_CLASSES": first_classes})
    second = train("CoOp", "second", settings={"MODEL.INIT_WEIGHTS": first, "TRAIN.EVAL_FREQ": 3})
    assert "new_accuracy" not in read_metrics(second / "metrics.csv")[-1]
    if records_ancestors:
        (first / "prompts.safetensors").unlink()
    else:  # as in release 0.2.0
        parameters, metadata = read_tensors(second / "prompts.safetensors")
        del metadata["ancestors"]
        write_tensors(second / "prompts.safetensors", parameters, metadata)
    third = train("CoOp", "third", settings={"MODEL.INIT_WEIGHTS": second})
    for run in (second, third):
        assert_cli_error(lambda run=run: evaluate(run, "CoOp"), f"on {first_classes} and then base")


def test_a_test_never_records_a_head_that_it_did_not_use(train, evaluate, assert_cli_error):
    run = train("CoOp")
    assert_cli_error(
        lambda: evaluate(run, "CoOp", settings={"MODEL.KERNEL_HEAD": True}), "no kernel head"
    )


def test_load_epoch_includes_the_head_or_is_rejected(train, evaluate, assert_cli_error):
    run = train("CoOp", settings={"MODEL.KERNEL_HEAD": True, "TRAIN.CHECKPOINT_FREQ": 1})
    base = {"DATASET.SUBSAMPLE_CLASSES": "base"}
    last = evaluate(run, "CoOp", "last", ["--load-epoch", 3], base)
    assert (last / "predictions.csv").read_text() == (run / "predictions.csv").read_text()
    assert_cli_error(
        lambda: evaluate(run, "CoOp", "early", ["--load-epoch", 2], base), "no kernel head"
    )
    without_head = base | {"MODEL.KERNEL_HEAD": False}
    assert_cli_error(lambda: evaluate(run, "CoOp", "plain", (), without_head), "has a kernel head")


@pytest.fixture
def custom_methods(monkeypatch):
    monkeypatch.setattr(METHODS, "_entries", METHODS.get_entries())

    @register
    class TiedWeights(CoOp):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.first, self.second = (nn.Linear(self.clip.dim, self.clip.dim) for _ in range(2))
            self.second.weight = self.first.weight

        def image_features(self, images):
            return self.second(self.first(images.frozen))

    @register
    class FunctionalDropout(CoOp):
        def image_features(self, images):
            return F.dropout(images.frozen, 0.5, self.training)


def test_tied_weights_are_saved_and_loaded(custom_methods, train):
    run = train("TiedWeights")
    method = manipt.load(run).method
    assert method.second.weight is method.first.weight
    assert torch.equal(method.first.weight, load_prompt_tensors(run)["second.weight"])


@pytest.mark.parametrize("trainer", ["CLIPLoRA", "FunctionalDropout"])
def test_micro_batch_is_a_setting_of_a_method_with_dropout(
    custom_methods, train, assert_cli_error, trainer
):
    train(trainer, settings={"DATALOADER.MICRO_BATCH": 2})
    other = {"DATALOADER.MICRO_BATCH": 3}
    assert_cli_error(lambda: train(trainer, settings=other), "DATALOADER.MICRO_BATCH 2, not 3")


def test_micro_batch_may_change_without_dropout(train):
    train("CLIPLoRA", settings={"TRAINER.CLIP_LORA.DROPOUT": 0, "DATALOADER.MICRO_BATCH": 2})
    run = train("CLIPLoRA", settings={"TRAINER.CLIP_LORA.DROPOUT": 0, "DATALOADER.MICRO_BATCH": 3})
    assert read_yaml(run / "config.yaml")["DATALOADER.MICRO_BATCH"] == 2


def test_a_run_starts_on_a_file_system_without_flock(train, monkeypatch):
    """There, filelock falls back to a lock file that names its holder."""
    from filelock import SoftFileLock

    monkeypatch.setattr("manipt.runs.commit.FileLock", SoftFileLock)
    run = train("CoOp")
    assert read_run_results(run)["total"] == 9
    assert not (run / LOCK_FILE).exists()


def test_callbacks_run_each_epoch_and_can_cancel_training(tiny_model, root, tmp_path):
    settings = {"TRAINER.NAME": "CoOp", "DATASET.NAME": "EuroSAT", "DATASET.NUM_SHOTS": 2}
    settings |= {"DATASET.ROOT": str(root), "MODEL.BACKBONE.NAME": str(tiny_model[0])}
    cfg = configure(settings | {"OPTIM.MAX_EPOCH": 3, "OUTPUT_DIR": str(tmp_path / "run")})
    epochs = []

    def cancel_once(state):
        epochs.append(state.history[-1]["epoch"])
        if epochs == [1, 2]:
            raise CancelledError

    run = prepare_run(cfg)
    with pytest.raises(CancelledError):
        execute(run, BuiltinEngine(run), [cancel_once])
    run = prepare_run(cfg)
    assert execute(run, BuiltinEngine(run), [cancel_once])["total"] == 18
    assert epochs == [1, 2, 2, 3]


def test_a_process_without_images_steps_with_loss_scaling(clip, monkeypatch):
    """Under torchrun it has only the other processes' gradients, and never scales a loss."""
    method = make_method(clip, "CoOp")
    monkeypatch.setattr(
        "manipt.training.learner.GradScaler", lambda *args, enabled: GradScaler(*args)
    )
    learner = Learner(method, make_cfg("CoOp").OPTIM)
    initial = [parameter.clone() for parameter in method.parameters()]

    def add_other_gradients(parameters, loss):
        for parameter in parameters:
            parameter.grad = torch.full_like(parameter, 1e4)
        return loss

    monkeypatch.setattr("manipt.utils.distributed.sum_gradients", add_other_gradients)
    learner.step([], 1)
    assert not any(map(torch.equal, initial, method.parameters(), strict=True))
