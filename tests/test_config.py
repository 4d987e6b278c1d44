"""Reading, merging and validation of the configuration."""

import pytest

from manipt import ManiptError
from manipt.config.load import to_yaml
from manipt.runs.settings import configure
from manipt.training.fp16_adam import Fp16Adam
from manipt.training.optim import build_optimizer

from .support import make_cfg, make_method

COOP = {"TRAINER.NAME": "CoOp", "DATASET.NAME": "dtd"}


def test_later_sources_override_and_yaml_strings_are_parsed(tmp_path):
    dataset, trainer = tmp_path / "dataset.yaml", tmp_path / "trainer.yaml"
    dataset.write_text("SEED: 5\nDATASET: {NAME: EuroSAT}\nOPTIM: {LR: 1, MAX_EPOCH: 1}")
    trainer.write_bytes(
        b"\xef\xbb\xbfOPTIM:\r\n  LR: 1e-5\r\n  MAX_EPOCH: 2\r\nINPUT:\r\n  SIZE: (224, 224)\r\n"
        b"TRAINER:\r\n  COOP: {CTX_INIT: a_photo of}\r\n  MAPLE: {N_CTX: 2}\r\n"
    )
    cfg = configure({"TRAINER.NAME": "CoOp", "OPTIM.MAX_EPOCH": "3"}, trainer, dataset)
    assert (cfg.SEED, cfg.OPTIM.LR, cfg.OPTIM.MAX_EPOCH, cfg.INPUT.SIZE) == (5, 1e-5, 3, (224, 224))
    assert cfg.TRAINER.COOP.N_CTX == 3  # the word count of CTX_INIT
    assert cfg.INPUT.INTERPOLATION == "bicubic"

    trainer.write_text(to_yaml(cfg))
    assert configure({}, trainer) == cfg


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"TRAINER.NAME": "manipt"}, "did you mean 'ManiPT'"),
        ({"DATASET.NAME": "eurosta"}, "did you mean 'eurosat'"),
        ({"OPTIM.MAX_EPOCHS": "3"}, "did you mean 'OPTIM.MAX_EPOCH'"),
        ({"OPTIM.MAX_EPOCH": "2.5"}, "whole number"),
        ({"OPTIM.LR": "fast"}, "must be a number"),
        ({"OPTIM.LR": "-1"}, "at least 0"),
        ({"INPUT.TRANSFORMS": "['cutout']"}, "not 'cutout'"),
        ({"TRAINER.MANIPT.LAMBDA": "0"}, "CoOp does not read"),
        ({"TRAINER.COOP.CSC": "True"}, "CTX_INIT"),
    ],
)
def test_bad_settings_are_refused(overrides, message):
    with pytest.raises(ManiptError, match=message):
        configure(COOP | overrides)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("OPTIM: {LR: 1}\nOPTIM: {NAME: sgd}", "appears twice"),
        ("- a", "KEY: value"),
        ("", "KEY: value"),
        ("a: [", "YAML"),
        pytest.param("a: " + "[" * 200_000, "not valid YAML", id="deep-nesting"),
    ],
)
def test_bad_yaml_is_refused(tmp_path, content, message):
    (tmp_path / "a.yaml").write_text(content)
    with pytest.raises(ManiptError, match=message):
        configure(COOP, tmp_path / "a.yaml")


def test_a_huge_value_gets_a_short_message():
    with pytest.raises(ManiptError, match=r"^OPTIM\.LR must be a number") as error:
        configure(COOP | {"OPTIM.LR": "x" * 50_000})
    assert len(str(error.value)) < 1000


def test_manipt_has_the_papers_recipe(clip):
    cfg = make_cfg("ManiPT")
    parameters = list(make_method(clip, "ManiPT").parameters())
    optimizer = build_optimizer(parameters, cfg.OPTIM)
    assert isinstance(optimizer, Fp16Adam)
    assert optimizer.defaults == {
        "lr": 2.5e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-3,
        "weight_decay": 5e-4,
    }
    group = build_optimizer(parameters, make_cfg("ManiPT", PREC="fp32").OPTIM).param_groups[0]
    assert group["eps"] == 1e-3
    assert (group["lr"], group["weight_decay"], group["decoupled_weight_decay"]) == (
        2.5e-3,
        5e-4,
        False,
    )
    assert (cfg.OPTIM.MAX_EPOCH, cfg.DATALOADER.TRAIN_X.BATCH_SIZE) == (50, 32)
    imagenet = configure({"TRAINER.NAME": "ManiPT", "DATASET.NAME": "imagenet"})
    assert (imagenet.OPTIM.MAX_EPOCH, imagenet.DATALOADER.TRAIN_X.BATCH_SIZE) == (40, 128)
