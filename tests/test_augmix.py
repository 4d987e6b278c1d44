"""AugMix's mixture, and its dependence on the seed alone."""

import numpy as np
import pytest
import torch
from PIL import Image

from manipt.data import augmix
from manipt.utils.seeds import ThreadLocalGenerator


def augment(image, seed):
    with ThreadLocalGenerator(seed):
        return augmix.AugMix()(image)


def test_output_depends_only_on_the_seed():
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    assert torch.equal(augment(image, 1), augment(image, 1))
    assert not torch.equal(augment(image, 1), augment(image, 2))


@pytest.mark.parametrize("sign", [-1, 1])
def test_geometry_matches_pillow_inside_the_border(sign):
    noise = np.random.default_rng(0).integers(0, 256, (28, 28, 3), dtype=np.uint8)
    image, bilinear = Image.fromarray(noise).resize((224, 224)), Image.Resampling.BILINEAR
    slope = sign * 0.023

    def transform(*matrix):
        return image.transform(image.size, Image.Transform.AFFINE, matrix, bilinear)

    for actual, expected, tolerance in (
        (augmix.shear(image, slope, False), transform(1, slope, 0, 0, 1, 0), 1),
        (augmix.shear(image, slope, True), transform(1, 0, 0, slope, 1, 0), 1),
        (augmix.rotate(image, sign * 2), image.rotate(sign * 2, bilinear), 4),
    ):
        errors = np.asarray(actual, int) - np.asarray(expected)
        assert np.abs(errors[8:-8, 8:-8]).max() <= tolerance


def test_weights_sum_to_one(monkeypatch):
    monkeypatch.setattr(augmix, "OPERATIONS", [lambda image, level: image])
    image = Image.new("RGB", (64, 64), (96, 160, 208))
    for seed in range(20):
        assert augment(image, seed)[:, 32, 32].tolist() == [96, 160, 208]
