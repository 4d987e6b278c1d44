"""Recipes and default settings match what a run uses."""

import re

import pytest

from manipt.config.load import get_config_path, read_yaml
from manipt.runs.settings import configure

from .support import load_prompt_tensors


def test_recipe_names_and_recorded_context_length_match_the_settings(train):
    setting_keys = {"ep": "OPTIM.MAX_EPOCH", "batch": "DATALOADER.TRAIN_X.BATCH_SIZE"}
    value_pairs = [
        (read_yaml(recipe)[setting_keys[abbreviation]], int(number))
        for recipe in get_config_path("trainers").glob("*/*.yaml")
        for abbreviation, number in re.findall(r"_(ep|batch)(\d+)", recipe.stem)
    ]
    assert len(value_pairs) > 15
    assert all(value == expected for value, expected in value_pairs)
    run = train("CoOp")
    assert (
        read_yaml(run / "config.yaml")["TRAINER.COOP.N_CTX"]
        == len(load_prompt_tensors(run)["ctx"])
        == 4
    )


@pytest.mark.parametrize("content", ["OPTIM: {LR: 0.1}", "INPUT: {TRANSFORMS: [normalize]}"])
def test_default_preprocessing_is_that_of_clip(train, assert_cli_error, tmp_path, content):
    (recipe := tmp_path / "bare.yaml").write_text(content)
    cfg = configure({"TRAINER.NAME": "CoOp", "DATASET.NAME": "dtd"}, recipe)
    assert (cfg.INPUT.INTERPOLATION, cfg.INPUT.PIXEL_MEAN) == ("bicubic", ())  # the backbone's
    imagenet_mean = {"INPUT.PIXEL_MEAN": "[0.485, 0.456, 0.406]"}
    assert_cli_error(
        lambda: train(flags=["--config-file", recipe], settings=imagenet_mean), "0.48145466"
    )
