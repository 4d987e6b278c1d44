"""Each trainer's loss against a value derived from its equation, and ManiPT's lemmas."""

from math import exp, log, sqrt

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from manipt.config.load import override_config
from manipt.method import LabelledFeatures, cosine_distance, unit
from manipt.trainers.manipt import Fusion
from manipt.training.learner import Learner

from .support import make_cfg, make_classes, make_method

X, Y, Z = torch.eye(3)
LABEL = torch.tensor([0])


class FixedImages:
    """One image whose features are chosen by hand."""

    def __init__(self, frozen, prompted=None):
        self.frozen, self._prompted = frozen[None], prompted

    def prompted(self, prompts):
        return self._prompted[None]


def compute_cross_entropy(scale, target_cosine, other_cosine):
    return log(1 + exp(scale * (other_cosine - target_cosine)))


@pytest.fixture
def build_method(clip, monkeypatch):
    monkeypatch.setattr(clip, "scale", 2.0)
    return lambda trainer, **overrides: make_method(
        clip, trainer, make_classes(["a", "b"]), **overrides
    )


@pytest.mark.parametrize(
    ("overrides", "consistency"),
    [
        ({}, (1 - sqrt(0.5)) + (1 - sqrt(0.5)) / 2),
        ({"CONSISTENCY_TEXT": False}, 1 - sqrt(0.5)),
        ({"CONSISTENCY_VISION": False}, (1 - sqrt(0.5)) / 2),
        ({"TARGET": "prompt"}, 1 + 1 / 2),
        ({"DISTANCE": "l1"}, (3 + 2) / 3 + (4 + 2) / 6),
        ({"DISTANCE": "l2"}, (9 + 4) / 3 + (16 + 2) / 6),
    ],
)
def test_manipt_eq_14(build_method, overrides, consistency):
    method = build_method("ManiPT", **overrides)
    method.anchor = method.frozen_text = torch.stack([X, Y])
    # Fused: the image is (X + Y) / sqrt 2, and the classes are X and (Y + Z) / sqrt 2.
    loss = method.loss(FixedImages(3 * X, 2 * Y), LABEL, torch.stack([5 * X, Z]))
    assert loss.item() == pytest.approx(compute_cross_entropy(2, sqrt(0.5), 0.5) + 12 * consistency)


def test_coop_and_kgcoop_and_sparse_kgcoop_eq_7(build_method):
    image, text = FixedImages(X), torch.stack([X + Y, Y])
    expected = compute_cross_entropy(2, sqrt(0.5), 0)
    assert build_method("CoOp").loss(image, LABEL, text).item() == pytest.approx(expected)

    kgcoop, sparse = build_method("KgCoOp"), build_method("SparseKgCoOp", ALPHA=3)
    kgcoop.anchor = sparse.anchor = torch.stack([X, Y])
    gap = (1 - sqrt(0.5)) / 2
    assert kgcoop.loss(image, LABEL, text).item() == pytest.approx(expected + 8 * gap)
    sparse.ctx.data.fill_(-0.25)
    assert sparse.loss(image, LABEL, text).item() == pytest.approx(expected + 3 * gap + 8 * 0.25)


def test_promptsrc_loss(build_method):
    method = build_method("PromptSRC")
    method.anchor = torch.stack([X, Y])
    loss = method.loss(FixedImages(Y, X), LABEL, torch.stack([X, Z]))
    p = 1 / (1 + exp(-2))  # the prompted model gives (p, 1 - p) and the frozen one (1 - p, p)
    divergence = (2 * p - 1) * log(p / (1 - p))
    expected = compute_cross_entropy(2, 1, 0) + 25 * 2 / 6 + 10 * 2 / 3 + divergence / 2
    assert loss.item() == pytest.approx(expected)


def test_coprompt_loss(build_method):
    method = build_method("CoPrompt", W=4)
    method.image_adapter = torch.nn.Identity()
    method.description_features, method.sample_fraction = (
        (torch.stack([Z, X, Z, Y]), torch.tensor([2, 2])),
        0.75,
    )
    loss = method.loss(FixedImages(X + Y, X), LABEL, torch.stack([X, Z]))
    assert loss.item() == pytest.approx(
        compute_cross_entropy(2, 1, 0) + 4 * (1 / 2 + 1 - sqrt(0.5))
    )


