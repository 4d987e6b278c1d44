"""`fit`, and `predict` and `export` on the runs that it saves."""

import csv
import io
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import manipt
from manipt.cli import main
from manipt.cli.classes import parse_class_names
from manipt.config.load import read_yaml
from manipt.data.transforms import EvalTransform
from manipt.workflows.figures import plot_confusion_matrix

from .image_trees import write_tree
from .support import create_descriptions, create_onnx_session, read_run_results

SPECIAL_CHARACTER_CLASSES = {"=1+1": 5, "50% {off} $x_$": 5, "plain": 1}


@pytest.fixture
def photos(tmp_path):
    return write_tree(tmp_path / "photos", SPECIAL_CHARACTER_CLASSES)


@pytest.fixture
def fit(photos, tiny_model, tmp_path):
    def run(*flags):
        arguments = [
            "fit",
            photos,
            "--output-dir",
            tmp_path / "run",
            "--backbone",
            tiny_model[0],
            *flags,
        ]
        main(list(map(str, arguments)))
        return tmp_path / "run"

    return run


def test_fit_selects_a_recipe_and_prints_its_accuracy(fit, capsys):
    run = fit("--trainer", "ManiPT")
    output, cfg = capsys.readouterr().out, read_yaml(run / "config.yaml")
    assert (cfg["OPTIM.MAX_EPOCH"], cfg["DATALOADER.TRAIN_X.BATCH_SIZE"]) == (20, 2)
    assert 'on 2 held-out images, with the template "a photo of a {}." as anchor' in output
    assert f"tuned     {read_run_results(run)['accuracy']:5.1f}%" in output
    assert "No held-out image of: plain" in output
    assert Image.open(run / "confusion.png").width > 300


def test_fit_says_when_tuning_did_not_help(fit, capsys):
    fit("--trainer", "CoOp", "--epochs", "1", "--set", "OPTIM.WARMUP_CONS_LR", "0")
    assert "Tuning did not help" in capsys.readouterr().out


def test_zero_shot_is_not_advised_to_use_itself(fit, capsys):
    fit("--trainer", "ZeroshotCLIP")
    output = capsys.readouterr().out
    assert "zero-shot" in output
    assert "--trainer ZeroshotCLIP" not in output


def test_a_linear_probe_needs_no_validation_images(fit, photos):
    run = fit("--trainer", "LinearProbe")
    assert read_run_results(run)["accuracy"] == 100
    assert manipt.load(run).predict(photos / "plain")[0][0].label == "plain"


def test_flags_for_a_table_are_stored_with_the_run(
    photos, tiny_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    rows = [f"{p.relative_to(photos)},{p.parent.name},x,A" for p in photos.glob("*/*.png")]
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables/a.csv").write_text("\n".join(["where,what,label,split", *rows]))
    flags = "--path-column where --label-column what --split-column none --images photos"
    start = "fit tables/a.csv --output-dir run --trainer CoOp --epochs 1"
    main([*f"{start} {flags}".split(), "--backbone", str(tiny_model[0])])
    output = capsys.readouterr().out
    assert output.index("11 images in 3 classes") < output.index("9 training and 2 test")
    assert output.index("9 training and 2 test") < output.index("epoch [1/1]")
    main(["train", "--config-file", "run/config.yaml"])
    assert "already finished" in capsys.readouterr().out


@pytest.mark.filterwarnings("error:Glyph")
def test_names_that_the_font_lacks_are_numbered(tmp_path):
    rows = [{"name": n, "total": 1, "correct": 1, "mistaken_for": {}} for n in ("红色", "café")]
    numbered = {}
    assert plot_confusion_matrix(rows, tmp_path, numbered).is_file()
    assert numbered == {1: "红色"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["classes.json"], "is a file"),
        (["names"], "is a file"),
        (["red", "names.txt"], "is a file"),
        (["red,green,blue"], "with spaces"),
        (["red,", "green"], "with spaces"),
        (["red;green", "blue"], "with spaces"),
        (["red", "green", "absent.JPG"], "images go before"),
        (["red", "green", "more"], "images go before"),
    ],
)
def test_invalid_class_names_are_refused(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "names").touch()
    (tmp_path / "more").mkdir()
    with pytest.raises(manipt.ManiptError, match=message):
        parse_class_names(arguments)
    names = ["more", "Paris, Texas", "AC/DC", "1,000 yen", "St. Bernard"]
    assert parse_class_names(names) == names


