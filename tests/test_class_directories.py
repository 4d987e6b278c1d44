"""Classes and splits that are derived from directory and file names."""

import os
import shutil
import sys
from collections import Counter

import pytest

from manipt import ManiptError, ManiptWarning
from manipt.data.custom.sources import Layout, list_class_names, read_source

from .image_trees import count_per_class, read_custom_dataset, write_tree
from .support import write_image


def test_20_percent_is_held_out_and_system_files_are_ignored(tmp_path):
    tree = write_tree(tmp_path / "photos", {"cafe\u0301 cup": 5, "train": 2, "lone": 1})
    clean = read_custom_dataset(tree)
    assert count_per_class(clean, "test") == {"café cup": 1, "lone": 0, "train": 1}
    assert count_per_class(clean, "train") == {"café cup": 4, "lone": 1, "train": 1}

    for name in (
        ".DS_Store",
        "train/._0.png",
        "train/Thumbs.db",
        "__MACOSX/train/._0.png",
        "notes.txt",
    ):
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        (tree / name).write_text("not an image")
    (tree / "train/loop").symlink_to(tree)
    shutil.copy(tree / "lone/0.png", tree / "lone/copy.png")  # would leak into the test split
    assert read_custom_dataset(tree) == clean


def test_nested_symlinked_and_upper_case_files_are_listed(tmp_path):
    tree = write_tree(tmp_path / "photos", {"a": 1, "b": 2})
    write_image(tree / "a/2019/summer/IMG 1.JPG", 0)
    (tree / "c").symlink_to(write_tree(tmp_path / "elsewhere", {"x": 2}) / "x")
    assert count_per_class(read_custom_dataset(tree), "test") == {"a": 1, "b": 1, "c": 1}


@pytest.mark.parametrize(
    ("split_directories", "test_directory"),
    [(["Train", "valid"], "valid"), (["train", "val", "test"], "test")],
)
def test_explicit_splits_are_used(tmp_path, split_directories, test_directory):
    for directory in split_directories:
        write_tree(tmp_path / directory, {"a": 2, "b": 2})
    splits = read_custom_dataset(tmp_path)
    assert {path.split("/")[0] for path, _ in splits.test} == {test_directory}
    assert len(splits.train) == 4
    shutil.copy(
        tmp_path / test_directory / "a/0.png", tmp_path / split_directories[0] / "a/leaked.png"
    )
    assert read_custom_dataset(tmp_path) == splits


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"a": 2, "b": 0}, "b has no images"),
        ({"a": 2}, "two or more"),
        ({"a_b": 2, "A b": 2}, "cannot tell"),
        ({"train/a": 1, "train/b": 1, "test/c": 1}, "no training images of c"),
        ({"train/a": 2, "train/b": 2, "other/c": 1}, "other beside train"),
        ({"train/a": 1, "train/b": 1, "test/a": 1, "more/a": 1}, "more beside test, train"),
        ({"valid/a": 2, "valid/b": 2, "test/a": 1}, "no training split"),
        ({"train_images": 2, "test_images": 2}, "must contain class directories"),
        ({"a": 2, "b": 2, "test": 2}, "--class-level 1 if these are the names of classes"),
        ({"x/a": 2, "x/b": 2, "y/a": 2, "y/b": 2}, r"either x, y .* or a, b \(--class-level 2"),
    ],
)
def test_invalid_tree_is_rejected(tmp_path, counts, message):
    with pytest.raises(ManiptError, match=message):
        read_custom_dataset(write_tree(tmp_path / "photos", counts))


def create_split_counts(train, test):
    return {
        f"{directory}/{name}": count
        for directory, count in ((train, 3), (test, 2))
        for name in "ab"
    }


@pytest.mark.parametrize(
    "counts",
    [
        create_split_counts("training_set", "test_set"),
        create_split_counts("seg_train/seg_train", "seg_test/seg_test") | {"seg_pred/seg_pred": 2},
        create_split_counts("archive/TrainData", "archive/TestData"),
        create_split_counts("Fruits Training 2024", "Fruits Validation 2024"),
        create_split_counts("train/images", "hold-out/images"),
        create_split_counts("train", "dev") | {"test": 2},
        create_split_counts("train", "unseen"),
        create_split_counts("entraînement", "test"),
        create_split_counts(".", "test"),
        {"train/a": 3, "train/b": 3, "eval/A": 2, "eval/B": 2},
        {"a/train": 3, "b/train": 3, "a/test": 2, "b/test": 2},
        {"a": 3, "b": 3, "a/a_val": 2, "b/b_val": 2},
        {"a_train": 3, "b_train": 3, "a_test": 2, "b_test": 2},
    ],
    ids=lambda counts: "+".join(counts),
)
def test_splits_are_detected_by_name_and_structure(tmp_path, counts):
    splits = read_custom_dataset(write_tree(tmp_path, counts))
    assert count_per_class(splits, "train") == {"a": 3, "b": 3}
    assert count_per_class(splits, "test") == {"a": 2, "b": 2}