def test_sparse_eq_6_keeps_the_largest_entries(build_method):
    dense, sparse = (build_method("SparseKgCoOp", KEEP=keep).class_features() for keep in (1, 0.25))
    assert (sparse != 0).sum(1).tolist() == [16, 16]
    assert torch.allclose(sparse.norm(dim=1), torch.ones(2))
    assert dense[0][sparse[0] == 0].abs().max() <= dense[0][sparse[0] != 0].abs().min()


def test_the_proximal_step_finds_the_minimum_of_eq_7_under_momentum(build_method):
    """For |ctx - c|^2 / 2 + LAMBDA mean|ctx| it is c, soft-thresholded at LAMBDA / size."""
    method, cfg = build_method("SparseKgCoOp", LAMBDA=32), make_cfg("SparseKgCoOp")
    cfg.OPTIM.merge_from_list(["LR", 0.05, "WARMUP_EPOCH", 0, "WEIGHT_DECAY", 0.0])
    target = torch.linspace(-1, 1, 128).view(4, 32)
    method.class_features = lambda: method.ctx + 0
    method.loss = lambda images, labels, ctx: ((ctx - target) ** 2).sum() / 2
    learner = Learner(method, cfg.OPTIM)
    for _ in range(400):
        learner.step([(None, LABEL)], 1)
    assert torch.allclose(method.ctx, F.softshrink(target, 0.25), atol=1e-4)
    assert method.statistics() == {"context_sparsity": 0.25}


def test_promptsrc_ends_on_the_gaussian_average(build_method):
    method, cfg = build_method("PromptSRC", GPA_MEAN=3, GPA_STD=2), make_cfg("PromptSRC")
    learner = Learner(
        method.requires_grad_(False), override_config(cfg, {"OPTIM.MAX_EPOCH": 3}).OPTIM
    )
    for value in (10.0, 20.0, 40.0):
        method.text_prompts.data.fill_(value)
        learner.end_epoch()
    a, b = exp(-4 / 8), exp(-1 / 8)
    assert method.text_prompts[0, 0, 0].item() == pytest.approx(
        (10 * a + 20 * b + 40) / (a + b + 1)
    )


@pytest.mark.parametrize("count", [2, 3])
def test_the_linear_probe_separates_separable_classes(clip, count):
    method = make_method(clip, "LinearProbe", make_classes("abc"[:count]))
    labels = torch.arange(count).repeat(4)
    features = F.one_hot(labels, clip.dim) + 5.0
    method.fit(LabelledFeatures(features, labels), LabelledFeatures(features, labels))
    assert torch.equal(method.logits(features, method.class_features()).argmax(1), labels)


def unit_vectors(rows):
    values = arrays("float64", (rows, 5), elements=st.floats(-1, 1)).map(torch.from_numpy)
    return values.filter(lambda x: x.norm(dim=1).min() > 1e-3).map(unit)


def fuse_features(frozen, prompted):
    assume((frozen + prompted).norm(dim=1).min() > 1e-3)
    return Fusion("additive")(frozen, prompted)


@settings(derandomize=True, deadline=None)
@given(unit_vectors(1), unit_vectors(1))
def test_lemma_4_2_fusion_contracts_towards_the_frozen_feature(frozen, prompted):
    fused = fuse_features(frozen, prompted)
    assert ((fused - frozen) ** 2).sum() <= ((prompted - frozen) ** 2).sum() / 2 + 1e-12


@settings(derandomize=True, deadline=None)
@given(unit_vectors(3), unit_vectors(3), unit_vectors(2), unit_vectors(2), st.floats(0.1, 100))
def test_lemma_4_3_consistency_bounds_the_change_of_logits(frozen, prompted, anchor, text, tau):
    fused, fused_text = fuse_features(frozen, prompted), fuse_features(anchor, text)
    change = tau * (fused @ fused_text.T - frozen @ anchor.T)
    consistency = cosine_distance(fused, frozen) + cosine_distance(fused_text, anchor)
    assert (change**2).sum(1).mean() <= 4 * tau**2 * len(anchor) * consistency + 1e-9
