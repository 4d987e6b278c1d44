"""Duplicates count once, and distinct images are never merged."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from sklearn.datasets import load_digits

from manipt import ManiptError
from manipt.data.custom.duplicates import find_duplicates
from manipt.data.custom.signatures import read_signatures

from .image_trees import read_custom_dataset, write_tree
from .scenes import write_fixed_camera, write_videos


def create_texture(seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), "uint8")
    return Image.fromarray(coarse).resize((160, 120))


def list_originals(directory):
    return find_duplicates(read_signatures(sorted(directory.iterdir()))[0])


def test_duplicates_are_found_in_any_format_and_size(tmp_path):
    for seed in range(9):
        image = create_texture(seed)
        image.save(tmp_path / f"{seed}.png")
        image.save(tmp_path / f"{seed}a.bmp")
        image.save(tmp_path / f"{seed}b.jpg", quality=60)
        image.resize((64, 48)).save(tmp_path / f"{seed}c.jpg")
        image.resize((224, 224)).save(tmp_path / f"{seed}d.webp")
    assert list_originals(tmp_path) == [5 * (index // 5) for index in range(45)]


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_duplicate_may_have_applied_or_lost_the_orientation(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    create_texture(0).save(tmp_path / "a.jpg", exif=exif)
    create_texture(0).resize((80, 60)).save(tmp_path / "b.jpg")
    ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")).save(tmp_path / "c.webp")
    assert list_originals(tmp_path) == [0, 0, 0]


def test_similar_images_are_not_duplicates(tmp_path):
    digits = load_digits()
    generator = np.random.default_rng(0)
    for index, intensities in enumerate(digits.images[digits.target == 1]):
        digit = Image.fromarray((255 - intensities * 255 / 16).astype("uint8"))
        digit.resize((64, 64)).save(tmp_path / f"digit{index}.jpg")
        sea = generator.integers(-2, 3, (64, 64, 1)) + np.array([40, 60, 80])
        Image.fromarray(sea.astype("uint8")).save(tmp_path / f"sea{index}.jpg", quality=95)
    create_texture(0).save(tmp_path / "colour.jpg")
    create_texture(0).convert("L").save(tmp_path / "grey.jpg")
    for level in (100, 101):
        Image.new("L", (level, level), level).save(tmp_path / f"plain{level}.png")
    originals = list_originals(tmp_path)
    assert originals == list(range(len(originals)))


@pytest.mark.parametrize("size", [(160, 120), (80, 60)])
def test_one_image_in_two_classes_is_refused(tmp_path, size):
    write_tree(tmp_path, {"a": 2, "b": 2})
    create_texture(0).save(tmp_path / "a/x.png")
    create_texture(0).resize(size).save(tmp_path / "b/y.png")
    with pytest.raises(ManiptError, match=r"a.x\.png \(a\) and .*b.y\.png \(b\) are the same"):
        read_custom_dataset(tmp_path)


def test_frames_of_a_fixed_or_slow_camera_are_distinct(tmp_path):
    write_fixed_camera(tmp_path / "fixed", 8, spot_size=4)
    write_videos(tmp_path / "pan", 20)
    paths = sorted(tmp_path.glob("*/*/*.jpg"))
    signatures, _ = read_signatures([*paths, paths[0]])
    assert find_duplicates(signatures) == [*range(len(paths)), 0]
