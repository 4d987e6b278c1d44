"""Reading miniature versions of the 15 benchmarks."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from manipt import ManiptError
from manipt.config.load import get_config_path, read_yaml
from manipt.data import DATASETS, Item

from .layouts import (
    LAYOUTS,
    VARIANTS,
    write_cars,
    write_imagenet,
    write_kaggle_imagenet,
    write_variant,
)
from .support import TINY_CLASS_NAMES, read_run_results, write_image, write_split_dataset


def test_every_benchmark_has_its_yaml():
    names_by_stem = {
        p.stem: read_yaml(p)["DATASET.NAME"] for p in get_config_path("datasets").glob("*.yaml")
    }
    assert set(names_by_stem.values()) == {*LAYOUTS, *VARIANTS, "ImageNet", "FGVCAircraft"}
    assert all(DATASETS[name].short_name == stem for stem, name in names_by_stem.items())


@pytest.mark.parametrize("name", LAYOUTS)
def test_split_file_benchmarks(name, tmp_path):
    write_split_dataset(tmp_path, name)
    splits = DATASETS[name].read(tmp_path)
    assert (tmp_path / LAYOUTS[name].split("/")[0] / f"split_zhou_{name}.json").exists()
    assert splits.images == tmp_path / LAYOUTS[name]
    assert splits.classnames == TINY_CLASS_NAMES
    assert (len(splits.train), len(splits.val), splits.test[-1]) == (36, 12, Item("c5/10.jpg", 5))
    assert not splits.official


def test_aircraft_takes_its_labels_from_the_order_of_variants(tmp_path):
    directory = tmp_path / "fgvc_aircraft"
    write_image(directory / "images/007.jpg", 0)
    (directory / "variants.txt").write_bytes(b"\xef\xbb\xbfF/A-18\r\nCessna 172\r\n\r\n")
    for split_name in ("train", "val", "test"):
        (directory / f"images_variant_{split_name}.txt").write_text("007 Cessna 172\n010 F/A-18\n")
    splits = DATASETS["FGVCAircraft"].read(tmp_path)
    assert splits.classnames == ["F/A-18", "Cessna 172"]
    assert splits.test == [Item("007.jpg", 1), Item("010.jpg", 0)]


@pytest.mark.parametrize("name", VARIANTS)
def test_imagenet_variants_pair_each_directory_with_its_name(name, tmp_path):
    numbers = write_variant(tmp_path, name)
    splits = DATASETS[name].read(tmp_path)
    assert splits.classnames == [f"thing number {number}" for number in numbers]
    assert [int(Path(path).parent.name.lstrip("n")) for path, _ in splits.test] == numbers
    assert [label for _, label in splits.test] == list(range(len(numbers)))

    shutil.rmtree((splits.images / splits.test[3].path).parent)
    with pytest.raises(ManiptError, match="class directories"):
        DATASETS[name].read(tmp_path)


def test_a_variant_is_scored_on_all_classes_with_imagenet_prompts(
    root, train, evaluate, assert_cli_error
):
    write_imagenet(root)
    write_variant(root, "ImageNetSketch")
    run = train("CoOp", settings={"DATASET.NAME": "ImageNet"})
    sketch = {"DATASET.NAME": "ImageNetSketch"}
    assert read_run_results(evaluate(run, "CoOp", settings=sketch))["total"] == 12
    assert_cli_error(
        lambda: train("CoOp", "other", settings=sketch), "no train images", "--eval-only"
    )


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda split: split.pop("test"), "must hold train, val and test"),
        (lambda split: split["test"].append(split["train"][0]), "under train and test"),
        (lambda split: split["test"].append(["x.jpg", 1, "red"]), "disagrees"),
        (lambda split: split["train"].append(["x.jpg", 9, "grey"]), "do not run from 0"),
    ],
)
def test_a_broken_split_is_refused(root, edit, message):
    path = root / "eurosat/split_zhou_EuroSAT.json"
    split = json.loads(path.read_text())
    edit(split)
    path.write_text(json.dumps(split))
    with pytest.raises(ManiptError, match=message):
        DATASETS["EuroSAT"].read(root)


@pytest.mark.parametrize("directory", ["ILSVRC/Data/CLS-LOC", "images"])
def test_kaggles_flat_validation_images_are_read_in_place(tmp_path, directory):
    write_kaggle_imagenet(tmp_path, directory)
    splits = DATASETS["ImageNet"].read(tmp_path)
    assert (splits.images, len(splits.train)) == (tmp_path / "imagenet" / directory, 24)
    assert splits.test == [
        Item(f"val/ILSVRC2012_val_{number:08}.JPEG", label)
        for label in range(4)
        for number in (label + 1, label + 5)
    ]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.rpartition("\n")[0], "8 images and .* 7 labels"),
        (lambda text: text.replace("n00000003", "n00000009"), "other classes"),
        (lambda text: text.replace("ImageId", "id"), "must have the columns"),
        (lambda text: text.replace(",n00000001", ',"n00000001'), "must have the columns"),
        (lambda text: None, "is flat.*LOC_val_solution.csv.*devkit"),
    ],
)
def test_flat_validation_images_need_one_label_each(tmp_path, edit, message):
    write_kaggle_imagenet(tmp_path)
    path = tmp_path / "imagenet/LOC_val_solution.csv"
    text = edit(path.read_text())
    if text:
        path.write_text(text)
    else:
        path.unlink()
    with pytest.raises(ManiptError, match=message):
        DATASETS["ImageNet"].read(tmp_path)


@pytest.mark.parametrize(
    ("name", "write", "directory"),
    [
        ("StanfordCars", write_cars, "stanford_cars/cars_train"),
        ("StanfordCars", write_cars, "stanford_cars/cars_test"),
        ("EuroSAT", write_split_dataset, "eurosat/2750"),
        ("ImageNet", write_imagenet, "imagenet/images/val"),
    ],
)
def test_a_directory_nested_in_one_of_the_same_name_is_read(tmp_path, name, write, directory):
    def read_contents():
        splits = DATASETS[name].read(tmp_path)
        items = [*splits.train, *splits.val, *splits.test]
        return [((splits.images / path).read_bytes(), label) for path, label in items]

    write(tmp_path)
    expected, outer = read_contents(), tmp_path / directory
    moved = outer.rename(tmp_path / "moved")
    outer.mkdir()
    (outer / ".DS_Store").touch()
    moved.rename(outer / outer.name)
    assert read_contents() == expected


def test_the_benchmarks_and_the_downloader_import_no_heavy_library():
    modules = "data.download", "datasets.imagenet", "datasets.zhou_splits", "datasets.fgvc_aircraft"
    code = f"import sys, {', '.join(f'manipt.{name}' for name in modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "manipt.data.download" in loaded
    assert not {"torch", "torchvision", "gdown", "scipy"} & set(loaded)
