"""Tests of every trainer on the meta device, and on CUDA if a GPU is available."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import manipt
from manipt.data.decoding import PillowDecoder
from manipt.inference.metrics import Predictions
from manipt.inference.scoring import Scorer
from manipt.method.head import Head, fit_head, get_block_sizes
from manipt.models import Clip, Images, find_backbone
from manipt.models.precision import find_device
from manipt.training import callbacks
from manipt.training.learner import Learner

from .support import (
    TRAINERS,
    are_tensors_equal,
    interrupt_training,
    load_prompt_tensors,
    make_cfg,
    make_method,
    read_run_results,
    write_tiny_clip,
)
from .test_scripts import CHECKOUT

META = torch.device("meta")


class SingleDeviceMode(TorchDispatchMode):
    """Fails on operations that mix devices, which CUDA would reject or synchronize for.

    The meta device has no values, so reading one on the host fails by itself.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        result = function(*args, **(kwargs or {}))
        outputs = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        devices = {tensor.device.type for tensor in [*inputs, *outputs] if tensor.ndim}
        assert len(devices) < 2, f"{function} mixes {devices}"
        return result


@pytest.fixture
def load_meta_clip(tiny_model, monkeypatch):
    """The initial context is read on the host, so it comes from the CPU's copy."""
    monkeypatch.setenv("MANIPT_CACHE_GB", "0")

    def load(directory=tiny_model[0], dtype=torch.bfloat16):
        backbone = find_backbone(str(directory))
        clip = Clip(backbone, META, dtype)
        clip.text.embed = Clip(backbone).text.embed
        return clip

    return load


def step_and_predict(method, trainer):
    pixels, labels = torch.empty(4, 3, 224, 224, device=META), torch.arange(4, device=META)
    vision = method.clip.vision
    if list(method.parameters()):
        learner = Learner(method, make_cfg(trainer).OPTIM)
        learner.step([(Images(vision, pixels), labels)], 4)  # This one prepares the anchors.
        with SingleDeviceMode():
            assert learner.step([(Images(vision, pixels), labels)] * 2, 8).is_meta
            learner.end_epoch()
    with SingleDeviceMode():
        for count in (1, 4):
            predictions = Predictions.from_logits(Scorer(method)(Images(vision, pixels[:count])))
            assert (predictions.labels.shape, predictions.labels.device) == ((count,), META)


@pytest.mark.parametrize("trainer", TRAINERS)
def test_step_and_prediction_stay_on_the_device_without_synchronization(load_meta_clip, trainer):
    step_and_predict(make_method(load_meta_clip(), trainer), trainer)


def test_resnet_and_kernel_head_stay_on_the_device_without_synchronization(
    load_meta_clip, tmp_path
):
    write_tiny_clip(tmp_path / "resnet", resnet=True)
    clip = load_meta_clip(tmp_path / "resnet")
    assert {t.dtype for t in clip.vision.buffers() if t.is_floating_point()} == {torch.float32}
    method, sizes, scores = (
        make_method(clip, "CoOp"),
        get_block_sizes(clip),
        torch.randn(6, 2),
    )
    head, _ = fit_head(
        torch.randn(6, sum(sizes.values())), sizes, scores, scores, torch.arange(6) % 2
    )
    method.head = Head(head, method.classes.names[:2], method.classes.names, META)
    step_and_predict(method, "CoOp")


@pytest.mark.parametrize(
    "operation", [lambda x: x @ torch.ones(4, 4), lambda x: x * x.max().item(), lambda x: x[x > 0]]
)
def test_single_device_mode_detects_cpu_tensors_and_synchronization(operation):
    with pytest.raises((AssertionError, RuntimeError, NotImplementedError)), SingleDeviceMode():
        operation(torch.ones(4, 4, device=META))


