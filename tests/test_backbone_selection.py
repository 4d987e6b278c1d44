"""The default backbone of `fit`, and the comparison of several."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch

import manipt
from manipt.method import METHODS
from manipt.runs.directory import RunDirectory
from manipt.utils.errors import ManiptError
from manipt.workflows.backbone_selection import find_default_backbone

from .support import write_photos

SIGLIP = "hf-hub:timm/ViT-B-16-SigLIP2"


@pytest.mark.parametrize(
    ("trainer", "settings", "expected"),
    [
        ("KernelHead", {}, SIGLIP),
        ("ManiPT", {}, SIGLIP),
        ("MMRL", {}, "ViT-B/16"),
        ("KernelHead", {"MODEL.BACKBONE.NAME": "RN50"}, "RN50"),
        ("KernelHead", {"MODEL.BACKBONE.WEIGHTS": "ViT-B-16.pt"}, "ViT-B/16"),
    ],
)
def test_default_backbone(trainer, settings, expected, tmp_path):
    assert find_default_backbone(METHODS[trainer], settings, RunDirectory(tmp_path)) == expected


@pytest.mark.parametrize("name", ["finished", "unfinished"])
def test_released_run_keeps_its_backbone(name):
    directory = RunDirectory(Path(__file__).parent / "format_1" / name)
    assert find_default_backbone(METHODS["ManiPT"], {}, directory) == "ViT-B/16"


def test_stored_run_and_initial_checkpoint_keep_their_backbone(tiny_model, tmp_path):
    photos, run = write_photos(tmp_path / "photos", count=3), tmp_path / "run"
    expected = manipt.fit(photos, run, backbone=tiny_model[0]).method.clip.backbone.name

    assert manipt.fit(photos, run).method.clip.backbone.name == expected
    settings = {"MODEL.INIT_WEIGHTS": str(run)}
    assert find_default_backbone(METHODS["KernelHead"], settings, None) == expected


@pytest.fixture
def constant_backbone(tiny_model, tmp_path):
    """A backbone whose features do not depend on the image."""
    directory = shutil.copytree(tiny_model[0], tmp_path / "constant")
    tensors = safetensors.torch.load_file(tiny_model[0] / "open_clip_model.safetensors")
    tensors["visual.conv1.weight"] = 0 * tensors["visual.conv1.weight"]
    safetensors.torch.save_file(tensors, directory / "open_clip_model.safetensors")
    return str(directory)


def test_most_accurate_backbone_is_kept(tiny_model, constant_backbone, tmp_path):
    photos, run = write_photos(tmp_path / "photos", count=5), tmp_path / "run"
    best = str(tiny_model[0])
    for _ in range(2):  # The second call finds a finished run.
        model = manipt.fit(photos, run, backbone=[constant_backbone, best], find_groups=False)
        assert model.backbone_accuracies[best] == model.accuracy == 100
        assert model.backbone_accuracies[constant_backbone] < 60
        assert manipt.load(run).method.clip.backbone.name == best


def test_first_backbone_is_kept_at_one_shot(tiny_model, constant_backbone, tmp_path):
    photos = write_photos(tmp_path / "photos", count=3)
    backbones = [tiny_model[0], constant_backbone]
    model = manipt.fit(photos, tmp_path / "run", backbone=backbones, shots=1)

    assert model.method.clip.backbone.name == str(tiny_model[0])
    assert not model.backbone_accuracies


@pytest.mark.parametrize(
    ("second", "options", "message"),
    [
        ("ViT-B/61", {}, "unknown backbone"),
        ("RN50", {"trainer": "CoOp"}, "add --head"),
        ("RN50", {"epochs": 1}, "cannot take"),
    ],
)
def test_invalid_candidate_is_rejected_first(second, options, message, tiny_model, tmp_path):
    with pytest.raises(ManiptError, match=message):
        manipt.fit(
            tmp_path / "absent", tmp_path / "run", backbone=[tiny_model[0], second], **options
        )
