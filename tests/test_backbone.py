"""Tests of resolving backbones and reading their weights."""

import json
import shutil
from pathlib import Path

import open_clip
import pytest
import torch

import manipt
from manipt import ManiptError
from manipt.data.transforms import EvalTransform
from manipt.models import Clip, find_backbone
from manipt.models.backbone import OPENAI_MODELS
from manipt.models.weights import read_state_dict
from manipt.runs.settings import configure, resolve_backbone


@pytest.mark.parametrize("name", ["ViT-B/16", "ViT-B/32", "ViT-L/14", "RN50", "ViT-B-16"])
def test_openai_weights_use_quick_gelu(name):
    backbone = find_backbone(name)
    assert backbone.architecture["quick_gelu"]
    assert backbone.source["hf_hub"].endswith(".openai/")
    assert backbone.is_resnet == (name == "RN50")


def test_other_weights_set_their_activation_and_normalization():
    backbone = find_backbone("ViT-L/14", "laion2b_s32b_b82k")
    assert not backbone.architecture["quick_gelu"]
    assert backbone.mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("ViT-B/61", "", "did you mean 'ViT-B/16'"),
        ("CLAP-HTSAT-tiny", "", "does not embed images and texts"),
        ("naflexgenlip_b16", "", "does not embed images and texts"),
        ("coca_ViT-B-32", "", "no weights 'openai'.*laion2b"),
        ("ViT-H-14", "", "no weights 'openai'.*laion2b"),
        ("ViT-B/16", "missing.pt", "no weights 'missing.pt'"),
    ],
)
def test_unsupported_backbones_raise(name, weights, message):
    with pytest.raises(ManiptError, match=message):
        find_backbone(name, weights)


def test_the_only_tag_is_the_default_and_a_file_gets_its_preprocessing(tmp_path):
    (file := tmp_path / "tuned.safetensors").touch()
    default, local = (find_backbone("ViT-B-16-SigLIP2", weights) for weights in ("", str(file)))
    assert default == find_backbone("ViT-B-16-SigLIP2", "webli")
    assert local.options == default.options
    assert (local.mean, local.resize_mode) == ((0.5, 0.5, 0.5), "squash")


def test_every_published_image_text_model_is_found_with_its_activation():
    for name, tag in open_clip.list_pretrained():
        config = open_clip.get_model_config(name)
        if "vision_cfg" in config:
            backbone = find_backbone(name, tag)
            assert backbone.image_size == config["vision_cfg"]["image_size"]
            assert backbone.options["quick_gelu"] or not config.get("quick_gelu")


def test_directory_does_not_shadow_a_model_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "RN50").mkdir()
    assert find_backbone("RN50").name == "RN50"


def test_a_local_file_is_loaded_strictly(tiny_model, clip, tmp_path):
    file = shutil.copy(tiny_model[0] / "open_clip_model.safetensors", tmp_path / "copy.safetensors")
    assert Clip(find_backbone(str(tiny_model[0]), str(file))).fingerprint == clip.fingerprint
    with pytest.raises(ManiptError, match="does not hold open_clip weights for ViT-B/32"):
        Clip(find_backbone("ViT-B/32", str(file)))
    with pytest.raises(ManiptError, match="does not state its architecture"):
        find_backbone(str(file))
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(ManiptError, match="get the file again"):
        Clip(find_backbone(str(tiny_model[0]), str(file)))


def test_openai_style_torchscript_file_is_read():
    """torch 2.14 traced it from a tree of modules, which also has `vocab_size` and `attn_mask`."""
    state = read_state_dict(Path(__file__).with_name("torchscript.pt"))
    values = torch.arange(6.0).view(2, 3)
    expected = {
        "logit_scale": torch.tensor(4.5),
        "visual.proj": values.T,
        "visual.conv1.weight": values.half(),
    }
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def test_weights_in_half_precision_are_read(tiny_model, clip, tmp_path):
    state = {name: t.half() if t.ndim > 1 else t for name, t in tiny_model[1].state_dict().items()}
    torch.save(state, tmp_path / "ViT-B-16.pt")
    actual = Clip(find_backbone(str(tiny_model[0]), str(tmp_path / "ViT-B-16.pt")))
    assert torch.allclose(actual.frozen_text(["a dog"]), clip.frozen_text(["a dog"]), atol=0.01)


def test_weights_set_resize_mode_and_image_size(train, tiny_model, root, tmp_path):
    directory = shutil.copytree(tiny_model[0], tmp_path / "squashing")
    config = json.loads((directory / "open_clip_config.json").read_text())
    cropped_run = train(
        "CoOp", "centred", ["--backbone", directory], {"INPUT.INTERPOLATION": "bicubic"}
    )
    config["preprocess_cfg"] = {"resize_mode": "squash", "interpolation": "bilinear"}
    (directory / "open_clip_config.json").write_text(json.dumps(config))
    run = train("CoOp", flags=["--backbone", directory])
    assert manipt.load(run).transform == EvalTransform(224, "bilinear", "squash")
    assert manipt.load(cropped_run).transform == EvalTransform(224, "bicubic", "shortest")
    assert train("CoOp", "centred", ["--backbone", directory], {"INPUT.INTERPOLATION": "bicubic"})
    overrides = {
        "TRAINER.NAME": "ManiPT",
        "DATASET.NAME": "dtd",
        "MODEL.BACKBONE.NAME": "ViT-L/14@336px",
    }
    assert resolve_backbone(configure(overrides)).image_size == 336


def test_openai_models_table_matches_open_clip():
    for name, (model, repository) in OPENAI_MODELS.items():
        source, backbone = open_clip.get_pretrained_cfg(model, "openai"), find_backbone(name)
        assert (source["hf_hub"], source["mean"], source["std"]) == (
            repository,
            backbone.mean,
            backbone.std,
        )
        assert backbone.architecture == open_clip.get_model_config(model)


@pytest.mark.real_weights
def test_hub_repository_is_accepted_as_backbone_or_weights():
    hub, expected = "hf-hub:timm/vit_base_patch32_clip_224.openai", find_backbone("ViT-B/32")
    for actual in (find_backbone(hub), find_backbone("ViT-B/32", hub)):
        assert (actual.fetch(), actual.options) == (expected.fetch(), expected.options)
    with pytest.raises(ManiptError, match="is not a ViT-B/16"):
        find_backbone("ViT-B/16", hub)