def test_the_version_is_shown(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"manipt {version('manipt')}\n"


def test_the_documented_export_reads_images_as_predict_does(fit, tmp_path, monkeypatch):
    """The limit is lowered, so that the weights go into an external file as a large model's do."""
    pytest.importorskip("onnxruntime")
    run = fit("--trainer", "CoOp", "--epochs", "1")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("manipt.workflows.export.MAX_EMBEDDED_BYTES", 0)
    main(["export", str(run), "--onnx", "model.onnx"])
    assert (tmp_path / "model.onnx.data").stat().st_size > (tmp_path / "model.onnx").stat().st_size
    page = (Path(__file__).parents[1] / "docs/own-images.md").read_text(encoding="utf-8")
    snippet, model = page.split("```python")[-1].split("```")[0], manipt.load(run, precision="fp32")
    noise = np.random.default_rng(0).integers(0, 256, (41, 66, 4), "uint8")
    for pixels in (noise[..., :3], noise, noise[..., 0].T.astype("uint16") * 257):
        Image.fromarray(pixels).save("photo.jpg", "PNG")
        exec(snippet, namespace := {})
        assert np.abs(namespace["logits"] - model.logits("photo.jpg").numpy()).max() < 1e-4


def test_a_corrupt_image_is_named_before_training(fit, photos, assert_cli_error, tmp_path):
    path = photos / "plain/0.png"
    path.write_bytes(path.read_bytes()[:200])
    assert_cli_error(fit, "plain/0.png", "truncated")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("trainer", ["ManiPT", "ZeroshotCLIP"])
def test_a_repeated_call_returns_the_trained_model(photos, tiny_model, tmp_path, trainer):
    first, second = (
        manipt.fit(photos, tmp_path / "run", trainer=trainer, backbone=str(tiny_model[0]), epochs=2)
        for _ in range(2)
    )
    photo = photos / "plain/0.png"
    assert torch.allclose(second.logits(photo), first.logits(photo), atol=1e-5)


def test_a_test_set_that_duplicates_the_training_set_is_refused(
    fit, photos, assert_cli_error, tmp_path
):
    photos.rename(tmp_path / "classes")
    for split in ("train", "test"):
        shutil.copytree(tmp_path / "classes", photos / split)
    assert_cli_error(fit, "is also a test image")


def test_the_run_cannot_be_put_among_the_classes(fit, photos, assert_cli_error):
    assert_cli_error(lambda: fit("--output-dir", str(photos / "run")), "would become a class")


def test_the_python_call_is_silent_and_returns_what_load_opens(photos, tiny_model, tmp_path, capfd):
    (tmp_path / "d.json").write_text(json.dumps(create_descriptions(SPECIAL_CHARACTER_CLASSES)))
    state, run = torch.get_rng_state(), tmp_path / "run"
    model = manipt.fit(
        photos, run, backbone=str(tiny_model[0]), epochs=2, descriptions=tmp_path / "d.json"
    )
    assert capfd.readouterr() == ("", "")
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.are_deterministic_algorithms_enabled()
    assert (model.anchor, model.accuracy) == ("descriptions", read_run_results(run)["accuracy"])
    photo = photos / "plain/0.png"
    assert torch.allclose(model.logits(photo), manipt.load(run).logits(photo), atol=1e-5)


def test_predict_reports_a_bad_image_and_classifies_the_rest(
    fit, photos, assert_cli_error, tmp_path, capsys
):
    run = fit("--epochs", "1")
    (photos / "plain/broken.jpg").write_text("nothing")
    capsys.readouterr()

    assert_cli_error(
        lambda: main(["predict", str(run), str(photos), "--format", "json", "--top-k", "9"]),
        "1 of 12",
    )
    output = capsys.readouterr()
    records = json.loads(output.out)
    assert "broken.jpg (not an image)" in output.err
    assert len(records) == 11
    assert {entry["label"] for entry in records[0]["predictions"]} == set(SPECIAL_CHARACTER_CLASSES)
    last = manipt.load(run).predict(records[-1]["path"])[0][0]
    assert records[-1]["predictions"][0]["probability"] == pytest.approx(last.probability, abs=1e-5)

    (tmp_path / "names.txt").write_bytes(b"\xef\xbb\xbf@new\r\n\r\n-other, too\r\n")
    arguments = [
        "predict",
        str(run),
        str(photos / "plain/0.png"),
        "--classes",
        str(tmp_path / "names.txt"),
    ]
    main([*arguments, "--format", "csv", "--top-k", "2"])
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert {row["label"] for row in rows} == {"'@new", "'-other, too"}


@pytest.mark.parametrize("trainer", ["ManiPT", "CoPrompt", "CoCoOp", "SparseKgCoOp", "KernelHead"])
def test_the_exported_graph_gives_the_same_logits_at_any_batch_size(train, root, tmp_path, trainer):
    run, file = train(trainer), tmp_path / "model.onnx"
    main(["export", str(run), "--onnx", str(file)])
    session = create_onnx_session(file)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    model, preprocessing = manipt.load(run, precision="fp32"), metadata["preprocessing"]
    assert metadata["classnames"] == model.classnames
    assert b"site-packages" not in file.read_bytes()
    paths = sorted((root / "eurosat/2750").glob("*/0.jpg"))
    transform = EvalTransform(preprocessing["center_crop"], preprocessing["interpolation"])
    pixels = (
        np.stack([transform(Image.open(path)).numpy() for path in paths])
        / preprocessing["divide_by"]
    )
    pixels = (pixels - np.reshape(preprocessing["mean"], (3, 1, 1))) / np.reshape(
        preprocessing["std"], (3, 1, 1)
    )
    for count in (1, 5):
        (logits,) = session.run(None, {"pixels": pixels[:count].astype("float32")})
        assert np.abs(logits - model.logits(paths[:count]).numpy()).max() < 1e-3