@pytest.mark.parametrize(
    ("directories", "names"),
    [
        (["train", "test tube", "car"], ["car", "test tube", "train"]),
        (["valid", "invalid"], ["invalid", "valid"]),
        (["blood", "blood test"], ["blood", "blood test"]),
        (["train station/in", "test tube/glass"], ["test tube", "train station"]),
        (["a/2019", "a/2020", "b/2019", "b/2020"], ["a", "b"]),
        (["download/shapes/a", "download/shapes/b"], ["a", "b"]),
        (["train/a", "train/b", "test/unknown"], ["a", "b"]),
    ],
)
def test_classes_are_not_detected_as_splits(tmp_path, directories, names):
    splits = read_custom_dataset(write_tree(tmp_path, dict.fromkeys(directories, 2)))
    assert splits.classnames == names
    assert count_per_class(splits, "test") == dict.fromkeys(names, 1)


@pytest.mark.parametrize(("level", "names"), [(1, ["x", "y"]), (2, ["a", "b"])])
def test_class_level_resolves_an_ambiguous_tree(tmp_path, level, names):
    tree = write_tree(tmp_path, create_split_counts("x", "y"))
    assert list_class_names(read_source(tree, Layout(class_level=level)).examples) == names


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_non_utf8_class_name_is_reported(tmp_path):
    write_tree(tmp_path, {"a": 2, "b": 2})
    (tmp_path / "a").rename(tmp_path / os.fsdecode(b"ros\xe9"))
    with pytest.raises(ManiptError, match=r"ros.udce9.*not UTF-8"):
        read_custom_dataset(tmp_path)


def count_examples(source, **layout):
    return Counter(
        (example.name, example.split) for example in read_source(source, Layout(**layout)).examples
    )


@pytest.mark.parametrize(
    "counts",
    [
        {"a": 2, "b": 2, "unlabeled": 3},
        {"a": 2, "b": 2, "_Unsorted photos/2024": 3, "to label": 0},
        {"labelled/a": 2, "labelled/b": 2, "unlabelled": 3},
        {"train/a": 2, "train/b": 2, "train/unlabeled": 3},
        {"train/a": 2, "train/b": 2, "unlabeled": 3},
    ],
)
def test_unlabelled_directory_is_not_a_class(tmp_path, counts):
    expected = {("a", "train"): 2, ("b", "train"): 2, (None, "train"): 3}
    with pytest.warns(ManiptWarning, match="has unlabelled images"):
        assert count_examples(write_tree(tmp_path, counts)) == expected


@pytest.mark.parametrize(
    "directories",
    [
        ["train/a", "train/b", "test/a", "blue"],
        ["train/a", "train/b", "test/a", "test tube"],
        ["blood", "blood test", "urine", "urine test"],
    ],
)
def test_class_is_never_dropped_or_merged(tmp_path, directories):
    write_tree(tmp_path, dict.fromkeys(directories, 1))
    with pytest.raises(ManiptError, match=r"(?=.*split).*--class-level 1"):
        read_source(tmp_path)


def test_images_are_recognised_by_content_and_other_files_are_reported(tmp_path):
    write_tree(tmp_path, {"a": 1, "b": 1, "#recycle": 1, "System Volume Information": 0})
    for name in ("1", "2.jpg_large", "3.mpo"):
        shutil.copy(tmp_path / "a/0.png", tmp_path / "a" / name)
    (tmp_path / "a/notes.txt").write_text("notes")
    assert count_examples(tmp_path) == {("a", "train"): 4, ("b", "train"): 1}
    assert read_source(tmp_path).skipped == ["a/notes.txt"]


def test_class_from_name(tmp_path):
    for name in ("cat.0", "cat_1", "cat (2)", "cat3", "boeing_737-12", "test/cat_4", "test/5"):
        write_image(tmp_path / f"{name}.png", 0)
    with pytest.raises(ManiptError, match="--class-from-name"):
        read_source(tmp_path)
    assert count_examples(tmp_path, class_from_name=True) == {
        ("cat", "train"): 4,
        ("boeing_737", "train"): 1,
        ("cat", "test"): 1,
        (None, "test"): 1,
    }


def test_subdirectories_of_an_unlabelled_directory_are_not_classes(tmp_path):
    tree = write_tree(tmp_path, {"indoor/cat": 1, "indoor/dog": 1, "unlabeled/batch1": 2})
    with pytest.warns(ManiptWarning, match="unlabelled images"):
        counts = count_examples(tree, class_level=2)
    assert counts == {("cat", "train"): 1, ("dog", "train"): 1, (None, "train"): 2}
