"""The Dassl host. All but the first test need the real Dassl, and are skipped without it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import manipt
from manipt.config.load import get_config_path, read_yaml
from manipt.data.decoding import START_METHOD

from .support import (
    TINY_CLASS_NAMES,
    TRAINERS,
    are_tensors_equal,
    interrupt_training,
    load_prompt_tensors,
    make_cfg,
    read_run_results,
)

needs_dassl = pytest.mark.skipif(not find_spec("dassl"), reason="Dassl is not installed")
CHECKOUT = Path(__file__).parents[1]
DASSL = ["--engine", "dassl"]


def test_missing_dassl_error_has_installation_instructions(train, assert_cli_error, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("dassl", "manipt.dassl"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "dassl", None)  # makes the import fail where it is installed
    assert_cli_error(lambda: train(flags=DASSL), "github.com/KaiyangZhou/Dassl.pytorch")
    with pytest.raises(ImportError, match=r"docs/dassl\.md"):
        import manipt.dassl  # noqa: F401


@needs_dassl
@pytest.mark.parametrize("trainer", TRAINERS)
def test_both_engines_sample_the_same_images_and_score_the_same(train, evaluate, trainer):
    two_epochs = {"OPTIM.MAX_EPOCH": 2, "DATALOADER.TRAIN_X.DROP_LAST": True}
    dassl_run, builtin_run = (
        train(trainer, "dassl", DASSL, two_epochs),
        train(trainer, "builtin", (), two_epochs),
    )
    assert read_run_results(dassl_run)["engine"] == "dassl"
    assert (
        read_run_results(dassl_run)["data_fingerprint"]
        == read_run_results(builtin_run)["data_fingerprint"]
    )
    assert "Finish training\n" in (dassl_run / "log.txt").read_text()
    assert not list(dassl_run.rglob("*.pth.tar*"))
    base = {"DATASET.SUBSAMPLE_CLASSES": "base"}
    builtin_test = evaluate(dassl_run, trainer, "here", (), base)
    dassl_test = evaluate(builtin_run, trainer, "there", DASSL, base)
    assert read_run_results(builtin_test)["per_class"] == read_run_results(dassl_run)["per_class"]
    assert read_run_results(dassl_test)["per_class"] == read_run_results(builtin_run)["per_class"]
    assert manipt.load(dassl_run).classnames == TINY_CLASS_NAMES[:3]


@needs_dassl
@pytest.mark.parametrize("trainer", ["ManiPT", "SparseKgCoOp", "PromptSRC"])
def test_a_run_under_dassl_resumes_to_the_same_prompts(
    train, monkeypatch, assert_cli_error, trainer
):
    uninterrupted = train(trainer, "whole", DASSL)
    interrupt_training(monkeypatch, lambda: train(trainer, flags=DASSL), epoch=3)
    assert_cli_error(lambda: train(trainer), "other Dassl data settings")
    assert are_tensors_equal(
        load_prompt_tensors(train(trainer, flags=DASSL)), load_prompt_tensors(uninterrupted)
    )


@needs_dassl
def test_dassl_workers_use_the_builtin_start_method(train, monkeypatch):
    contexts, start = [], DataLoader.__iter__

    def record_start_method(loader):
        contexts.append(loader.multiprocessing_context.get_start_method())
        return start(loader)

    monkeypatch.setattr(DataLoader, "__iter__", record_start_method)
    train("ManiPT", flags=DASSL, settings={"DATALOADER.NUM_WORKERS": 1, "MODEL.KERNEL_HEAD": True})
    assert set(contexts) == {START_METHOD}


@needs_dassl
def test_dassl_cannot_keep_the_last_batch(train, assert_cli_error):
    settings = {"DATALOADER.TRAIN_X.DROP_LAST": False}
    assert_cli_error(
        lambda: train("CoOp", flags=DASSL, settings=settings), "Dassl drops the last batch"
    )


@needs_dassl
def test_fingerprint_has_only_dassl_sampler_keys(train, monkeypatch):
    """A manipt key in the fingerprint would invalidate every stored run."""
    from dassl.config import get_cfg_default

    from manipt.dassl import trainer

    digested, digest = [], trainer.digest_json
    monkeypatch.setattr(
        trainer, "digest_json", lambda value: digested.append(value) or digest(value)
    )
    train("CoOp", flags=DASSL, settings={"OPTIM.MAX_EPOCH": 1})
    ((pipeline, _),) = digested
    expected_keys = {f"sampler.{key}" for key in get_cfg_default().DATALOADER.TRAIN_X}
    assert {key for key in pipeline if key.startswith("sampler.")} == expected_keys


@needs_dassl
def test_trainer_can_test_after_training(tiny_model, root, tmp_path):
    from manipt.dassl.launch import create_trainer

    cfg = make_cfg("CoOp")
    cfg.merge_from_list(["OUTPUT_DIR", str(tmp_path / "run"), "DATASET.ROOT", str(root)])
    cfg.merge_from_list(["MODEL.BACKBONE.NAME", str(tiny_model[0]), "DATASET.NUM_SHOTS", 1])
    cfg.merge_from_list(["OPTIM.MAX_EPOCH", 1, "DATALOADER.NUM_WORKERS", 0])
    trainer = create_trainer(cfg, training=True)
    trainer.train()
    assert trainer.test() == read_run_results(tmp_path / "run")["accuracy"]


@needs_dassl
def test_host_trainers_and_keys_take_precedence_in_any_import_order():
    code = """
from dassl.config import get_cfg_default
from dassl.engine import TRAINER_REGISTRY, TrainerX
from yacs.config import CfgNode

@TRAINER_REGISTRY.register()
class CoOp(TrainerX): ...

import manipt.dassl

