"""The hooks before the steps (Tip-Adapter) and before each update (ProGrad)."""

import pytest
import torch

from manipt.method import LabelledFeatures, unit
from manipt.models import Images
from manipt.training.learner import Learner

from .processes import run_distributed
from .reference import reference_for
from .support import (
    are_tensors_equal,
    assert_same_run,
    interrupt_training,
    load_prompt_tensors,
    make_cfg,
    make_method,
)


def create_prograd_learner(clip, loss_scale):
    torch.manual_seed(0)
    method = make_method(clip, "ProGrad", LAMBDA=0.8, N_CTX=6)
    method.ctx.data += 0.01 * torch.randn_like(method.ctx)
    learner = Learner(method, make_cfg("ProGrad").OPTIM)
    learner.scaler = torch.amp.GradScaler("cpu", loss_scale)
    return learner


def test_prograd_projects_the_whole_unscaled_gradient(clip, tiny_model):
    pixels = torch.randn(3, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    conflicts = set()
    for label in range(4):
        learner, labels = create_prograd_learner(clip, 1024), torch.full([3], label)
        reference = reference_for(learner.method, tiny_model[1])
        expected, has_conflict = reference.compute_gradient(pixels, labels)
        conflicts.add(has_conflict)
        batches = (Images(clip.vision, micro_batch) for micro_batch in pixels.split(2))
        learner.step(zip(batches, labels.split(2), strict=True), 3)
        assert (learner.method.ctx.grad - expected).abs().max() < 1e-4 * expected.abs().max()
    assert conflicts == {False, True}


def test_overflow_of_the_auxiliary_loss_skips_the_step(clip):
    learner = create_prograd_learner(clip, 1024)
    method, initial_context = learner.method, learner.method.ctx.detach().clone()
    method.auxiliary_loss = lambda images, labels, class_features: 1e38 * class_features.sum()
    learner.step([(Images(clip.vision, torch.randn(2, 3, 224, 224)), torch.arange(2))], 2)
    assert torch.equal(method.ctx, initial_context)
    assert learner.scaler.get_scale() == 512


@torch.no_grad()
def test_tip_adapter_search_matches_the_reference(clip, tiny_model):
    method = make_method(clip, "TipAdapter")
    labels = method.cache_labels.repeat(5)
    noise = torch.randn(len(labels), clip.dim, generator=torch.Generator().manual_seed(1))
    val = LabelledFeatures(method.cache_keys.repeat(5, 1) + 0.3 * noise, labels)
    expected = reference_for(method, tiny_model[1]).search(*val)
    method.fit(val, val)
    assert (method.alpha.item(), method.beta.item()) == pytest.approx(expected, rel=1e-5)
    assert min(expected) > 0.1


def test_tip_adapter_f_starts_from_the_cache_and_resumes(train, monkeypatch):
    two_crops = {"TRAINER.TIP_ADAPTER.AUGMENT_EPOCHS": 2}
    cache, centre = (
        load_prompt_tensors(train("TipAdapter", name, (), settings))["cache_keys"]
        for name, settings in (("a", two_crops), ("b", {"TRAINER.TIP_ADAPTER.AUGMENT_EPOCHS": 0}))
    )
    assert torch.allclose(cache, unit(cache))
    assert 0 < (cache - centre).abs().max() < 0.1
    tuned = load_prompt_tensors(train("TipAdapterF", "whole", (), two_crops))
    assert 0 < (tuned["cache_keys"] - cache).abs().max() < 6 * 0.001  # six steps of Adam
    interrupt_training(monkeypatch, lambda: train("TipAdapterF", settings=two_crops), epoch=2)
    assert are_tensors_equal(load_prompt_tensors(train("TipAdapterF", settings=two_crops)), tuned)


@pytest.mark.parametrize(
    ("trainer", "settings"),
    [
        ("ProGrad", {"TRAINER.PROGRAD.N_CTX": 6, "OPTIM.LR": 1e-5}),
        ("TPT", {"TRAINER.TPT.VIEWS": 3}),
    ],
)
def test_two_processes_give_the_run_of_one(
    train, build_train_arguments, tmp_path, trainer, settings
):
    run_distributed(build_train_arguments(trainer, "two", (), settings), tmp_path)
    assert_same_run(tmp_path / "two", train(trainer, "one", (), settings))
