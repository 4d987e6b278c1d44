"""Tests which unlabelled images `fit` learns from, and what the resulting run does."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import manipt
from manipt.cli import main
from manipt.utils.errors import ManiptError, ManiptWarning
from manipt.workflows.onnx_agreement import select_images

from .scenes import COLOURS, create_scene, save_image, simulate_exposure, write_bursts
from .support import create_onnx_session, truncate_file


@pytest.fixture
def fit(tiny_model, tmp_path, monkeypatch):
    """`manipt.fit` in a directory with 6 labelled and 8 unlabelled scenes per class."""
    monkeypatch.chdir(tmp_path)
    write_bursts(Path("photos"), 6, 1)
    for name in COLOURS:
        for seed in range(50, 58):
            save_image(create_scene(seed, name), Path("more", f"{name}{seed}.jpg"))
    return lambda source="photos", run="run", **options: manipt.fit(
        source, run, backbone=str(tiny_model[0]), **options
    )


def list_used_names(model):
    return {Path(path).name for path in model.manifest.unlabelled}


def test_run_is_stored_marked_and_resumed(fit):
    plain, model = fit(run="plain"), fit(unlabelled="more")
    assert (model.unlabelled_count, model.trained_on, model.held_out) == (24, 18, plain.held_out)
    assert json.loads(Path("run/results.json").read_text())["extra_inputs"] == ["unlabelled_images"]
    for name in COLOURS:
        save_image(create_scene(90, name), Path("new", name, "90.jpg"))
    assert manipt.evaluate("run", "new").results["extra_inputs"] == ["unlabelled_images"]
    loaded = manipt.load("run")
    expected = torch.as_tensor(model.predict_proba("more"))
    torch.testing.assert_close(torch.as_tensor(loaded.predict_proba("more")), expected)
    assert not torch.allclose(torch.as_tensor(plain.predict_proba("more")), expected, atol=1e-3)
    assert loaded.threshold() == pytest.approx(plain.threshold())
    assert fit(unlabelled="more").accuracy == model.accuracy
    Path("more/red50.jpg").unlink()
    with pytest.raises(ManiptError, match="other unlabelled images"):
        fit(unlabelled="more")


def test_held_out_images_and_their_relatives_stay_out(fit):
    for index, entry in enumerate(fit(run="plain").manifest.select("test")):
        path = Path("photos", entry.path)
        image = Image.open(path)
        shutil.copy(path, f"more/copy{index}.jpg")
        image.resize((80, 80)).save(f"more/small{index}.png")
        ImageOps.mirror(image).save(f"more/other{index}.jpg")
        simulate_exposure(image, np.random.default_rng(0), 4).save(f"more/burst{index}.jpg")
    assert list_used_names(fit(unlabelled="more")) == {
        f"{name}{seed}.jpg" for name in COLOURS for seed in range(50, 58)
    }


def test_file_names_relate_unlabelled_images_to_held_out_ones(fit):
    save_image(create_scene(90, "red"), Path("photos/red/held.jpg"))
    Path("split").mkdir()
    shutil.move("photos", "split/train")
    Path("split/test/red").mkdir(parents=True)
    shutil.move("split/train/red/held.jpg", "split/test/red")
    ImageOps.flip(create_scene(90, "red")).save("more/held_flip.jpg")
    assert "held_flip.jpg" not in list_used_names(fit("split", unlabelled="more"))


def test_group_column_relates_unlabelled_rows_to_held_out_ones(fit):
    rows = [f"{p},{p.parent.name},{p.stem[2:]}" for p in sorted(Path("photos").glob("*/*"))]
    Path("labels.csv").write_text("\n".join(["path,label,patient_id", *rows]))
    patients = {path.name: index % 12 for index, path in enumerate(sorted(Path("more").iterdir()))}
    rows = [f"more/{name},{patient}" for name, patient in patients.items()]
    Path("more.csv").write_text("\n".join(["path,patient_id", *rows]))
    model = fit("labels.csv", unlabelled="more.csv", group_column="patient_id", find_groups=False)
    held_out = {int(Path(entry.path).stem[2:]) for entry in model.manifest.select("test")}
    assert held_out
    assert list_used_names(model) == {
        n for n, patient in patients.items() if patient not in held_out
    }


def test_source_supplies_its_own_unlabelled_images(fit):
    shutil.move("more", "photos/unlabeled")
    assert fit().unlabelled_count == 24
    assert fit(run="plain", unlabelled="none").method.head.unlabelled_head is None


def test_labelled_images_beyond_the_shots_can_serve_as_unlabelled(fit):
    model = fit(shots=1, unlabelled="photos")
    assert model.unlabelled_count == 18 - model.held_out - 3


def test_class_names_alone_give_an_exportable_model(fit, tiny_model, capsys):
    flags = ["--output-dir", "run", "--backbone", str(tiny_model[0])]
    main(["fit", "more", *flags, "--classes", *COLOURS])
    assert "trained on 24 unlabelled images" in capsys.readouterr().out
    main(["export", "run", "--output-dir", "model"])
    model = manipt.load("model", weights=tiny_model[0])
    assert model.classnames == list(COLOURS)
    assert model.method.head.unlabelled_head is not None
    assert manipt.evaluate("run", "photos").results["total"] == 18
    assert math.isnan(fit("more", classnames=list(COLOURS)).accuracy)


def test_class_names_alone_read_a_table_whose_images_are_elsewhere(fit):
    Path("tables").mkdir()
    names = [path.name for path in Path("more").iterdir()]
    Path("tables/paths.csv").write_text("\n".join(["path", *names]))
    model = fit("tables/paths.csv", classnames=list(COLOURS), images="more")
    assert model.unlabelled_count == 24
    assert len(select_images(Path("run"), [])) == 24


def test_export_finds_the_images_of_a_table_in_another_directory(fit):
    rows = [
        f"{path.parent.name}/{path.name},{path.parent.name}" for path in Path().glob("photos/*/*")
    ]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    model = fit("labels.csv", images="photos")
    assert len(select_images(Path("run"), [])) == model.held_out > 0


def test_onnx_graph_includes_the_second_head(fit):
    model = fit(unlabelled="more")
    main(["export", "run", "--onnx", "model.onnx", "--preprocess"])
    session = create_onnx_session("model.onnx")
    image = create_scene(200, "red", size=model.transform.size)
    logits = session.run(None, {session.get_inputs()[0].name: np.asarray(image)[None]})[0]
    torch.testing.assert_close(torch.from_numpy(logits), model.logits(image), atol=0.05, rtol=0)


def test_zero_shots_use_the_labels_only_for_scoring(fit):
    model = fit(shots=0, unlabelled="more")
    assert (model.trained_on, model.unlabelled_count) == (0, 24)
    assert model.held_out > 0
    assert model.method.head.threshold is None


def test_images_that_were_learned_from_are_not_scored(fit):
    fit(unlabelled=write_bursts(Path("later"), 4, 1, first_seed=70), find_groups=False)
    with pytest.raises(ManiptError, match="trained on every image"):
        manipt.evaluate("run", "later")


def test_unreadable_file_is_an_error_unless_it_is_skipped(fit):
    truncate_file(Path("more/red50.jpg"))
    with pytest.raises(ManiptError, match=r"red50\.jpg.*--skip-invalid"):
        fit(unlabelled="more")
    model = fit(unlabelled="more", skip_invalid=True)
    assert model.unlabelled_count == 23
    assert "red50.jpg" in model.manifest.invalid[0]


def test_too_few_unlabelled_images_are_reported(fit):
    Path("few").mkdir()
    shutil.move("more/red50.jpg", "few")
    with pytest.warns(ManiptWarning, match="at least 6 distinct"):
        assert fit(unlabelled="few").unlabelled_count == 0
    with pytest.raises(ManiptError, match="at least 6 distinct"):
        fit("few", "other", classnames=list(COLOURS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unlabelled": "absent"}, "does not exist"),
        ({"unlabelled": "more", "trainer": "CoOp"}, "add --head"),
        ({"unlabelled": "more", "run": "more/run"}, "put the run elsewhere"),
        ({"unlabelled": "more", "shots": 0, "epochs": 1}, "only the default trainer"),
        ({"shots": 0}, "but there are 0"),
        ({"classnames": ["a", "b"], "shots": 2}, "leave out --shots"),
        ({"classnames": ["a", "b"], "tags": True}, "leave out --tags"),
        ({"classnames": ["Red", "green"]}, "has the class directories green, red"),
    ],
)
def test_invalid_arguments_are_refused(fit, options, message):
    with pytest.raises(ManiptError, match=message):
        fit(**options)
