"""Tests of half precision, and of how a run records it."""

import subprocess
import sys

import pytest
import torch
from safetensors import safe_open

import manipt
from manipt.config.load import override_config
from manipt.data import DATASETS
from manipt.inference.scoring import NEAR_TIE, Scorer
from manipt.models import Clip, Images
from manipt.models.precision import CPU, select_product_dtype
from manipt.training import learner as learner_module
from manipt.training.gradient import accumulate_gradient
from manipt.training.learner import Learner
from manipt.training.optim import build_optimizer

from .support import are_tensors_equal, interrupt_training, make_cfg, make_method, read_run_results

PIXELS, LABELS = torch.randn(4, 3, 224, 224, generator=torch.Generator()), torch.arange(4)


def flatten_gradients(method):
    return torch.cat([parameter.grad.flatten() for parameter in method.parameters()])


def create_batch(method):
    return [(Images(method.clip.vision, PIXELS), LABELS)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_only_the_products_are_in_half_precision(clip, dtype):
    methods = [make_method(towers, "ManiPT") for towers in (clip, Clip(clip.backbone, dtype=dtype))]
    for method in methods:
        accumulate_gradient(method, create_batch(method), 4)
    exact, half = map(flatten_gradients, methods)
    (tokens,) = create_batch(methods[1])[0][0].encode(layers=[1]).tokens
    assert half.dtype == tokens.dtype == torch.float32
    assert 0 < (half - exact).norm() < 0.1 * exact.norm()


def test_half_precision_on_cpu_is_bf16_only_if_native(emulate_cpu):
    for native, half in ((True, torch.bfloat16), (False, torch.float32)):
        emulate_cpu(native)
        chosen = [select_product_dtype(name, CPU) for name in ("fp16", "amp", "bf16", "fp32")]
        assert chosen == [half, half, half, torch.float32]


def test_near_ties_are_recomputed_in_fp32(clip):
    pixels = torch.randn(64, 3, 224, 224, generator=torch.Generator())
    exact, half = (
        make_method(c, "ZeroshotCLIP") for c in (clip, Clip(clip.backbone, dtype=torch.bfloat16))
    )
    exact.anchor = half.anchor = exact.anchor[0] + 0.1 * torch.eye(4, 64)  # Ties are common here.
    expected, logits = (Scorer(m)(Images(m.clip.vision, pixels)) for m in (exact, half))
    is_near_tie = logits.topk(2).values.diff()[:, 0].abs() < NEAR_TIE / 2
    assert is_near_tie.any()
    assert torch.allclose(logits[is_near_tie], expected[is_near_tie], atol=1e-5)
    assert not torch.allclose(
        half(Images(half.clip.vision, pixels), half.anchor)[is_near_tie],
        expected[is_near_tie],
        atol=1e-4,
    )


def test_a_run_resumes_and_is_evaluated_on_another_processor(
    train, evaluate, emulate_cpu, monkeypatch
):
    emulate_cpu(native_bf16=True)
    interrupt_training(monkeypatch, train, epoch=2)
    emulate_cpu(native_bf16=False)
    run = train()
    with safe_open(run / "prompts.safetensors", "pt") as file:
        assert file.metadata()["precision"] == "bf16+fp32"
    assert read_run_results(run)["precision"] == "fp32"
    emulate_cpu(native_bf16=True)
    assert read_run_results(evaluate(run))["precision"] == "bf16"
    exact = evaluate(run, directory="exact", settings={"TRAINER.MANIPT.PREC": "fp32"})
    assert read_run_results(exact)["precision"] == "fp32"
    assert train() == run


@pytest.mark.real_weights
def test_bf16_keeps_the_labels_of_real_images(tmp_path, emulate_cpu):
    """Zero-shot CLIP is unsure of these digits, so near ties are frequent."""
    emulate_cpu(native_bf16=True)
    splits = DATASETS["Digits"].read(tmp_path)
    paths = [splits.images / item.path for item in splits.test[:48]]
    half, exact = (
        manipt.zero_shot(splits.classnames, "ViT-B/32", precision=name).logits(paths)
        for name in ("bf16", "fp32")
    )
    assert 0 < (half - exact).abs().max() < 0.2
    assert torch.equal(half.argmax(1), exact.argmax(1))


@pytest.fixture
def create_fp16_learner(clip):
    """Return a factory of learners whose loss is multiplied by `factor`."""
    half = Clip(clip.backbone, dtype=torch.float16)

    def build(factor, towers=half, **overrides):
        method = make_method(towers, "IVLP")
        loss = method.loss
        method.loss = lambda *arguments: factor * loss(*arguments)
        return Learner(method, override_config(make_cfg("IVLP"), overrides).OPTIM)

    return build


def test_fp16_gradients_that_would_underflow_are_scaled(clip, create_fp16_learner, monkeypatch):
    def compute_relative_error():
        exact, half = create_fp16_learner(1e-7, clip), create_fp16_learner(1e-7)
        for learner in (exact, half):
            learner.step(create_batch(learner.method), 4)
        return (
            flatten_gradients(half.method) - flatten_gradients(exact.method)
        ).norm() / flatten_gradients(exact.method).norm()

    assert compute_relative_error() < 0.05
    monkeypatch.setattr(learner_module, "INITIAL_LOSS_SCALE", 1.0)
    assert compute_relative_error() > 0.5


@pytest.mark.parametrize("name", ["sgd", "adam"])
@pytest.mark.parametrize("fused", [False, True])
def test_an_fp16_overflow_skips_the_step_and_resuming_stays_exact(
    create_fp16_learner, monkeypatch, name, fused
):
    monkeypatch.setattr(
        learner_module, "build_optimizer", lambda p, o, _: build_optimizer(p, o, fused)
    )
    uninterrupted, resumed = (create_fp16_learner(1e3, **{"OPTIM.NAME": name}) for _ in range(2))
    start = uninterrupted.get_state()["method/text_prompts"]
    uninterrupted.check_finite([uninterrupted.step(create_batch(uninterrupted.method), 4)], 1)
    assert torch.equal(uninterrupted.method.text_prompts, start)
    assert uninterrupted.scaler.get_scale() == learner_module.INITIAL_LOSS_SCALE / 2
    resumed.load_state(uninterrupted.get_state())
    for learner in (uninterrupted, resumed):
        learner.check_finite([learner.step(create_batch(learner.method), 4) for _ in range(12)], 13)
    assert not torch.equal(uninterrupted.method.text_prompts, start)
    assert are_tensors_equal(uninterrupted.get_state(), resumed.get_state())


def test_prediction_imports_no_unused_library(train, root):
    code = (
        "import sys, manipt; "
        f"manipt.load({str(train())!r}).predict({str(root / 'eurosat/2750/c0')!r})\n"
        "print(*{'open_clip', 'timm', 'torchvision', 'torch._dynamo', 'sklearn'}"
        " & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
