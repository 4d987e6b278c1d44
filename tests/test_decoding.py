"""Training images are decoded once, within a memory limit, with unchanged crops."""

from collections import Counter

import pytest

from manipt.data import image_set
from manipt.data.decoding import BYTES_PER_PIXEL

from .support import are_tensors_equal, load_prompt_tensors

IMAGE_BYTES = BYTES_PER_PIXEL * 20 * 26
TRAIN_IMAGE_COUNT = 12


@pytest.mark.parametrize("kept_count", [0, 5, TRAIN_IMAGE_COUNT])
def test_kept_images_are_decoded_once_and_give_the_same_run(train, monkeypatch, kept_count):
    monkeypatch.setenv("MANIPT_CACHE_GB", "0")
    expected = train(directory="expected", settings={"DATALOADER.DECODED_GB": 0})
    decode_counts, decode_image = Counter(), image_set.open_rgb

    def open_rgb(path):
        decode_counts[path] += 1
        return decode_image(path)

    monkeypatch.setattr(image_set, "open_rgb", open_rgb)
    limit = (kept_count + 0.5) * IMAGE_BYTES / 1e9
    actual = train(settings={"DATALOADER.DECODED_GB": limit, "TEST.NO_TEST": True})
    assert are_tensors_equal(load_prompt_tensors(actual), load_prompt_tensors(expected))
    assert len(decode_counts) == TRAIN_IMAGE_COUNT
    assert sum(count == 1 for count in decode_counts.values()) == kept_count
