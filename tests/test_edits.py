"""Tests of edits against open_clip, and of their training."""

import copy

import pytest
import torch
from torch import nn

import manipt
from manipt.method import (
    METHODS,
    Adapter,
    Images,
    LoRA,
    Method,
    Probe,
    TunedNorm,
    register,
)
from manipt.models import text_tower
from manipt.training.learner import Learner

from . import reference
from .support import are_tensors_equal, load_prompt_tensors, make_cfg, make_method, read_run_results
from .test_towers import assert_equal

PIXELS = torch.randn(2, 3, 224, 224, generator=torch.Generator())
SENTENCES = ["a red thing.", "a very pale blue thing."]
CoOp = METHODS["CoOp"]


@pytest.fixture(autouse=True)
def isolate_registry(monkeypatch):
    monkeypatch.setattr(METHODS, "_entries", METHODS.get_entries())


def perturb_edits(edits):
    edits = nn.ModuleDict(edits)
    for parameter in edits.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return edits


def merge_edits(model, edits):
    """Return a copy of open_clip's `model` with `edits` merged into its weights."""
    model = copy.deepcopy(model)
    for name, edit in edits.items():
        tower, *layer, role = name.split("/")
        module = model.visual if tower == "vision" else model
        module = module.transformer.resblocks[int(layer[0])] if layer else module
        if isinstance(edit, TunedNorm):
            getattr(module, role).load_state_dict(edit.state_dict())
            continue
        update = edit.scale * (edit.up.weight @ edit.down.weight).detach()
        if role in "qkv":
            module.attn.in_proj_weight.chunk(3)["qkv".index(role)].add_(update)
        else:
            {"out": module.attn.out_proj, "up": module.mlp.c_fc, "down": module.mlp.c_proj}[
                role
            ].weight.add_(update)
    return model


def create_all_edits(clip):
    edits = {}
    for tower in (clip.text, clip.vision):
        linear = tower.layers("q", "k", "v", "out", "up", "down")
        edits |= {name: LoRA(layer, 2, 0.5) for name, layer in linear.items()}
        edits |= {name: TunedNorm(layer) for name, layer in tower.layers().items() if "ln_" in name}
    return perturb_edits(edits)


def encode_text(clip, **options):
    return clip.text(clip.text.prepare(list(map(clip.text.tokenize, SENTENCES))), **options)


def test_edits_equal_merged_weights_and_apply_to_one_call(clip, tiny_model):
    edits, images, prompts = (
        create_all_edits(clip),
        Images(clip.vision, PIXELS),
        torch.randn(2, 3, 48),
    )
    model, tokens = merge_edits(tiny_model[1], edits), reference.open_clip.tokenize(SENTENCES)
    assert_equal(images.prompted(prompts, edits), reference.encode_image(model, PIXELS, prompts))
    assert_equal(encode_text(clip, edits=edits), model.encode_text(tokens))
    assert_equal(images.frozen, tiny_model[1].encode_image(PIXELS))
    assert_equal(encode_text(clip), tiny_model[1].encode_text(tokens))
    clip.weights_guard.check(values=True)


def test_adapter_is_initially_the_identity_on_any_linear_layer(clip):
    layers = clip.vision.layers("patches", "down", "projection")
    edits = nn.ModuleDict({name: Adapter(layer, 4) for name, layer in layers.items()})
    images = Images(clip.vision, PIXELS)
    assert_equal(features := images.prompted(edits=edits), images.frozen)
    features.sum().backward()
    assert all(edit.up.weight.grad.abs().max() > 0 for edit in edits.values())


def test_recomputation_keeps_the_gradients_of_edits(clip, monkeypatch):
    edits = perturb_edits({name: LoRA(layer, 2) for name, layer in clip.text.layers("v").items()})
    expected_gradients = torch.autograd.grad(
        encode_text(clip, edits=edits).square().sum(), list(edits.parameters())
    )
    monkeypatch.setattr(text_tower, "CHECKPOINT_THRESHOLD_TOKENS", 1)
    encode_text(clip, edits=edits).square().sum().backward()
    for parameter, expected in zip(edits.parameters(), expected_gradients, strict=True):
        assert_equal(parameter.grad, expected)


def test_parameters_without_gradient_are_reported(train, assert_cli_error):
    @register
    class UnusedParameters(CoOp):
        def __init__(self, clip, classes, settings):
            super().__init__(clip, classes, settings)
            self.unused = nn.Linear(2, 2)

    assert_cli_error(
        lambda: train("UnusedParameters"), "unused.weight, unused.bias get no gradient"
    )


def test_pixels_are_decoded_on_cache_hit_if_prompts_vision_is_not_declared(train):
    @register
    class UndeclaredVision(METHODS["IVLP"]):
        prompts_vision = Method.prompts_vision

    declared, undeclared = train("IVLP", "declared"), train("UndeclaredVision")
    assert are_tensors_equal(load_prompt_tensors(undeclared), load_prompt_tensors(declared))
    assert read_run_results(undeclared)["per_class"] == read_run_results(declared)["per_class"]


def test_parameter_groups_scale_the_schedule_by_their_learning_rate(clip):
    method, optim = make_method(clip, "IVLP"), make_cfg("IVLP").OPTIM
    method.parameter_groups = lambda: [
        {"params": [method.vision_prompts], "lr": 10 * optim.LR, "weight_decay": 0}
    ]
    learner, before = Learner(method, optim), copy.deepcopy(method.state_dict())
    learner.epoch = 5
    learner.step([(Images(clip.vision, PIXELS), torch.arange(2))], 2)
    for name, factor, decay in (("text_prompts", 1, optim.WEIGHT_DECAY), ("vision_prompts", 10, 0)):
        parameter = getattr(method, name)
        step = factor * learner.learning_rate * (parameter.grad + decay * before[name])
        assert torch.allclose(before[name] - parameter, step, atol=1e-7)
    resumed = Learner(method, optim)
    resumed.load_state(learner.get_state())
    assert are_tensors_equal(resumed.get_state(), learner.get_state())


def test_closed_form_fit_runs_after_gradient_training(train, root):
    @register
    class TunedThenSolved(Probe, CoOp):
        takes_steps, uses_validation = True, False

        def __init__(self, clip, classes, settings):
            super().__init__(clip, classes, settings)
            edits = {
                name: TunedNorm(layer) for name, layer in clip.vision.layers("ln_post").items()
            }
            self.edits = nn.ModuleDict(edits)
            self.register_buffer("means", torch.zeros(len(classes), clip.dim))

        def image_features(self, images):
            return images.prompted(edits=self.edits)

        def fit(self, train, val):
            self.means.index_add_(0, train.labels, torch.nn.functional.normalize(train.features))

    run = train("TunedThenSolved")
    saved, model = load_prompt_tensors(run), manipt.load(run)
    assert not torch.equal(
        saved["edits.vision/ln_post.bias"], model.method.clip.vision.ln_post.bias
    )
    paths = [root / "eurosat/2750" / p for p in (run / "train_images.txt").read_text().split()]
    assert torch.allclose(saved["means"].sum(0), model.embed(paths).sum(0), atol=1e-2)
