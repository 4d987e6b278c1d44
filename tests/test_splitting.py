"""Related images stay in one split, and independent ones are split as if there were no groups."""

import numpy as np
import pytest
from PIL import Image

from manipt.data.custom import neighbours
from manipt.data.custom.images import read_images
from manipt.data.custom.sources import Layout, read_source
from manipt.data.custom.splitting import group_images, split_images

from .image_trees import count_per_class, read_custom_dataset, write_tree
from .scenes import (
    COLOURS,
    create_scene,
    save_image,
    write_bursts,
    write_fixed_camera,
    write_videos,
)
from .test_duplicates import create_texture


def create_manifest(source, layout=None, extract_features=None):
    images = read_images(read_source(source, layout))
    return split_images(images, group_images(images, extract_features=extract_features))


def list_groups(manifest):
    groups = {}
    for entry in manifest.entries:
        groups.setdefault(entry.group, []).append(entry.path)
    return sorted(paths for paths in groups.values() if len(paths) > 1)


def assert_no_group_is_split(manifest):
    train, test = ({e.group for e in manifest.select(split)} for split in ("train", "test"))
    assert train
    assert test
    assert not train & test


@pytest.mark.parametrize("exact_search_size", [2048, 0])
def test_bursts_are_found_from_their_pixels(tmp_path, monkeypatch, exact_search_size):
    monkeypatch.setattr(neighbours, "EXACT_SEARCH_SIZE", exact_search_size)
    monkeypatch.setattr(neighbours, "LEAF_SIZE", 40)
    manifest = create_manifest(write_bursts(tmp_path / "photos", 8, 4))
    assert list_groups(manifest) == sorted(
        [f"{name}/{shot}_{seed}.jpg" for shot in range(4)] for name in COLOURS for seed in range(8)
    )
    assert len(manifest.select("train", "test")) == 96
    assert_no_group_is_split(manifest)


def test_independent_photos_are_not_grouped(tmp_path):
    assert list_groups(create_manifest(write_bursts(tmp_path / "scenes", 30, 1))) == []
    manifest = create_manifest(write_fixed_camera(tmp_path / "bench", 15, spot_size=60))
    assert len(manifest.select("train", "test")) == 45
    assert {entry.labels[0] for entry in manifest.select("test")} == set(COLOURS)


@pytest.mark.parametrize(
    "names",
    [
        [f"IMG_1_jpg.rf.{digit * 32}" for digit in "ab"],
        [f"clip_mp4-{digit}_jpg.rf.{digit * 32}" for digit in "12"],
        ["IMG_1_BURST001_COVER", "IMG_1_BURST002"],
        ["walk_frame0001", "walk_frame0900"],
        ["leaf", "leaf_aug1", "leaf_flipLR", "leaf_rot90"],
    ],
)
def test_file_names_relate_images(tmp_path, names):
    photos = write_bursts(tmp_path / "photos", 3, 1)
    unrelated = [f"IMG_2_jpg.rf.{'c' * 32}", "run_frame0001", "trip_aug1", "trip_aug2"]
    for seed, name in enumerate(names + unrelated, 50):
        save_image(create_scene(seed, "red"), photos / "red" / f"{name}.jpg")
    assert list_groups(create_manifest(photos)) == [sorted(f"red/{name}.jpg" for name in names)]


def test_a_group_column_relates_images_across_classes(tmp_path):
    write_bursts(tmp_path, 8, 1)
    rows = [f"{name}/0_{seed}.jpg,{name},P{seed}" for name in COLOURS for seed in range(8)]
    (tmp_path / "labels.csv").write_text("\n".join(["path,label,donor", *rows]))
    manifest = create_manifest(tmp_path / "labels.csv", Layout(group_column="donor"))
    assert [len(paths) for paths in list_groups(manifest)] == [3] * 8
    assert_no_group_is_split(manifest)


def test_close_features_relate_images_whose_thumbnails_differ(tmp_path):
    features = np.random.default_rng(0).normal(size=(30, 64)).astype("float32")
    features[7] = features[2] + 0.2 * features[7]
    photos = write_bursts(tmp_path / "photos", 10, 1)
    manifest = create_manifest(photos, None, lambda _: neighbours.normalize(features))
    assert list_groups(manifest) == [["blue/0_2.jpg", "blue/0_7.jpg"]]


