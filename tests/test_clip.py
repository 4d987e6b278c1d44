"""The fingerprint of a `Clip`, and several that are in use at the same time."""

import gc
import os
import shutil
import weakref

import torch

from manipt.models import Clip, Images, find_backbone
from manipt.runs.build import load_clip

from .support import write_tiny_clip


def test_loading_a_second_model_evicts_only_unused_models(tmp_path):
    def load_model(name):
        return load_clip(find_backbone(str(tmp_path / name)), "fp32", "cpu")

    write_tiny_clip(tmp_path / "vit")
    write_tiny_clip(tmp_path / "resnet", resnet=True)
    pixels = torch.randn(2, 3, 224, 224)
    vit = load_model("vit")
    expected = Images(vit.vision, pixels).inner
    resnet = load_model("resnet")
    assert Images(resnet.vision, pixels).inner.shape == (2, sum(resnet.vision.inner_sizes))
    assert load_model("vit") is vit
    assert load_model("resnet") is resnet
    assert torch.equal(Images(vit.vision, pixels).inner, expected)
    assert vit.cache.scope != resnet.cache.scope

    references = [weakref.ref(vit), weakref.ref(resnet)]
    del vit, resnet
    gc.collect()
    assert references[0]() is None
    assert references[1]() is load_model("resnet")


def test_hub_blob_is_hashed_only_after_a_modification(tiny_model, clip, tmp_path):
    blob, link = tmp_path / "blobs" / ("a" * 64), tmp_path / "weights.safetensors"
    blob.parent.mkdir()
    shutil.copy(clip.backbone.fetch(), blob)
    link.symlink_to(blob)
    backbone = find_backbone(str(tiny_model[0]), str(link))
    assert Clip(backbone).fingerprint == blob.name

    os.utime(blob, (0, link.lstat().st_mtime + 1))
    assert Clip(backbone).fingerprint == clip.fingerprint
