"""The int8 pass through a frozen image encoder."""

import pytest
import torch
import torch.nn.functional as F

import manipt
from manipt.method.head import extract_head_features
from manipt.models import Clip, Images, backbone, find_backbone, precision
from manipt.models.layers import Linear
from manipt.models.quantization import Int8Linear
from manipt.utils.errors import ManiptError

from .support import read_run_results, write_photos


@pytest.fixture
def emulate_vnni(monkeypatch, emulate_cpu):
    def set_vnni(has_vnni):
        emulate_cpu(native_bf16=False)
        monkeypatch.setattr(precision, "has_int8_kernels", lambda: has_vnni)

    return set_vnni


def compute_relative_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


def test_layer_is_accurate_with_an_outlier_channel_and_a_zero_row():
    torch.manual_seed(0)
    layer, x = Linear("layer", torch.randn(40, 128), torch.randn(40)), torch.randn(2, 9, 128)
    x[..., 3] *= 100
    layer.weight[:, 3] = 0
    x[0, 0] = 0
    actual = Int8Linear(layer)(x)

    assert 0 < compute_relative_error(actual, layer(x)) < 0.08
    assert torch.equal(actual[0, 0], layer.bias)


def test_gradient_is_exact():
    layer, x = Linear("layer", torch.randn(4, 8), torch.randn(4)), torch.randn(2, 8)
    Int8Linear(layer)(x.requires_grad_()).sum().backward()

    assert torch.allclose(x.grad, layer.weight.sum(0), atol=1e-5)


def test_features_do_not_depend_on_the_batch(tiny_model, clip):
    quantized = Clip(find_backbone(str(tiny_model[0])), dtype=torch.int8)
    size = clip.backbone.image_size
    pixels = torch.randn(5, 3, size, size, generator=torch.Generator().manual_seed(0))
    actual, expected = (extract_head_features(Images(c.vision, pixels)) for c in (quantized, clip))

    assert torch.equal(extract_head_features(Images(quantized.vision, pixels[3:4])), actual[3:4])
    assert not torch.equal(actual, expected)
    assert F.cosine_similarity(actual, expected).min() > 0.999


def test_int8_needs_a_cpu_with_vnni_and_without_bf16(emulate_vnni, emulate_cpu):
    def select_dtype(device):
        return precision.select_product_dtype("int8", torch.device(device))

    emulate_vnni(False)
    assert select_dtype("cpu") == torch.float32
    emulate_vnni(True)
    assert (select_dtype("cpu"), select_dtype("cuda")) == (torch.int8, torch.float16)
    emulate_cpu(native_bf16=True)
    assert select_dtype("cpu") == torch.bfloat16


def test_default_run_predicts_on_another_processor(tiny_model, tmp_path, monkeypatch, emulate_vnni):
    monkeypatch.setattr(backbone, "DEFAULT_BACKBONE", str(tiny_model[0]))
    photos, run = write_photos(tmp_path / "photos", count=4), tmp_path / "run"
    emulate_vnni(True)
    expected = manipt.fit(photos, run).predict_proba(photos)
    assert read_run_results(run)["precision"] == "int8"
    new_photos = write_photos(tmp_path / "new", count=2, start_index=100)
    assert manipt.evaluate(run, new_photos, find_groups=False).results["precision"] == "int8"

    emulate_vnni(False)
    for model in (manipt.load(run), manipt.fit(photos, run)):
        assert model.method.clip.dtype == torch.float32
        assert torch.allclose(model.predict_proba(photos), expected, atol=0.05)


def test_stored_run_keeps_its_precision(tiny_model, tmp_path, monkeypatch, emulate_vnni):
    photos, run = write_photos(tmp_path / "photos", count=2), tmp_path / "run"
    emulate_vnni(True)
    manipt.fit(photos, run, backbone=tiny_model[0])
    monkeypatch.setattr(backbone, "DEFAULT_BACKBONE", str(tiny_model[0]))

    assert manipt.fit(photos, run).method.clip.dtype == torch.float32


def test_visual_prompts_reject_int8(tiny_model, tmp_path):
    with pytest.raises(ManiptError, match="ManiPT tunes the image encoder"):
        manipt.fit("photos", tmp_path, backbone=tiny_model[0], epochs=1, precision="int8")