@pytest.mark.parametrize(
    "write_source", [lambda path: write_videos(path, 60), lambda path: write_bursts(path, 1, 6)]
)
def test_one_video_or_burst_per_class_has_no_test_split(tmp_path, write_source):
    manifest = create_manifest(write_source(tmp_path / "photos"))
    assert manifest.select("train") == manifest.entries
    assert "blue, green, red are related" in manifest.no_test_reason


def test_images_related_to_declared_test_images_are_reserved_for_the_refit(tmp_path):
    write_bursts(tmp_path / "photos/train", 4, 2)
    write_bursts(tmp_path / "photos/test", 2, 1, first_seed=3)
    manifest = create_manifest(tmp_path / "photos")
    assert len(manifest.select("test")) == 6
    assert {entry.path[-7:] for entry in manifest.select("reserve")} == {"0_3.jpg", "1_3.jpg"}
    assert_no_group_is_split(manifest)

    write_bursts(tmp_path / "photos/test", 4, 1)
    assert "related to a test image" in create_manifest(tmp_path / "photos").no_test_reason


def get_paths(items):
    return {item.path for item in items}


def test_near_equal_shots_in_two_classes_are_both_used(tmp_path):
    write_tree(tmp_path, {"train/a": 1, "train/b": 1, "test/b": 1})
    create_texture(0).save(tmp_path / "train/a/x.jpg", quality=90)
    create_texture(0).save(tmp_path / "test/b/x.jpg", quality=80)
    splits = read_custom_dataset(tmp_path)
    assert (len(splits.train), len(splits.test)) == (3, 2)


def test_more_photos_and_new_names_move_no_image(tmp_path):
    before = read_custom_dataset(write_tree(tmp_path / "photos", {"a": 30, "b": 30}))
    for count in (31, 60, 400):
        after = read_custom_dataset(write_tree(tmp_path / "photos", {"a": count, "b": 30}))
        assert get_paths(before.train) <= get_paths(after.train)
        assert not get_paths(before.test) & get_paths(after.train)
    assert count_per_class(after, "test")["a"] == 50
    assert 290 < count_per_class(after, "train")["a"] < 350
    for path in (tmp_path / "photos/b").glob("*.png"):
        Image.open(path).save(path.with_name(f"{99 - int(path.stem)}.bmp"))
        path.unlink()
    renamed = {f"b/{99 - int(p[2:-4])}.bmp" for p, label in after.test if label}
    assert {
        path for path, label in read_custom_dataset(tmp_path / "photos").test if label
    } == renamed


@pytest.mark.parametrize("find_related", [True, False])
def test_the_group_value_of_a_duplicate_relates_its_original(tmp_path, find_related):
    root = write_bursts(tmp_path / "scenes", 8, 1)
    paths = sorted(path.relative_to(root) for path in root.rglob("*.jpg"))
    duplicate = paths[0].with_name("duplicate.jpg")
    (root / duplicate).write_bytes((root / paths[0]).read_bytes())
    patients = {path: index for index, path in enumerate(paths)} | {duplicate: 1}
    rows = [f"{path.as_posix()},{path.parent},p{patient}" for path, patient in patients.items()]
    (root / "labels.csv").write_text("\n".join(["path,label,patient", *rows]))
    images = read_images(read_source(root / "labels.csv", Layout(group_column="patient")))
    manifest = split_images(images, group_images(images, find_related))
    assert list_groups(manifest) == [sorted(path.as_posix() for path in (*paths[:2], duplicate))]


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_mirrored_and_quarter_turned_copies_are_grouped(tmp_path, suffix):
    expected = []
    for index, transposition in enumerate(Image.Transpose):
        image = create_scene(index).crop((0, 0, 96, 80))
        expected.append([f"class{index % 2}/{prefix}{index}.{suffix}" for prefix in "ab"])
        save_image(image, tmp_path / expected[-1][0])
        save_image(image.transpose(transposition), tmp_path / expected[-1][1])

    manifest = create_manifest(tmp_path)

    assert list_groups(manifest) == sorted(expected)
    assert_no_group_is_split(manifest)
