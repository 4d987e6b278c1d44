"""Tests that replaying a CUDA graph gives the same bits as eager execution."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import manipt
from manipt.method import METHODS, Method
from manipt.models import Images, find_backbone, text_tower
from manipt.training import efficiency
from manipt.training.metrics_log import read_metrics

from .support import (
    TINY_CLASS_NAMES,
    TRAINERS,
    are_tensors_equal,
    load_prompt_tensors,
    make_method,
    read_run_results,
    write_tiny_clip,
)
from .tiny_backbones import write_backbone

GRADIENT_TRAINERS = [
    name for name in TRAINERS if METHODS[name].learns and METHODS[name].takes_steps
]
# Seven epochs reach both stages of TAP and return to the first. The last batch has another size.
CUDA_SETTINGS = {
    "USE_CUDA": True,
    "OPTIM.MAX_EPOCH": 7,
    "DATALOADER.TRAIN_X.BATCH_SIZE": 5,
    "DATALOADER.TRAIN_X.DROP_LAST": False,
    "DATALOADER.MICRO_BATCH": 3,
}


@pytest.fixture
def replays(monkeypatch):
    """Return a list that gets one entry per graph replay."""
    monkeypatch.delenv("MANIPT_CUDA_GRAPHS", raising=False)
    calls, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: calls.append(replay(graph)))
    return calls


def assert_same_run(first, second):
    assert are_tensors_equal(load_prompt_tensors(first), load_prompt_tensors(second))
    for actual, expected in zip(
        *(read_metrics(r / "metrics.csv") for r in (first, second)), strict=True
    ):
        assert actual | {"seconds": 0} == pytest.approx(expected | {"seconds": 0}, rel=1e-5)


def test_replayable_is_not_inherited():
    class Subclass(METHODS["ManiPT"]):
        pass

    assert all(METHODS[name].replayable for name in TRAINERS)
    assert not Subclass.replayable


@pytest.mark.parametrize("obstacle", ["cpu", "environment", "method", "generic_backbone"])
def test_is_replayed_requires_each_condition(clip, monkeypatch, obstacle):
    method = make_method(clip, "CoOp")
    monkeypatch.setattr(clip, "device", torch.device("cuda", 0))
    monkeypatch.delenv("MANIPT_CUDA_GRAPHS", raising=False)
    assert method.uses_cuda_graphs
    match obstacle:
        case "cpu":
            monkeypatch.setattr(clip, "device", torch.device("cpu"))
        case "environment":
            monkeypatch.setenv("MANIPT_CUDA_GRAPHS", "0")
        case "method":
            monkeypatch.setattr(METHODS["CoOp"], "replayable", False)
        case "generic_backbone":
            monkeypatch.setattr(
                clip, "backbone", find_backbone("convnext_base", "laion400m_s13b_b51k")
            )
    assert not method.uses_cuda_graphs


@pytest.mark.parametrize("trainer", ["ManiPT", "CoOp", "TAC", "ProGrad"])
def test_step_on_graph_inputs_gives_the_same_run_and_cache(train, trainer, monkeypatch, tmp_path):
    def list_cache_files(name):
        return {path.relative_to(tmp_path / name) for path in (tmp_path / name).rglob("*")}

    eager = train(trainer, "eager")
    monkeypatch.setattr(Method, "uses_cuda_graphs", True)
    monkeypatch.setenv("MANIPT_CACHE", str(tmp_path / "other"))
    assert_same_run(train(trainer, "cold"), eager)
    assert list_cache_files("other") == list_cache_files("cache")
    monkeypatch.setattr(efficiency, "measure_latency", lambda _: 1.0)  # It encodes a new image.
    monkeypatch.setattr(
        Images, "_compute_features", lambda *_: pytest.fail("the features are cached")
    )
    assert_same_run(train(trainer, "warm"), eager)


@pytest.mark.cuda
@pytest.mark.parametrize("trainer", GRADIENT_TRAINERS)
def test_replayed_run_equals_eager_run(train, trainer, monkeypatch, replays):
    replayed = train(trainer, "replayed", settings=CUDA_SETTINGS)
    assert replays
    assert_same_run(train(trainer, "cached", settings=CUDA_SETTINGS), replayed)
    monkeypatch.setattr(METHODS[trainer], "replayable", False)
    monkeypatch.setenv("MANIPT_CACHE_GB", "0")
    replays.clear()
    assert_same_run(train(trainer, "eager", settings=CUDA_SETTINGS), replayed)
    assert not replays


@pytest.mark.cuda
@pytest.mark.parametrize("trainer", ["CoOp", "CLIPLoRA"])
def test_replayed_run_is_unchanged_by_activation_checkpointing(
    train, trainer, monkeypatch, replays
):
    expected = train(trainer, "kept", settings=CUDA_SETTINGS)
    monkeypatch.setattr(text_tower, "CHECKPOINT_THRESHOLD_TOKENS", 0)
    replays.clear()
    assert_same_run(train(trainer, "recomputed", settings=CUDA_SETTINGS), expected)
    assert replays


@pytest.mark.cuda
@pytest.mark.parametrize(("architecture", "trainer"), [("resnet", "CoOp"), ("siglip2", "ManiPT")])
def test_replayed_run_equals_eager_run_on_other_backbones(
    train, architecture, trainer, monkeypatch, tmp_path, replays
):
    (tmp_path / architecture).mkdir()
    if architecture == "resnet":
        write_tiny_clip(tmp_path / architecture, resnet=True)
    else:
        write_backbone(tmp_path / architecture, architecture)
    flags = ["--backbone", tmp_path / architecture]
    replayed = train(trainer, "replayed", flags, CUDA_SETTINGS)
    assert replays
    monkeypatch.setattr(METHODS[trainer], "replayable", False)
    monkeypatch.setenv("MANIPT_CACHE_GB", "0")
    assert_same_run(train(trainer, "eager", flags, CUDA_SETTINGS), replayed)


@pytest.mark.cuda
@pytest.mark.parametrize("trainer", TRAINERS)
def test_replayed_predictions_match_eager_ones_in_any_thread(train, root, trainer, replays):
    run = train(trainer, settings={"USE_CUDA": True})
    assert read_run_results(run)["device"] == "cuda"
    files = [root / f"eurosat/2750/c{label}/0.jpg" for label in range(len(TINY_CLASS_NAMES))]
    expected = [manipt.load(run).logits(file) for file in files]  # A first call is not replayed.
    classifier = manipt.load(run)
    replays.clear()
    with torch.inference_mode():
        actual = [classifier.logits(file) for file in files]
    with ThreadPoolExecutor(4) as pool:
        actual += pool.map(classifier.logits, files)
    assert len(replays) == len(actual) - 1
    assert torch.equal(torch.cat(actual), torch.cat(expected * 2))
