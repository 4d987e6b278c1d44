"""ManiPT's released recipes, and the keys of its released code."""

import pytest
import torch

from manipt import ManiptError
from manipt.config.load import get_config_path
from manipt.method import METHODS
from manipt.runs.settings import configure

from .support import make_method

# In the form of the released code's files, with other values than the defaults.
RELEASED_YAML = """
INPUT:
  SIZE: (224, 224)
OPTIM:
  EPS: 1e-3
MODEL:
  BACKBONE:
    NAME: "ViT-B/16"
TRAINER:
  MANIPT:
    PROMPT_DEPTH: 5
    SEMANTIC_REFERENCE_MODEL_NAME: "ViT-B/16"
    SEMANTIC_REFERENCE_LOSS_WEIGHT: 7.
"""
RUN = {"TRAINER.NAME": "ManiPT", "DATASET.NAME": "dtd"}


@pytest.mark.parametrize(
    ("dataset", "protocol", "expected"),
    [
        ("DescribableTextures", "base2new", (16, -1, 32, 50)),
        ("DescribableTextures", "fewshot", (16, -1, 32, 50)),
        ("ImageNet", "base2new", (16, -1, 128, 40)),
        ("ImageNet", "fewshot", (16, -1, 128, 40)),
        ("ImageNet", "xd", (2, 6, 32, 5)),
    ],
)
def test_the_default_recipes_are_the_released_ones(dataset, protocol, expected):
    recipe = METHODS["ManiPT"].select_recipe(dataset, protocol)
    cfg = configure(RUN, get_config_path("trainers", "ManiPT", f"{recipe}.yaml"))
    settings, batch_size = cfg.TRAINER.MANIPT, cfg.DATALOADER.TRAIN_X.BATCH_SIZE
    assert (settings.N_CTX, settings.PROMPT_DEPTH_TEXT, batch_size, cfg.OPTIM.MAX_EPOCH) == expected
    assert settings.PROMPT_DEPTH_VISION == settings.PROMPT_DEPTH_TEXT
    assert (cfg.OPTIM.EPS, cfg.OPTIM.FP16_STATE, settings.CTX_INIT) == (1e-3, True, "a photo of a")


def test_the_paper_recipe_keeps_default_adam_and_random_prompts():
    cfg = configure(RUN, get_config_path("trainers", "ManiPT", "vit_b16_ep50.yaml"))
    assert (cfg.OPTIM.EPS, cfg.OPTIM.FP16_STATE, cfg.TRAINER.MANIPT.CTX_INIT) == (1e-8, False, "")


@pytest.mark.parametrize(("count", "words"), [(2, "a photo"), (7, "a photo of a a photo of")])
def test_ctx_init_is_truncated_or_repeated_in_the_first_layer_only(clip, count, words):
    method = make_method(clip, "ManiPT", N_CTX=count)
    randomly_initialized = make_method(clip, "ManiPT", N_CTX=count, CTX_INIT="")
    assert torch.equal(method.text_prompts[0], clip.text.embed(clip.text.tokenize(words)))
    assert torch.equal(method.text_prompts[1:], randomly_initialized.text_prompts[1:])
    assert torch.equal(method.vision_prompts, randomly_initialized.vision_prompts)


def test_the_released_keys_are_translated_and_pairs_override_them(tmp_path):
    path = tmp_path / "released.yaml"
    path.write_text(RELEASED_YAML)
    cfg = configure(RUN, path)
    settings = cfg.TRAINER.MANIPT
    assert (settings.PROMPT_DEPTH_TEXT, settings.PROMPT_DEPTH_VISION, settings.LAMBDA) == (5, 5, 7)
    assert (cfg.OPTIM.EPS, cfg.OPTIM.FP16_STATE) == (1e-3, True)
    pairs = {"TRAINER.MANIPT.PROMPT_DEPTH": "3", "TRAINER.MANIPT.LAMBDA": "1"}
    settings = configure(RUN | pairs, path).TRAINER.MANIPT
    assert (settings.PROMPT_DEPTH_TEXT, settings.PROMPT_DEPTH_VISION, settings.LAMBDA) == (3, 3, 1)


def test_a_reference_model_other_than_the_backbone_is_refused():
    with pytest.raises(ManiptError, match="must equal MODEL.BACKBONE.NAME"):  # noqa: RUF043
        configure(RUN | {"TRAINER.MANIPT.SEMANTIC_REFERENCE_MODEL_NAME": "ViT-B/32"})


@pytest.mark.parametrize(
    ("precision", "expected"), [("fp16", True), ("amp", False), ("fp32", False)]
)
def test_the_precision_selects_the_optimizer_as_in_the_released_code(precision, expected):
    settings = RUN | {"TRAINER.MANIPT.PREC": precision}
    assert configure(settings).OPTIM.FP16_STATE is expected
    assert configure(settings | {"OPTIM.FP16_STATE": True}).OPTIM.FP16_STATE


def test_an_epsilon_too_small_for_fp16_is_refused():
    with pytest.raises(ManiptError, match="FP16_STATE needs at least"):
        configure(RUN | {"OPTIM.EPS": 1e-8})
