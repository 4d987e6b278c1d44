"""`fit` and `evaluate` account for every file, and report only accuracies that are true."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw

import manipt
from manipt.cli import main
from manipt.data.custom import signatures, splitting
from manipt.data.custom.images import InvalidSourceImagesError
from manipt.data.custom.listing import Layout
from manipt.data.custom.manifest import Manifest
from manipt.method import kernel_ridge
from manipt.training import execute
from manipt.workflows.evaluate import compute_evaluation

from .image_trees import write_tree
from .scenes import COLOURS, save_image, write_bursts, write_fixed_camera, write_videos
from .support import are_tensors_equal, load_prompt_tensors, read_run_results, snapshot_directory


@pytest.fixture
def fit(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source, run="run", **options: manipt.fit(
        source, run, backbone=str(tiny_model[0]), **options
    )


def write_photos(directory, count):
    return write_tree(Path(directory), dict.fromkeys(COLOURS, count))


def count_support_vectors(run):
    return len(load_prompt_tensors(Path(run))["kernel_head/support"])


def test_the_accuracy_on_bursts_matches_that_on_new_scenes(fit):
    photos, fresh = write_bursts(Path("photos"), 12, 4), write_bursts(Path("fresh"), 20, 1, 100)
    model, ungrouped = fit(photos), fit(photos, "ungrouped", find_groups=False)
    low, high = model.evaluation.results["accuracy_interval"]
    assert model.evaluation.results["group_count"] == model.held_out / 4
    assert low < manipt.evaluate("run", fresh).accuracy < high < ungrouped.accuracy
    predictions = model.predict(fresh, reject_unknown=True)
    assert sum(prediction[0].label == "unknown" for prediction in predictions) <= 9


def test_one_video_per_class_trains_on_every_frame_and_gives_no_accuracy(fit, tiny_model, capsys):
    model = fit(write_videos(Path("photos"), 40))
    assert math.isnan(model.accuracy)
    assert model.trained_on == count_support_vectors("run") == 120
    main(["fit", "photos", "--output-dir", "run", "--backbone", str(tiny_model[0])])
    assert f"there is no accuracy: {model.manifest.no_test_reason}" in capsys.readouterr().out


def test_new_photos_of_a_fixed_camera_are_all_scored(fit):
    assert fit(write_fixed_camera(Path("photos"), 12, spot_size=60)).trained_on == 36
    for seed, spot_size in enumerate((60, 4), 1):
        new = write_fixed_camera(Path(f"new{seed}"), 6, spot_size, seed)
        assert manipt.evaluate("run", new).results["total"] == 18


def test_evaluate_scores_neither_duplicates_nor_images_related_to_training_images(fit, capsys):
    fit(write_bursts(Path("photos"), 6, 2))
    new = write_bursts(Path("new"), 4, 1, first_seed=5)
    shutil.copy(new / "red/0_7.jpg", new / "red/copy.jpg")
    shutil.copy("photos/red/0_0.jpg", new / "red/trained.jpg")
    main(["evaluate", "run", "new", "--format", "json"])
    output = json.loads(capsys.readouterr().out)
    assert output["total"] == 9
    assert output["not_scored"]["duplicate"] == ["red/copy.jpg"]
    assert output["not_scored"]["trained"] == ["red/trained.jpg"]
    assert output["not_scored"]["related"] == [f"{name}/0_5.jpg" for name in sorted(COLOURS)]
    assert manipt.evaluate("run", new, find_groups=False).results["total"] == 12


def test_the_saved_head_has_every_label_and_is_scored_without_the_held_out_ones(fit):
    photos = write_bursts(Path("photos"), 3, 1)
    model, unrefitted = fit(photos), fit(photos, "plain", settings={"DATASET.REFIT_SHOTS": 0})
    assert (model.held_out, count_support_vectors("run")) == (3, 9)
    assert count_support_vectors("plain") == 6
    assert model.evaluation.predictions == unrefitted.evaluation.predictions
    assert torch.allclose(model.logits(photos), manipt.load("run").logits(photos), atol=1e-5)
    with pytest.raises(manipt.ManiptError, match="trained on every image"):
        manipt.evaluate("run", photos)


@pytest.mark.parametrize(
    ("options", "expected"), [({}, 69), ({"shots": 2}, 6), ({"epochs": 1}, 69)]
)
def test_the_refit_takes_the_validation_split_but_not_the_test_split(fit, options, expected):
    for split, count in {"train": 20, "val": 3, "test": 2}.items():
        write_photos(f"photos/{split}", count)
    assert fit("photos", **options).trained_on == count_support_vectors("run") == expected
    assert manipt.evaluate("run", "photos/test", find_groups=False).results["total"] == 6


def test_an_interrupted_test_is_not_scored_with_the_refitted_head(fit, monkeypatch):
    photos = write_bursts(Path("photos"), 6, 1)
    expected = fit(photos, "whole")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(execute, "evaluate", interrupt)
        fit(photos)
    assert fit(photos).evaluation.predictions == expected.evaluation.predictions
    assert are_tensors_equal(load_prompt_tensors(Path("run")), load_prompt_tensors(Path("whole")))


def test_a_stored_run_keeps_its_manifest_when_the_rules_or_the_names_change(fit, monkeypatch):
    photos = write_photos("photos", 12)
    model = fit(photos)
    assert Manifest.read(Path("run")) == model.manifest
    expected = read_run_results(Path("run"))
    monkeypatch.setattr(splitting, "HELD_OUT_FRACTION", 0.6)
    (photos / "red/0.png").rename(photos / "red/00.png")
    assert fit(photos).held_out == model.held_out < fit(photos, "other").held_out
    assert read_run_results(Path("run")) == expected


def test_a_detail_at_the_edge_of_a_wide_photo_is_seen(fit, tiny_model):
    write_bursts(Path("photos"), 6, 1)
    for path in Path("photos").glob("*/*"):
        image = Image.open(path).convert("L").convert("RGB").resize((320, 120))
        ImageDraw.Draw(image).rectangle((0, 0, 80, 120), COLOURS[path.parent.name])
        save_image(image, path)
    assert fit("photos").accuracy == 100
    fit("photos", "tuned", trainer="CoOp", epochs=1)
    assert "random_resized_crop" not in Path("tuned/config.yaml").read_text()
    for model in (
        manipt.load("run"),
        manipt.load("tuned"),
        manipt.zero_shot(["a", "b"], tiny_model[0]),
    ):
        pixels = model.decode_images(["photos/red/0_0.jpg"])[0]
        assert pixels[:, 100, 0].tolist() == pytest.approx(COLOURS["red"], abs=8)


def test_all_invalid_files_are_listed_at_once_and_can_be_skipped(fit):
    photos = write_photos("photos", 6)
    for name in COLOURS:
        (photos / name / "empty.jpg").write_bytes(b"")
        (photos / name / "page.jpg").write_text("<html>gone</html>")
    for index in range(2):
        shutil.copy(photos / f"red/{index}.png", photos / f"blue/copy{index}.png")
    rows = [f"{path.relative_to(photos)},{path.parent.name}" for path in photos.glob("*/*")]
    (photos / "labels.csv").write_text("\n".join(["path,label", *rows, "red/absent.png,red"]))
    with pytest.raises(InvalidSourceImagesError, match="--skip-invalid") as error:
        fit("photos/labels.csv")
    assert len(error.value.problems) == 9
    for name in ("absent.png", "green/empty.jpg", "red/page.jpg", "copy0.png", "copy1.png"):
        assert name in str(error.value)

    model = fit("photos/labels.csv", skip_invalid=True)
    assert (model.trained_on, model.manifest.invalid) == (16, error.value.problems)
    new = write_photos("new", 2)
    (new / "red/empty.jpg").write_bytes(b"")
    with pytest.raises(InvalidSourceImagesError, match=r"empty\.jpg"):
        manipt.evaluate("run", new)
    assert manipt.evaluate("run", new, skip_invalid=True).results["total"] == 6


def test_unlabelled_images_are_stored_and_are_no_class(fit):
    model = fit(write_tree(write_photos("photos", 3), {"unlabeled": 4}))
    assert (model.classnames, model.trained_on) == (sorted(COLOURS), 9)
    assert [entry.labels for entry in Manifest.read(Path("run")).select("unlabelled")] == [()] * 4


def test_a_head_over_the_limit_is_refused_before_any_image_is_decoded(fit, monkeypatch):
    monkeypatch.setattr("manipt.method.head.MAX_COEFFICIENTS", 8)
    monkeypatch.setattr(signatures, "decode_image", lambda _: pytest.fail("an image was decoded"))
    with pytest.raises(manipt.ManiptError, match=r"fewer classes.*--label-column"):
        fit(write_photos("photos", 1))


@pytest.mark.parametrize("output_directory", [None, "output"])
def test_no_evaluation_replaces_another_or_an_edited_file(fit, tmp_path, output_directory):
    fit(write_photos("photos", 4))
    write_photos("a/test", 2)
    write_photos("b/test", 3)
    first = manipt.evaluate("run", "a/test", output_directory).files
    assert manipt.evaluate("run", "a/test", output_directory).files == first
    before = snapshot_directory(first["Predictions"].parent)
    second = manipt.evaluate("run", "b/test", output_directory).files
    assert not set(first.values()) & set(second.values())
    assert all(path.read_bytes() == before[path] for path in first.values())

    edited = first["Predictions"].read_text().replace("red,red", "blue,red")
    first["Predictions"].write_text(edited)
    assert manipt.evaluate("run", "a/test", output_directory).files not in (first, second)
    assert first["Predictions"].read_text() == edited


def test_an_exported_model_predicts_and_holds_no_photo_name_or_path(
    fit, tiny_model, tmp_path, assert_cli_error
):
    photos = write_photos(tmp_path / "Jane Doe", 3)
    Path("texts.json").write_text(json.dumps({name: [f"{name} paint."] for name in COLOURS}))
    model = fit(photos, descriptions="texts.json")
    main(["export", "run", "--output-dir", "model"])
    files = snapshot_directory(Path("model"))
    assert {path.suffix for path in files} == {".safetensors"}
    for private in ("Jane Doe", "0.png", "texts.json", str(tmp_path.parent)):
        assert not any(private.encode() in content for content in files.values())
    exported = manipt.load("model", weights=tiny_model[0])
    assert torch.allclose(exported.logits(photos), model.logits(photos), atol=1e-5)
    evaluation = manipt.evaluate("model", write_photos("new", 2), weights=tiny_model[0])
    assert evaluation.results["total"] == 6
    assert "Not checked" in evaluation.manifest.unchecked[0]
    assert_cli_error(lambda: main(["export", "run", "--output-dir", "model"]), "not empty")


def test_predicted_labels_are_trained_on_but_never_scored(fit, capsys):
    fit(write_photos("photos", 3))
    write_photos("new", 4)
    main(["predict", "run", "new", "--format", "csv"])
    Path("predicted.csv").write_text(capsys.readouterr().out)
    model = fit("predicted.csv", "second")
    assert (model.trained_on, model.evaluation) == (12, None)
    assert "predictions" in model.manifest.no_test_reason
    with pytest.raises(manipt.ManiptError, match="a model's predictions"):
        manipt.evaluate("run", "predicted.csv")


def test_fit_says_when_the_head_ignores_the_tuned_prompts(fit, tiny_model, monkeypatch, capsys):
    settings = kernel_ridge.Hyperparameters(
        (0.3, 0.7, 0.0), 0.03, text_weight=0.0, temperature=10.0
    )
    monkeypatch.setattr(kernel_ridge, "select_hyperparameters", lambda *_: settings)
    monkeypatch.setattr(kernel_ridge, "are_texts_informative", lambda *_: False)
    assert not fit(write_photos("photos", 3), epochs=1).tuning_has_effect
    main(
        ["fit", "photos", "--output-dir", "run", "--backbone", str(tiny_model[0]), "--epochs", "1"]
    )
    assert "Tuning had no effect" in capsys.readouterr().out


def test_compute_evaluation_writes_no_file(fit, tmp_path):
    model = fit(write_photos("photos", 3))
    source = write_photos("new", 2)
    before = snapshot_directory(tmp_path / "run"), snapshot_directory(source)
    evaluation = compute_evaluation(model, Path("run/prompts.safetensors"), source, Layout())
    assert (snapshot_directory(tmp_path / "run"), snapshot_directory(source)) == before
    assert (evaluation.results["total"], evaluation.files) == (6, {})
    table_path = manipt.evaluate("run", source).files["Predictions"]
    assert table_path.read_bytes() == evaluation.to_csv().encode()


@pytest.mark.parametrize("find_groups", [True, False])
@pytest.mark.parametrize("training_source", ["train.csv", "photos/old"])
def test_evaluate_scores_no_image_of_a_training_patient(fit, training_source, find_groups):
    write_bursts(Path("photos/old"), 3, 1)
    write_bursts(Path("photos/new"), 3, 1, first_seed=10)

    def write_table(path, patients):
        rows = [
            f"photos/{p.format(name)},{name},{name}{i}" for name in COLOURS for p, i in patients
        ]
        Path(path).write_text("\n".join(["path,label,patient_id", *rows]))

    old = [(f"old/{{}}/0_{index}.jpg", index) for index in range(3)]
    new = [("new/{}/0_10.jpg", 0), ("new/{}/0_11.jpg", 7), ("new/{}/0_12.jpg", 8)]
    write_table("train.csv", old)
    write_table("test.csv", new if training_source == "train.csv" else old + new)
    fit(training_source, group_column="patient_id" if training_source == "train.csv" else "")
    evaluation = manipt.evaluate(
        "run", "test.csv", group_column="patient_id", find_groups=find_groups
    )
    related = {entry.path for entry in evaluation.manifest.select("related")}
    assert related == {f"photos/new/{name}/0_10.jpg" for name in COLOURS}
    assert evaluation.results["total"] == 6
