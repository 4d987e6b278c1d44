"""Prediction shares the feature cache with `fit`."""

import pytest
import torch
from PIL import Image

import manipt
from manipt.models.vision import VisionTransformer
from manipt.utils.errors import ManiptError

from .support import write_image, write_photos


@pytest.fixture
def encoded_counts(monkeypatch):
    """The size of each batch that passes through the image encoder."""
    counts, stem = [], VisionTransformer.stem

    def record_stem(self, pixels, edits=None):
        counts.append(len(pixels))
        return stem(self, pixels, edits)

    monkeypatch.setattr(VisionTransformer, "stem", record_stem)
    return counts


@pytest.fixture
def model(tiny_model):
    return manipt.zero_shot(["red", "green"], tiny_model[0], precision="fp32")


@pytest.fixture
def paths(tmp_path):
    return sorted(write_photos(tmp_path / "photos", count=3).glob("*/*"))


def test_each_photo_is_encoded_once(model, paths, tiny_model, tmp_path, encoded_counts):
    model.logits(tmp_path / "photos")
    options = {"backbone": tiny_model[0], "precision": "fp32"}
    manipt.fit(tmp_path / "photos", tmp_path / "run", **options).predict(paths)

    assert sum(encoded_counts) == len(paths)


def test_changed_file_is_encoded_again(model, paths, encoded_counts):
    model.logits(paths)
    Image.new("RGB", (40, 40), "white").save(paths[1])
    actual = model.logits(paths)

    assert sum(encoded_counts) == len(paths) + 1
    assert torch.allclose(actual, model.logits(list(map(Image.open, paths))), atol=1e-4)


@pytest.mark.parametrize("is_missing", [False, True])
def test_unreadable_file_keeps_its_position_in_every_call(model, paths, is_missing):
    paths[2].write_bytes(b"text")
    if is_missing:
        paths[2].unlink()
    inputs = [*paths, paths[0].read_bytes(), paths[1]]
    for _ in range(2):
        outputs = list(model.iterate_outputs(inputs))
        assert [i for i, row in enumerate(outputs) if isinstance(row, ManiptError)] == [2]
        assert torch.allclose(torch.stack(outputs[-2:]), torch.stack(outputs[:2]), atol=1e-4)


def test_single_file_adds_no_cache_file(model, tmp_path):
    write_image(tmp_path / "photo.jpg", 0)
    expected = sorted(tmp_path.glob("cache/**/*"))
    model.predict(tmp_path / "photo.jpg")

    assert sorted(tmp_path.glob("cache/**/*")) == expected
