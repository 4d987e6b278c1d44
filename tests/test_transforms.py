"""Tests of the evaluation transform and of RandAugment."""

import numpy as np
import pytest
import torch
from open_clip import image_transform
from PIL import Image, ImageOps

from manipt.data.randaugment import OPERATIONS
from manipt.data.transforms import EvalTransform


@pytest.mark.parametrize("resize_mode", ["shortest", "longest", "squash"])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear"])
@pytest.mark.parametrize("size", [(26, 20), (301, 500), (225, 224), (224, 224), (640, 427)])
def test_evaluation_transform_matches_open_clip(clip, size, interpolation, resize_mode):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), "uint8"))
    actual = clip.normalize(EvalTransform(224, interpolation, resize_mode)(image))
    reference_transform = image_transform(
        224, False, interpolation=interpolation, resize_mode=resize_mode
    )
    assert torch.allclose(actual, reference_transform(image), atol=1e-6)


def test_randaugment_operations_match_their_definitions(monkeypatch):
    monkeypatch.setattr(torch, "rand", lambda _: torch.tensor(0.25))  # positive, at a quarter
    x = np.random.default_rng(0).integers(40, 200, (224, 224, 3), "uint8")
    image, grey = Image.fromarray(x), np.asarray(Image.fromarray(x).convert("L"), float)
    out = [np.asarray(operation(image, 0.25), int) for operation in OPERATIONS]
    assert np.array_equal(image, x)
    bright = x + 27
    assert np.abs(out[0] - (x - 40.0) * 255 / 159).max() <= 1
    assert np.array_equal(out[1], ImageOps.equalize(image))
    assert np.array_equal(out[2], 255 - x)
    assert np.array_equal(out[3], image.rotate(7.5))
    assert np.array_equal(out[4], x & 0b11111000)
    assert np.array_equal(out[5], np.where(x < 64, x, 255 - x))
    assert np.array_equal(out[6], np.where(bright < 128, bright, 255 - bright))
    for result, neutral in zip(out[7:10], (grey[..., None], grey.mean(), 0), strict=True):
        assert np.abs(result - (0.55 * x + 0.45 * neutral)).max() < 1.5
    assert 0.5 * x.std() < out[10].std() < 0.8 * x.std()  # blurred
    assert np.array_equal(out[11][200, :200], x[200, 15:215])
    assert np.array_equal(out[12][:200, 200], x[15:215, 200])
    assert (out[13][51:62, 51:62] == (125, 123, 114)).all()
    assert (out[13] != x).any(2).sum() == 11 * 11
    assert np.array_equal(out[14][:, :-25], x[:, 25:])
    assert np.array_equal(out[15][:-25], x[25:])