@TRAINER_REGISTRY.register()
class CoCoOp(TrainerX): ...

assert TRAINER_REGISTRY.get("CoOp") is CoOp and TRAINER_REGISTRY.get("CoCoOp") is CoCoOp
assert issubclass(TRAINER_REGISTRY.get("ManiPT"), TrainerX)
cfg = get_cfg_default()
cfg.TRAINER.COOP = CfgNode({"N_CTX": 7})
manipt.dassl.extend_cfg(cfg)
assert (cfg.TRAINER.COOP.N_CTX, cfg.TRAINER.COOP.W, cfg.TRAINER.MANIPT.LAMBDA) == (7, 8, 12)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def create_host_cfg():
    from dassl.config import get_cfg_default

    from manipt.dassl import extend_cfg

    cfg = get_cfg_default()
    extend_cfg(cfg)
    return cfg


@needs_dassl
@pytest.mark.skipif("COOP_CHECKOUT" not in os.environ, reason="COOP_CHECKOUT is not set")
def test_documented_command_runs_in_a_coop_checkout(tiny_model, root, tmp_path):
    page = (CHECKOUT / "docs/dassl.md").read_text()
    host = shutil.copytree(
        os.environ["COOP_CHECKOUT"], tmp_path / "CoOp", ignore=shutil.ignore_patterns(".git")
    )
    source = (host / "train.py").read_text()
    for context, addition in re.findall(r"^ (.*\n)\+(.*\n)", page, re.MULTILINE):
        source = source.replace(context, context + addition)
    (host / "train.py").write_text(source)
    (host / "data").symlink_to(root)
    command = re.search(r"```bash\npython (train\.py.*?)```", page, re.DOTALL)[1]
    command = command.replace("\\\n", "").replace("/path/to/manipt", CHECKOUT.as_posix())
    # The appended settings only make the run small.
    overrides = ["MODEL.BACKBONE.NAME", str(tiny_model[0]), "OPTIM.MAX_EPOCH", "2"]
    overrides += ["DATALOADER.NUM_WORKERS", "0"]

    arguments = [sys.executable, *shlex.split(command), *overrides]
    process = subprocess.run(arguments, cwd=host, capture_output=True, text=True)

    assert process.returncode == 0, process.stderr
    run = host / "output/manipt/seed1"
    assert read_run_results(run)["total"] == 9
    assert read_yaml(run / "config.yaml")["INPUT.INTERPOLATION"] == "bicubic"
    assert f"normalization (mean={list(open_clip.OPENAI_DATASET_MEAN)}" in process.stdout


@needs_dassl
def test_every_recipe_gives_clip_preprocessing():
    from dassl.data.transforms import build_transform

    from manipt.dassl.preprocessing import apply_backbone_defaults
    from manipt.dassl.settings import convert_host_cfg

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 90, 3), "uint8"))
    expected = open_clip.image_transform(224, is_train=False)(image)
    recipes = sorted(get_config_path("trainers").glob("*/*.yaml"))
    assert recipes
    for recipe in recipes:
        host = create_host_cfg()
        host.merge_from_file(recipe)
        host.TRAINER.NAME = recipe.parent.name
        host.DATALOADER.TRAIN_X.DROP_LAST = True  # Dassl cannot keep the last batch.
        # A trainer of the host reads `host`, and manipt's trainers read the copy.
        for cfg in (host, apply_backbone_defaults(host)):
            assert torch.equal(build_transform(cfg, is_train=False)(image), expected), recipe
        assert convert_host_cfg(host).INPUT.INTERPOLATION == "bicubic"


@needs_dassl
def test_default_preprocessing_follows_the_backbone_and_explicit_values_are_kept():
    from manipt.dassl.preprocessing import apply_backbone_defaults

    host = create_host_cfg()
    host.MODEL.BACKBONE.NAME = "ViT-B-16-SigLIP-256"
    settings = apply_backbone_defaults(host).INPUT
    assert (settings.SIZE, settings.PIXEL_MEAN) == ((256, 256), [0.5] * 3)
    host.merge_from_list(["MODEL.BACKBONE.NAME", "ViT-B/16", "INPUT.INTERPOLATION", "bilinear"])
    assert apply_backbone_defaults(host).INPUT.INTERPOLATION == "bilinear"


@needs_dassl
def test_optim_eps_reaches_adam(train, monkeypatch):
    from manipt.training import learner

    optimizers, build = [], learner.build_optimizer
    monkeypatch.setattr(
        learner, "build_optimizer", lambda *args: optimizers.append(build(*args)) or optimizers[-1]
    )
    host = create_host_cfg()
    host.merge_from_list(["OPTIM.EPS", "0.25"])  # Dassl itself has no such key.
    train("ManiPT", flags=DASSL, settings={"OPTIM.EPS": host.OPTIM.EPS, "OPTIM.MAX_EPOCH": 1})
    assert {group["eps"] for optimizer in optimizers for group in optimizer.param_groups} == {0.25}


@needs_dassl
def test_transductive_stage_is_marked_and_scores_as_in_the_builtin_engine(train):
    dassl_results, builtin_results = (
        read_run_results(train("ZeroshotCLIP", name, flags, {"TEST.TRANSDUCTIVE": True}))
        for name, flags in (("dassl", DASSL), ("builtin", ()))
    )
    assert dassl_results["extra_inputs"] == ["test_images"]
    assert dassl_results["per_class"] == builtin_results["per_class"]


def test_every_recipe_lists_normalize():
    """Dassl normalizes only on request, also at test time. This check needs no Dassl."""
    recipes = list(get_config_path("trainers").glob("*/*.yaml"))
    assert recipes
    for recipe in recipes:
        assert "normalize" in read_yaml(recipe).get("INPUT.TRANSFORMS", ()), recipe
