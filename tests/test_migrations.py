"""Runs that `fit` stored in earlier releases keep their results.

format_1_fit/ holds generated images and two runs on them: `kernel_head` from release 0.2.0, with
the logits that it gave, and `first_release` from 0.1.0. Never regenerate these files.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import manipt
from manipt.cli import main

from .stored_runs import write_portable_clip
from .support import are_tensors_equal, load_prompt_tensors, read_run_results, write_image


@pytest.fixture(scope="module")
def portable_clip(tmp_path_factory):
    return write_portable_clip(tmp_path_factory.mktemp("portable") / "clip")


@pytest.fixture(autouse=True)
def use_fixture_copy(portable_clip, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format_1_fit"), tmp_path / "runs"))
    shutil.copytree(portable_clip, "clip")


def test_stored_kernel_head_gives_its_logits():
    expected = json.loads(Path("logits.json").read_text())
    actual = manipt.load("kernel_head", weights="clip").logits(list(expected))
    torch.testing.assert_close(actual, torch.tensor(list(expected.values())), atol=1e-5, rtol=1e-5)


def test_stored_kernel_head_is_scored_on_its_held_out_images():
    evaluation = manipt.evaluate("kernel_head", "photos", weights="clip")
    stored_rows = Path("kernel_head/predictions.csv").read_text().splitlines()[1:]
    assert [list(row[:3]) for row in evaluation.predictions] == [
        row.split(",")[:3] for row in stored_rows
    ]
    assert evaluation.accuracy == pytest.approx(200 / 3)


FIT_OPTIONS = {
    "kernel_head": {"precision": "fp32"},
    "first_release": {"precision": "fp32", "trainer": "CoOp", "shots": 2, "epochs": 1},
}


@pytest.mark.parametrize("run", FIT_OPTIONS)
def test_stored_run_keeps_its_held_out_set_and_its_centre_crop(run):
    directory = Path(run)
    expected, stored_tensors = read_run_results(directory), load_prompt_tensors(directory)
    model = manipt.fit("photos", run, backbone="clip", **FIT_OPTIONS[run])
    assert (model.accuracy, model.transform.resize_mode) == (expected["accuracy"], "shortest")

    main(["train", "--eval-only", "--model-dir", run, "--output-dir", "tested"])
    fingerprints = (json.loads(Path(d, "inputs.json").read_text()) for d in (run, "tested"))
    assert len({fingerprint["test_images"] for fingerprint in fingerprints}) == 1

    (directory / "results.json").unlink()
    manipt.fit("photos", run, backbone="clip", **FIT_OPTIONS[run])
    assert read_run_results(directory)["per_class"] == expected["per_class"]
    assert are_tensors_equal(load_prompt_tensors(directory), stored_tensors)


def test_overwriting_a_stored_run_uses_the_current_defaults():
    model = manipt.fit("photos", "kernel_head", backbone="clip", overwrite=True)
    assert (model.trained_on, model.transform.resize_mode) == (13, "squash")


def test_first_release_run_excludes_its_training_images_from_a_grown_source():
    write_image(Path("photos/red/new.png"), 0, 50)
    evaluation = manipt.evaluate("first_release", "photos", weights="clip")
    trained = Path("first_release/train_images.txt").read_text().split()
    assert {entry.path for entry in evaluation.manifest.select("trained")} == set(trained)
    assert (evaluation.results["total"], evaluation.manifest.unchecked) == (14 - 6, [])


@pytest.mark.parametrize("run", FIT_OPTIONS)
def test_run_without_history_or_photos_evaluates_and_says_what_is_unchecked(run):
    Path(run, "seen_images.npz").unlink(missing_ok=True)
    shutil.rmtree("photos")
    for label, name in enumerate(["red", "green", "blue"]):
        for index in range(5):  # Other photos have the names of the training images.
            write_image(Path(f"mine/{name}/{index}.png"), label, 100 + index)
    evaluation = manipt.evaluate(run, "mine", weights="clip")
    assert evaluation.results["total"] == 15
    assert "no longer in photos" in evaluation.manifest.unchecked[0]


def test_stored_run_keeps_its_recipe_when_the_default_recipe_differs():
    config = Path("first_release/config.yaml")
    edited = config.read_text().replace("MOMENTUM: 0.9", "MOMENTUM: 0.8")
    assert edited != config.read_text()
    config.write_text(edited)
    model = manipt.fit("photos", "first_release", backbone="clip", **FIT_OPTIONS["first_release"])
    assert model.accuracy == pytest.approx(100 / 3)


@pytest.mark.filterwarnings("ignore::manipt.ManiptWarning")
def test_stored_run_keeps_its_held_out_set_when_its_table_has_a_group_column():
    paths = sorted(path.relative_to("photos") for path in Path("photos").glob("*/*"))
    rows = [f"{path.as_posix()},{path.parent},P{index // 2}" for index, path in enumerate(paths)]
    Path("photos/labels.csv").write_text("\n".join(["path,label,patient_id", *rows]))
    config = Path("kernel_head/config.yaml")
    config.write_text(config.read_text().replace("ROOT: photos", "ROOT: photos/labels.csv"))
    model = manipt.fit("photos/labels.csv", "kernel_head", backbone="clip", precision="fp32")
    assert (model.held_out, model.accuracy) == (3, pytest.approx(200 / 3))
