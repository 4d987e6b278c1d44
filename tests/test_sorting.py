"""`predict --sort-into` copies images into class directories, and replaces nothing."""

import json
from itertools import compress
from pathlib import Path

import pytest

from manipt import ManiptError
from manipt.workflows.sorting import ImageSorter, create_directory_names

from .support import CLASS_CODES, snapshot_directory, write_image
from .test_tag_head import TAGS, write_tagged_images


def list_files(directory):
    return sorted(path.relative_to(directory).as_posix() for path in snapshot_directory(directory))


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def test_command_sorts_into_its_source_and_keeps_corrections(run_cli, assert_cli_error):
    run_cli("fit photos --output-dir run")
    for label in range(3):
        write_image(Path(f"new/{label}/photo.png"), label, 99)
    originals, destination = snapshot_directory(Path("new")), Path("new/sorted")
    command = "predict run new --sort-into new/sorted --format json --top-k 2"
    assert len(json.loads(run_cli(command))) == 3
    assert list_files(destination) == sorted(f"{name}/photo.png" for name in CLASS_CODES)
    assert snapshot_directory(Path("new")).items() >= originals.items()
    assert Path("new/sorted/0007/photo.png").read_bytes() == originals[Path("new/2/photo.png")]

    Path("new/sorted/0007/photo.png").rename("new/sorted/SKU-1043/corrected.png")
    corrected = snapshot_directory(destination)
    assert len(json.loads(run_cli(command))) == 3
    assert snapshot_directory(destination) == corrected

    run_cli("predict run new/0 new/1 --sort-into strict --unsure-below 1")
    assert list_files(Path("strict")) == ["unsure/photo-2.png", "unsure/photo.png"]
    assert_cli_error(lambda: run_cli(f"{command} --unsure-below 80"), "from 0 to 1, not 80")
    assert_cli_error(lambda: run_cli("predict run photos --sort-into photos"), "choose another")


def test_directory_names_are_distinct_and_portable():
    expected = {
        "cat": "cat-2",
        "Cat": "Cat",
        "Unsure": "Unsure-2",
        "a/b": "a_b-2",
        "a_b": "a_b",
        "..": "__",
        "../up": "_._up",
        "C:\\x\n": "C__x_",
        "nul.txt": "_nul.txt",
        "St. Bernard": "St. Bernard",
        "猫" * 100: "猫" * 66,
    }
    assert create_directory_names(list(expected)) == expected
    assert create_directory_names(list(expected)[::-1]) == expected


def test_existing_entries_are_never_replaced(tmp_path):
    destination = tmp_path / "sorted"
    existing = write_file(destination / "cat/1.jpg", "old")
    (destination / "cat/1-2.jpg").mkdir()
    sorter = ImageSorter(destination, ["cat", "dog"], 0.8)
    sorter.copy_image(write_file(tmp_path / "1.jpg", "new"), [("cat", 0.9)])
    assert (existing.read_text(), (destination / "cat/1-3.jpg").read_text()) == ("old", "new")
    write_file(destination / "dog", "a file")
    with pytest.raises(ManiptError, match="dog is not a directory"):
        ImageSorter(destination, ["cat", "dog"], 0.8)


@pytest.mark.parametrize(
    ("predictions", "expected"),
    [
        ([("cat", 0.79)], ["unsure"]),
        ([("unknown", 0.99)], ["unsure"]),
        ([], ["unsure"]),
        ([("cat", 0.9), ("dog", 0.8)], ["cat", "dog"]),
    ],
)
def test_predictions_select_the_directories(tmp_path, predictions, expected):
    sorter = ImageSorter(tmp_path / "sorted", ["cat", "dog"], 0.8)
    sorter.copy_image(write_file(tmp_path / "1.jpg", "image"), predictions)
    assert list_files(tmp_path / "sorted") == [f"{name}/1.jpg" for name in expected]


def test_unsure_images_can_be_sorted_again(tmp_path):
    files = [write_file(tmp_path / f"unsure/{index}.jpg", str(index)) for index in range(2)]
    sorter = ImageSorter(tmp_path, ["cat", "dog"], 0.8)
    assert list(sorter.iterate_inputs([tmp_path / "unsure"])) == files
    for file, probability in zip(files, (0.9, 0.6), strict=True):
        sorter.copy_image(file, [("cat", probability)])
    assert list_files(tmp_path) == ["cat/0.jpg", "unsure/0.jpg", "unsure/1.jpg"]


def test_command_copies_an_image_for_each_tag(run_cli, tmp_path):
    write_tagged_images(tmp_path / "tagged", 6, seed=0)
    paths, rows = write_tagged_images(tmp_path / "new", 1, seed=1)
    run_cli("fit tagged/tags.csv --output-dir run --precision fp32")
    run_cli("predict run new --sort-into sorted --unsure-below 0")
    expected = [
        f"{name}/{path.name}"
        for path, row in zip(paths, rows, strict=True)
        for name in list(compress(TAGS, row)) or ["unsure"]
    ]
    assert list_files(tmp_path / "sorted") == sorted(expected)