def test_prefetching_spans_epochs_and_validation_reuses_its_decoder(train, monkeypatch):
    streams, prefetch = [], PillowDecoder.prefetch
    monkeypatch.setattr(PillowDecoder, "prefetch", lambda d, r: streams.append(d) or prefetch(d, r))
    train(settings={"TEST.FINAL_MODEL": "best_val"})
    _, *validations, _ = streams
    assert len(validations) == 3
    assert len(set(validations)) == 1


def test_a_device_is_chosen_by_name(train, assert_cli_error):
    assert read_run_results(train(settings={"DEVICE": "cpu", "USE_CUDA": True}))["device"] == "cpu"
    assert_cli_error(lambda: train(flags=["--device", "gpu"]), "cpu, cuda, cuda:N or mps")
    assert_cli_error(lambda: train(flags=["--device", "cuda:99"]), "no device cuda:99")
    if torch.backends.mps.is_available():
        assert find_device("mps").type == "mps"
    else:
        assert_cli_error(lambda: train(flags=["--device", "mps"]), "no device mps")


def test_choosing_a_gpu_and_training_leave_the_environment_unchanged(train, monkeypatch):
    """CUBLAS_WORKSPACE_CONFIG, for one, would slow down every product of the process."""
    train("CoOp", "imports")  # Libraries set variables of their own when they are imported.
    for name in ("CUBLAS_WORKSPACE_CONFIG", "MANIPT_PLUGINS"):
        monkeypatch.delenv(name, raising=False)
    expected, during_steps, step = dict(os.environ), [], Learner.step

    def record_environment(*arguments):
        during_steps.append(dict(os.environ))
        return step(*arguments)

    monkeypatch.setattr(Learner, "step", record_environment)
    train("CoOp")
    assert [environment.get("CUBLAS_WORKSPACE_CONFIG") for environment in during_steps] == [
        None
    ] * 6
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert [find_device(name).index for name in ("cuda", "cuda:0")] == [1, 0]
    assert dict(os.environ) == expected


@pytest.mark.cuda
@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_run_on_cuda_agrees_with_the_cpu(train, root, trainer):
    run = train(trainer, settings={"USE_CUDA": True, "DATALOADER.NUM_WORKERS": 2})
    assert (read_run_results(run)["device"], read_run_results(run)["precision"]) == ("cuda", "fp16")
    images = root / "eurosat/2750/c0"
    cpu, exact, half = (
        manipt.load(run, device=device, precision=precision).logits(images)
        for device, precision in (("cpu", "fp32"), ("cuda", "fp32"), ("cuda", "fp16"))
    )
    assert torch.allclose(exact, cpu, atol=1e-3)
    assert torch.allclose(half, cpu, atol=0.1, rtol=0.02)


@pytest.mark.cuda
@pytest.mark.parametrize("trainer", ["ManiPT", "SparseKgCoOp", "CLIPLoRA"])
def test_a_run_on_cuda_resumes_exactly(train, monkeypatch, trainer):
    cuda = {"USE_CUDA": True}
    monkeypatch.setattr(callbacks, "GPU_SAVE_INTERVAL_SECONDS", 0)
    interrupt_training(monkeypatch, lambda: train(trainer, settings=cuda), epoch=2)
    assert are_tensors_equal(
        *(load_prompt_tensors(train(trainer, name, settings=cuda)) for name in ("run", "whole"))
    )


@pytest.mark.cuda
def test_the_benchmarks_checks_pass_on_cuda(tiny_model):
    command = [
        sys.executable,
        CHECKOUT / "tools/benchmark.py",
        "checks",
        "--backbone",
        tiny_model[0],
    ]
    assert subprocess.run([*command, "--images=10"]).returncode == 0


@pytest.mark.parametrize(("capability", "is_supported"), [((7, 0), False), ((8, 9), True)])
def test_unsupported_gpu_architecture_raises(monkeypatch, capability, is_supported):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
    if is_supported:
        assert find_device("cuda:0") == torch.device("cuda", 0)
    else:
        with pytest.raises(manipt.ManiptError, match=r"V100 is sm_70, but .* sm_75 and newer"):
            find_device("cuda:0")
