"""Transductive and adaptive methods (StatA and TPT), and the batch independence of all others."""

import numpy as np
import pytest
import torch

import manipt
from manipt.cli import main
from manipt.method import METHODS, Adaptive, Transductive, Views, register, unit
from manipt.models import Clip, Images, find_backbone
from manipt.workflows.report.protocols import build_tables

from .reference import reference_for
from .support import (
    TRAINERS,
    are_tensors_equal,
    load_prompt_tensors,
    make_method,
    read_run_results,
)

SAVE_LOGITS = {"TEST.SAVE_FEATURES": "test"}
FEW_VIEWS = {"TRAINER.TPT.VIEWS": 3}


@pytest.fixture
def isolate_registry(monkeypatch):
    monkeypatch.setattr(METHODS, "_entries", METHODS.get_entries())


def read_logits(run):
    with np.load(run / "features_test.npz") as arrays:
        return torch.from_numpy(arrays["logits"])


@pytest.mark.parametrize("settings", [{}, {"STEPS": 3, "SELECTION": 0.5}])
def test_tpt_matches_the_reference(clip, tiny_model, settings):
    method = make_method(clip, "TPT", **settings)
    views = torch.randn(20, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    images, class_features = Images(clip.vision, views), method.class_features().detach()
    actual = method.adapt(images, class_features)
    assert torch.allclose(actual, reference_for(method, tiny_model[1]).adapt(views), atol=1e-4)
    assert not torch.allclose(actual, method(images, class_features)[0], atol=0.01)


def test_stata_matches_the_reference_when_a_class_is_absent(clip, tiny_model):
    method = make_method(clip, "StatA")
    anchor = method.class_features()
    noise = torch.randn(60, clip.dim, generator=torch.Generator().manual_seed(0))
    features = unit(unit(anchor)[torch.arange(60) % 3] + 0.1 * noise)
    logits = method.logits(features, anchor)
    actual = method.transduce(features, logits, anchor).exp()
    expected = reference_for(method, tiny_model[1]).transduce(features)
    assert torch.allclose(actual, expected.float(), atol=1e-4)
    assert not torch.allclose(actual, logits.softmax(1), atol=0.01)
    assert method.transduce(features[:1], logits[:1], anchor).isfinite().all()


def test_stata_does_not_depend_on_the_cache_or_the_batch_size(train):
    cold = train("StatA", "cold", (), SAVE_LOGITS | {"DATALOADER.TEST.BATCH_SIZE": 2})
    warm, plain = train("StatA", "warm", (), SAVE_LOGITS), train("StatA", "plain")
    assert torch.equal(read_logits(cold), read_logits(warm))
    assert not torch.allclose(
        read_logits(cold).softmax(1),
        read_logits(train("ZeroshotCLIP", settings=SAVE_LOGITS)).softmax(1),
        atol=0.01,
    )
    assert (plain / "predictions.csv").read_text() == (cold / "predictions.csv").read_text()
    assert read_run_results(plain)["extra_inputs"] == ["test_images"]


def test_tpt_is_seeded(train):
    first, repeated, other = (
        read_logits(train("TPT", name, ["--seed", seed], SAVE_LOGITS | FEW_VIEWS))
        for name, seed in (("first", 1), ("repeated", 1), ("other", 2))
    )
    assert torch.equal(first, repeated)
    assert not torch.equal(first, other)


def test_tpt_starts_from_coop_in_both_stages_of_base2new(train, root, tiny_model, tmp_path):
    coop = train("CoOp", settings=SAVE_LOGITS | {"OPTIM.MAX_EPOCH": 2})
    output_root = tmp_path / "output"
    job = ["run", "--root", str(root), "--output", str(output_root)]
    settings = ["--backbone", str(tiny_model[0]), "MODEL.INIT_WEIGHTS", str(coop)]
    settings += ["TRAINER.TPT.VIEWS", "2", "TRAINER.TPT.LR", "0", "TEST.SAVE_FEATURES", "test"]
    main([*job, "base2new_train", "TPT", "eurosat", "1", *settings])
    main([*job, "base2new_test", "TPT", "eurosat", "1"])
    (table,) = (table for table in build_tables(output_root) if table.extra_inputs)
    (row,) = (row for row in table.rows if row.dataset == "eurosat")
    assert list(row.cells) == ["Base", "New", "HM"]
    base, new = (score.run for score in row.scores)
    assert base.fingerprints["prompts"] == new.fingerprints["prompts"] != ""
    assert are_tensors_equal(load_prompt_tensors(base.directory.path), load_prompt_tensors(coop))
    # Without an update, the first view gives CoOp's logits for the centre crop.
    assert torch.allclose(read_logits(base.directory.path), read_logits(coop), atol=1e-4)


@pytest.mark.usefixtures("isolate_registry")
def test_tensors_are_restored_after_each_image(train):
    contexts = []

    @register
    class InPlace(Adaptive, METHODS["ZeroshotCLIP"]):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.offset = torch.nn.Buffer(torch.zeros(()))

        def select_views(self):
            return Views(1)

        def adapt(self, views, class_features):
            self.offset += 1
            contexts.append(self.offset.item())
            return self(views, class_features)[0]

    train("InPlace")
    assert contexts == [1] * 9


def test_test_time_method_is_no_classifier(train, run_cli, assert_cli_error):
    run = train("StatA")
    with pytest.raises(manipt.ManiptError, match="StatA learns from the images that it is tested"):
        manipt.load(run)
    assert_cli_error(lambda: run_cli(f"drift {run}"), "cannot be measured for drift")
    assert_cli_error(lambda: run_cli("fit photos --output-dir x --trainer TPT"), "trainer of `fit`")


@pytest.mark.usefixtures("isolate_registry")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_dependence_on_the_batch_is_an_error(train, assert_cli_error, emulate_cpu, precision):
    emulate_cpu(native_bf16=True)

    @register
    class Plain(METHODS["ZeroshotCLIP"]):
        pass

    @register
    class Centred(METHODS["ZeroshotCLIP"]):
        def image_features(self, images):
            return images.frozen - 0.5 * images.frozen.mean(0)

    settings = {"TRAINER.ZEROSHOT.PREC": precision}
    assert read_run_results(train("Plain", "plain", (), settings))["precision"] == precision
    assert_cli_error(lambda: train("Centred", settings=settings), "other images of its batch")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@torch.no_grad()
def test_built_in_methods_are_independent_of_the_batch(tiny_model, dtype):
    clip = Clip(find_backbone(str(tiny_model[0])), dtype=dtype)
    pixels = torch.randn(2, 3, 224, 224)
    for trainer in TRAINERS:
        method = make_method(clip, trainer).eval()
        class_features = method.class_features()
        mixed, repeated = (
            method(Images(clip.vision, batch), class_features)[0]
            for batch in (pixels, pixels[[0, 0]])
        )
        assert torch.allclose(mixed, repeated, atol=1e-4), trainer


@pytest.mark.cuda
@pytest.mark.parametrize("trainer", ["TPT", "StatA"])
def test_cuda_run_is_repeatable_without_graphs(train, trainer, monkeypatch):
    settings = SAVE_LOGITS | {"USE_CUDA": True}
    replayed = read_logits(train(trainer, "replayed", (), settings))
    monkeypatch.setenv("MANIPT_CUDA_GRAPHS", "0")
    assert torch.equal(read_logits(train(trainer, "eager", (), settings)), replayed)


@pytest.mark.usefixtures("isolate_registry")
def test_order_of_the_images_does_not_reveal_their_labels(train):
    @register
    class InOrder(Transductive, METHODS["ZeroshotCLIP"]):
        def transduce(self, features, logits, class_features):
            return torch.eye(3).repeat_interleave(3, 0)

    @register
    class Counting(Adaptive, METHODS["ZeroshotCLIP"]):
        image_count = 0

        def select_views(self):
            return Views(1)

        def adapt(self, views, class_features):
            self.image_count += 1
            return torch.eye(3)[(self.image_count - 1) // 3]

    for name in ("InOrder", "Counting"):
        results = read_run_results(train(name, name))
        assert results["accuracy"] < 100
        assert results["extra_inputs"] == ["test_images"]
